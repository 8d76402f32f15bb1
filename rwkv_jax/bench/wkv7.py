"""The recurrence alone."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.bench.timing import machine, seconds_per_call
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.ops.wkv7 import wkv7
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts
from rwkv_jax.ops.wkv7.modes import choose_mode

DOCUMENT_TOKENS = 256


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def typical_inputs(batch: int, length: int, heads: int, dtype: DTypeLike) -> tuple[Inputs, Matrix, Starts]:
    """Inputs like a trained model's, a start state that is not empty, and documents of random lengths."""
    keys = jax.random.split(jax.random.key(0), 8)
    r, w, k, v, erase, rate = (jax.random.normal(key, (batch, length, heads, 64)) for key in keys[:6])
    erase /= jnp.linalg.norm(erase, axis=-1, keepdims=True)
    vectors = r, -math.exp(-0.5) * jax.nn.sigmoid(3 * w - 2), k, v, -erase, erase * jax.nn.sigmoid(rate)
    state = jax.random.normal(keys[6], (batch, heads, 64, 64))
    starts = jax.random.bernoulli(keys[7], 1 / DOCUMENT_TOKENS, (batch, length))
    return Inputs(*(t.astype(dtype) for t in vectors)), state, starts


def bench_wkv7(
    batch: int | None,
    length: int | None,
    heads: int | None,
    *,
    dtype: DTypeLike | None = None,
    mode: str = "auto",
    backward: bool = False,
) -> dict[str, Any]:
    usual = (2, 512, 4) if devices.on_cpu() else (8, 4096, 32)
    batch, length, heads = batch or usual[0], length or usual[1], heads or usual[2]
    compute, _ = resolve_dtypes(dtype, None)
    mode = choose_mode(mode, compute, 64, length)
    x, state, starts = typical_inputs(batch, length, heads, compute)
    run, scan = (jax.jit(functools.partial(_call, mode=name, backward=backward)) for name in (mode, "rnn"))
    # The scan's gradient keeps a state for every token, so it is given one sequence.
    rows = slice(1 if backward else None)
    exact = scan(jax.tree.map(lambda t: t[rows].astype(jnp.float32), x), state[rows], starts[rows])
    got = run(x, state, starts)
    return machine() | {
        "mode": mode,
        "dtype": compute.name,
        "shape": [batch, length, heads],
        "milliseconds": round(1e3 * seconds_per_call(lambda: run(x, state, starts)), 4),
        **{f"{name}_error": relative_error(got[name][rows], exact[name]) for name in got},
    }


def _call(x: Inputs, state: Matrix, starts: Starts, mode: str, backward: bool) -> dict[str, Array]:
    def forward(x: Inputs, state: Matrix) -> tuple[Array, Matrix]:
        return wkv7(x.r, x.log_w, x.k, x.v, x.a, x.b, state, starts=starts, mode=mode)

    if not backward:
        return dict(zip(("y", "state"), forward(x, state), strict=True))
    (y, last), pull = jax.vjp(forward, x, state)
    dx, d_state = pull((x.k, state))  # Any random arrays of these shapes will do.
    return {"y": y, "state": last, "d_state": d_state} | {f"d_{name}": t for name, t in dx._asdict().items()}


def relative_error(got: Array, wanted: Array) -> float:
    got, wanted = got.astype(jnp.float32).ravel(), wanted.astype(jnp.float32).ravel()
    return float(f"{jnp.linalg.norm(got - wanted) / jnp.linalg.norm(wanted):.2g}")
