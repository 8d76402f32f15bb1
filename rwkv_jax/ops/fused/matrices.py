"""Each kind of matrix, times one token, within a program. Quantised weights are expanded in registers."""

import functools
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax.ops.fused.dots import dots
from rwkv_jax.ops.fused.halves import to_bits, to_float
from rwkv_jax.ops.fused.launch import BF16, F32, Layout, by_rows, load, spread
from rwkv_jax.ops.fused.lookup import by_blocks, load_in_blocks, look_up
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

MULTIPLE = 256  # Of which a matrix's inputs must be.
_BYTES = 2**16  # Of weights, for each program.
ROWS = by_rows(32, 8)
_MOST = 32
_TIGHT = 2048  # At this width, a layer's products need a few more programs than an H100 holds at once.
_PIECE = 8192  # Weights that are in registers at once. A loop over pieces also keeps the code in its cache.


class Matrix(struct.PyTreeNode):
    """Bfloat16 weights [Out, In]. Outside a kernel the leaves are arrays, and inside it references."""

    weights: Ref

    @property
    def token_dtype(self) -> DTypeLike:
        return BF16

    @property
    def outputs(self) -> int:
        return self.weights.shape[0]

    @property
    def share(self) -> int:
        """The outputs of one program whose weights wait in shared memory."""
        rows = _BYTES // (self.inputs * self.weights.dtype.itemsize)
        return math.gcd(self.outputs, 1 << max(rows.bit_length() - 1, 2), _MOST)

    @property
    def extra(self) -> int:
        """Further outputs of one program, whose weights wait in registers. They spare a second round."""
        if self.weights.dtype != BF16 or self.inputs != _TIGHT or self.outputs % 32:
            return 0
        return 4 if self.outputs <= _TIGHT else 8

    @property
    def rows(self) -> int:
        """All the outputs of one program."""
        return self.share + self.extra

    @property
    def programs(self) -> int:
        return -(-self.outputs // self.rows)

    @property
    def nbytes(self) -> int:
        """Of one program's weights."""
        return self.rows * math.prod(self.weights.shape[1:]) * self.weights.dtype.itemsize

    @property
    def piece(self) -> int:
        """The inputs that it takes at once."""
        return math.gcd(self.inputs, max(_PIECE // self.share, 256))

    @property
    def inputs(self) -> int:
        return self.weights.shape[1]

    @property
    def result_layout(self) -> Layout:
        return by_rows(32, 2).reduce(1)

    def first_output(self, program: Array) -> Array:
        """The last programs may repeat a few."""
        return jnp.minimum(program * self.rows, self.outputs - self.rows)

    def staged(self, x: Array) -> tuple[Array, Array | float]:
        """The token as `times` takes it, and its unit."""
        return x, 1.0

    def parts(self, own: pl.Slice) -> list[Ref]:
        """What a program copies."""
        return [self.weights.at[own]]

    def factor(self, own: pl.Slice) -> Array | float:
        return 1.0

    def times(self, x: Ref, held: Sequence[Ref], start: int) -> Array:
        """The product with the inputs from `start` on."""
        size = self.piece

        def add_piece(index: Array, total: Array) -> Array:
            weights = load(held[0].at[:, pl.ds(start + index * size, size)], ROWS)
            return total + self._parts(weights, x.at[pl.ds(index * size, size)])

        zeros = plgpu.layout_cast(jnp.zeros((self.share, 64), F32), by_rows(32, 2))
        return lax.fori_loop(0, x.shape[0] // size, add_piece, zeros).sum(1)

    def extra_times(self, x: Ref, weights: Array) -> Array:
        """The same for the `extra` rows, summed in the same order, since two programs may share a row."""
        size = self.piece
        firsts = range(0, self.inputs, size)
        return _sum(self._parts(weights[:, at : at + size], x.at[pl.ds(at, size)]) for at in firsts).sum(1)

    def _parts(self, weights: Array, x: Ref) -> Array:
        """Those whose sums are the products of these rows."""
        return dots(weights, load(x, ROWS.reduce(0)), 32, 8)


class Int8(Matrix):
    """Each row has a scale."""

    scale: Ref

    @property
    def token_dtype(self) -> DTypeLike:
        return jnp.float16

    def staged(self, x: Array) -> tuple[Array, Array | float]:
        """Int8 widens to float16 in fewer instructions. A power of two fits the token to that range."""
        largest = jnp.maximum(jnp.abs(x.astype(F32)).max(), 2.0**-100)
        unit = to_float(to_bits(largest) >> 23 << 23) * 2.0**-14
        return (x.astype(F32) * to_float((254 << 23) - to_bits(unit))).astype(jnp.float16), unit

    def factor(self, own: pl.Slice) -> Array | float:
        return load(self.scale.at[own], self.result_layout)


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
        return min(max(super().share, 8), 16)  # A copy of the scales is a multiple of 128 bytes.

    def times(self, x: Ref, held: Sequence[Ref], start: int) -> Array:
        layout, blocks = by_blocks(8), x.shape[0] // 64
        size = max(self.piece // 128, 4)  # In float32, half as many fit the registers.

        def add_piece(index: Array, total: Array) -> Array:
            at = pl.ds(start // 64 + index * size, size)
            levels = look_up(held[0].at[:, at], self.levels)
            token = load_in_blocks(x.at[pl.ds(index * size * 64, size * 64)])
            terms = levels * spread(token.astype(F32), (1, 2), levels.shape, layout)
            terms *= spread(load(held[1].at[:, at], layout.reduce(2)), (0, 1), levels.shape, layout)
            return _sum([total, *(terms[:, first : first + 4] for first in range(0, size, 4))])

        zeros = plgpu.layout_cast(jnp.zeros((self.share, 4, 64), F32), layout)
        return lax.fori_loop(0, blocks // size, add_piece, zeros).sum(2).sum(1)


def in_float32(weights: Array) -> Array:
    if weights.dtype != jnp.int8:
        return weights.astype(F32)
    # Added to the bits of 1.5 * 2^23, an integer becomes a float. Converting it is four times slower.
    return to_float(weights.astype(jnp.int32) + 0x4B400000) - 1.5 * 2**23


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
