"""Pieces that RWKV architectures share."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.ops.segments import Segments, set_slots
from rwkv_jax.ops.span import Span

T = TypeVar("T")

NORM_EPSILON = 1e-5
GROUP_EPSILON = 64e-5  # For the norm of each head, from RWKV-5 on.


class Norm(struct.PyTreeNode):
    """Layer normalisation, computed in float32."""

    weight: Float[Array, " D"]
    bias: Float[Array, " D"]

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return stored((standardize(x, NORM_EPSILON) * self.weight + self.bias).astype(x.dtype))


def stored(x: T) -> T:
    """`x`, computed here and once. On a GPU, XLA would fuse it with its neighbours at great cost."""
    return lax.optimization_barrier(x)


@jax.custom_jvp
def gradient_apart(x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
    """`x`, whose gradient a GPU computes by itself. XLA merges across `stored`, unless the shapes differ."""
    return x


gradient_apart.defjvps(lambda dx, *_: stored(jnp.pad(dx, [(0, 0), (0, 1), (0, 0)]))[:, :-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def standardize(x: Float[Array, "... D"], epsilon: float) -> Float[Array, "... D"]:
    """Zero mean and unit variance along the last axis, in float32."""
    mean, scale = _moments(x.astype(jnp.float32), epsilon)
    return (x - mean) * scale


@standardize.defjvp
def _derivative_from_moments(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    # With the moments stored, the backward pass writes no float32 array of the input's size.
    x, dx = primals[0].astype(jnp.float32), tangents[0].astype(jnp.float32)
    mean, scale = stored(_moments(x, epsilon))
    unit = (x - mean) * scale
    return unit, scale * (dx - dx.mean(-1, keepdims=True) - unit * (dx * unit).mean(-1, keepdims=True))


def _moments(x: Float[Array, "... D"], epsilon: float) -> tuple[Array, Array]:
    mean = x.mean(-1, keepdims=True)
    return mean, lax.rsqrt(jnp.square(x - mean).mean(-1, keepdims=True) + epsilon)


def token_shift(
    x: Float[Array, "B T D"], last: Float[Array, "B D"], span: Span | Segments
) -> tuple[Float[Array, "B T D"], Float[Array, "B D"]]:
    """Each token's predecessor in its document, and the token to carry into the next call."""
    # A pad fuses into whatever reads it, where a concatenation would be copied.
    previous = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (1, -1, 0), (0, 0, 0)])
    if isinstance(span, Segments):
        offsets, counts, _, targets = span.table
        sources = span.slots[:1]
        previous = jnp.where(sources[..., None] >= 0, last[jnp.maximum(sources, 0)].astype(x.dtype), previous)
        return previous, set_slots(last, targets, x[0, offsets + counts - 1])
    previous = jnp.where(jnp.arange(x.shape[1])[:, None] == 0, last[:, None].astype(x.dtype), previous)
    if span.starts is not None:
        previous = jnp.where(span.starts[..., None], 0, previous)
    if (lengths := span.lengths) is None:
        return previous, x[:, -1].astype(jnp.float32)
    newest = jnp.take_along_axis(x, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)[:, 0]
    return previous, jnp.where(lengths[:, None] > 0, newest.astype(jnp.float32), last)


@jax.custom_jvp
def blend(x: Float[Array, "... D"], other: Float[Array, "... D"], share: Array) -> Float[Array, "... D"]:
    """Move `x` toward `other`, rounding once."""
    wide = x.astype(jnp.float32)
    return (wide + (other - wide) * share).astype(x.dtype)


@blend.defjvp
def _blend_derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, other, share), (dx, d_other, d_share) = primals, tangents
    by_share = ((other.astype(jnp.float32) - x) * d_share).astype(x.dtype)
    # A weight's gradient is a sum over tokens. Fused with the inputs' gradients, it is eight times slower.
    by_share = stored(by_share) if share.ndim == 1 else by_share
    return blend(x, other, share), blend.fun(dx, d_other, share) + by_share


def zeros(*shape: int) -> Array:
    return jnp.zeros(shape, jnp.float32)


def weight_of(*shape: int) -> Array:
    """A stand-in that has a weight's shape and no values."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)  # type: ignore[return-value]
