"""An RWKV-7 block. The single letters are the paper's."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.model.architectures import register_architecture
from rwkv_jax.model.block import Block, Stream, Vector
from rwkv_jax.model.config import Config
from rwkv_jax.model.hooks import Hooks, Tokens
from rwkv_jax.model.layers import (
    GROUP_EPSILON,
    Norm,
    blend,
    standardize,
    stored,
    token_shift,
    weight_of,
    zeros,
)
from rwkv_jax.model.projections import Dense, LowRank, Projection
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import wkv7


class BlockState(struct.PyTreeNode):
    """An RWKV-7 layer's state. The fields are in the order of the `rwkv` package's list."""

    att_shift: Float[Array, "B D"]
    wkv: Float[Array, "B H value key"]
    ffn_shift: Float[Array, "B D"]


class TimeMix(struct.PyTreeNode):
    """RWKV-7's mixer over time."""

    mix_r: Vector
    mix_w: Vector
    mix_k: Vector
    mix_v: Vector
    mix_a: Vector
    mix_g: Vector | None
    receptance: Projection
    key: Projection
    value: Projection
    output: Projection
    decay: LowRank
    rate: LowRank
    residual: LowRank | None  # The first layer has no earlier value to return to.
    gate: LowRank | None  # A hybrid may lack this and the norm.
    erase_scale: Vector
    write_rate: Vector
    bonus: Float[Array, "H N"]
    norm: Norm | None
    epsilon: float = struct.field(pytree_node=False, default=GROUP_EPSILON)

    def __call__(
        self, x: Stream, first_v: Stream | None, state: Any, span: Span, mode: str, hook: Hooks
    ) -> tuple[Stream, Stream, Any]:
        def heads(t: Array) -> Float[Array, "... H N"]:
            return t.reshape(*t.shape[:-1], *self.bonus.shape)

        previous, shift = token_shift(x, state.att_shift, span)
        shares = self.mix_r, self.mix_w, self.mix_k, self.mix_v, self.mix_a
        xr, xw, xk, xv, xa = (blend(x, previous, share) for share in shares)
        r, k, v = hook("r", self.receptance(xr)), hook("k", self.key(xk)).astype(jnp.float32), self.value(xv)
        log_w = hook("log_decay", -math.exp(-0.5) * jax.nn.sigmoid(self.decay(xw, jnp.tanh)))
        rate = hook("rate", jax.nn.sigmoid(self.rate(xa)))
        share = None if self.residual is None else hook("value_gate", jax.nn.sigmoid(self.residual(xv)))
        v = hook("v", v if share is None or first_v is None else blend(v, first_v, share))
        first_v = v if first_v is None else first_v

        erase = _unit(heads(k) * heads(self.erase_scale))
        if hook.reaches("erase"):
            erase = heads(hook("erase", erase.reshape(rate.shape)))
        k = k * (1 + (rate - 1) * self.write_rate)
        r, k, v, a, b = (
            t.astype(x.dtype) for t in (heads(r), heads(k), heads(v), -erase, erase * heads(rate))
        )
        r, k, v = stored((r, k, v))
        # A patched decay may leave the range that the chunked forms need.
        mode = "rnn" if hook.changes("log_decay") else mode
        y, s = hook.recur(_recurrence, (r, heads(log_w), k, v, a, b), state.wkv, span, mode)

        y = heads(hook("y", y.reshape(rate.shape)))
        if self.norm is not None:
            y = standardize(y, self.epsilon) * heads(self.norm.weight) + heads(self.norm.bias)
        y += (r.astype(jnp.float32) * k * self.bonus).sum(-1, keepdims=True) * v
        if self.gate is not None and self.mix_g is not None:
            y *= heads(hook("gate", self.gate(blend(x, previous, self.mix_g), jax.nn.sigmoid)))
        y = hook("heads", stored(y.astype(x.dtype)).reshape(rate.shape))
        return self.output(y), first_v, state.replace(att_shift=shift, wkv=s)

    @property
    def points(self) -> tuple[str, ...]:
        value_gate, gate = ["value_gate"] * bool(self.residual), ["gate"] * bool(self.gate)
        return "r", "k", "log_decay", "rate", *value_gate, "v", "erase", "state", "y", *gate, "heads"

    def empty_state(self, batch: int) -> Any:
        heads, size = self.bonus.shape
        return BlockState(
            zeros(batch, heads * size), zeros(batch, heads, size, size), zeros(batch, heads * size)
        )


class ChannelMix(struct.PyTreeNode):
    """RWKV-7's feed-forward network: each token, blended with the one before, through a squared ReLU."""

    mix: Vector
    key: Projection
    value: Projection

    def __call__(self, x: Stream, state: BlockState, span: Span) -> tuple[Stream, BlockState]:
        previous, shift = token_shift(x, state.ffn_shift, span)
        hidden = jnp.square(jax.nn.relu(self.key(blend(x, previous, self.mix))))
        return self.value(hidden), state.replace(ffn_shift=shift)


def _recurrence(tokens: Tokens, state: Array, span: Span, mode: str) -> tuple[Array, Array]:
    r, log_w, k, v, a, b = tokens
    return wkv7(r, log_w, k, v, a, b, state, lengths=span.lengths, starts=span.starts, mode=mode)


def _unit(u: Float[Array, "... N"]) -> Float[Array, "... N"]:
    # u / max(|u|, 1e-12), with the floor inside the root so that the gradient at 0 is finite.
    return u * stored(lax.rsqrt(jnp.maximum(jnp.square(u).sum(-1, keepdims=True), 1e-24)))


def block_outline(config: Config, index: int) -> Block:
    """A block whose weights have shapes and no values."""
    width, wide = config.width, config.ffn_width
    vector = weight_of(width)
    ffn = ChannelMix(vector, Dense(weight_of(wide, width)), Dense(weight_of(width, wide)))
    return Block(
        Norm(vector, vector), TimeMix(**time_mix_parts(config, index == 0)), Norm(vector, vector), ffn
    )


def time_mix_parts(config: Config, is_first: bool) -> dict[str, Any]:
    width = config.width
    vector, square = weight_of(width), Dense(weight_of(width, width))

    def low_rank(rank: int, bias: Vector | None = vector) -> LowRank:
        return LowRank(weight_of(width, rank), weight_of(rank, width), bias)

    return {
        **{f"mix_{letter}": vector for letter in "rwkvag"},
        **dict.fromkeys(("receptance", "key", "value", "output"), square),
        "decay": low_rank(config.decay_rank),
        "rate": low_rank(config.rate_rank),
        "residual": None if is_first else low_rank(config.value_rank),
        "gate": low_rank(config.gate_rank, bias=None),
        "erase_scale": vector,
        "write_rate": vector,
        "bonus": weight_of(config.heads, config.head_size),
        "norm": Norm(vector, vector),
    }


register_architecture("rwkv7", block_outline, base="rwkv7")
