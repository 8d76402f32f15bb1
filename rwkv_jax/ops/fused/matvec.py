"""Products of a few tokens with several matrices, in one launch and at the speed of memory.

Each program asks for its share of the weights before the kernel in front has ended, so memory is never idle.
Quantised weights are expanded in registers.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.launch import BF16, F32, Layout, await_inputs, by_rows, kernel, load, rounded, spread
from rwkv_jax.ops.fused.lookup import look_up
from rwkv_jax.ops.wkv7.hopper_tiles import Ref

WEIGHTS = 2**14  # For each program.
_PIECE = 2048  # Inputs that are in registers at once.
NIBBLE_BLOCKS = 16
_BOX = 256  # The longest side of a copy that is not contiguous.


class Matrix(struct.PyTreeNode):
    """Bfloat16 weights [Out, In]. Outside a kernel the leaves are arrays, and inside it references."""

    weights: Ref

    @property
    def outputs(self) -> int:
        return self.weights.shape[0]

    @property
    def share(self) -> int:
        """The outputs of one program."""
        return math.gcd(self.outputs, 1 << max((WEIGHTS // self.inputs).bit_length() - 1, 2))

    @property
    def inputs(self) -> int:
        return self.weights.shape[1]

    @property
    def result_layout(self) -> Layout:
        return by_rows(32, 8).reduce(1)

    def viewed(self, x: Float[Array, "B In"]) -> Array:
        """The tokens in the shape that `times` reads."""
        return x

    def parts(self, own: pl.Slice) -> list[Ref]:
        """What a program copies."""
        return [self.weights.at[own]]

    def fetch(self, part: Ref, target: Ref, arrived: Ref) -> None:
        plgpu.copy_gmem_to_smem(part, target, arrived, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    @property
    def copies(self) -> int:
        return 1

    def factor(self, own: pl.Slice) -> Array | float:
        return 1.0

    def times(self, x: Ref, held: Sequence[Ref]) -> Array:
        layout = by_rows(32, 8)

        def piece(at: pl.Slice) -> Array:
            weights, token = self.widened(load(held[0].at[:, at], layout)), load(x.at[at], layout.reduce(0))
            return (weights * spread(token.astype(F32), (1,), weights.shape, layout)).sum(1)

        return _sum(map(piece, _slices(self.inputs, _PIECE)))

    def widened(self, weights: Array) -> Array:
        return weights.astype(F32)


class Int8(Matrix):
    """Each row has a scale."""

    scale: Ref

    def factor(self, own: pl.Slice) -> Array | float:
        return load(self.scale.at[own], self.result_layout)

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
    def layout(self) -> Layout:
        return plgpu.Layout.TILED(plgpu.Tiling(((4, 4, 32), (4,))), (-4,), (-3, -2), -1)

    @property
    def result_layout(self) -> Layout:
        return self.layout.reduce(1).reduce(1)

    def viewed(self, x: Float[Array, "B In"]) -> Array:
        return lax.bitcast_convert_type(x.reshape(len(x), -1, 32, 2), jnp.int32)  # A word for each byte.

    def parts(self, own: pl.Slice) -> list[Ref]:
        return [self.weights.at[own], self.scale.at[own]]

    @property
    def copies(self) -> int:
        return 2

    @property
    def share(self) -> int:
        return max(super().share, 8)  # A copy is a multiple of 128 bytes.

    def times(self, x: Ref, held: Sequence[Ref]) -> Array:
        layout, blocks = self.layout, self.inputs // 64
        size = math.gcd(blocks, NIBBLE_BLOCKS)

        def add_piece(index: Array, total: Array) -> Array:
            at = pl.ds(index * size, size)
            codes, pairs = load(held[0].at[:, at], layout), load(x.at[at], layout.reduce(0))
            tokens = (lax.bitcast_convert_type(bits, F32) for bits in (pairs << 16, pairs & -0x10000))
            terms = _sum(
                level * spread(token, (1, 2), codes.shape, layout)
                for level, token in zip(look_up(codes, self.levels, layout), tokens, strict=True)
            )
            terms *= spread(load(held[1].at[:, at], layout.reduce(2)), (0, 1), codes.shape, layout)
            return _sum([total, *(terms[:, first : first + 4] for first in range(0, size, 4))])

        zeros = plgpu.layout_cast(jnp.zeros((self.share, 4, 32), F32), layout)
        return lax.fori_loop(0, blocks // size, add_piece, zeros).sum(2).sum(1)


class Transposed(Matrix):
    """`weights` is [In, Out], as in a low-rank map."""

    @property
    def outputs(self) -> int:
        return self.weights.shape[1]

    @property
    def inputs(self) -> int:
        return self.weights.shape[0]

    @property
    def share(self) -> int:
        return max(min(super().share, 32), 8)

    @property
    def result_layout(self) -> Layout:
        return by_rows(4, 2).reduce(0)

    def parts(self, own: pl.Slice) -> list[Ref]:
        return [self.weights.at[:, own]]

    def fetch(self, part: Ref, target: Ref, arrived: Ref) -> None:
        for at in _slices(self.inputs, _BOX):
            plgpu.copy_gmem_to_smem(part.at[at], target.at[at], arrived)

    @property
    def copies(self) -> int:
        return len(_slices(self.inputs, _BOX))

    def times(self, x: Ref, held: Sequence[Ref]) -> Array:
        layout, size = by_rows(4, 2), math.gcd(self.inputs, 1024) if self.inputs > 512 else self.inputs

        def add_piece(index: Array, total: Array) -> Array:
            at = pl.ds(index * size, size)
            weights, token = load(held[0].at[at], layout), load(x.at[at], layout.reduce(1))
            terms = weights.astype(F32) * spread(token.astype(F32), (0,), weights.shape, layout)
            return total + _sum(terms[first : first + 32] for first in range(0, size, 32))

        zeros = plgpu.layout_cast(jnp.zeros((32, self.share), F32), layout)
        return lax.fori_loop(0, self.inputs // size, add_piece, zeros).sum(0)


class Product(struct.PyTreeNode):
    """`onto + then(matrix x)` for each token."""

    matrix: Matrix
    x: Float[Array, "B In"]
    onto: Float[Array, "B Out"] | None = None
    then: Callable[[Array], Array] | None = struct.field(pytree_node=False, default=None)
    dtype: DTypeLike = struct.field(pytree_node=False, default=BF16)


def products(*jobs: Product) -> list[Float[Array, "B Out"]]:
    def matvec(jobs: list[Product], outs: list[Ref]) -> None:
        program = lax.axis_index("program")
        for job, out, (low, high) in zip(jobs, outs, itertools.pairwise(firsts), strict=True):
            pl.when((program >= low) & (program < high))(functools.partial(_share, job, program - low, out))

    firsts = [0, *itertools.accumulate(job.matrix.outputs // job.matrix.share for job in jobs)]
    outs = [jax.ShapeDtypeStruct((len(job.x), job.matrix.outputs), job.dtype) for job in jobs]
    viewed = [job.replace(x=job.matrix.viewed(job.x)) for job in jobs]
    return kernel(matvec, outs, {"program": firsts[-1]})(viewed)


def _share(job: Product, program: Array, out: Ref) -> None:
    matrix = job.matrix
    own = pl.ds(program * matrix.share, matrix.share)
    parts = matrix.parts(own)

    def multiply(held: list[Ref], arrived: Ref) -> None:
        for source, target in zip(parts, held, strict=True):
            matrix.fetch(source, target, arrived)
        factor = matrix.factor(own)
        await_inputs()
        plgpu.barrier_wait(arrived)

        @pl.loop(0, out.shape[0])
        def each_token(row: Array) -> None:
            onto = None if job.onto is None else load(job.onto.at[row, own], matrix.result_layout)
            total = factor * matrix.times(job.x.at[row], held)
            total = total if job.then is None else job.then(total)
            out[row, own] = (total if onto is None else rounded(total) + onto).astype(job.dtype)

    buffers = [plgpu.SMEM(part.shape, part.dtype) for part in parts]
    pl.run_scoped(multiply, buffers, plgpu.Barrier(num_arrivals=matrix.copies))


def _slices(count: int, most: int) -> list[pl.Slice]:
    return [pl.ds(first, min(most, count - first)) for first in range(0, count, most)]


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
