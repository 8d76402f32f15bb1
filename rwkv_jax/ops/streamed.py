"""Products of a few tokens with a large matrix, in the forms that a CPU does at the speed of its memory."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from rwkv_jax.ops.matmul import einsum, is_plain_cpu

FEW_TOKENS = 64
_STRIPS, _LANES = 16, 16
_BFLOAT16_STREAMS = (0, 11, 2)  # An older compiler widens the whole matrix before it takes the strips.


def project(
    x: Float[Array, "... In"], weight: Float[Array, "Out In"], *, out: DTypeLike = jnp.float32
) -> Float[Array, "... Out"]:
    """Multiply in `x`'s dtype, on any device."""
    weight, tokens = weight.astype(x.dtype), math.prod(x.shape[:-1])
    if x.dtype == jnp.bfloat16 and can_stream(x, weight):
        return streamed_product(x, weight).astype(out)
    if x.dtype != jnp.float32 or not is_plain_cpu(x, weight) or not 0 < tokens <= FEW_TOKENS:
        return einsum("...i,oi->...o", x, weight, out=out)
    # A CPU repacks a product's right operand on every call, and only streams the left one.
    if tokens == 1:
        columns = einsum("oi,i->o", weight, x.ravel(), out=out)
    else:  # Without the barrier, XLA would swap the operands back to save the transpose.
        columns = lax.optimization_barrier(einsum("oi,ti->ot", weight, x.reshape(tokens, -1), out=out))
    return columns.T.reshape(*x.shape[:-1], len(weight))


def can_stream(x: Array, matrix: Array) -> bool:
    if matrix.dtype == jnp.bfloat16 and jax.__version_info__ < _BFLOAT16_STREAMS:
        return False
    return is_plain_cpu(x, matrix) and x.size == x.shape[-1] and x.size % _STRIPS == 0


@jax.custom_jvp
@jax.jit
def streamed_product(x: Float[Array, "... In"], matrix: Shaped[Array, "Out In"]) -> Float[Array, "... Out"]:
    """One token's product, in float32, with a matrix of a narrower type that is widened only in registers."""
    # Written out, a sum over strips of columns is one vectorised loop, which a reduction is not. Strips
    # a vector wide read the matrix in order. The barriers keep other work out of that loop, where it would
    # be done again for each row.
    run = _STRIPS * math.gcd(x.size // _STRIPS, _LANES)
    pieces = jnp.split(lax.optimization_barrier(x.astype(jnp.float32).reshape(-1, run)), _STRIPS, axis=1)
    strips = zip(jnp.split(matrix.reshape(len(matrix), -1, run), _STRIPS, axis=2), pieces, strict=True)
    sums = functools.reduce(jnp.add, (strip.astype(jnp.float32) * piece for strip, piece in strips))
    # A product adds up what is left sooner than a reduction, which waits for other threads.
    sums, ones = lax.optimization_barrier((sums, jnp.ones(x.size // _STRIPS, jnp.float32)))
    return einsum("oi,i->o", sums.reshape(len(matrix), -1), ones).reshape(*x.shape[:-1], len(matrix))


@functools.partial(streamed_product.defjvp, symbolic_zeros=True)
def _derivative_by_products(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    # Under `vmap`, the sum's own gradient would hold a widened matrix for each row.
    (x, matrix), (dx, d_matrix) = primals, tangents
    pairs = [pair for pair in ((dx, matrix), (x, d_matrix)) if SymbolicZero not in map(type, pair)]
    changes = (einsum("...i,oi->...o", left.astype(jnp.float32), right) for left, right in pairs)
    return streamed_product(x, matrix), functools.reduce(jnp.add, changes)
