"""Trying a kernel, or the chunked form, against the scan before a device first uses it."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax.ops import wkv4, wkv6
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import modes, wkv7
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts

DOCUMENT_TOKENS = 256
# Several times what rounding gives on typical inputs, and far below what any mistake does.
TOLERANCES = {"bfloat16": 0.02, "float32": 1e-4}

_passed: set[tuple[modes.KernelUse, bool]] = set()


def check_kernel(
    mode: str,
    dtype: DTypeLike,
    heads: modes.Heads,
    *,
    backward: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> None:
    """If `mode` would use a kernel on this device, try it, once.

    `backward` tries the gradients too, and then also those of "parallel", since compilers can get them wrong.
    What fails is not used again: "auto" warns and takes the next best, and a mode that names it raises.
    """
    chosen = modes.choose_mode(mode, dtype, heads, 4096)
    while chosen == "pallas" or (backward and chosen == "parallel"):
        use = modes.kernel_use(dtype, heads, chosen)
        if _passed & {(use, True), (use, backward)}:
            return
        if (fault := _fault(heads, chosen, jnp.dtype(dtype), backward, compiler_options)) is None:
            _passed.add((use, backward))
            return
        culprit = "the chunked form" if chosen == "parallel" else "the kernel"
        modes.faults[use] = f"{culprit} failed its check on {use[0].device_kind}: {fault}"
        chosen = modes.choose_mode(mode, dtype, heads, 4096)  # It now refuses this one by name.
        warnings.warn(f'Using XLA\'s "{chosen}", which is slower, because {modes.faults[use]}.', stacklevel=3)


def _fault(
    heads: modes.Heads, mode: str, dtype: np.dtype, backward: bool, options: dict[str, Any] | None
) -> str | None:
    is_wkv6 = isinstance(heads, modes.Wkv6Heads)
    run = _wkv4_outcomes if heads is None else _wkv6_outcomes if is_wkv6 else outcomes
    tried = jax.jit(run, static_argnums=(3, 4), compiler_options=options) if options else run
    try:
        # The caller may be tracing, or under a mesh.
        with jax.core.eval_context(), jax.set_mesh(None):
            x, state, _ = typical_inputs(2, 150, 8, dtype, modes.head_size(heads) or 64)
            starts = np.isin(np.arange(300), [5, 40, 128, 220]).reshape(2, 150)
            got, exact = tried(x, state, starts, mode, backward), run(x, state, starts, "rnn", backward)
            errors = {name: relative_error(got[name], exact[name]) for name in got}
    except Exception as error:  # A compiler may raise anything.
        return f"{type(error).__name__}: {str(error).strip():.300}"
    for name, off in errors.items():
        if not off <= TOLERANCES[dtype.name]:
            return f"its {name} differs from the scan's by {off}, and {TOLERANCES[dtype.name]} is allowed"
    return None


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def typical_inputs(
    batch: int, length: int, heads: int, dtype: DTypeLike, size: int = 64
) -> tuple[Inputs, Matrix, Starts]:
    """Inputs like a trained model's, a start state that is not empty, and documents of random lengths."""
    keys = jax.random.split(jax.random.key(0), 8)
    r, w, k, v, erase, rate = (jax.random.normal(key, (batch, length, heads, size)) for key in keys[:6])
    erase /= jnp.linalg.norm(erase, axis=-1, keepdims=True)
    vectors = r, -math.exp(-0.5) * jax.nn.sigmoid(3 * w - 2), k, v, -erase, erase * jax.nn.sigmoid(rate)
    state = jax.random.normal(keys[6], (batch, heads, size, size), jnp.float32)
    starts = jax.random.bernoulli(keys[7], 1 / DOCUMENT_TOKENS, (batch, length))
    return Inputs(*(t.astype(dtype) for t in vectors)), state, starts


@functools.partial(jax.jit, static_argnames=("mode", "backward"))
def outcomes(x: Inputs, state: Matrix, starts: Starts, mode: str, backward: bool) -> dict[str, Array]:
    """The results by name, and with `backward` every gradient."""

    def forward(state: Matrix, **x: Array) -> tuple[Array, Matrix]:
        return wkv7(**x, state=state, starts=starts, mode=mode)

    return _by_name(forward, x._asdict(), state, backward)


@functools.partial(jax.jit, static_argnames=("mode", "backward"))
def _wkv6_outcomes(x: Inputs, state: Matrix, starts: Starts, mode: str, backward: bool) -> dict[str, Array]:
    def forward(state: Matrix, **x: Array) -> tuple[Array, Matrix]:
        return wkv6.wkv6(wkv6.Inputs(**x), state, Span(None, starts), mode)

    given = wkv6.Inputs(x.r, x.log_w.astype(jnp.float32), x.k, x.v, u=x.r[0, 0])
    return _by_name(forward, given._asdict(), state, backward)


@functools.partial(jax.jit, static_argnames=("mode", "backward"))
def _wkv4_outcomes(x: Inputs, state: Matrix, starts: Starts, mode: str, backward: bool) -> dict[str, Array]:
    def forward(mean: Array, **x: Array) -> tuple[Array, Array]:
        sums = wkv4.Sums(mean, jnp.ones_like(mean), jnp.zeros_like(mean))
        y, last = wkv4.wkv4(**x, sums=sums, span=Span(None, starts), mode=mode)
        return y, last.numerator / last.denominator

    r, log_w, k, v = (t.reshape(*starts.shape, -1).astype(jnp.float32) for t in x[:4])
    return _by_name(forward, {"k": k, "v": v, "log_w": log_w, "bonus": r[0, 0]}, r[:, 1], backward)


def _by_name(
    forward: Callable[..., tuple[Array, Array]], x: dict[str, Array], state: Array, backward: bool
) -> dict[str, Array]:
    if not backward:
        return dict(zip(("y", "state"), forward(state, **x), strict=True))
    (y, last), pull = jax.vjp(lambda state, x: forward(state, **x), state, x)
    d_state, dx = pull((x["k"].astype(y.dtype), state))  # Any random arrays of these shapes will do.
    return {"y": y, "state": last, "d_state": d_state} | {f"d_{name}": t for name, t in dx.items()}


def relative_error(got: Array, wanted: Array) -> float:
    exact = np.asarray(wanted, np.float32)
    return float(f"{np.linalg.norm(np.asarray(got, np.float32) - exact) / np.linalg.norm(exact):.2g}")
