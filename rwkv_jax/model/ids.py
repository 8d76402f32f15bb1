"""Token ids are checked on the host: a device would clamp or wrap a bad one without a word."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from rwkv_jax.errors import UsageError
from rwkv_jax.ops.span import is_traced


def check_ids(ids: np.ndarray, vocab_size: int) -> Int[np.ndarray, "..."]:
    """`ids` as int32. Whole floats pass, since tables often turn integers into them."""
    if ids.dtype == object and all(type(i) in (int, float) for i in ids.flat):
        ids = np.clip(ids, -(2**62), 2**62).astype(float)  # Integers too large for NumPy.
    if ids.dtype.kind not in "iuf":
        found = next((i for i in ids.ravel().tolist() if type(i) not in (int, float)), ids.dtype)
        raise UsageError(f"Token ids must be integers; found {found!r:.40}.")
    if ids.dtype == np.int64 and ids.view(np.uint64).max(initial=0) < vocab_size:  # Most texts, in one look.
        return ids.astype(np.int32)
    good = (ids >= 0) & (ids < vocab_size)
    if ids.dtype.kind == "f":
        good &= ids == np.floor(ids)
    if not good.all():
        raise UsageError(
            f"Found the token id {ids[~good][0]}; "
            f"this model's ids are whole numbers from 0 to {vocab_size - 1}."
        )
    return ids.astype(np.int32)


def device_ids(ids: Any, vocab_size: int, valid: Bool[Array, "..."] | None = None) -> Int[Array, "..."]:
    """Check `ids` outside the padding. Traced ones cannot be checked, so a bad one is made to give NaN."""
    if not is_traced((ids, valid)):
        host = np.asarray(ids)
        if valid is not None and host.dtype.kind in "iuf":
            host = np.where(valid, host, 0)
        check_ids(host, vocab_size)
    elif not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UsageError(f"Token ids must be integers; found {ids.dtype}.")
    return jnp.asarray(ids if valid is None else jnp.where(valid, ids, 0), jnp.int32)


def lookup(table: Array, ids: Int[Array, "..."]) -> Array:
    """Rows of `table`, and NaN for an id that it lacks."""
    return table.at[ids].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
