"""The WKV-7 kernels for TPUs, forward and backward."""

import functools

from jax.typing import DTypeLike

from rwkv_jax.ops.wkv7 import steps
from rwkv_jax.ops.wkv7.inputs import Inputs, Kept, Matrix, Starts, Vectors
from rwkv_jax.ops.wkv7.steps import Masks, Tile
from rwkv_jax.ops.wkv7.tpu_tiles import ALGEBRA, flatten, unflatten, walk_chunks


def wkv7_tpu(
    x: Inputs, state: Matrix, starts: Starts, *, keep: bool = False
) -> tuple[Vectors, Matrix, Kept | None]:
    """With `keep`, it also returns what the backward kernel needs."""
    dtype = x.r.dtype
    step = functools.partial(steps.keeping if keep else steps.forward, ALGEBRA, dtype)
    outputs = [dtype] * (3 if keep else 1)
    state, (y, *kept) = walk_chunks(step, state, starts, list(map(flatten, x)), outputs, name="wkv7")
    return unflatten(y, x.r.shape), state, Kept(*kept) if keep else None


wkv7_tpu_keeping = functools.partial(wkv7_tpu, keep=True)


def wkv7_tpu_backward(
    x: Inputs, kept: Kept, starts: Starts, dy: Vectors, d_state: Matrix
) -> tuple[Inputs, Matrix]:
    """The gradients of the inputs and of the start state."""
    step = functools.partial(_backward, x.r.dtype)
    inputs = [*kept, *map(flatten, (dy, *x))]
    d_state, gradients = walk_chunks(
        step, d_state, starts, inputs, [t.dtype for t in x], name="wkv7_backward", reverse=True
    )
    return Inputs(*(unflatten(t, x.r.shape) for t in gradients)), d_state


def _backward(
    dtype: DTypeLike, masks: Masks, ds: Tile, s: Tile, u: Tile, dy: Tile, *x: Tile
) -> tuple[Tile, ...]:
    ds, dz, dx, dv = steps.backward_chain(ALGEBRA, dtype, masks, ds, dy, *x)
    db, dk, *partial = steps.backward_keys(ALGEBRA, dtype, masks, dz, dx, s, u, dy, *x)
    dr, da, dw = steps.backward_queries(ALGEBRA, dtype, masks, *partial, dx, s, u, dy, *x)
    return ds, dr, dw, dk, dv, da, db
