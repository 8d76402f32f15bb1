"""What every WKV-7 implementation takes, and the chunk arithmetic that they share."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

CHUNK = 64

Tree = TypeVar("Tree")

Vectors = Float[Array, "B T H N"]
Matrix = Float[Array, "B H N N"]
Starts = Bool[Array, "B T"]


class Inputs(NamedTuple):
    """One dtype throughout, except that `log_w` may be wider."""

    r: Vectors
    log_w: Vectors
    k: Vectors
    v: Vectors
    a: Vectors
    b: Vectors


class Kept(NamedTuple):
    """What the forward kernel keeps for the backward one, padded as that kernel's inputs are."""

    states: Float[Array, "B T H*N"]  # Each chunk's incoming state, in the place of its tokens.
    u: Float[Array, "B T H*N"]


def like(x: Array, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    # Inside `shard_map`, a kernel's result must say which of the mesh's axes it varies over.
    return jax.ShapeDtypeStruct(x.shape, dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def skip_padding(x: Inputs, valid: Bool[Array, "B T"]) -> Inputs:
    # No decay, write or erase: the state passes through. `v` and `a` go too, since 0 * NaN is NaN.
    return Inputs(x.r, *(jnp.where(valid[:, :, None, None], t, 0) for t in x[1:]))


def pad_time(x: Tree, starts: Starts, multiple: int) -> tuple[Tree, Starts]:
    """Append tokens of zeros, which leave the state alone."""
    widths = [(0, 0), (0, -starts.shape[1] % multiple)]
    return jax.tree.map(lambda t: jnp.pad(t, [*widths, (0, 0), (0, 0)]), x), jnp.pad(starts, widths)


def document_begins(starts: Starts) -> Int[Array, "B chunks C"]:
    """Where in its chunk each token's document begins, or -1 if it began in an earlier chunk."""
    starts = starts.reshape(len(starts), -1, CHUNK)
    return lax.cummax(jnp.where(starts, jnp.arange(CHUNK, dtype=jnp.int32), -1), axis=2)


def document_ends(starts: Starts) -> Int[Array, "B chunks C"]:
    """Where in its chunk the document after each token's begins, or the chunk's length."""
    ahead = jnp.roll(starts.reshape(len(starts), -1, CHUNK), -1, axis=2)
    return lax.cummin(
        jnp.where(ahead, jnp.arange(1, CHUNK + 1, dtype=jnp.int32), CHUNK), axis=2, reverse=True
    )
