"""burn_dragon's benchmark of its "rwkv8" recurrence, with the same cases and the same report."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from rwkv_jax.errors import UsageError
from rwkv_jax.ops import rwkv8


class _Case(NamedTuple):
    batch: int
    heads: int
    time: int
    latent: int
    embd: int


# Calls to warm up, calls to time, and the cases.
_PROFILES = {
    "compact": (0, 1, [_Case(1, 1, 8, 16, 16)]),
    "full": (1, 2, [_Case(1, 8, 64, 64, 128), _Case(1, 8, 64, 128, 128)]),
}


def bench_rwkv8(profile: str) -> dict[str, Any]:
    if profile not in _PROFILES:
        raise UsageError(f"There is no profile {profile!r}; choose {' or '.join(_PROFILES)}.")
    warmup, repetitions, cases = _PROFILES[profile]
    random = np.random.default_rng(2026)
    return {
        "benchmark": "rwkv-jax rwkv8 forward+backward microbench",
        "profile": profile,
        "results": [_measure(case, warmup, repetitions, random) for case in cases],
    }


def _measure(case: _Case, warmup: int, repetitions: int, random: np.random.Generator) -> dict[str, Any]:
    b, h, t, k, e = case
    drawn = random.random((b, h, t, k)), random.random((b, 1, t, e)), random.uniform(0.75, 0.99, (1, h, k))
    inputs = jax.block_until_ready(jax.device_put([x.astype(np.float32) for x in drawn]))
    result: dict[str, Any] = {
        "case": {"name": f"b{b}_h{h}_t{t}_l{k}_e{e}", **case._asdict()},
        "warmup": warmup,
        "repetitions": repetitions,
    }
    for direction, run in (("forward", _forward), ("backward", _backward)):
        loop, whole = (
            _milliseconds(functools.partial(run, *inputs, mode), warmup, repetitions)
            for mode in ("rnn", "parallel")
        )
        result[f"host_loop_{direction}_ms"], result[f"tensorized_{direction}_ms"] = loop, whole
        result[f"{direction}_speedup_x"] = loop / whole
    outputs = (jax.tree.leaves(jax.device_get(_forward(*inputs, mode))) for mode in ("rnn", "parallel"))
    for name, one, other in zip(("context", "rho", "rho_norm"), *outputs, strict=True):
        result[f"{name}_max_abs"] = float(np.abs(one - other).max())
    return result


@functools.partial(jax.jit, static_argnums=3)
def _forward(query: Array, value: Array, decay: Array, mode: str) -> Any:
    return rwkv8(query, value, decay, mode=mode)


@functools.partial(jax.jit, static_argnums=3)
def _backward(query: Array, value: Array, decay: Array, mode: str) -> Any:
    return jax.value_and_grad(lambda x: _forward(*x, mode)[0].sum())((query, value, decay))


def _milliseconds(call: Callable[[], Any], warmup: int, repetitions: int) -> float:
    for _ in range(warmup):
        jax.block_until_ready(call())
    began = time.perf_counter()
    for _ in range(repetitions):
        jax.block_until_ready(call())
    return 1e3 * (time.perf_counter() - began) / repetitions
