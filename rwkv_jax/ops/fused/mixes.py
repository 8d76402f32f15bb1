"""A block's norm, token shift and blends, reading the stream once."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused.launch import BF16, F32, flat, kernel, load, rounded
from rwkv_jax.ops.segments import BAND
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

Stream = Float[Array, "B T D"]
Vector = Float[Array, " D"]


class Shifted(struct.PyTreeNode):
    """Tokens that are yet to be normed, and the last normed token that each slot has read."""

    x: Stream
    weight: Vector
    bias: Vector
    last: Float[Array, "slots D"] | None
    epsilon: float = struct.field(pytree_node=False)

    def normed(self, token: Array) -> Array:
        width = len(token)
        weight, bias = (load(ref, flat(width)).astype(F32) for ref in (self.weight, self.bias))
        centred = token.astype(F32) - token.astype(F32).sum() / width
        return rounded(centred * lax.rsqrt((centred * centred).sum() / width + self.epsilon) * weight + bias)

    def token(self, row: Array, at: Array | int = 0) -> Array:
        return load(self.x.at[row, at], flat(self.x.shape[-1]))

    def previous(self, slot: Array) -> Array:
        assert self.last is not None
        return rounded(load(self.last.at[slot], flat(self.x.shape[-1])))


def blended(now: Array, previous: Array, share: Array) -> Array:
    return (now + (previous - now) * share.astype(F32)).astype(BF16)


def keep_newest(now: Array, slot: Array, newest: Ref) -> None:
    @pl.when(slot >= 0)
    def keep() -> None:
        newest[slot] = now


def mixes(
    source: Shifted, shares: Sequence[Vector], sources: Int[Array, "B T"], targets: Int[Array, "B T"]
) -> tuple[list[Stream], Float[Array, "slots D"]]:
    """The normed tokens, each moved toward its predecessor by each share; and the next `last`.

    `sources` and `targets` are as in `Segments`. A program takes one band, so only its first token can
    begin a segment.
    """
    batch, length, width = source.x.shape
    tokens = math.gcd(length, BAND)

    def norm_and_shift(
        source: Shifted, shares: list[Ref], sources: Ref, targets: Ref, newest: Ref, blends: list[Ref]
    ) -> None:
        row, first = lax.axis_index("row"), lax.axis_index("part") * tokens

        def step(at: Array, previous: Array, token: Array) -> tuple[Array, Array]:
            following, slot = source.token(row, jnp.minimum(at + 1, length - 1)), targets[row, at]
            amounts = [load(share, flat(width)) for share in shares]
            now = source.normed(token)
            for amount, blend in zip(amounts, blends, strict=True):
                blend[row, at] = blended(now, previous, amount)
            keep_newest(now, slot, newest)
            return now, following

        token = source.token(row, first)
        if source.last is None:
            previous = source.replace(last=newest).previous(row)
        else:
            slot, before = sources[row, first], source.token(row, jnp.maximum(first - 1, 0))
            previous = jnp.where(slot >= 0, source.previous(jnp.maximum(slot, 0)), source.normed(before))
        lax.fori_loop(0, tokens, lambda index, carry: step(first + index, *carry), (previous, token))

    newest = jax.new_ref(source.last)
    if length == 1:  # Each row then has its own slot, which nothing else reads, so it is replaced in place.
        source = source.replace(last=None)
    run = kernel(norm_and_shift, [source.x] * len(shares), {"row": batch, "part": length // tokens})
    return run(source, list(shares), sources, targets, newest), jax.freeze(newest)
