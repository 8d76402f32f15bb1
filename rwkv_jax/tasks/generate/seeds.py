"""Each sample's own random stream."""

import hashlib
import numbers
import secrets
from typing import Any

import jax
import numpy as np

from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import is_iterable
from rwkv_jax.snapshots.snapshot import SamplerState

# What a seed is made of, and the row index that is folded into it.
Seed = tuple[int, ...]


def row_seeds(seed: Any, count: int) -> list[Seed | None]:
    """A row with a seed of its own draws what it would draw alone with that seed."""
    if isinstance(seed, str | bytes) or not is_iterable(seed) or _is_raw_key(seed):
        words = _words(seed)
        return [words and (*words, row) for row in range(count)]
    if len(seeds := list(seed)) != count:
        raise UsageError(f"`seed` has {len(seeds)} values for {count} prompts; give one, or one a prompt.")
    return [words and (*words, 0) for words in map(_words, seeds)]


def sampler_state(seed: Seed | None, sample: int, earlier: SamplerState | None) -> SamplerState:
    """A new stream; or, with no seed, the rest of an earlier one, from which further samples branch off."""
    if seed is None and earlier is not None:
        return earlier._replace(key=_fold(*earlier.key, earlier.step, sample)) if sample else earlier
    key = _fold(*(seed or (secrets.randbits(64),)), sample)
    return SamplerState(key, 0, np.zeros(0, np.int32), np.zeros(0, np.float32))


def _fold(*parts: int) -> tuple[int, int]:
    digest = hashlib.blake2b(" ".join(map(hex, parts)).encode(), digest_size=8).digest()
    return divmod(int.from_bytes(digest, "big"), 2**32)


def _is_raw_key(seed: Any) -> bool:
    """Whether it is what `jax.random.PRNGKey` gives."""
    return isinstance(seed, jax.Array) and seed.dtype == np.uint32 and seed.shape == (2,)


def _words(seed: Any) -> Seed | None:
    if seed is None:
        return None
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return tuple(jax.random.key_data(seed).ravel().tolist())
    if _is_raw_key(seed):
        return tuple(seed.tolist())
    value = seed.item() if getattr(seed, "ndim", None) == 0 else seed
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise UsageError(f"`seed` is {seed!r:.40}; give an integer, a JAX key, or one of those a prompt.")
    return divmod(int(value), 2**32)  # As `jax.random.key` splits it.
