"""Qwen2's block, whose mixer is either its own attention or RWKV-7's."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.model import rwkv7
from rwkv_jax.model.architectures import register_architecture
from rwkv_jax.model.block import Block, Stream, Vector
from rwkv_jax.model.config import Config, Hybrid
from rwkv_jax.model.hooks import Hooks
from rwkv_jax.model.layers import stored, weight_of
from rwkv_jax.model.projections import Dense, Projection
from rwkv_jax.ops.attention import Cache, attend, empty_cache
from rwkv_jax.ops.segments import Tokens, over_segments
from rwkv_jax.ops.span import Span


class MixerState(struct.PyTreeNode):
    """RWKV-7's state, less the shift that this feed-forward network does not have."""

    att_shift: Float[Array, "B D"]
    wkv: Float[Array, "B H value key"]


class RMSNorm(struct.PyTreeNode):
    weight: Vector
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        wide = x.astype(jnp.float32)
        scale = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return stored((wide * scale * self.weight).astype(x.dtype))


class TimeMix(rwkv7.TimeMix):
    def empty_state(self, batch: int) -> MixerState:
        state = super().empty_state(batch)
        return MixerState(state.att_shift, state.wkv)


class Attention(struct.PyTreeNode):
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    query_bias: Array | None
    key_bias: Array | None
    value_bias: Array | None
    settings: Hybrid = struct.field(pytree_node=False)

    points = ("q", "k", "v", "heads")

    def __call__(
        self, x: Stream, shared: Any, cache: Cache, span: Span, mode: str, hook: Hooks
    ) -> tuple[Stream, Any, Cache]:
        def heads(point: str, projection: Projection, bias: Array | None) -> Float[Array, "B T H N"]:
            t = projection(x) if bias is None else (projection(x, jnp.float32) + bias).astype(x.dtype)
            return hook(point, t).reshape(*x.shape[:2], -1, self.settings.head_size)

        q = heads("q", self.query, self.query_bias)
        k, v = heads("k", self.key, self.key_bias), heads("v", self.value, self.value_bias)
        y, cache = over_segments(self._attend, (q, k, v), cache, span)
        return self.output(hook("heads", y.reshape(*x.shape[:2], -1))), shared, cache

    def _attend(self, tokens: Tokens, cache: Cache, span: Span) -> tuple[Array, Cache]:
        q, k, v = tokens
        return attend(q, k, v, cache, span, self.settings.rope_theta, self.settings.overflow == "halve")

    def empty_state(self, batch: int, capacity: int | None = None) -> Cache:
        s = self.settings
        return empty_cache(batch, capacity or s.cache_size, s.key_heads, s.head_size)


class SwiGLU(struct.PyTreeNode):
    gate: Projection
    key: Projection
    value: Projection

    def __call__(self, x: Stream, state: Any, span: Span) -> tuple[Stream, Any]:
        hidden = jax.nn.silu(self.gate(x).astype(jnp.float32)) * self.key(x)
        return self.value(hidden.astype(x.dtype)), state


def block_outline(config: Config, index: int) -> Block:
    settings = config.hybrid
    assert settings is not None
    width, wide = config.width, config.ffn_width
    norm = RMSNorm(weight_of(width), settings.epsilon)
    ffn = SwiGLU(*(Dense(weight_of(*shape)) for shape in ((wide, width), (wide, width), (width, wide))))
    att = _attention(width, settings) if index in settings.attention else _time_mix(config, settings, index)
    return Block(norm, att, norm, ffn)


def _attention(width: int, settings: Hybrid) -> Attention:
    queries, keys = settings.query_heads * settings.head_size, settings.key_heads * settings.head_size
    q, k = Dense(weight_of(queries, width)), Dense(weight_of(keys, width))
    q_bias, k_bias = (weight_of(size) if settings.bias else None for size in (queries, keys))
    return Attention(q, k, k, Dense(weight_of(width, queries)), q_bias, k_bias, k_bias, settings)


def _time_mix(config: Config, settings: Hybrid, index: int) -> TimeMix:
    parts = rwkv7.time_mix_parts(config, all(earlier in settings.attention for earlier in range(index)))
    lacking = (*(() if settings.gate else ("gate", "mix_g")), *(() if settings.group_norm else ("norm",)))
    parts.update(dict.fromkeys(lacking))
    return TimeMix(**parts, epsilon=settings.group_epsilon)


register_architecture("hybrid", block_outline, base="hybrid")
