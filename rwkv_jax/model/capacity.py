"""A hybrid's cache holds only so many tokens."""

import math

import jax
import jax.numpy as jnp

from rwkv_jax.errors import SnapshotError, UsageError
from rwkv_jax.model.config import Config, cache_limit
from rwkv_jax.model.state import State
from rwkv_jax.ops.attention import Cache


class CacheOverflowError(UsageError):
    """A text outgrew the cache while it was generated."""


def check_room(config: Config, state: State | None, tokens: int) -> float:
    """Refuse to read `tokens` more after `state`, a batch of one, if its cache cannot hold them.

    Returns the number that it could hold after those.
    """
    if (limit := cache_limit(config)) is None:
        return math.inf
    caches = [] if state is None else list(state.caches.values())
    if (needed := tokens + sum(int(jax.device_get(cache.position)[0]) for cache in caches[:1])) > limit:
        raise UsageError(_overflow(f"That makes {needed:,} tokens", limit))
    return limit - needed


def outgrown(config: Config) -> CacheOverflowError:
    return CacheOverflowError(
        _overflow("The text has outgrown the key/value cache", cache_limit(config) or 0)
    )


def _overflow(found: str, limit: int) -> str:
    return (
        f"{found}, and this model's cache holds {limit:,}. Load it with a larger cache_size (--cache-size), "
        'or with cache_overflow="halve" to forget the older half whenever it is full.'
    )


def fit_caches(config: Config, state: State) -> State:
    """`state`, with caches of this model's capacity."""
    size = config.hybrid.cache_size if config.hybrid else None
    if size is None or all(cache.capacity == size for cache in state.caches.values()):
        return state

    def resized(cache: Cache) -> Cache:
        if (position := int(cache.position.max())) > min(size, cache.capacity):
            raise SnapshotError(
                f"The state has read {position:,} tokens into a cache of {cache.capacity:,}, and this "
                f"model's holds {size:,}. Load the model with cache_size={cache.capacity}."
            )
        widths = [(0, 0), (0, max(size - cache.capacity, 0)), (0, 0), (0, 0)]
        return cache.replace(
            keys=jnp.pad(cache.keys[:, :size], widths), values=jnp.pad(cache.values[:, :size], widths)
        )

    return State(tuple(resized(layer) if isinstance(layer, Cache) else layer for layer in state.layers))
