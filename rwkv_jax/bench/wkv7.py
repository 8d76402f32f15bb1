"""The recurrence alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rwkv_jax import devices
from rwkv_jax.bench.timing import machine, seconds_per_call
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.ops.wkv7.check import TOLERANCES, check_kernel, outcomes, relative_error, typical_inputs
from rwkv_jax.ops.wkv7.modes import choose_mode, kernel_obstacle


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
    if mode == "auto":  # Asked for by name, a kernel is measured however wrong it is.
        check_kernel(mode, compute, 64, backward=backward)
    mode = choose_mode(mode, compute, 64, length)
    x, state, starts = typical_inputs(batch, length, heads, compute)

    def milliseconds(mode: str) -> float:
        return round(1e3 * seconds_per_call(lambda: outcomes(x, state, starts, mode, backward)), 4)

    # The scan's gradient is slow and large, so it is given one sequence.
    rows = slice(1 if backward else None)
    wide = jax.tree.map(lambda t: t[rows].astype(jnp.float32), x)
    exact = outcomes(wide, state[rows], starts[rows], "rnn", backward)
    got = outcomes(x, state, starts, mode, backward)
    errors = {f"{name}_error": relative_error(got[name][rows], exact[name]) for name in got}
    return machine() | {
        "mode": mode,
        "no_kernel_because": kernel_obstacle(compute, 64),
        "dtype": compute.name,
        "shape": [batch, length, heads],
        "milliseconds": milliseconds(mode),
        **({"parallel_milliseconds": milliseconds("parallel")} if mode == "pallas" else {}),
        "correct": all(error <= TOLERANCES[compute.name] for error in errors.values()),
        **errors,
    }
