"""An RWKV-6 block: RWKV-5's, with a token shift and a decay that depend on the token."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from rwkv_jax.model.architectures import register_architecture
from rwkv_jax.model.block import Block, Stream, Vector
from rwkv_jax.model.config import Config
from rwkv_jax.model.layers import Norm, blend, token_shift, weight_of
from rwkv_jax.model.projections import LowRank, Projection
from rwkv_jax.model.rwkv4 import channel_mix_parts, gated_feed
from rwkv_jax.model.rwkv5 import MatrixMix, Rwkv5State, matrix_mix_parts
from rwkv_jax.ops.matmul import einsum
from rwkv_jax.ops.span import Span


class TimeMix(MatrixMix):
    shift_x: Vector
    shift_w: Vector
    shift_k: Vector
    shift_v: Vector
    shift_r: Vector
    shift_g: Vector
    shift_down: Float[Array, "D 5*R"]
    shift_up: Float[Array, "5 R D"]
    fade: LowRank

    def blended(self, x: Stream, previous: Stream) -> tuple[Any, ...]:
        narrow = jnp.tanh(einsum("...i,ir->...r", blend(x, previous, self.shift_x), self.shift_down))
        shares = self.shift_w, self.shift_k, self.shift_v, self.shift_r, self.shift_g
        xw, xk, xv, xr, xg = (
            blend(x, previous, einsum("...r,ro->...o", part, up, out=x.dtype).astype(jnp.float32) + share)
            for share, part, up in zip(
                shares, jnp.split(narrow.astype(x.dtype), 5, -1), self.shift_up, strict=True
            )
        )
        return xr, xk, xv, xg, self.fade(xw, jnp.tanh)


class ChannelMix(struct.PyTreeNode):
    shift_k: Vector
    shift_r: Vector
    receptance: Projection
    key: Projection
    value: Projection

    def __call__(self, x: Stream, state: Rwkv5State, span: Span) -> tuple[Stream, Rwkv5State]:
        previous, shift = token_shift(x, state.ffn_shift, span)
        xk, xr = blend(x, previous, self.shift_k), blend(x, previous, self.shift_r)
        return gated_feed(self, xk, xr), state.replace(ffn_shift=shift)


def block_outline(config: Config, index: int) -> Block:
    width, vector = config.width, weight_of(config.width)
    parts = matrix_mix_parts(config)
    parts |= {f"shift_{letter}": vector for letter in "xwkvrg"}
    att = TimeMix(
        **parts,
        shift_down=weight_of(width, 5 * config.shift_rank),
        shift_up=weight_of(5, config.shift_rank, width),
        fade=LowRank(weight_of(width, config.decay_rank), weight_of(config.decay_rank, width), vector),
    )
    return Block(Norm(vector, vector), att, Norm(vector, vector), ChannelMix(*channel_mix_parts(config)))


register_architecture("rwkv6", block_outline, base="rwkv6")
