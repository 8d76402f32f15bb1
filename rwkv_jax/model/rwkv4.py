"""An RWKV-4 block, whose feed-forward network RWKV-5 shares."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from rwkv_jax.model.architectures import register_architecture
from rwkv_jax.model.block import Block, Stream, Vector
from rwkv_jax.model.config import Config
from rwkv_jax.model.hooks import Hooks, Tokens
from rwkv_jax.model.layers import Norm, blend, token_shift, weight_of, zeros
from rwkv_jax.model.projections import Dense, Projection
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv4 import EMPTY, Sums, wkv4

_MOST_FADE = 60  # It forgets all at once long before this, and past 88 the exponential overflows.


class Rwkv4State(struct.PyTreeNode):
    """The fields are in the order of the `rwkv` package's list."""

    att_shift: Float[Array, "B D"]
    numerator: Float[Array, "B D"]
    denominator: Float[Array, "B D"]
    exponent: Float[Array, "B D"]
    ffn_shift: Float[Array, "B D"]


class TimeMix(struct.PyTreeNode):
    keep_k: Vector  # The share of the token itself. From RWKV-6 on, the weight is that of the one before.
    keep_v: Vector
    keep_r: Vector
    fade: Vector
    log_boost: Vector
    receptance: Projection
    key: Projection
    value: Projection
    output: Projection

    points = ("r", "k", "v", "log_decay", "state", "y")

    def __call__(
        self, x: Stream, shared: None, state: Rwkv4State, span: Span, mode: str, hook: Hooks
    ) -> tuple[Stream, None, Rwkv4State]:
        previous, shift = token_shift(x, state.att_shift, span)
        r = hook("r", self.receptance(blend(previous, x, self.keep_r), jnp.float32))
        k = hook("k", self.key(blend(previous, x, self.keep_k), jnp.float32))
        v = hook("v", self.value(blend(previous, x, self.keep_v), jnp.float32))
        log_w = hook("log_decay", jnp.broadcast_to(log_decay(self.fade), k.shape))
        sums = Sums(state.numerator, state.denominator, state.exponent)
        y, sums = hook.recur(self._recurrence, (k, v, log_w), sums, span, mode)
        y = (jax.nn.sigmoid(r) * hook("y", y)).astype(x.dtype)
        return self.output(y), shared, state.replace(att_shift=shift, **sums._asdict())

    def _recurrence(self, tokens: Tokens, sums: Sums, span: Span, mode: str) -> tuple[Array, Sums]:
        k, v, log_w = tokens
        return wkv4(k, v, log_w, self.log_boost, sums, span, mode)

    def empty_state(self, batch: int) -> Rwkv4State:
        shape = batch, self.fade.shape[0]
        return Rwkv4State(zeros(*shape), zeros(*shape), zeros(*shape), zeros(*shape) + EMPTY, zeros(*shape))


class ChannelMix(struct.PyTreeNode):
    keep_k: Vector
    keep_r: Vector
    receptance: Projection
    key: Projection
    value: Projection

    def __call__(self, x: Stream, state: Any, span: Span) -> tuple[Stream, Any]:
        previous, shift = token_shift(x, state.ffn_shift, span)
        xk, xr = blend(previous, x, self.keep_k), blend(previous, x, self.keep_r)
        return gated_feed(self, xk, xr), state.replace(ffn_shift=shift)


def gated_feed(ffn: Any, xk: Stream, xr: Stream) -> Stream:
    gate = jax.nn.sigmoid(ffn.receptance(xr).astype(jnp.float32))
    return (gate * ffn.value(jnp.square(jax.nn.relu(ffn.key(xk))))).astype(xk.dtype)


def log_decay(fade: Array) -> Array:
    return -jnp.exp(jnp.minimum(fade.astype(jnp.float32), _MOST_FADE))


def block_outline(config: Config, index: int) -> Block:
    vector, square = weight_of(config.width), Dense(weight_of(config.width, config.width))
    att = TimeMix(vector, vector, vector, vector, vector, square, square, square, square)
    return Block(Norm(vector, vector), att, Norm(vector, vector), ChannelMix(*channel_mix_parts(config)))


def channel_mix_parts(config: Config) -> tuple[Any, ...]:
    width, wide = config.width, config.ffn_width
    matrices = (Dense(weight_of(*shape)) for shape in ((width, width), (wide, width), (width, wide)))
    return weight_of(width), weight_of(width), *matrices


register_architecture("rwkv4", block_outline, base="rwkv4")
