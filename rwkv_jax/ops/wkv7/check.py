"""Trying a kernel against the scan before a device first uses it."""

import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax.ops import wkv6
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import modes, wkv7
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts

DOCUMENT_TOKENS = 256
# Several times what rounding gives on typical inputs, and far below what any mistake does.
TOLERANCES = {"bfloat16": 0.02, "float32": 1e-4}

_passed: set[tuple[modes.KernelUse, bool]] = set()


def check_kernel(mode: str, dtype: DTypeLike, heads: modes.Heads, *, backward: bool = False) -> None:
    """If `mode` would use a kernel on this device, try it, once. `backward` tries its gradients too.

    A kernel that fails is not used again: "auto" warns and takes XLA, and a mode that names it raises.
    """
    if (chosen := modes.choose_mode(mode, dtype, heads, 4096)) not in modes.KERNEL_MODES:
        return
    use = modes.kernel_use(dtype, heads, chosen)
    if _passed & {(use, True), (use, backward)}:
        return
    run = _wkv6_outcomes if isinstance(heads, modes.Wkv6Heads) else outcomes
    if (fault := _fault(run, chosen, jnp.dtype(dtype), backward)) is None:
        _passed.add((use, backward))
        return
    modes.faults[use] = f"the kernel failed its check on {use[0].device_kind}: {fault}"
    modes.choose_mode(mode, dtype, heads, 4096)  # It now refuses the kernel by name.
    warnings.warn(f"Using XLA, which is slower, because {modes.faults[use]}.", stacklevel=3)


def _fault(run: Callable[..., dict[str, Array]], mode: str, dtype: np.dtype, backward: bool) -> str | None:
    try:
        # The caller may be tracing, or under a mesh.
        with jax.core.eval_context(), jax.set_mesh(None):
            x, state, _ = typical_inputs(2, 150, 8, dtype)
            starts = np.isin(np.arange(300), [5, 40, 128, 220]).reshape(2, 150)
            got, exact = (run(x, state, starts, way, backward) for way in (mode, "rnn"))
            errors = {name: relative_error(got[name], exact[name]) for name in got}
    except Exception as error:  # A compiler may raise anything.
        return f"{type(error).__name__}: {str(error).strip():.300}"
    for name, off in errors.items():
        if not off <= TOLERANCES[dtype.name]:
            return f"its {name} differs from the scan's by {off}, and {TOLERANCES[dtype.name]} is allowed"
    return None


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def typical_inputs(batch: int, length: int, heads: int, dtype: DTypeLike) -> tuple[Inputs, Matrix, Starts]:
    """Inputs like a trained model's, a start state that is not empty, and documents of random lengths."""
    keys = jax.random.split(jax.random.key(0), 8)
    r, w, k, v, erase, rate = (jax.random.normal(key, (batch, length, heads, 64)) for key in keys[:6])
    erase /= jnp.linalg.norm(erase, axis=-1, keepdims=True)
    vectors = r, -math.exp(-0.5) * jax.nn.sigmoid(3 * w - 2), k, v, -erase, erase * jax.nn.sigmoid(rate)
    state = jax.random.normal(keys[6], (batch, heads, 64, 64), jnp.float32)
    starts = jax.random.bernoulli(keys[7], 1 / DOCUMENT_TOKENS, (batch, length))
    return Inputs(*(t.astype(dtype) for t in vectors)), state, starts


@functools.partial(jax.jit, static_argnames=("mode", "backward"))
def outcomes(x: Inputs, state: Matrix, starts: Starts, mode: str, backward: bool) -> dict[str, Array]:
    """The results by name, and with `backward` every gradient."""

    def forward(x: Inputs, state: Matrix) -> tuple[Array, Matrix]:
        return wkv7(x.r, x.log_w, x.k, x.v, x.a, x.b, state, starts=starts, mode=mode)

    if not backward:
        return dict(zip(("y", "state"), forward(x, state), strict=True))
    (y, last), pull = jax.vjp(forward, x, state)
    dx, d_state = pull((x.k, state))  # Any random arrays of these shapes will do.
    return {"y": y, "state": last, "d_state": d_state} | {f"d_{name}": t for name, t in dx._asdict().items()}


@functools.partial(jax.jit, static_argnames=("mode", "backward"))
def _wkv6_outcomes(x: Inputs, state: Matrix, starts: Starts, mode: str, backward: bool) -> dict[str, Array]:
    """Its gradients are XLA's, so there are none to try."""
    given = wkv6.Inputs(x.r, x.log_w.astype(jnp.float32), x.k, x.v, u=x.r[0, 0])
    return dict(zip(("y", "state"), wkv6.wkv6(given, state, Span(None, starts), mode), strict=True))


def relative_error(got: Array, wanted: Array) -> float:
    exact = np.asarray(wanted, np.float32)
    return float(f"{np.linalg.norm(np.asarray(got, np.float32) - exact) / np.linalg.norm(exact):.2g}")
