"""A block's norm, token shift and blends, reading the stream once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused.chain import Chain, Wait
from rwkv_jax.ops.fused.float8 import Float8
from rwkv_jax.ops.fused.launch import BF16, F32, flat, kernel, load, rounded
from rwkv_jax.ops.segments import BAND
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

Tokens = Float[Array, "M D"]
Vector = Float[Array, " D"]


class Shifted(struct.PyTreeNode):
    """Tokens that are yet to be normed, and the last normed token that each slot has read."""

    x: Tokens
    weight: Vector
    bias: Vector
    last: Float[Array, "slots D"]
    epsilon: float = struct.field(pytree_node=False)

    def norm(self) -> Callable[[Array], Array]:
        """Its weights are asked for at once, ahead of the tokens."""
        width = self.x.shape[-1]
        weights = [load(ref, flat(width)) for ref in (self.weight, self.bias)]

        def normed(token: Array) -> Array:
            centred = token.astype(F32) - token.astype(F32).sum() / width
            unit = centred * lax.rsqrt((centred * centred).sum() / width + self.epsilon)
            return rounded(unit * weights[0].astype(F32) + weights[1].astype(F32))

        return normed

    def token(self, at: Array) -> Array:
        return load(self.x.at[at], flat(self.x.shape[-1]))

    def previous(self, slot: Array) -> Array:
        return rounded(load(self.last.at[slot], flat(self.x.shape[-1])))


def blended(now: Array, previous: Array, share: Array) -> Array:
    return (now + (previous - now) * share.astype(F32)).astype(BF16)


def keep_newest(now: Array, slot: Array, newest: Ref) -> None:
    @pl.when(slot >= 0)
    def keep() -> None:
        newest[slot] = now


def mixes(
    source: Shifted, shares: Sequence[Vector], in_float8: Sequence[bool], slots: Int[Array, "2 M"]
) -> tuple[list[Tokens | Float8], Float[Array, "slots D"]]:
    """The normed tokens, each moved toward its predecessor by each share; and the next `last`.

    `slots` are as in `Segments`. A program takes one band, so only its first token can begin a segment.
    """
    length, width = source.x.shape

    def norm_and_shift(
        source: Shifted, shares: list[Ref], slots: Ref, newest: Ref, blends: list[Ref]
    ) -> None:
        first = lax.axis_index("band") * BAND

        def step(at: Array, previous: Array, token: Array) -> tuple[Array, Array]:
            following, slot = source.token(jnp.minimum(at + 1, length - 1)), slots[1, at]
            amounts = [load(share, flat(width)) for share in shares]
            now = source.norm()(token)
            for amount, blend in zip(amounts, blends, strict=True):
                blend[at] = blended(now, previous, amount)
            keep_newest(now, slot, newest)
            return now, following

        token, slot, before = source.token(first), slots[0, first], source.token(jnp.maximum(first - 1, 0))
        previous = jnp.where(slot >= 0, source.previous(jnp.maximum(slot, 0)), source.norm()(before))
        lax.fori_loop(0, BAND, lambda index, carry: step(first + index, *carry), (previous, token))

    newest = jax.new_ref(source.last)
    blends = [Float8.like(source.x) if is_rounded else source.x for is_rounded in in_float8]
    run = kernel(norm_and_shift, blends, {"band": length // BAND})
    return run(source, list(shares), slots, newest), jax.freeze(newest)


def step_mixes(
    chain: Chain,
    source: Shifted,
    parts: Float[Array, "M parts*D"] | None,
    shares: Sequence[Vector],
    targets: Int[Array, " B"],
) -> tuple[Tokens, list[Tokens]]:
    """The same for one token a row, after adding the `parts` of a product. That sum is returned too.

    `source.last` is a reference, in which each row with a target replaces its own.
    """
    width = source.x.shape[1]

    def norm_and_shift(
        row: Array,
        wait: Wait,
        source: Shifted,
        parts: Ref,
        shares: list[Ref],
        targets: Ref,
        outs: Any,
        *scratch: Ref,
    ) -> None:
        held, arrived = scratch
        for index, share in enumerate(shares):  # In registers, they would crowd out other programs.
            tiles.fetch(share, held.at[index], arrived, is_run=True)
        normed, previous, slot = source.norm(), source.previous(row), targets[row]
        wait()
        token = source.token(row)
        if parts is not None:
            terms = [
                load(parts.at[row, pl.ds(at, width)], flat(width)) for at in range(0, parts.shape[1], width)
            ]
            token = (token.astype(F32) + sum(terms[1:], terms[0])).astype(BF16)
            outs[0][row] = token
        now = normed(token)
        tiles.await_fetched(arrived)
        for index, blend in enumerate(outs[1]):
            blend[row] = blended(now, previous, load(held.at[index], flat(width)))
        keep_newest(now, slot, source.last)

    outs = None if parts is None else source.x, [source.x] * len(shares)
    scratch = plgpu.SMEM((len(shares), width), BF16), plgpu.Barrier(num_arrivals=len(shares))
    x, blends = chain.add(
        norm_and_shift, outs, len(targets), source, parts, list(shares), targets, scratch=scratch
    )
    return source.x if parts is None else x, blends
