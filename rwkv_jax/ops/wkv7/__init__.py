"""The RWKV-7 recurrence: one function over a scan, a chunked form, and kernels for GPUs and TPUs."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rwkv_jax.errors import UsageError
from rwkv_jax.ops.isolation import isolate_documents
from rwkv_jax.ops.span import check_span
from rwkv_jax.ops.wkv7.chunked import wkv7_chunked
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts, Vectors, skip_padding
from rwkv_jax.ops.wkv7.kernel import wkv7_kernel
from rwkv_jax.ops.wkv7.modes import choose_mode, interpreting, kernels_here
from rwkv_jax.ops.wkv7.scan import wkv7_scan


def wkv7(
    r: Vectors,
    log_w: Vectors,
    k: Vectors,
    v: Vectors,
    a: Vectors,
    b: Vectors,
    state: Matrix | None = None,
    *,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    mode: str = "auto",
) -> tuple[Vectors, Matrix]:
    """For each token and head: S <- S diag(exp(log_w)) + (S a) b^T + v k^T, then y = S r.

    Returns y, in the inputs' dtype, and the last state, [B, H, value, key] in float32.
    `lengths` and `starts` are as in `forward`. Modes other than "rnn" need -1 <= log_w <= 0.
    """
    x = _check_inputs(Inputs(*map(jnp.asarray, (r, log_w, k, v, a, b))))
    batch, length, heads, size = x.r.shape
    shape = (batch, heads, size, size)
    state = jnp.zeros(shape, jnp.float32) if state is None else jnp.asarray(state, jnp.float32)
    if state.shape != shape:
        raise UsageError(f"The state has shape {state.shape}; these inputs need [B, H, N, N] = {shape}.")
    span = check_span(batch, length, lengths, starts)
    if span.valid is not None:
        x = skip_padding(x, span.valid)

    chosen = choose_mode(mode, x.r.dtype, size, length, beside=x.r)
    dtype = jnp.result_type(r, k, v, a, b)
    if x.r.size == 0:
        return x.r.astype(dtype), state
    if chosen != "rnn":
        _check_decay(x.log_w, chosen)
    resets = jnp.zeros((batch, length), bool) if span.starts is None else span.starts
    kernels = kernels_here() if chosen == "pallas" else None
    y, after = _run(x, state, resets, chosen, kernels and kernels.name, mode == "auto" and not interpreting())
    if chosen != "rnn" and span.starts is not None:
        y, after = isolate_documents(wkv7_scan, (y, after), x, state, span.starts)
    return y.astype(dtype), after


@functools.partial(jax.jit, static_argnames=("mode", "kernels", "or_scan"))
def _run(
    x: Inputs, state: Matrix, starts: Starts, mode: str, kernels: str | None, or_scan: bool
) -> tuple[Vectors, Matrix]:
    if kernels:
        return wkv7_kernel(x, state, starts, kernels, or_scan)
    return (wkv7_scan if mode == "rnn" else wkv7_chunked)(x, state, starts)


def _check_inputs(x: Inputs) -> Inputs:
    if x.r.ndim != 4 or any(t.shape != x.r.shape for t in x):
        found = ", ".join(f"{name} {t.shape}" for name, t in x._asdict().items())
        raise UsageError(f"wkv7 needs six arrays of one shape [B, T, H, N]; found {found}.")
    if not all(jnp.issubdtype(t.dtype, jnp.floating) for t in x):
        raise UsageError(f"wkv7 needs floating-point arrays; found {', '.join(str(t.dtype) for t in x)}.")
    # Only bfloat16 has float32's range, which the chunked form needs.
    narrow = jnp.result_type(x.r, *x[2:]) == jnp.bfloat16
    return Inputs(*(t.astype(jnp.bfloat16 if narrow else jnp.float32) for t in x))._replace(log_w=x.log_w)


def _check_decay(log_w: Vectors, mode: str) -> None:
    if isinstance(log_w, jax.core.Tracer):
        return
    with jax.ensure_compile_time_eval():
        low, high = float(log_w.min()), float(log_w.max())
    if low < -1 or high > 0:
        raise UsageError(
            f"log_w runs from {low:.3g} to {high:.3g}, but mode {mode!r} needs -1 <= log_w <= 0. "
            'Use mode="rnn", and `starts` to empty the state.'
        )
