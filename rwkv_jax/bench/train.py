"""A whole step of training, with AdamW."""

import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rwkv_jax import devices
from rwkv_jax.bench.models import SMALL
from rwkv_jax.bench.timing import machine, seconds_per_call
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.init import random_model
from rwkv_jax.model.lora import add_lora
from rwkv_jax.model.model import count_weights
from rwkv_jax.ops.wkv7.check import DOCUMENT_TOKENS
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import make_optimizer, schedule
from rwkv_jax.training.settings import LoraTable, OptimizerTable
from rwkv_jax.training.step import Stepper

_METHODS = "full", "lora", "state"
MEDIUM = Config(
    layers=24, width=1024, vocab_size=65536, decay_rank=64, rate_rank=64, value_rank=32, gate_rank=128
)


def bench_train(
    path: Path | None,
    batch: int | None,
    length: int | None,
    *,
    method: str = "full",
    remat: bool = True,
    dtype: DTypeLike | None = None,
    mode: str = "auto",
) -> dict[str, Any]:
    if method not in _METHODS:
        raise UsageError(f"There is no method {method!r}; choose from {', '.join(_METHODS)}.")
    config, *usual = (SMALL, 1, 128) if devices.on_cpu() else (MEDIUM, 8, 4096)
    shape = batch or usual[0], length or usual[1]
    model = random_model(Config.from_toml(path) if path else config, jax.random.key(0), dtype=dtype)
    if method == "full":
        model = jax.tree.map(lambda weight: weight.astype(jnp.float32), model)
    elif method == "lora":
        model = add_lora(model, jax.random.key(1), **LoraTable().model_dump())
    mode, table = resolve_mode(model, mode, length=shape[1]), OptimizerTable()
    optimizer = make_optimizer(table, schedule(table, 1e-5, 1000))
    stepper = Stepper(
        model, optimizer, method=method, mode=mode, remat=remat, logit_penalty=table.logit_penalty
    )
    figures = machine() | {"mode": mode, "dtype": model.dtype.name, "parameters": count_weights(model)}
    random = np.random.default_rng(0)
    tokens, targets = random.integers(model.config.vocab_size, size=(2, *shape), dtype=np.int32)
    rows = Batch(tokens, targets, random.random(shape) < 1 / DOCUMENT_TOKENS, np.ones(shape, bool))
    learning = stepper.begin(model)

    def step() -> Any:
        nonlocal learning
        learning, loss, _ = stepper.step(learning, rows)
        return loss, learning

    began = time.perf_counter()
    loss = float(jax.block_until_ready(step())[0])
    first, seconds = time.perf_counter() - began, seconds_per_call(step)
    figures |= {
        "method": method,
        "remat": remat,
        "shape": list(shape),
        "first_loss": round(loss, 3),
        "compile_seconds": round(first - seconds, 1),
        "milliseconds": round(1e3 * seconds, 1),
        "tokens_per_second": round(tokens.size / seconds),
    }
    if memory := devices.default_device().memory_stats():
        figures["device_gb"] = round(memory["peak_bytes_in_use"] / 1e9, 2)
    return figures
