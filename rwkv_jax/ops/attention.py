"""Causal grouped-query attention with rotary positions, over a cache of fixed size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.ops.matmul import einsum
from rwkv_jax.ops.span import Span

_QUERIES_AT_ONCE = 256

Heads = Float[Array, "B T H N"]


class Cache(struct.PyTreeNode):
    """The key of position p, already rotated, is in slot p mod the capacity. Unused slots are zero."""

    keys: Float[Array, "B M H N"]
    values: Float[Array, "B M H N"]
    position: Int[Array, " B"]  # The tokens read since the document began.
    overflowed: Bool[Array, " B"]

    @property
    def capacity(self) -> int:
        return self.keys.shape[1]

    @property
    def length(self) -> Int[Array, " B"]:
        return _kept(self.position, self.capacity)

    def contents(self, row: int = 0) -> tuple[Float[Array, "L H N"], Float[Array, "L H N"]]:
        """One row's keys and values, oldest first. Their number varies, so this does not run under jit."""
        end = int(self.position[row])
        slots = np.arange(end - int(self.length[row]), end) % self.capacity
        return self.keys[row, slots], self.values[row, slots]


def empty_cache(batch: int, capacity: int, heads: int, size: int) -> Cache:
    keys, values = (jnp.zeros((batch, capacity, heads, size), jnp.float32) for _ in range(2))
    return Cache(keys, values, jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool))


def attend(
    q: Heads, k: Heads, v: Heads, cache: Cache, span: Span, theta: float, may_forget: bool
) -> tuple[Heads, Cache]:
    """A token that finds the cache full drops its older half, and unless `may_forget` sets the flag."""
    batch, length = q.shape[:2]
    valid = jnp.ones((batch, length), bool) if span.valid is None else span.valid
    index = jnp.arange(length)
    positions = cache.position[:, None] + index
    if span.starts is not None:
        begins = lax.cummax(jnp.where(span.starts, index, -1), axis=1)
        positions = jnp.where(begins < 0, positions, index - begins)
    if not may_forget:
        cache = cache.replace(overflowed=cache.overflowed | (valid & (positions >= cache.capacity)).any(1))
    k, v = (jnp.where(valid[..., None, None], t, 0) for t in (k, v))  # 0 * NaN is NaN.
    if span.starts is not None:
        k, v = _faults_in_keys(k, v)
        keys, values = _faults_in_keys(cache.keys, cache.values)
        cache = cache.replace(keys=keys, values=values)
    tokens = _rotate(q, positions, theta), _rotate(k, positions, theta), v, positions, valid
    step = functools.partial(_chunk, resets=span.starts is not None)
    if length <= _QUERIES_AT_ONCE:
        return step(cache, tokens)[::-1]

    def split(t: Array) -> Array:
        t = jnp.pad(t, [(0, 0), (0, -length % _QUERIES_AT_ONCE), *[(0, 0)] * (t.ndim - 2)])
        return t.reshape(batch, -1, _QUERIES_AT_ONCE, *t.shape[2:]).swapaxes(0, 1)

    cache, y = lax.scan(jax.checkpoint(step, prevent_cse=False), cache, jax.tree.map(split, tokens))
    return y.swapaxes(0, 1).reshape(batch, -1, *q.shape[2:])[:, :length], cache


def _faults_in_keys(k: Heads, v: Heads) -> tuple[Heads, Heads]:
    """Move what is not finite from a value to its key, which reaches only the queries that may see it."""
    sound = (jnp.isfinite(k) & jnp.isfinite(v)).all(-1, keepdims=True)
    return jnp.where(sound, k, jnp.nan), jnp.where(sound, v, 0)


def _chunk(cache: Cache, tokens: tuple[Array, ...], resets: bool) -> tuple[Cache, Heads]:
    q, k, v, positions, valid = tokens
    (batch, length, groups, size), capacity = k.shape, cache.capacity
    index, slots = jnp.arange(length), jnp.arange(capacity)

    # A query sees a key by its age alone: none is older than the query's document, or than the cache keeps.
    cached_ages = 1 + (cache.position[:, None] - 1 - slots) % capacity
    ages = (index[:, None] + cached_ages[:, None]), (index[:, None] - index)[None]
    reach = _kept(positions + 1, capacity)[..., None]
    grouped = q.reshape(batch, length, groups, -1, size)
    scores = [
        jnp.where(
            ((age >= 0) & (age < reach))[:, None, None], einsum("btgjn,bsgn->bgjts", grouped, keys), -np.inf
        )
        for age, keys in zip(ages, (cache.keys, k), strict=True)
    ]
    shares = jax.nn.softmax(jnp.concatenate(scores, -1) * size**-0.5).astype(q.dtype)
    y = einsum("bgjts,bsgn->btgjn", shares[..., :capacity], cache.values)
    y += einsum("bgjts,bsgn->btgjn", shares[..., capacity:], v)

    count, rows = valid.sum(1), jnp.arange(batch)
    position = jnp.where(count > 0, positions[rows, count - 1] + 1, cache.position)
    stays = valid & (count[:, None] - index <= jnp.minimum(position, capacity)[:, None])
    places = rows[:, None], jnp.where(stays, positions % capacity, capacity)

    def written(old: Array, new: Heads) -> Array:
        old = old.at[places].set(new.astype(old.dtype), mode="drop")
        return jnp.where((slots < position[:, None])[..., None, None], old, 0) if resets else old

    cache = cache.replace(keys=written(cache.keys, k), values=written(cache.values, v), position=position)
    return cache, y.reshape(q.shape).astype(q.dtype)


def _kept(count: Int[Array, "..."], capacity: int) -> Int[Array, "..."]:
    """How many of `count` tokens a cache holds, if it halves whenever a token finds it full."""
    half = capacity // 2
    return jnp.where(count <= capacity, count, half + 1 + (count - capacity - 1) % (capacity - half))


def _rotate(x: Heads, positions: Int[Array, "B T"], theta: float) -> Heads:
    """Turn each pair of channels (i, i + N/2)."""
    size = x.shape[-1]
    angles = positions[..., None, None] * (theta ** (-np.arange(0, size, 2) / size)).astype(np.float32)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)
