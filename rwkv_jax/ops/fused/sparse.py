"""One token's product with a matrix, reading only the columns whose inputs are not zero.

Squared ReLU zeroes most of a trained model's neurons, so this spares a quarter of a layer's weights.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused.chain import Chain, Wait
from rwkv_jax.ops.fused.launch import BF16, F32, by_rows, flat, in_turn, load, store
from rwkv_jax.ops.fused.mixes import Shifted, Tokens, keep_token
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

_INPUTS = 32  # Of each program, which has a bit for each.
_MOST_AT_ONCE, _BYTES_AT_ONCE = 12, 48 * 1024  # Of the columns that are on their way to registers.
_OUTPUTS = 64  # Of each program that adds parts.

Parts = Float[Array, "parts Out"]


class Columns(struct.PyTreeNode):
    """A bfloat16 matrix, each of whose columns is contiguous."""

    weights: Float[Array, "In Out"]

    def no_parts(self) -> Parts:
        inputs, outputs = self.weights.shape
        return jnp.zeros((inputs // _INPUTS, outputs), F32)


def product(chain: Chain, columns: Columns, x: Tokens, shift: tuple[Shifted, Int[Array, " 1"]]) -> Parts:
    """In parts, for `add_parts`. `shift` is as in `matvec.products`."""
    out = jax.eval_shape(columns.no_parts)

    def sparse(program: Array, wait: Wait, weights: Ref, x: Ref, shift: Any, out: Ref) -> None:
        def work(index: int, place: Array) -> None:
            if index:
                keep_token(place, wait, *shift)
            else:
                _part(weights, x, place, wait, out)

        in_turn([out.shape[0], 1], work, program)

    return chain.add(sparse, out, len(out) + 1, columns.weights, x, shift)


def _part(weights: Ref, x: Ref, part: Array, wait: Wait, out: Ref) -> None:
    width, first, lanes = out.shape[1], part * _INPUTS, by_rows(32, 1).reduce(0)
    at_once = min(_BYTES_AT_ONCE // (2 * width), _MOST_AT_ONCE)

    def add_some(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, total = carry
        at, terms = first, []
        for _ in range(at_once):  # With no branch, all the loads are under way together.
            bit = 31 - lax.clz(left | 1)
            at = jnp.where(left != 0, first + bit, at)
            amount = jnp.where(left != 0, x[0, at].astype(F32), 0)
            terms.append((amount, load(weights.at[at], flat(width))))
            left &= ~(1 << bit)
        for amount, column in terms:
            total += amount * column.astype(F32)
        return left, total

    wait()
    is_used = load(x.at[0, pl.ds(first, _INPUTS)], lanes).astype(F32) != 0
    used = (is_used.astype(jnp.int32) << plgpu.broadcasted_iota(jnp.int32, (_INPUTS,), 0, layout=lanes)).sum()
    zeros = plgpu.layout_cast(jnp.zeros(width, F32), flat(width))
    total = lax.while_loop(lambda carry: carry[0] != 0, add_some, (used, zeros))[1]
    store(out.at[part], total)


def add_parts(chain: Chain, x: Tokens, parts: Parts) -> Tokens:
    """In a fixed order. As a launch's first stage, it runs while later stages' weights arrive."""
    layout, size = by_rows(32, 2), math.gcd(len(parts), 128)

    def add(program: Array, wait: Wait, x: Ref, parts: Ref, out: Ref) -> None:
        own = pl.ds(program * _OUTPUTS, _OUTPUTS)

        def add_some(index: Array, total: Array) -> Array:
            return total + load(parts.at[pl.ds(index * size, size), own], layout).sum(0)

        wait()
        token = load(x.at[0, own], layout.reduce(0)).astype(F32)
        store(out.at[0, own], lax.fori_loop(0, parts.shape[0] // size, add_some, token).astype(BF16))

    return chain.add(add, x, x.shape[1] // _OUTPUTS, x, parts)
