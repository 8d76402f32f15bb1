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
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7.hopper_tiles import Ref

Stream = Float[Array, "B T D"]
Vector = Float[Array, " D"]

_TOKENS = 16  # For each program, which also norms the one before them.
_START, _NEWEST = 1, 2


def marks_of(span: Span, batch: int, length: int) -> Int[Array, "B T"]:
    """Which tokens start a document, and which is the last of its row."""
    lengths = jnp.full(batch, length) if span.lengths is None else span.lengths
    marks = _NEWEST * (jnp.arange(length) == lengths[:, None] - 1)
    return (marks if span.starts is None else marks + _START * span.starts).astype(jnp.int32)


class Shifted(struct.PyTreeNode):
    """Tokens that are yet to be normed, and the normed token before each row's first."""

    x: Stream
    weight: Vector
    bias: Vector
    last: Float[Array, "B D"] | None
    epsilon: float = struct.field(pytree_node=False)

    def normed(self, token: Array) -> Array:
        width = len(token)
        weight, bias = (load(ref, flat(width)).astype(F32) for ref in (self.weight, self.bias))
        centred = token.astype(F32) - token.astype(F32).sum() / width
        return rounded(centred * lax.rsqrt((centred * centred).sum() / width + self.epsilon) * weight + bias)

    def token(self, row: Array, at: Array | int = 0) -> Array:
        return load(self.x.at[row, at], flat(self.x.shape[-1]))

    def previous(self, row: Array) -> Array:
        assert self.last is not None
        return rounded(load(self.last.at[row], flat(self.x.shape[-1])))


def blended(now: Array, previous: Array, share: Array) -> Array:
    return (now + (previous - now) * share.astype(F32)).astype(BF16)


def keep_newest(now: Array, mark: Array, newest: Ref) -> None:
    @pl.when(mark >= _NEWEST)
    def keep() -> None:
        newest[...] = now


def mixes(
    source: Shifted, shares: Sequence[Vector], marks: Int[Array, "B T"]
) -> tuple[list[Stream], Float[Array, "B D"]]:
    """The normed tokens, each moved toward its predecessor by each share; and the next `last`."""
    batch, length, width = source.x.shape
    tokens = math.gcd(length, _TOKENS)

    def norm_and_shift(
        source: Shifted, shares: list[Ref], marks: Ref, newest: Ref, blends: list[Ref]
    ) -> None:
        row, first = lax.axis_index("row"), lax.axis_index("part") * tokens

        def step(at: Array, previous: Array, token: Array) -> tuple[Array, Array]:
            following, mark = source.token(row, jnp.minimum(at + 1, length - 1)), marks[row, at]
            amounts = [load(share, flat(width)) for share in shares]
            now, previous = source.normed(token), jnp.where(mark & _START > 0, 0, previous)
            for amount, blend in zip(amounts, blends, strict=True):
                blend[row, at] = blended(now, previous, amount)
            keep_newest(now, mark, newest.at[row])
            return now, following

        token = source.token(row, first)
        if source.last is None:
            previous = source.replace(last=newest).previous(row)
        else:
            before = source.normed(source.token(row, jnp.maximum(first - 1, 0)))
            previous = jnp.where(first == 0, source.previous(row), before)
        lax.fori_loop(0, tokens, lambda index, carry: step(first + index, *carry), (previous, token))

    newest = jax.new_ref(source.last)
    if length == tokens:  # With one program a row, nothing else reads `last`, and it is replaced in place.
        source = source.replace(last=None)
    run = kernel(norm_and_shift, [source.x] * len(shares), {"row": batch, "part": length // tokens})
    return run(source, list(shares), marks, newest), jax.freeze(newest)
