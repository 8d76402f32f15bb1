"""Generation through `lm.generate`, against what the device's memory allows."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rwkv_jax import devices
from rwkv_jax.bench.timing import machine, seconds_per_call
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.fusing import fusing_obstacle
from rwkv_jax.model.model import Model, path_name
from rwkv_jax.model.projections import is_projection
from rwkv_jax.model.quantizing import choose_kinds, quantize_matrix
from rwkv_jax.model.state import state_outline

_PROMPT, _ROUNDS = 16, 3


def quantized(model: Model, quantize: str | None) -> Model:
    """As `load_model` would have quantised it, but with no digests."""
    kinds = choose_kinds(quantize, model)
    nodes, structure = jax.tree.flatten_with_path(model, is_leaf=is_projection)

    def convert(path: Any, node: Any) -> Any:
        kind = kinds.get(f"{path_name(path)}.weight")
        return node if kind is None else quantize_matrix(kind, np.asarray(node.weight), "0" * 32)

    with ThreadPoolExecutor() as pool:
        return jax.device_put(structure.unflatten(pool.map(convert, *zip(*nodes, strict=True))))


def bench_decode(lm: LanguageModel, batch: int, tokens: int | None, top_p: float) -> dict[str, Any]:
    """The rate is that of whole calls, in which each row reads a prompt of its own and keeps its snapshot."""
    model, tokens = lm.model, tokens or (64 if devices.on_cpu() else 1024)
    prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=(batch, _PROMPT)).tolist()

    def seconds(count: int) -> float:
        began = time.perf_counter()
        outs = lm.generate(prompts, max_tokens=count, top_p=top_p, seed=0, end_ids=[], batch_size=batch)
        jax.block_until_ready(outs[-1].snapshot.logits)
        if any(len(out.tokens) != count for out in outs):
            raise RuntimeError("A sample ended early, so the model's results are not finite.")
        return time.perf_counter() - began

    first = seconds(2)
    around, whole = (min(seconds(count) for _ in range(_ROUNDS)) for count in (1, tokens))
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
