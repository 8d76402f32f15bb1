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
from rwkv_jax.ops.fused.launch import BF16, F32, flat, has_room, in_turn, load, rounded, store
from rwkv_jax.ops.fused.matrices import ROWS
from rwkv_jax.ops.fused.mixes import Shifted, Tokens, Vector, blended, keep_newest
from rwkv_jax.ops.segments import NO_SLOT
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

_STAGED = 4096


class Blend(NamedTuple):
    """Tokens that each program makes for itself while its weights arrive, which spares a launch.

    The first program replaces `source.last`, so all of them blend with a copy of it, `previous`.
    """

    source: Shifted
    previous: Tokens
    share: Vector
    targets: Int[Array, " B"]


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


def products(chain: Chain, jobs: Sequence[Product], shift: Ref | None = None) -> list[Float[Array, "B Out"]]:
    """The last result is a copy of any `shift`, for a `Blend` in the next stage."""

    def matvec(program: Array, wait: Wait, jobs: list[Product], shift: Ref | None, outs: list[Ref]) -> None:
        def work(index: int, place: Array) -> None:
            if index < len(jobs):
                multiply_share(jobs[index], place, wait, lambda at, y: store(outs[index].at[at], y))
            elif shift is not None:
                previous = load(shift.at[place], flat(shift.shape[1]))
                wait()
                outs[index][place] = previous.astype(BF16)

        in_turn(counts, work, program)

    rows = len(jax.tree.leaves(jobs[0].x)[0])
    counts = [job.matrix.programs for job in jobs]
    outs = [jax.ShapeDtypeStruct((rows, job.matrix.outputs), job.dtype) for job in jobs]
    if shift is not None:
        counts, outs = [*counts, rows], [*outs, jax.ShapeDtypeStruct(shift.shape, BF16)]
    reads = max(job.matrix.nbytes for job in jobs)
    return chain.add(matvec, outs, sum(counts), list(jobs), shift, reads=reads)


def multiply_share(
    job: Product, program: Array, wait: Wait, put: Callable[[tuple[Array, pl.Slice], Array], None]
) -> None:
    """One program's outputs. `put` is given their token and span, and then their values."""
    matrix, layout = job.matrix, job.matrix.result_layout
    first = matrix.first_output(program)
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

        @pl.loop(0, jax.tree.leaves(job.x)[0].shape[0])
        def each_token(row: Array) -> None:
            pieces = _token(job.x, row, size, lambda: pl.when(row == 0)(wait), program == 0)
            ontos = [None if job.onto is None else load(job.onto.at[row, span], layout) for span in spans]
            pl.when(row == 0)(lambda: tiles.await_fetched(arrived))
            sums = []
            for index, piece in enumerate(pieces):
                staged[...], unit = matrix.staged(piece)
                sums.append(unit * matrix.times(staged, held or parts, index * size))
            totals = [sum(sums[1:], sums[0]), *(matrix.extra_times(staged, each) for each in extras)]
            for span, total, factor, onto in zip(spans, totals, factors, ontos, strict=True):
                total = factor * total if onto is None else rounded(factor * total) + onto
                put((row, span), (job.then(total) if job.then else total).astype(job.dtype))

    buffers = [plgpu.SMEM(part.shape, part.dtype) for part in parts]
    token = plgpu.SMEM((size,), matrix.token_dtype)
    buffers = buffers if has_room([*buffers, token]) else []
    pl.run_scoped(multiply, buffers, token, plgpu.Barrier(num_arrivals=len(parts)))


def _token(x: Ref | Blend, row: Array, size: int, wait: Wait, is_first: Array) -> list[Array]:
    if not isinstance(x, Blend):
        wait()
        return [load(x.at[row, pl.ds(first, size)], flat(size)) for first in range(0, x.shape[1], size)]
    normed, share, slot = x.source.norm(), load(x.share, flat(size)), x.targets[row]
    wait()
    previous, token = load(x.previous.at[row], flat(size)), x.source.token(row)
    now = normed(token)
    keep_newest(now, jnp.where(is_first, slot, NO_SLOT), x.source.last)
    return [blended(now, previous.astype(F32), share)]
