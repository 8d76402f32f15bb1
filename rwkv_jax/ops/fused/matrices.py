"""Each kind of matrix, times one token, within a program. Quantised weights are expanded in registers."""

import functools
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.fused.launch import F32, Layout, by_rows, load, spread
from rwkv_jax.ops.fused.lookup import by_blocks, load_in_blocks, look_up
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

MULTIPLE = 256  # Of which a matrix's inputs must be.
_BYTES = 2**16  # Of weights, for each program.
_MOST = 16
_PIECE = 4096  # Weights that are in registers at once. A loop over pieces also keeps the code in its cache.


class Matrix(struct.PyTreeNode):
    """Bfloat16 weights [Out, In]. Outside a kernel the leaves are arrays, and inside it references."""

    weights: Ref

    @property
    def outputs(self) -> int:
        return self.weights.shape[0]

    @property
    def share(self) -> int:
        """The outputs of one program."""
        rows = _BYTES // (self.inputs * self.weights.dtype.itemsize)
        return math.gcd(self.outputs, 1 << max(rows.bit_length() - 1, 2), _MOST)

    @property
    def piece(self) -> int:
        """The inputs that it takes at once."""
        return math.gcd(self.inputs, max(_PIECE // self.share, 256))

    @property
    def inputs(self) -> int:
        return self.weights.shape[1]

    @property
    def result_layout(self) -> Layout:
        return by_rows(32, 8).reduce(1)

    def parts(self, own: pl.Slice) -> list[Ref]:
        """What a program copies."""
        return [self.weights.at[own]]

    def factor(self, own: pl.Slice, layout: Layout) -> Array | float:
        return 1.0

    def times(self, x: Ref, held: Sequence[Ref], start: int) -> Array:
        """The product with the inputs from `start` on."""
        layout = by_rows(32, 8)
        size = self.piece

        def add_piece(index: Array, total: Array) -> Array:
            weights = self.widened(load(held[0].at[:, pl.ds(start + index * size, size)], layout))
            token = load(x.at[pl.ds(index * size, size)], layout.reduce(0))
            terms = weights * spread(token.astype(F32), (1,), weights.shape, layout)
            return _sum([total, *(terms[:, first : first + 256] for first in range(0, size, 256))])

        zeros = plgpu.layout_cast(jnp.zeros((self.share, 256), F32), layout)
        return lax.fori_loop(0, x.shape[0] // size, add_piece, zeros).sum(1)

    def widened(self, weights: Array) -> Array:
        return weights.astype(F32)


class Int8(Matrix):
    """Each row has a scale."""

    scale: Ref

    def factor(self, own: pl.Slice, layout: Layout) -> Array | float:
        return load(self.scale.at[own], layout)

    def widened(self, weights: Array) -> Array:
        # Added to the bits of 1.5 * 2^23, an integer becomes a float. Converting it is four times slower.
        return lax.bitcast_convert_type(weights.astype(jnp.int32) + 0x4B400000, F32) - 1.5 * 2**23


class Nibbles(Matrix):
    """`weights` is [Out, blocks, 32] bytes of two codes, the earlier in the low half. A block has a scale."""

    scale: Ref
    levels: tuple[float, ...] = struct.field(pytree_node=False)

    @property
    def inputs(self) -> int:
        return self.weights.shape[1] * 64

    @property
    def result_layout(self) -> Layout:
        return by_blocks(8).reduce(1).reduce(1)

    def parts(self, own: pl.Slice) -> list[Ref]:
        return [self.weights.at[own], self.scale.at[own]]

    @property
    def share(self) -> int:
        return max(super().share, 8)  # A copy of the scales is a multiple of 128 bytes.

    def times(self, x: Ref, held: Sequence[Ref], start: int) -> Array:
        layout, blocks = by_blocks(8), x.shape[0] // 64
        size = self.piece // 64

        def add_piece(index: Array, total: Array) -> Array:
            at = pl.ds(start // 64 + index * size, size)
            levels = look_up(held[0].at[:, at], self.levels)
            token = load_in_blocks(x.at[pl.ds(index * size * 64, size * 64)])
            terms = levels * spread(token.astype(F32), (1, 2), levels.shape, layout)
            terms *= spread(load(held[1].at[:, at], layout.reduce(2)), (0, 1), levels.shape, layout)
            return _sum([total, *(terms[:, first : first + 4] for first in range(0, size, 4))])

        zeros = plgpu.layout_cast(jnp.zeros((self.share, 4, 64), F32), layout)
        return lax.fori_loop(0, blocks // size, add_piece, zeros).sum(2).sum(1)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
