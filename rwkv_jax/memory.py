"""What to lower when memory runs out."""

import contextlib
from collections.abc import Iterator

from rwkv_jax.errors import RWKVError, TrainingError

_SMALLER_MODEL = 'take less room with `quantize` (--quantize int8 or nf4) or `dtype` "bfloat16" (--dtype)'
_ADVICE = {
    "loading": f"Make the model {_SMALLER_MODEL}, or split it over devices with `mesh` (--mesh model=2).",
    "scoring": "Lower `batch_size` (--batch-size) or `step_tokens` (--step-tokens). A job with an output "
    "file resumes with either changed.",
    "reading": "Pass fewer texts at a time, or use `read_iter` and keep fewer of its snapshots. Lower a "
    f"hybrid's `cache_size` (--cache-size), or make the model {_SMALLER_MODEL}.",
    "generating": "Lower `batch_size`, `n` or `beams`, or pass `keep_state=False`. Lower a hybrid's "
    f"`cache_size` (--cache-size), or make the model {_SMALLER_MODEL}.",
    "tracing": "Ask for fewer names or positions, or trace the end of the text after a state that has read "
    "the rest.",
    "training": "Raise train.accumulate, keep train.remat on, lower data.context, or use the method "
    '"lora". On several devices, set train.shard_weights.',
    "serving": "Lower model.max_concurrency, model.max_batch_count, model.max_chunk_count or "
    "server.prefix_cache_mb in the server's config, or set model.quantization.",
}


class OutOfMemoryError(RWKVError):
    pass


def lack_of_memory(error: BaseException, work: str) -> RWKVError | None:
    """The error to report in place of this one, if this one says that memory ran out."""
    # XLA has no class for it, and the status is INTERNAL where the failed step was queued.
    on_device = isinstance(error, RuntimeError | ValueError) and any(
        sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
    )
    if isinstance(error, RWKVError) or not (on_device or isinstance(error, MemoryError)):
        return None
    kind = TrainingError if work == "training" else OutOfMemoryError
    message = f"The {'device' if on_device else 'host'} ran out of memory while {work}. {_ADVICE[work]}"
    said = str(error).partition("\n")[0]
    return kind(f"{message} ({said:.200})" if said else message)


@contextlib.contextmanager
def explaining_memory(work: str) -> Iterator[None]:
    """A context, or a decorator. `work` is a key of the advice above."""
    try:
        yield
    except Exception as error:
        if explained := lack_of_memory(error, work):
            raise explained from error
        raise
