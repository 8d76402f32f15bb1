"""Products of a few tokens with several matrices, in one launch and at the speed of memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused.chain import Chain, Wait
from rwkv_jax.ops.fused.launch import BF16, flat, has_room, in_turn, load, rounded, store
from rwkv_jax.ops.fused.matrices import ROWS
from rwkv_jax.ops.fused.mixes import Shifted, Vector, blended, keep_token
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

_STAGED = 4096


class Blend(NamedTuple):
    """Tokens that each program makes for itself while its weights arrive, which spares a launch."""

    source: Shifted
    share: Vector


class Product(struct.PyTreeNode):
    """`then(onto + matrix x)` for each token.

    In `parts`, each piece of `x` gives a result of its own, and those lie side by side. If `x` is wider than
    the matrix, each piece meets all of it. With `defers_scales`, a float8 product's result is its `Sums`.
    """

    matrix: Any
    x: Any  # [B, In], or a `Blend`.
    onto: Float[Array, "B Out"] | None = None
    then: Callable[[Array], Array] | None = struct.field(pytree_node=False, default=None)
    dtype: DTypeLike = struct.field(pytree_node=False, default=BF16)
    parts: int = struct.field(pytree_node=False, default=1)
    defers_scales: bool = struct.field(pytree_node=False, default=False)


def products(
    chain: Chain, jobs: Sequence[Product], shift: tuple[Shifted, Int[Array, " B"]] | None = None
) -> list[Float[Array, "B Out"]]:
    """With a `shift` and its targets, it replaces `last`, which the stage that blended with it could not."""

    def matvec(program: Array, wait: Wait, jobs: list[Product], shift: tuple | None, outs: list[Ref]) -> None:
        def work(index: int, place: Array) -> None:
            if index < len(jobs):
                _share(jobs[index], place, wait, outs[index])
            elif shift is not None:
                keep_token(place, wait, *shift)

        in_turn(counts, work, program)

    rows = len(jax.tree.leaves(jobs[0].x)[0])
    counts = [job.matrix.programs for job in jobs] + [rows] * (shift is not None)
    outs = [jax.ShapeDtypeStruct((rows, job.matrix.outputs), job.dtype) for job in jobs]
    return chain.add(matvec, outs, sum(counts), list(jobs), shift)


def _share(job: Product, program: Array, wait: Wait, out: Ref) -> None:
    matrix, layout = job.matrix, job.matrix.result_layout
    rows = matrix.share + matrix.extra
    first = jnp.minimum(program * rows, matrix.outputs - rows)  # The last program may repeat a few.
    spans = [pl.ds(first, matrix.share), pl.ds(first + matrix.share, matrix.extra)][: 1 + bool(matrix.extra)]
    parts = matrix.parts(spans[0])
    # A long token passes through shared memory in pieces, to leave room for more programs.
    size = matrix.inputs if isinstance(job.x, Blend) or matrix.inputs <= _STAGED else matrix.inputs // 2
    size = matrix.inputs if size % matrix.piece else size

    def multiply(held: list[Ref], staged: Ref, arrived: Ref) -> None:
        for source, target in zip(parts, held, strict=False):
            tiles.fetch(source, target, arrived, is_run=True)
        extras = [load(matrix.weights.at[span], ROWS) for span in spans[1:]]
        factors = [matrix.factor(span) for span in spans]

        @pl.loop(0, out.shape[0])
        def each_token(row: Array) -> None:
            pieces = _token(job.x, row, size, lambda: pl.when(row == 0)(wait))
            ontos = [None if job.onto is None else load(job.onto.at[row, span], layout) for span in spans]
            pl.when(row == 0)(lambda: tiles.await_fetched(arrived))
            sums = []
            for index, piece in enumerate(pieces):
                staged[...] = piece
                sums.append(matrix.times(staged, held or parts, index * size))
            totals = [sum(sums[1:], sums[0]), *(matrix.extra_times(staged, each) for each in extras)]
            for span, total, factor, onto in zip(spans, totals, factors, ontos, strict=True):
                total = factor * total if onto is None else rounded(factor * total) + onto
                store(out.at[row, span], (job.then(total) if job.then else total).astype(job.dtype))

    buffers = [plgpu.SMEM(part.shape, part.dtype) for part in parts]
    token = plgpu.SMEM((size,), BF16)
    buffers = buffers if has_room([*buffers, token]) else []
    pl.run_scoped(multiply, buffers, token, plgpu.Barrier(num_arrivals=len(parts)))


def _token(x: Ref | Blend, row: Array, size: int, wait: Wait) -> list[Array]:
    if not isinstance(x, Blend):
        wait()
        return [load(x.at[row, pl.ds(first, size)], flat(size)) for first in range(0, x.shape[1], size)]
    normed, previous, share = x.source.norm(), x.source.previous(row), load(x.share, flat(size))
    wait()
    return [blended(normed(x.source.token(row)), previous, share)]
