"""RWKV-7a. With DeepEmbed, each layer has a small matrix for each token, which scales the neurons."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rwkv_jax.errors import UsageError
from rwkv_jax.model import rwkv7
from rwkv_jax.model.architectures import register_architecture
from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.config import Config
from rwkv_jax.model.ids import lookup
from rwkv_jax.model.layers import blend, token_shift, weight_of
from rwkv_jax.model.projections import Dense, Projection
from rwkv_jax.ops.matmul import einsum
from rwkv_jax.ops.span import Span

_RANK = 32


class Shared(NamedTuple):
    tokens: Int[Array, "B T"]
    embedded: Stream | None = None  # The first layer's input.
    first_v: Stream | None = None


class Table(struct.PyTreeNode):
    weight: Float[Array, "V R*R"]


class DeepEmbedMix(struct.PyTreeNode):
    """The new weights have their official names."""

    mix: Float[Array, " D"]
    key: Projection
    value: Projection
    s_emb: Table
    s_emb_x: Projection
    s0: Float[Array, " F"]
    s1: Float[Array, "D R"]
    s2: Float[Array, "R F"]

    def __call__(self, x: Stream, state: Any, span: Span, shared: Shared) -> tuple[Stream, Any]:
        assert shared.embedded is not None
        previous, shift = token_shift(x, state.ffn_shift, span)
        hidden = jnp.square(jax.nn.relu(self.key(blend(x, previous, self.mix))))
        own = lookup(self.s_emb.weight, shared.tokens) + self.s_emb_x(shared.embedded, jnp.float32)
        narrow = einsum("btd,dr->btr", x, self.s1)
        narrow = einsum("btr,btrs->bts", narrow, own.reshape(*narrow.shape, _RANK)).astype(x.dtype)
        scale = einsum("bts,sf->btf", narrow, self.s2) + self.s0
        return self.value((hidden * scale).astype(x.dtype)), state.replace(ffn_shift=shift)


class DeepEmbedBlock(Block):
    def begin(self, tokens: Int[Array, "B T"]) -> Shared:
        return Shared(tokens)

    def __call__(self, x: Stream, shared: Any, state: Any, span: Span, mode: str) -> tuple[Stream, Any, Any]:
        if not isinstance(shared, Shared):
            raise UsageError("A layer of RWKV-7a needs the tokens, so it runs only within its model.")
        if shared.embedded is None:
            shared = shared._replace(embedded=x)
        bound = self.replace(ffn=functools.partial(self.hooked_ffn(), shared=shared))
        x, first_v, state = Block.__call__(bound, x, shared.first_v, state, span, mode)
        return x, shared._replace(first_v=first_v), state


def block_outline(config: Config, index: int) -> Block:
    plain, width, wide = rwkv7.block_outline(config, index), config.width, config.ffn_width
    tables = Table(weight_of(config.vocab_size, _RANK**2)), Dense(weight_of(_RANK**2, width))
    scales = weight_of(wide), weight_of(width, _RANK), weight_of(_RANK, wide)
    ffn = DeepEmbedMix(plain.ffn.mix, plain.ffn.key, plain.ffn.value, *tables, *scales)
    return DeepEmbedBlock(plain.att_norm, plain.att, plain.ffn_norm, ffn)


def _start(layer: int | None, name: str, shape: tuple[int, ...], key: PRNGKeyArray) -> Array | None:
    """The scales start at 1, so the model starts as plain RWKV-7."""
    return {"ffn.s0": jnp.ones, "ffn.s1": jnp.zeros}[name](shape) if name in ("ffn.s0", "ffn.s1") else None


register_architecture("rwkv7a", block_outline, init=_start, sign="ffn.s_emb.weight")
