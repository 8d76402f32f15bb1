"""Generation through `lm.generate`, against what the device's memory allows."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rwkv_jax import devices
from rwkv_jax.bench.timing import fastest, machine, seconds_per_call
from rwkv_jax.errors import UsageError
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.fusing import fusing_obstacle
from rwkv_jax.model.state import state_outline

_PROMPT, _ROUNDS = 16, 2


def bench_decode(lm: LanguageModel, batch: int, tokens: int | None, top_p: float) -> dict[str, Any]:
    """The rate is that of whole calls, in which each row reads a prompt of its own and keeps its snapshot."""
    model, tokens = lm.model, tokens or (64 if devices.on_cpu() else 1024)
    prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=(batch, _PROMPT)).tolist()

    def generate(count: int) -> None:
        outs = lm.generate(prompts, max_tokens=count, top_p=top_p, seed=0, end_ids=[], batch_size=batch)
        jax.block_until_ready(outs[-1].snapshot.logits)
        if any(len(out.tokens) != count for out in outs):
            raise UsageError("A sample ended early, so the model's results are not finite.")

    began = time.perf_counter()
    generate(1)
    first = time.perf_counter() - began
    around, whole = (fastest(functools.partial(generate, count), _ROUNDS) for count in (1, tokens))
    # A step reads every weight but the embedding's, and reads and writes every row's state.
    moved = _bytes(model) - _bytes(model.embedding) + 2 * _bytes(state_outline(model, batch))
    rate, bandwidth = batch * tokens / whole, _bandwidth()
    limit = batch * bandwidth / moved
    return machine() | {
        "dtype": model.dtype.name,
        "not_fused_because": fusing_obstacle(model),
        "batch": batch,
        "tokens": tokens,
        "compile_seconds": round(first - around, 1),
        "seconds_for_one_token": round(around, 3),
        "tokens_per_second": round(rate, 1),
        "memory_gb_per_second": round(bandwidth / 1e9),
        "memory_limit": round(limit, 1),
        "share_of_limit": round(rate / limit, 3),
    }


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _bandwidth() -> float:
    """Bytes read and written in a second, by a pass over an array that no cache holds."""
    step, x = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**28, jnp.float32)

    def call() -> jax.Array:
        nonlocal x
        return (x := step(x))

    return 2 * x.nbytes / seconds_per_call(call)
