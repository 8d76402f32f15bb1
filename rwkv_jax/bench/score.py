"""The scorer: its step on the device, and whole jobs."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rwkv_jax import devices
from rwkv_jax.bench.timing import fastest, machine, seconds_per_call
from rwkv_jax.engine.shapes import Shape, data_ways, step_shape
from rwkv_jax.engine.step import score_step
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.fusing import fusing_obstacle
from rwkv_jax.model.model import count_weights
from rwkv_jax.model.state import init_state
from rwkv_jax.ops.wkv7.check import DOCUMENT_TOKENS


def bench_score(
    lm: LanguageModel,
    lanes: int | None,
    length: int | None,
    inputs: Sequence[str],
    document: int | None = None,
) -> dict[str, Any]:
    if (spread := lm._reader.for_batches.model) is not lm.model:  # Time the model that scoring uses.
        lm = LanguageModel(spread, lm.tokenizer, mode=lm.mode)
    model, shape = lm.model, step_shape(lm.model, lanes, length)
    figures = machine() | {"mode": lm.mode, "dtype": model.dtype.name, "parameters": count_weights(model)}
    first, seconds = _time_step(lm, shape)
    rate = shape.tokens / seconds
    figures |= {
        "not_fused_because": fusing_obstacle(model),
        "shape": list(shape),
        "compile_seconds": round(first - seconds, 1),
        "tokens_per_second": round(rate),
    }
    if model.mesh is not None:
        figures["mesh"] = dict(model.mesh.shape)
    if inputs:
        # Jobs are timed after compiling, and their ends use this shape too.
        _time_step(lm, Shape(1, shape.tokens // data_ways(model)))
        figures["fingerprint"] = lm.fingerprint  # A loaded model has it already, so it is no part of a job.
        figures["jobs"] = [_time_job(lm, name, shape, rate) for name in inputs]
    if document:
        figures["document"] = _time_document(lm, document, rate)
    if memory := devices.default_device().memory_stats():
        weights = sum(weight.addressable_data(0).nbytes for weight in jax.tree.leaves(model))
        figures["device_gb_beyond_weights"] = round((memory["peak_bytes_in_use"] - weights) / 1e9, 2)
    return figures


def _time_step(lm: LanguageModel, shape: Shape) -> tuple[float, float]:
    """The seconds that the first step takes, and that a later one does."""
    random = np.random.default_rng(0)
    tokens, targets = random.integers(lm.model.config.vocab_size, size=(2, *shape), dtype=np.int32)
    starts, mode = random.random(shape) < 1 / DOCUMENT_TOKENS, lm.mode
    state = jax.block_until_ready(init_state(lm.model, shape.lanes))

    def step() -> Any:
        nonlocal state
        logprobs, _, state = score_step(lm.model, state, tokens, targets, starts, mode)
        return logprobs

    began = time.perf_counter()
    jax.block_until_ready(step())
    return time.perf_counter() - began, seconds_per_call(step)


def _time_job(lm: LanguageModel, name: str, shape: Shape, device_rate: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        out = Path(folder, "scores.parquet")
        summary = lm.score_files(name, out, batch_size=shape.lanes, step_tokens=shape.length)
        seconds = time.perf_counter() - began
    return {"input": name, "rows": summary.rows, **_rates(summary.n_tokens, seconds, device_rate)}


def _time_document(lm: LanguageModel, tokens: int, device_rate: float) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(lm.model.config.vocab_size, size=(1, tokens))
    return _rates(tokens, fastest(lambda: lm.score(ids), 1), device_rate)


def _rates(tokens: int, seconds: float, device_rate: float) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "seconds": round(seconds, 1),
        "tokens_per_second": round(tokens / seconds),
        "share_of_device_rate": round(tokens / seconds / device_rate, 3),
    }
