"""A head's float32 state, rearranged so that the upper 16 bits of all its entries fill its first half.

No bit of a number is lost. `split` and `joined` are for whole states, and the rest also work in a kernel.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32


@jax.jit  # Layers share one trace.
def split(state: Float[Array, "... N N"]) -> UInt32[Array, "... N N"]:
    # Some NaNs would round to zero. The usual one does not.
    words = to_bits(jnp.where(jnp.isnan(state), jnp.nan, state.astype(jnp.float32)))
    return _by_halves(split_words, words)


@jax.jit
def joined(words: UInt32[Array, "... N N"]) -> Float[Array, "... N N"]:
    return to_float(_by_halves(joined_words, words))


def _by_halves(change: Callable[[Array, Array], tuple[Array, Array]], words: Array) -> Array:
    """XLA fuses a choice between the halves better than it does a concatenation."""
    pairs = words.reshape(*words.shape[:-2], 2, -1)
    changed = jnp.where(jnp.arange(2)[:, None] == 0, *change(pairs[..., :1, :], pairs[..., 1:, :]))
    return changed.reshape(words.shape)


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
