"""Products of a few tokens with several matrices, in one launch and at the speed of memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import struct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused.launch import BF16, flat, has_room, in_turn, kernel, load, rounded, store
from rwkv_jax.ops.fused.mixes import Shifted, Vector, blended, keep_newest
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref


class Blend(NamedTuple):
    """Tokens that each program makes for itself while its weights arrive, which spares a launch."""

    source: Shifted
    share: Vector


class Product(struct.PyTreeNode):
    """`then(onto + matrix x)` for each token."""

    matrix: Any
    x: Any  # [B, In], or a `Blend`.
    onto: Float[Array, "B Out"] | None = None
    then: Callable[[Array], Array] | None = struct.field(pytree_node=False, default=None)
    dtype: DTypeLike = struct.field(pytree_node=False, default=BF16)


def products(jobs: Sequence[Product]) -> list[Float[Array, "B Out"]]:
    return _launch(jobs, None)


def product_and_shift(
    job: Product, source: Shifted, targets: Int[Array, "B 1"]
) -> tuple[Float[Array, "B Out"], Float[Array, "B D"]]:
    """It also replaces `source.last`, which the launch that blended with it could not do in place."""
    newest = jax.new_ref(source.last)
    (result,) = _launch([job], (source.replace(last=None), targets, newest))
    return result, jax.freeze(newest)


def _launch(jobs: Sequence[Product], shift: tuple | None) -> list[Array]:
    def matvec(jobs: list[Product], shift: tuple | None, outs: list[Ref]) -> None:
        def work(index: int, program: Array) -> None:
            if index < len(jobs):
                _share(jobs[index], program, outs[index])
            elif shift is not None:
                _shift(program, *shift)

        in_turn(counts, work)

    rows = len(jax.tree.leaves(jobs[0].x)[0])
    counts = [job.matrix.outputs // job.matrix.share for job in jobs] + [rows] * (shift is not None)
    outs = [jax.ShapeDtypeStruct((rows, job.matrix.outputs), job.dtype) for job in jobs]
    return kernel(matvec, outs, {"program": sum(counts)})(list(jobs), shift)


def _shift(row: Array, source: Shifted, targets: Ref, newest: Ref) -> None:
    keep_newest(source.normed(source.token(row)), targets[row, 0], newest)


def _share(job: Product, program: Array, out: Ref) -> None:
    matrix = job.matrix
    own = pl.ds(program * matrix.share, matrix.share)
    parts = matrix.parts(own)

    def multiply(held: list[Ref], staged: Ref, arrived: Ref) -> None:
        for source, target in zip(parts, held, strict=False):
            tiles.fetch(source, target, arrived, is_run=True)
        factor = matrix.factor(own)

        @pl.loop(0, out.shape[0])
        def each_token(row: Array) -> None:
            onto = None if job.onto is None else load(job.onto.at[row, own], matrix.result_layout)
            staged[...] = _token(job.x, row, flat(matrix.inputs))
            pl.when(row == 0)(lambda: tiles.await_fetched(arrived))
            total = factor * matrix.times(staged, held or parts)
            total = total if onto is None else rounded(total) + onto
            store(out.at[row, own], (job.then(total) if job.then else total).astype(job.dtype))

    buffers = [plgpu.SMEM(part.shape, part.dtype) for part in parts]
    token = plgpu.SMEM((matrix.inputs,), BF16)
    buffers = buffers if has_room([*buffers, token]) else []
    pl.run_scoped(multiply, buffers, token, plgpu.Barrier(num_arrivals=len(parts)))


def _token(x: Ref | Blend, row: Array, layout: Any) -> Array:
    if not isinstance(x, Blend):
        return load(x.at[row], layout)
    token, previous, share = x.source.token(row), x.source.previous(row), load(x.share, layout)
    return blended(x.source.normed(token), previous, share)
