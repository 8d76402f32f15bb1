"""An RWKV-5 block, whose recurrence and state RWKV-6 shares.

5.0 has one decay a head and no gate, 5.1 adds the gate, and 5.2 has a decay for each channel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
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
from rwkv_jax.model.projections import Dense, Projection
from rwkv_jax.model.rwkv4 import ChannelMix, channel_mix_parts, log_decay
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv6 import Inputs, wkv6


class Rwkv5State(struct.PyTreeNode):
    """The fields are in the order of the `rwkv` package's list. The matrix is RWKV-7's transposed."""

    att_shift: Float[Array, "B D"]
    wkv: Float[Array, "B H key value"]
    ffn_shift: Float[Array, "B D"]


class MatrixMix(struct.PyTreeNode):
    """All that follows the token shift."""

    receptance: Projection
    key: Projection
    value: Projection
    gate: Projection | None
    output: Projection
    norm: Norm
    boost: Float[Array, "H ..."] | None
    log_boost: Float[Array, " H"] | None  # RWKV-5.0 has this instead.

    def __call__(
        self, x: Stream, shared: None, state: Rwkv5State, span: Span, mode: str, hook: Hooks
    ) -> tuple[Stream, None, Rwkv5State]:
        def heads(t: Array) -> Float[Array, "... H N"]:
            return t.reshape(*t.shape[:-1], len(self._boost), -1)

        previous, shift = token_shift(x, state.att_shift, span)
        xr, xk, xv, xg, fade = self.blended(x, previous)
        r, k, v = hook("r", self.receptance(xr)), hook("k", self.key(xk)), hook("v", self.value(xv))
        log_w = hook("log_decay", jnp.broadcast_to(log_decay(fade), k.shape))
        y, s = hook.recur(self._recurrence, tuple(map(heads, (r, log_w, k, v))), state.wkv, span, mode)

        y = standardize(heads(hook("y", y.reshape(v.shape))), GROUP_EPSILON)
        y = y * heads(self.norm.weight) + heads(self.norm.bias)
        if self.gate is not None:
            y *= heads(hook("gate", jax.nn.silu(self.gate(xg).astype(jnp.float32))))
        y = hook("heads", stored(y.astype(x.dtype)).reshape(v.shape))
        return self.output(y), shared, state.replace(att_shift=shift, wkv=s)

    def blended(self, x: Stream, previous: Stream) -> tuple[Any, ...]:
        """The inputs of the receptance, key, value and gate; and the log of minus the log of the decay."""
        raise NotImplementedError

    def _recurrence(self, tokens: Tokens, state: Array, span: Span, mode: str) -> tuple[Array, Array]:
        r, log_w, k, v = tokens
        return wkv6(Inputs(r, log_w, k, v, self._boost), state, span, mode)

    @property
    def points(self) -> tuple[str, ...]:
        return "r", "k", "v", "log_decay", "state", "y", *(("gate",) if self.gate else ()), "heads"

    @property
    def _boost(self) -> Float[Array, "H N"]:
        boost = self.boost if self.log_boost is None else jnp.exp(self.log_boost.astype(jnp.float32))
        return boost.reshape(len(boost), -1)  # type: ignore[union-attr, arg-type]

    def empty_state(self, batch: int) -> Rwkv5State:
        width, heads = self.norm.weight.shape[0], jax.tree.leaves((self.boost, self.log_boost))[0].shape[0]
        size = width // heads
        return Rwkv5State(zeros(batch, width), zeros(batch, heads, size, size), zeros(batch, width))


class TimeMix(MatrixMix):
    keep_r: Vector
    keep_k: Vector
    keep_v: Vector
    keep_g: Vector | None
    fade: Float[Array, "H ..."]

    def blended(self, x: Stream, previous: Stream) -> tuple[Any, ...]:
        shares = self.keep_r, self.keep_k, self.keep_v, self.keep_g
        inputs = (None if share is None else blend(previous, x, share) for share in shares)
        return *inputs, jnp.repeat(self.fade.ravel(), self.norm.weight.size // self.fade.size)


def block_outline(config: Config, index: int) -> Block:
    vector, parts = weight_of(config.width), matrix_mix_parts(config)
    by_head = parts["boost"] if config.base == "rwkv5.2" else weight_of(config.heads)
    parts |= {"boost": by_head, "fade": by_head} | {f"keep_{letter}": vector for letter in "rkvg"}
    if config.base == "rwkv5.0":
        parts |= {"gate": None, "keep_g": None, "boost": None, "log_boost": by_head}
    norm = Norm(vector, vector)
    return Block(norm, TimeMix(**parts), norm, ChannelMix(*channel_mix_parts(config)))


def matrix_mix_parts(config: Config) -> dict[str, Any]:
    vector, square = weight_of(config.width), Dense(weight_of(config.width, config.width))
    matrices = dict.fromkeys(("receptance", "key", "value", "gate", "output"), square)
    boost = weight_of(config.heads, config.head_size)
    return {**matrices, "norm": Norm(vector, vector), "boost": boost, "log_boost": None}


register_architecture("rwkv5.2", block_outline, base="rwkv5.2")
register_architecture("rwkv5.1", block_outline, base="rwkv5.1")
register_architecture("rwkv5.0", block_outline, base="rwkv5.0")
