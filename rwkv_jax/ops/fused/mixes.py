"""A block's norm, token shift and blends, reading the stream once."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused.launch import BF16, F32, await_inputs, kernel, load, rounded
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


def mixes(
    x: Stream,
    norm: tuple[Vector, Vector, float],
    shares: Sequence[Vector],
    last: Float[Array, "B D"],
    marks: Int[Array, "B T"],
) -> tuple[list[Stream], Float[Array, "B D"]]:
    """The normed tokens, each moved toward its predecessor by each share; and the next `last`."""
    batch, length, width = x.shape
    *affine, epsilon = norm
    tokens = math.gcd(length, _TOKENS)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // 128, 8))

    def norm_and_shift(
        x: Ref, affine: Ref, shares: Ref, marks: Ref, newest: Ref, last: Ref | None, blends: Ref
    ) -> None:
        row, first = lax.axis_index("row"), lax.axis_index("part") * tokens

        def getter(ref: Ref) -> Callable[[], Array]:
            """One token's weights are read ahead. Many tokens' would fill the registers, so are read again."""
            ahead = load(ref, layout) if length == 1 else None
            return lambda: (load(ref, layout) if ahead is None else ahead).astype(F32)

        weight, bias, *shares = map(getter, (*affine, *shares))
        await_inputs()

        def normed(token: Array) -> Array:
            centred = token.astype(F32) - token.astype(F32).sum() / width
            scale = lax.rsqrt((centred * centred).sum() / width + epsilon)
            return rounded(centred * scale * weight() + bias())

        def token_at(at: Array) -> Array:
            return load(x.at[row, jnp.clip(at, 0, length - 1)], layout)

        def step(at: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (previous, token), following, mark = carry, token_at(at + 1), marks[row, at]
            now = normed(token)
            change = jnp.where(mark & _START > 0, 0, previous) - now
            for share, blend in zip(shares, blends, strict=True):
                blend[row, at] = (now + change * share()).astype(BF16)

            @pl.when(mark >= _NEWEST)
            def keep() -> None:
                newest[row] = now

            return now, following

        previous, token = rounded(load((newest if last is None else last).at[row], layout)), token_at(first)
        if last is not None:
            previous = jnp.where(first == 0, previous, normed(token_at(first - 1)))
        lax.fori_loop(0, tokens, lambda index, carry: step(first + index, carry), (previous, token))

    newest = jax.new_ref(last)
    # Where a row has one program, nothing else reads `last`, and it is replaced in place.
    blends = kernel(norm_and_shift, [x] * len(shares), {"row": batch, "part": length // tokens})(
        x, affine, list(shares), marks, newest, last if length > tokens else None
    )
    return blends, jax.freeze(newest)
