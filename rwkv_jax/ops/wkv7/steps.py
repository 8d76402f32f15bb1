"""One chunk of WKV-7, forward and backward, on the tiles of a TPU or of Triton.

docs/kernels.md derives the formulas.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.ops.wkv7.chunked import invert
from rwkv_jax.ops.wkv7.inputs import Inputs

F32 = jnp.float32

Tile = Float[Array, "64 columns"]
Mask = Bool[Array, "64 columns"]
Numbers = Int[Array, "64 columns"]


class Algebra(NamedTuple):
    """The operations whose form depends on the device, each applied to every head in a tile."""

    product: Callable[..., Tile]  # (x, y, dtype, *, transpose): x y or x y^T, of operands rounded to dtype.
    sums: Callable[[Tile, Tile], Tile]  # The same for an x of zeros and ones, with y not rounded.
    transposed: Callable[[Tile], Tile]
    indices: Callable[[], tuple[Numbers, Numbers]]  # Each entry's row and column.


class Masks(NamedTuple):
    lower: Mask  # The triangles, within each document.
    strict: Mask
    first: Mask  # The rows of the document that came from an earlier chunk.
    last: Mask  # The rows of the document that goes on to the next.
    unbroken: Mask  # Everywhere, if those two are one document.


def document_masks(tiles: Algebra, begin: Numbers, last_begin: Numbers) -> Masks:
    """From the `document_begins` of each row, and of the last."""
    row, column = tiles.indices()
    within = column >= begin
    return Masks(
        within & (column <= row), within & (column < row), begin < 0, row >= last_begin, last_begin < 0
    )


def only(mask: Mask, x: Tile) -> Tile:
    return lax.select(mask, x, jnp.zeros_like(x))


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that it is traced once for all tiles and shapes.
def forward(tiles: Algebra, dtype: DTypeLike, masks: Masks, s: Tile, *x: Tile) -> tuple[Tile, ...]:
    """The next state, Y, and what is kept."""
    dot, transposed = functools.partial(tiles.product, dtype=dtype), tiles.transposed
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, a, b), _, decay = _fold_decay(tiles, masks, Inputs(*x), dtype)
    ab, ak = (only(masks.strict, meet(a, key)) for key in (b, k))
    u = dot(invert(ab, dot, *tiles.indices()), only(masks.first, meet(a, s)) + dot(ak, v))

    rb, rk = (only(masks.lower, meet(r, key)) for key in (b, k))
    y = only(masks.first, meet(r, s)) + dot(rb, u) + dot(rk, v)
    after = only(masks.unbroken, s) + dot(transposed(u), only(masks.last, b))
    return (after + dot(transposed(v), only(masks.last, k))) * decay, y, s, u


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward(
    tiles: Algebra, dtype: DTypeLike, masks: Masks, ds: Tile, s: Tile, u: Tile, dy: Tile, *x: Tile
) -> tuple[Tile, ...]:
    """The gradient of the incoming state, and those of the inputs."""
    dot, transposed = functools.partial(tiles.product, dtype=dtype), tiles.transposed
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, a, b), factors, decay = _fold_decay(tiles, masks, Inputs(*x), dtype)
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

    # The first sum nearly cancels, so its terms are not rounded.
    lower, strict = (only(mask, jnp.ones_like(ds)) for mask in (masks.lower, masks.strict))
    dw = tiles.sums(transposed(lower), dr * r + da * a - db * b - dk * k) - da * a
    dw += tiles.sums(strict, db_state * b + dk_state * k) + only(masks.unbroken, _column_sums(dz * s))

    read = dot(transposed(dy), only(masks.first, r)) + dot(transposed(dx), only(masks.first, a))
    gradients = Inputs(dr, dw, dk + dk_state, dv, da, db + db_state)
    return only(masks.unbroken, dz) + read, *(
        t * factor for t, factor in zip(gradients, factors, strict=True)
    )


def _fold_decay(tiles: Algebra, masks: Masks, x: Inputs, dtype: DTypeLike) -> tuple[Inputs, Inputs, Tile]:
    """The vectors with the decay since their document's beginning folded in, the factors that did it, and
    the last document's whole decay. The vectors are rounded now, so that every later use sees the same ones.
    """
    one, log_w = jnp.ones(x.log_w.shape, F32), x.log_w.astype(F32)
    g = tiles.sums(only(masks.lower, one), x.log_w)
    undo = jnp.exp(-g)
    factors = Inputs(r=jnp.exp(g), log_w=one, k=undo, v=one, a=jnp.exp(g - log_w), b=undo)
    scaled = jax.tree.map(lambda t, factor: (t * factor).astype(dtype).astype(F32), x, factors)
    return scaled, factors, jnp.exp(_column_sums(only(masks.last, log_w)))


def _column_sums(x: Tile) -> Tile:
    return jnp.broadcast_to(x.sum(axis=0, keepdims=True), x.shape)
