"""Scoring: whole calls on texts of one length, and whole jobs."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rwkv_jax import devices
from rwkv_jax.bench.timing import fastest, machine
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.fusing import fusing_obstacle
from rwkv_jax.model.model import count_weights

_TEXTS, _LENGTH, _ROUNDS = 8, 4096, 4


def bench_score(
    lm: LanguageModel,
    lanes: int | None,
    length: int | None,
    inputs: Sequence[str],
    document: int | None = None,
) -> dict[str, Any]:
    model, replicas, ways = lm.model, lm._reader.replicas, len(lm._reader.replicas.places())
    figures = machine() | {"mode": lm.mode, "dtype": model.dtype.name, "parameters": count_weights(model)}
    tuning = replicas.tuning.with_steps(lanes and -(-lanes // ways), length)
    shape = lanes or _TEXTS * ways, length or (tuning.sizes[-1] // 4 if devices.on_cpu() else _LENGTH)
    texts = np.random.default_rng(0).integers(model.config.vocab_size, size=(_ROUNDS * shape[0], shape[1]))
    began = time.perf_counter()
    lm.score(texts, batch_size=lanes, step_tokens=length)
    first = time.perf_counter() - began
    seconds = fastest(lambda: lm.score(texts, batch_size=lanes, step_tokens=length), 2)
    rate = texts.size / seconds
    figures |= {
        "not_fused_because": fusing_obstacle(model),
        "shape": list(shape),
        "compile_seconds": round(first - seconds, 1),
        "tokens_per_second": round(rate),
    }
    if model.mesh is not None or ways > 1:
        figures["mesh"] = {"data": ways, "model": devices.axis_size(model.mesh, devices.MODEL)}
    if inputs:
        figures["fingerprint"] = lm.fingerprint  # A loaded model has it already, so it is no part of a job.
        figures["jobs"] = [_time_job(lm, name, lanes, length, rate) for name in inputs]
    if document:
        figures["document"] = _time_document(lm, document, rate)
    if memory := devices.default_device().memory_stats():
        weights = sum(weight.addressable_data(0).nbytes for weight in jax.tree.leaves(model))
        figures["device_gb_beyond_weights"] = round((memory["peak_bytes_in_use"] - weights) / 1e9, 2)
    return figures


def _time_job(
    lm: LanguageModel, name: str, lanes: int | None, length: int | None, rate: float
) -> dict[str, Any]:
    def run() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return lm.score_files(name, Path(folder, "scores.parquet"), batch_size=lanes, step_tokens=length)

    summary = run()  # Its end may take steps that have not been compiled.
    began = time.perf_counter()
    run()
    return {
        "input": name,
        "rows": summary.rows,
        **_rates(summary.n_tokens, time.perf_counter() - began, rate),
    }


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
