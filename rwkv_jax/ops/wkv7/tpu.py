"""The WKV-7 kernels for TPUs, forward and backward. docs/kernels.md derives the formulas."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rwkv_jax.ops.wkv7 import tpu_tiles as tiles
from rwkv_jax.ops.wkv7.chunked import invert
from rwkv_jax.ops.wkv7.inputs import Inputs, Kept, Matrix, Starts, Vectors
from rwkv_jax.ops.wkv7.tpu_tiles import Masks, Tile, flatten, only, transposed, unflatten


def wkv7_tpu(
    x: Inputs, state: Matrix, starts: Starts, *, keep: bool = False
) -> tuple[Vectors, Matrix, Kept | None]:
    """With `keep`, it also returns what the backward kernel needs."""
    dtype = x.r.dtype
    step, outputs = functools.partial(_forward, dtype), [dtype] * (3 if keep else 1)
    state, (y, *kept) = tiles.walk_chunks(step, state, starts, list(map(flatten, x)), outputs, name="wkv7")
    return unflatten(y, x.r.shape), state, Kept(*kept) if keep else None


def wkv7_tpu_backward(
    x: Inputs, kept: Kept, starts: Starts, dy: Vectors, d_state: Matrix
) -> tuple[Inputs, Matrix]:
    """The gradients of the inputs and of the start state."""
    step, inputs = functools.partial(_backward, x.r.dtype), [*kept, *map(flatten, (dy, *x))]
    d_state, gradients = tiles.walk_chunks(
        step, d_state, starts, inputs, [t.dtype for t in x], name="wkv7_backward", reverse=True
    )
    return Inputs(*(unflatten(t, x.r.shape) for t in gradients)), d_state


@functools.partial(jax.jit, static_argnums=0)  # So that it is traced once for all tiles and shapes.
def _forward(dtype: DTypeLike, masks: Masks, s: Tile, *x: Tile) -> tuple[Tile, ...]:
    """The next state, Y, and what is kept."""
    dot = functools.partial(tiles.product, dtype=dtype)
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, a, b), _, decay = tiles.fold_decay(masks, Inputs(*x), dtype)
    ab, ak = (only(masks.strict, meet(a, key)) for key in (b, k))
    rb, rk = (only(masks.lower, meet(r, key)) for key in (b, k))

    u = dot(invert(ab, dot, *tiles.indices()), only(masks.first, meet(a, s)) + dot(ak, v))
    y = only(masks.first, meet(r, s)) + dot(rb, u) + dot(rk, v)
    written = dot(transposed(u), only(masks.last, b)) + dot(transposed(v), only(masks.last, k))
    return (only(masks.unbroken, s) + written) * decay, y, s, u


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    dtype: DTypeLike, masks: Masks, ds: Tile, s: Tile, u: Tile, dy: Tile, *x: Tile
) -> tuple[Tile, ...]:
    """The gradient of the incoming state, and those of the inputs."""
    dot = functools.partial(tiles.product, dtype=dtype)
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, a, b), factors, decay = tiles.fold_decay(masks, Inputs(*x), dtype)
    ab, ak = (transposed(only(masks.strict, meet(a, key))) for key in (b, k))
    rb, rk = (transposed(only(masks.lower, meet(r, key))) for key in (b, k))

    dz = ds * decay
    dx = dot(invert(ab, dot, *tiles.indices()), dot(rb, dy) + only(masks.last, meet(b, dz)))
    dv = dot(rk, dy) + dot(ak, dx) + only(masks.last, meet(k, dz))
    d_rb, d_rk = (only(masks.lower, meet(dy, value)) for value in (u, v))
    d_ab, d_ak = (only(masks.strict, meet(dx, value)) for value in (u, v))
    dr = only(masks.first, dot(dy, s)) + dot(d_rb, b) + dot(d_rk, k)
    da = only(masks.first, dot(dx, s)) + dot(d_ab, b) + dot(d_ak, k)
    db = dot(transposed(d_rb), r) + dot(transposed(d_ab), a)
    dk = dot(transposed(d_rk), r) + dot(transposed(d_ak), a)
    db_state, dk_state = (only(masks.last, dot(value, dz)) for value in (u, v))

    # The first sum nearly cancels, so the sums down the rows are float32 products.
    lower, strict = (only(mask, jnp.ones_like(s)) for mask in (masks.lower, masks.strict))
    dw = tiles.product(transposed(lower), dr * r + da * a - db * b - dk * k) - da * a
    dw += tiles.product(strict, db_state * b + dk_state * k) + only(masks.unbroken, tiles.column_sums(dz * s))

    read = dot(transposed(dy), only(masks.first, r)) + dot(transposed(dx), only(masks.first, a))
    gradients = Inputs(dr, dw, dk + dk_state, dv, da, db + db_state)
    return only(masks.unbroken, dz) + read, *(
        t * factor for t, factor in zip(gradients, factors, strict=True)
    )
