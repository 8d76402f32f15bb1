"""Which positions of a batch are real, and where documents start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.errors import UsageError


class Span(NamedTuple):
    """None means "all valid" or "no starts", and spares the work of masking."""

    valid: Bool[Array, "B T"] | None
    starts: Bool[Array, "B T"] | None
    # A layer's matrices, if documents begin from those and not from nothing. Only the scan can do that.
    restart: Float[Array, "B H N N"] | None = None

    @property
    def lengths(self) -> Int[Array, " B"] | None:
        return None if self.valid is None else self.valid.sum(1)


def is_traced(x: Any) -> bool:
    """Whether `x` has no values yet, so that only its shape and dtype can be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def as_array(name: str, x: Any) -> Any:
    """`x` as an array, without JAX's silent narrowing of 64-bit values."""
    if isinstance(x, jax.Array):
        return x
    try:
        return np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)
    except ValueError as error:
        raise UsageError(
            f"`{name}` is not rectangular. Pad its rows to one length, and pass `lengths`."
        ) from error


def check_span(batch: int, length: int, lengths: ArrayLike | None, starts: ArrayLike | None) -> Span:
    valid = None if lengths is None else _valid(batch, length, as_array("lengths", lengths))
    if starts is None:
        return Span(valid, None)
    flags = as_array("starts", starts)
    if flags.shape != (batch, length) or flags.dtype != bool:
        raise UsageError(
            f"`starts` must be booleans of shape [B, T] = {(batch, length)}; "
            f"found {flags.dtype} of shape {flags.shape}."
        )
    return Span(valid, jnp.asarray(flags if valid is None else valid & flags))


def _valid(batch: int, length: int, lengths: Any) -> Bool[Array, "B T"]:
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise UsageError(
            f"`lengths` must be integers of shape [B] = {(batch,)}; "
            f"found {lengths.dtype} of shape {lengths.shape}."
        )
    if not is_traced(lengths):
        values = np.asarray(lengths)
        if (wrong := values[(values < 0) | (values > length)]).size:
            raise UsageError(f"`lengths` holds {wrong[0]}; each must be from 0 to T = {length}.")
    return jnp.arange(length) < jnp.asarray(lengths)[:, None]
