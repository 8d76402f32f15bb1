"""Products of a batch of tokens with several matrices in one launch. Alone, each would mostly be latency.

The weights are the left factor, since the tensor cores take 64 rows of that, and as few as 8 of the right.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.chain import ROOM, Chain, Wait
from rwkv_jax.ops.fused.launch import BF16, F32, in_turn, load, spread, store
from rwkv_jax.ops.fused.matrices import Int8, in_float32
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import TILE, Ref
from rwkv_jax.ops.wkv7.modes import interpreting, is_portable

MULTIPLE = 64  # Of which both sides of a matrix must be.
TOKENS = (*range(8, 65, 8), 128, 256)  # With more, a wide product fills the GPU by itself.
TOKENS_IF_NARROW = (*TOKENS, *range(384, 1153, 128))
NARROW = 512  # The most outputs of a low-rank map's first half.
_INT8_STAGES = 4  # Early copies of more would only hold up other programs' reads.
_ROOM_FOR_TWO, _ROOM_ALONE = 108 * 1024, 210 * 1024  # More tokens take more room beside the weights.


def grouped(chain: Chain, jobs: Sequence[Product]) -> list[Float[Array, "B parts*Out"]]:
    """A job's matrix is a `Matrix` or an `Int8`."""
    tokens = len(jobs[0].x)
    # A portable program copies and multiplies in turn, so at 64 tokens two share each multiprocessor.
    band = min(tokens, 128 if not is_portable() else 32 if tokens == 64 else 64)
    # A low-rank map's first half is cut finely, so that it takes no longer than its wide neighbours.
    wide = 128 if tokens > 128 and not is_portable() else 64
    heights = [math.gcd(job.matrix.outputs, wide if job.matrix.outputs > NARROW else 64) for job in jobs]
    grids = [
        (job.matrix.outputs // h, job.parts, tokens // band) for job, h in zip(jobs, heights, strict=True)
    ]

    def matmuls(program: Array, wait: Wait, jobs: list[Product], outs: list[Ref]) -> None:
        def work(index: int, place: Array) -> None:
            _, parts, bands = grids[index]
            rows = pl.ds(lax.div(place, parts * bands) * heights[index], heights[index])
            own = pl.ds(lax.rem(place, bands) * band, band)
            _tile(jobs[index], rows, lax.rem(lax.div(place, bands), parts), own, wait, outs[index])

        in_turn(list(map(math.prod, grids)), work, program)

    outs = [jax.ShapeDtypeStruct((tokens, job.parts * job.matrix.outputs), job.dtype) for job in jobs]
    return chain.add(matmuls, outs, sum(map(math.prod, grids)), list(jobs))


def _tile(job: Product, rows: pl.Slice, part: Array, tokens: pl.Slice, wait: Wait, out: Ref) -> None:
    weights, height, band = job.matrix.weights, int(rows.size), int(tokens.size)
    inputs, is_int8 = job.x.shape[1] // job.parts, isinstance(job.matrix, Int8)
    depth = math.gcd(inputs, 128 if band <= (32 if is_portable() else 64) else 64)
    steps, step_bytes = inputs // depth, depth * (height * weights.dtype.itemsize + 2 * band)
    room = ROOM if band <= 16 or is_portable() else _ROOM_FOR_TWO if band <= 64 else _ROOM_ALONE
    stages = min(room // step_bytes, steps, _INT8_STAGES if is_int8 else steps)
    # A large product runs on while the next begins, and so keeps its slot for one more step.
    overlap = int(band > 64 and not is_int8 and stages > 1)
    ahead = stages - (is_portable() and stages < steps)  # The slots that are filled at the start.

    def multiply(left: Ref, right: Ref, full: Ref) -> Array:
        def first(step: Array) -> Array:
            return part * inputs + step * depth

        def fetch_weights(step: Array) -> None:
            slot, at = lax.rem(step, stages), pl.ds(lax.rem(first(step), weights.shape[1]), depth)
            tiles.fetch(weights.at[rows, at], left.at[slot], full.at[slot])

        def fetch_tokens(step: Array) -> None:
            slot = lax.rem(step, stages)
            tiles.fetch(job.x.at[tokens, pl.ds(first(step), depth)], right.at[slot], full.at[slot])

        def fetch(step: Array) -> None:
            fetch_weights(step)
            fetch_tokens(step)

        def factors(slot: Array) -> tuple[Any, Ref]:
            held = left.at[slot]
            return _widened(held) if is_int8 else held, tiles.transposed(right.at[slot])

        def accumulate(total: Ref) -> Array:
            @pl.loop(0, steps)
            def each_step(step: Array) -> None:
                plgpu.barrier_wait(full.at[slot := lax.rem(step, stages)])
                plgpu.wgmma(total, *factors(slot))
                plgpu.wgmma_wait(overlap)
                following = step + stages - overlap
                pl.when((step >= overlap) & (following < steps))(lambda: fetch(following))

            return total[...]

        def add_step(step: Array, total: Array) -> Array:
            @pl.when(step + ahead < steps)
            def go_on() -> None:  # Portable copies are awaited by their number.
                fetch(step + ahead)
                tiles.await_fetched(full, later=2 * ahead)

            pl.when(step + ahead == steps)(lambda: tiles.await_fetched(full))
            return tiles.product(factors(lax.rem(step, stages)), onto=total)

        pl.loop(0, ahead)(fetch_weights)
        wait()
        pl.loop(0, ahead)(fetch_tokens)
        if not is_portable():
            return pl.run_scoped(accumulate, plgpu.ACC((height, band), F32))
        tiles.await_fetched(full)
        return lax.fori_loop(0, steps, add_step, plgpu.layout_cast(jnp.zeros((height, band), F32), TILE))

    scale = load(job.matrix.scale.at[rows], tiles.BY_ROW) if is_int8 else None
    tile = pl.run_scoped(
        multiply,
        tiles.shared_tiles(stages, height, depth, dtype=weights.dtype),
        tiles.shared_tiles(stages, band, depth),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    )
    tile = tile if scale is None else tile * spread(scale, (0,), tile.shape, TILE)
    place = tokens, pl.ds(part * job.matrix.outputs + rows.start, height)
    _finish(job, tile, None if job.onto is None else job.onto.at[place], out.at[place])


def _widened(held: Ref) -> Array:
    codes = plgpu.layout_cast(plgpu.load(held, layout=plgpu.Layout.WGMMA_UPCAST_2X), TILE)
    # The direct conversion subtracts in bfloat16, which no card before Hopper can.
    return (in_float32(codes) if is_portable() else codes).astype(BF16)


def _finish(job: Product, tile: Array, onto: Ref | None, out: Ref) -> None:
    """The tile has a column for each token, and the arrays a row."""
    turned = plgpu.Layout.WGMMA_TRANSPOSED
    if interpreting():  # The interpreter cannot transpose a reference to global memory.
        tile = tile.T
    else:
        tile = plgpu.layout_cast(tile, turned)
        onto, out = None if onto is None else tiles.transposed(onto), tiles.transposed(out)
    tile = tile if onto is None else tile + load(onto, turned).astype(F32)
    store(out, (job.then(tile) if job.then else tile).astype(job.dtype))
