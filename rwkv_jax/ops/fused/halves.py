"""A head's float32 state, rearranged so that the upper 16 bits of all its entries fill its first half.

No bit is lost. These work both inside a kernel and outside one.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def split(state: Float[Array, "... N N"]) -> Float[Array, "... N N"]:
    # Some NaNs would round to zero. The usual one does not.
    words = to_bits(jnp.where(jnp.isnan(state), jnp.nan, state))
    return to_float(jnp.concatenate(split_words(*jnp.split(words, 2, -2)), -2))


def joined(state: Float[Array, "... N N"]) -> Float[Array, "... N N"]:
    return to_float(jnp.concatenate(joined_words(*jnp.split(to_bits(state), 2, -2)), -2))


def split_words(top: Array, bottom: Array) -> tuple[Array, Array]:
    """The upper bits of both, rounded to the nearest, and then the lower bits of both.

    A NaN may round to zero here. It comes back when they are joined, and its token's result has shown it.
    """
    return upper(top + 0x8000) | (bottom + 0x8000) >> 16, top << 16 | bottom & 0xFFFF


def joined_words(first: Array, second: Array) -> tuple[Array, Array]:
    """Lower bits that were rounded up count as negative."""
    top, bottom = ((bits ^ 0x8000) - 0x8000 for bits in (second >> 16, second & 0xFFFF))
    return upper(first) + top, (first << 16) + bottom


def upper(words: Array) -> Array:
    return words >> 16 << 16


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def to_float(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float32)
