"""An RWKV-7 block. The single letters are the paper's."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.model.config import Config
from rwkv_jax.model.layers import Norm, blend, gradient_apart, standardize, stored, token_shift, weight_of
from rwkv_jax.model.projections import Dense, LowRank, Projection
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import wkv7

Stream = Float[Array, "B T D"]
Vector = Float[Array, " D"]


class BlockState(struct.PyTreeNode):
    """The fields are in the order of the `rwkv` package's list."""

    att_shift: Float[Array, "B D"]
    wkv: Float[Array, "B H value key"]
    ffn_shift: Float[Array, "B D"]


class TimeMix(struct.PyTreeNode):
    mix_r: Vector
    mix_w: Vector
    mix_k: Vector
    mix_v: Vector
    mix_a: Vector
    mix_g: Vector
    receptance: Projection
    key: Projection
    value: Projection
    output: Projection
    decay: LowRank
    rate: LowRank
    residual: LowRank | None  # The first layer has no earlier value to return to.
    gate: LowRank
    erase_scale: Vector
    write_rate: Vector
    bonus: Float[Array, "H N"]
    norm: Norm

    def __call__(
        self, x: Stream, previous: Stream, first_v: Stream | None, s: Array, span: Span, mode: str
    ) -> tuple[Stream, Stream, Array]:
        """Returns the output, the first layer's values, and the new matrix state."""

        def heads(t: Array) -> Float[Array, "... H N"]:
            return t.reshape(*t.shape[:-1], *self.bonus.shape)

        shares = self.mix_r, self.mix_w, self.mix_k, self.mix_v, self.mix_a, self.mix_g
        xr, xw, xk, xv, xa, xg = (blend(x, previous, share) for share in shares)
        r, k, v = self.receptance(xr), self.key(xk).astype(jnp.float32), self.value(xv)
        log_w = -math.exp(-0.5) * jax.nn.sigmoid(self.decay(xw, jnp.tanh))
        rate = jax.nn.sigmoid(self.rate(xa))
        gate = self.gate(xg, jax.nn.sigmoid)
        if self.residual is None or first_v is None:
            first_v = v
        else:
            v = blend(v, first_v, jax.nn.sigmoid(self.residual(xv)))

        erase = _unit(heads(k) * heads(self.erase_scale))
        k = k * (1 + (rate - 1) * self.write_rate)
        r, k, v, a, b = (
            t.astype(x.dtype) for t in (heads(r), heads(k), heads(v), -erase, erase * heads(rate))
        )
        r, k, v = stored((r, k, v))
        y, s = wkv7(r, heads(log_w), k, v, a, b, s, lengths=span.lengths, starts=span.starts, mode=mode)

        y = standardize(y, 64e-5) * heads(self.norm.weight) + heads(self.norm.bias)
        y += (r.astype(jnp.float32) * k * self.bonus).sum(-1, keepdims=True) * v
        return self.output(stored((y * heads(gate)).astype(x.dtype)).reshape(x.shape)), first_v, s


class ChannelMix(struct.PyTreeNode):
    mix: Vector
    key: Projection
    value: Projection

    def __call__(self, x: Stream, previous: Stream) -> Stream:
        return self.value(jnp.square(jax.nn.relu(self.key(blend(x, previous, self.mix)))))


class Block(struct.PyTreeNode):
    att_norm: Norm
    att: TimeMix
    ffn_norm: Norm
    ffn: ChannelMix

    def __call__(
        self, x: Stream, first_v: Stream | None, state: BlockState, span: Span, mode: str
    ) -> tuple[Stream, Stream, BlockState]:
        h = gradient_apart(self.att_norm(x))  # A sum of twelve terms, too large to share a kernel.
        previous, att_shift = token_shift(h, state.att_shift, span)
        change, first_v, wkv = self.att(h, previous, first_v, state.wkv, span, mode)
        x += change
        h = self.ffn_norm(x)
        previous, ffn_shift = token_shift(h, state.ffn_shift, span)
        return x + self.ffn(h, previous), first_v, BlockState(att_shift, wkv, ffn_shift)

    def empty_state(self, batch: int) -> BlockState:
        heads, size = self.att.bonus.shape
        shapes = (heads * size,), (heads, size, size), (heads * size,)
        return BlockState(*(jnp.zeros((batch, *shape), jnp.float32) for shape in shapes))


def _unit(u: Float[Array, "... N"]) -> Float[Array, "... N"]:
    # u / max(|u|, 1e-12), with the floor inside the root so that the gradient at 0 is finite.
    return u * stored(lax.rsqrt(jnp.maximum(jnp.square(u).sum(-1, keepdims=True), 1e-24)))


def block_outline(config: Config, index: int) -> Block:
    """A block whose weights have shapes and no values."""
    width = config.width
    vector, square = weight_of(width), Dense(weight_of(width, width))
    norm = Norm(vector, vector)

    def low_rank(rank: int, bias: Vector | None = vector) -> LowRank:
        return LowRank(weight_of(width, rank), weight_of(rank, width), bias)

    att = TimeMix(
        **{f"mix_{letter}": vector for letter in "rwkvag"},
        receptance=square,
        key=square,
        value=square,
        output=square,
        decay=low_rank(config.decay_rank),
        rate=low_rank(config.rate_rank),
        residual=low_rank(config.value_rank) if index else None,
        gate=low_rank(config.gate_rank, bias=None),
        erase_scale=vector,
        write_rate=vector,
        bonus=weight_of(config.heads, config.head_size),
        norm=norm,
    )
    ffn = ChannelMix(
        vector, Dense(weight_of(config.ffn_width, width)), Dense(weight_of(width, config.ffn_width))
    )
    return Block(norm, att, norm, ffn)
