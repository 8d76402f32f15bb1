"""One chunk of WKV-7, forward and backward, on the tiles of a TPU.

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
    exp: Callable[[Tile], Tile]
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


def forward(tiles: Algebra, dtype: DTypeLike, masks: Masks, s: Tile, *x: Tile) -> tuple[Tile, ...]:
    """The next state, and Y."""
    return _forward(tiles, dtype, False, masks, s, *x)[:2]


def keeping(tiles: Algebra, dtype: DTypeLike, masks: Masks, s: Tile, *x: Tile) -> tuple[Tile, ...]:
    """The next state, Y, and what is kept for a gradient."""
    return _forward(tiles, dtype, True, masks, s, *x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # So that it is traced once for all tiles and shapes.
def _forward(
    tiles: Algebra, dtype: DTypeLike, refine: bool, masks: Masks, s: Tile, *x: Tile
) -> tuple[Tile, ...]:
    dot, transposed = functools.partial(tiles.product, dtype=dtype), tiles.transposed
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, _, b), factors, decay = _fold_decay(tiles, masks, given := Inputs(*x), dtype)
    terms = (masks.first, s), (k, masks.strict, v), (b, masks.strict)
    u = _solve(tiles, dtype, refine, given.a * factors.a, *terms)

    rb, rk = (only(masks.lower, meet(r, key)) for key in (b, k))
    y = only(masks.first, meet(r, s)) + dot(rb, u) + dot(rk, v)
    after = only(masks.unbroken, s) + dot(transposed(only(masks.last, u)), b)
    return (after + dot(transposed(only(masks.last, v)), k)) * decay, y, s, u


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward_chain(
    tiles: Algebra, dtype: DTypeLike, masks: Masks, ds: Tile, dy: Tile, *x: Tile
) -> tuple[Tile, ...]:
    """The part of the gradient that passes from chunk to chunk: the incoming state's, then dZ, X and dV."""
    dot, transposed = functools.partial(tiles.product, dtype=dtype), tiles.transposed
    meet = functools.partial(dot, transpose=True)
    (r, _, k, _, a, _), factors, decay = _fold_decay(tiles, masks, given := Inputs(*x), dtype)
    upper, above = (transposed(_ones(mask)) > 0 for mask in (masks.lower, masks.strict))

    dz = ds * decay
    dx = _solve(tiles, dtype, True, given.b * factors.b, (masks.last, dz), (r, upper, dy), (a, above))
    dv = only(masks.last, meet(k, dz)) + dot(only(upper, meet(k, r)), dy) + dot(only(above, meet(k, a)), dx)
    before = only(masks.unbroken, dz) + dot(transposed(only(masks.first, dy)), r)
    return before + dot(transposed(only(masks.first, dx)), a), dz, dx, dv


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward_keys(
    tiles: Algebra, dtype: DTypeLike, masks: Masks, dz: Tile, dx: Tile, s: Tile, u: Tile, dy: Tile, *x: Tile
) -> tuple[Tile, ...]:
    """The gradients of b and k, and for that of log_w, their terms without dZ and the sum of all with it."""
    dot, transposed = functools.partial(tiles.product, dtype=dtype), tiles.transposed
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, a, b), factors, _ = _fold_decay(tiles, masks, Inputs(*x), dtype)

    def of_key(key: Tile, value: Tile) -> tuple[Tile, Tile, Tile]:
        within = dot(transposed(only(masks.lower, meet(dy, value))), r)
        within += dot(transposed(only(masks.strict, meet(dx, value))), a)
        beyond = only(masks.last, dot(value, dz))
        return ((within + beyond) * factors.k).astype(key.dtype), within * key, beyond * key

    (db, b_within, b_beyond), (dk, k_within, k_beyond) = of_key(b, u), of_key(k, v)
    dw = tiles.sums(_ones(masks.strict), b_beyond + k_beyond)
    return db, dk, b_within + k_within, dw + only(masks.unbroken, _column_sums(dz.astype(F32) * s))


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward_queries(
    tiles: Algebra, dtype: DTypeLike, masks: Masks, terms: Tile, dw: Tile, *given: Tile
) -> tuple[Tile, ...]:
    """The gradients of r, a and log_w, from what `backward_keys` leaves, and its arguments after dZ."""
    dot, (dx, s, u, dy, *x) = functools.partial(tiles.product, dtype=dtype), given
    meet = functools.partial(dot, transpose=True)
    (r, _, k, v, a, b), factors, _ = _fold_decay(tiles, masks, Inputs(*x), dtype)
    dr, da = (
        only(masks.first, dot(d, s)) + dot(only(mask, meet(d, u)), b) + dot(only(mask, meet(d, v)), k)
        for d, mask in ((dy, masks.lower), (dx, masks.strict))
    )
    # This sum nearly cancels, so its terms are not rounded.
    dw += tiles.sums(tiles.transposed(_ones(masks.lower)), dr * r + da * a - terms) - da * a
    return dr * factors.r, da * factors.a, dw


def _solve(
    tiles: Algebra,
    dtype: DTypeLike,
    refine: bool,
    query: Tile,
    from_state: tuple[Mask, Tile],
    from_values: tuple[Tile, Mask, Tile],
    from_itself: tuple[Tile, Mask],
) -> Tile:
    """Solve X = rows * Q S^T + (mask * Q K^T) V + (mask * Q B^T) X, given (rows, S), (K, mask, V), (B, mask).

    The terms may nearly cancel. `refine` keeps 16 bits of Q, S and Q K^T, and corrects X by its residual.
    """
    dot, refine = functools.partial(tiles.product, dtype=dtype), refine and dtype != F32
    (rows, s), (keys, mask, values) = from_state, from_values

    def rounded(x: Tile) -> Tile:
        return x.astype(dtype).astype(F32)

    def wide_dot(x: Tile, y: Tile, transpose: bool = False) -> Tile:
        high = dot(x, y, transpose=transpose)
        return high + dot(x - rounded(x), y, transpose=transpose) if refine else high

    triangle = only(from_itself[1], wide_dot(query, from_itself[0], True))
    inverse = invert(triangle, dot, *tiles.indices())
    known = only(rows, wide_dot(query, s, True)) + wide_dot(only(mask, wide_dot(query, keys, True)), values)
    if not refine:
        return dot(inverse, known)
    known += only(rows, dot(query, s - rounded(s), transpose=True))
    rough = rounded(dot(inverse, known))
    return rough + dot(inverse, known + dot(triangle, rough) - rough)


def _fold_decay(tiles: Algebra, masks: Masks, x: Inputs, dtype: DTypeLike) -> tuple[Inputs, Inputs, Tile]:
    """The vectors with the decay since their document's beginning folded in, the factors that did it, and
    the last document's whole decay. The vectors are rounded now, so that every later use sees the same ones.
    """
    one, log_w = jnp.ones(x.log_w.shape, F32), x.log_w.astype(F32)
    g = tiles.sums(_ones(masks.lower), x.log_w)
    undo = tiles.exp(-g)
    factors = Inputs(r=tiles.exp(g), log_w=one, k=undo, v=one, a=tiles.exp(g - log_w), b=undo)
    scaled = jax.tree.map(lambda t, factor: (t * factor).astype(dtype).astype(t.dtype), x, factors)
    return scaled, factors, tiles.exp(_column_sums(only(masks.last, log_w)))


def _ones(mask: Mask) -> Tile:
    return only(mask, jnp.ones(mask.shape, F32))


def _column_sums(x: Tile) -> Tile:
    return jnp.broadcast_to(x.sum(axis=0, keepdims=True), x.shape)
