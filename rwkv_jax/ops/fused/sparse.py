"""One token's feed-forward, which reads the second matrix only in the columns whose neurons are not zero.

Squared ReLU zeroes most of a trained model's neurons, so this spares a quarter of a layer's weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.chain import Chain, Wait
from rwkv_jax.ops.fused.launch import BF16, F32, by_rows, flat, load, store
from rwkv_jax.ops.fused.matrices import Matrix, in_float32
from rwkv_jax.ops.fused.matvec import Product, multiply_share
from rwkv_jax.ops.fused.mixes import Tokens
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

_MOST_NEURONS = 32  # Of each program, which has a bit for each.
_MOST_AT_ONCE, _BYTES_AT_ONCE = 8, 48 * 1024  # Of the columns that are on their way to registers.
_OUTPUTS, _MOST_PARTS = 64, 384  # That a program adds at once.

# In bfloat16. Their roundings add up to about the one that the plain block makes of the whole product.
Parts = Float[Array, "parts Out"]


class Columns(struct.PyTreeNode):
    """A matrix, each of whose columns is contiguous. It is bfloat16, or int8 with a scale for each output."""

    weights: Float[Array, "In Out"]
    scale: Float[Array, " Out"] | None = None


def no_parts(key: Matrix) -> Parts:
    """One for each program, and as many as `add_parts` can take in equal batches."""
    count = -(-key.programs // _shares(key))
    return jnp.zeros((count + -count % (4 * _batches(count)), key.inputs), BF16)


def feed_forward(chain: Chain, key: Product, columns: Columns) -> Parts:
    """In parts, for `add_parts`. A program works out some neurons, and then reads their columns."""
    out, shares = jax.eval_shape(no_parts, key.matrix), _shares(key.matrix)
    count = key.matrix.rows

    def sparse(program: Array, wait: Wait, key: Product, columns: Columns, out: Ref, neurons: Ref) -> None:
        @pl.loop(0, shares)
        def each_share(index: Array) -> None:
            share = program * shares + index
            offset = index * count - key.matrix.first_output(share)

            def put(at: Any, y: Array) -> None:
                neurons[pl.ds(at[1].start + offset, at[1].size)] = y.astype(F32)

            multiply_share(key, share, wait, put)
            if shares > 1:  # The next share's copy overwrites what was read.
                tiles.commit()

        # Neurons that an earlier program has too are left to it.
        first = key.matrix.first_output(program * shares)
        own = program * shares * count - first, jnp.minimum(shares * count, key.matrix.outputs - first)
        store(out.at[program], _product(columns, neurons, first, own).astype(BF16))

    scratch = [plgpu.SMEM((_MOST_NEURONS,), F32)]
    return chain.add(sparse, out, len(out), key, columns, scratch=scratch, reads=shares * key.matrix.nbytes)


def _shares(key: Matrix) -> int:
    """Of the key's outputs, for each program. With fewer, the parts would rival the weights in size."""
    return _MOST_NEURONS // key.rows


def _batches(parts: int) -> int:
    return -(-parts // _MOST_PARTS)


def _product(columns: Columns, x: Ref, first: Array, own: tuple[Array, Array]) -> Array:
    """With the entries of `x` that are within `own`. They meet the columns from `first` on."""
    width, lanes = columns.weights.shape[1], by_rows(32, 1).reduce(0)
    at_once = min(_BYTES_AT_ONCE // (columns.weights.dtype.itemsize * width), _MOST_AT_ONCE)

    def add_some(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, total = carry
        bit, terms = jnp.zeros_like(left), []
        for _ in range(at_once):  # With no branch, all the loads are under way together.
            bit = jnp.where(left != 0, 31 - lax.clz(left | 1), bit)
            amount = jnp.where(left != 0, x[bit], 0)
            terms.append((amount, load(columns.weights.at[first + bit], flat(width))))
            left &= ~(1 << bit)
        for amount, column in terms:
            total += amount * in_float32(column)
        return left, total

    scale = 1.0 if columns.scale is None else load(columns.scale, flat(width))
    places = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=lanes)
    is_used = (load(x, lanes) != 0) & (places >= own[0]) & (places < own[1])
    used, zeros = (is_used.astype(jnp.int32) << places).sum(), jnp.zeros(width, F32)
    start = used, plgpu.layout_cast(zeros, flat(width))
    return scale * lax.while_loop(lambda carry: carry[0] != 0, add_some, start)[1]


def add_parts(chain: Chain, x: Tokens, parts: Parts) -> Tokens:
    """In a fixed order. As a launch's first stage, it runs while later stages' weights arrive."""
    layout, size = by_rows(32, 2), len(parts) // _batches(len(parts))

    def add(program: Array, wait: Wait, x: Ref, parts: Ref, out: Ref) -> None:
        own = pl.ds(program * _OUTPUTS, _OUTPUTS)

        def add_some(index: Array, total: Array) -> Array:
            return total + load(parts.at[pl.ds(index * size, size), own], layout).astype(F32).sum(0)

        wait()
        token = load(x.at[0, own], layout.reduce(0)).astype(F32)
        store(out.at[0, own], lax.fori_loop(0, parts.shape[0] // size, add_some, token).astype(BF16))

    return chain.add(add, x, x.shape[1] // _OUTPUTS, x, parts)
