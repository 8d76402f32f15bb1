"""Products of a batch of tokens with several matrices in one launch. Alone, each would mostly be latency."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.launch import BF16, F32, in_turn, kernel, load
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref
from rwkv_jax.ops.wkv7.modes import is_portable

TOKENS = (64, 128, 256)  # With more, a product fills the GPU by itself.
_STAGES = 5
MULTIPLE = _NARROW = 32


def fits(tokens: int, matrix: Float[Array, "Out In"]) -> bool:
    return tokens in TOKENS and not any(size % MULTIPLE for size in matrix.shape)


def grouped(jobs: Sequence[Product]) -> list[Float[Array, "B Out"]]:
    """A job's matrix is an array that `fits`."""
    tokens = len(jobs[0].x)
    rows = 128 if tokens > 128 and not is_portable() else 64
    # A low-rank map's first half is cut finely, so that it takes no longer than its wide neighbours.
    wide = 64 if is_portable() else 128
    widths = [wide if len(job.matrix) % 256 == 0 and len(job.matrix) > 512 else _NARROW for job in jobs]
    counts = [len(job.matrix) // width for job, width in zip(jobs, widths, strict=True)]

    def matmuls(jobs: list[Product], outs: list[Ref]) -> None:
        own = pl.ds(jax.lax.axis_index("band") * rows, rows)
        in_turn(counts, lambda at, tile: _tile(jobs[at], own, pl.ds(tile * widths[at], widths[at]), outs[at]))

    outs = [jax.ShapeDtypeStruct((tokens, len(job.matrix)), BF16) for job in jobs]
    return kernel(matmuls, outs, {"program": sum(counts), "band": tokens // rows})(list(jobs))


def _tile(job: Product, rows: pl.Slice, columns: pl.Slice, out: Ref) -> None:
    inputs = job.matrix.shape[1]
    depth = 32 if inputs % 64 else 64
    steps = inputs // depth
    stages, height, width = (
        _STAGES if is_portable() else min(_STAGES, steps),
        int(rows.size),
        int(columns.size),
    )

    def multiply(left: Ref, right: Ref, full: Ref, through: Ref) -> None:
        def fetch(step: Array | int) -> None:
            # Portable copies are awaited by their number, so past the end the last is repeated.
            first = (jnp.minimum(step, steps - 1) if is_portable() else step) * depth
            at, slot = pl.ds(first, depth), jax.lax.rem(step, stages)
            tiles.fetch(job.x.at[rows, at], left.at[slot], full.at[slot])
            tiles.fetch(job.matrix.at[columns, at], right.at[slot], full.at[slot])

        def accumulate(total: Ref) -> Array:
            @pl.loop(0, steps)
            def each_step(step: Array) -> None:
                slot = jax.lax.rem(step, stages)
                plgpu.barrier_wait(full.at[slot])
                plgpu.wgmma(total, left.at[slot], tiles.transposed(right.at[slot]))
                plgpu.wgmma_wait(1)
                pl.when((step > 0) & (step + stages <= steps))(lambda: fetch(step + stages - 1))

            return total[...]

        def add_step(step: Array, total: Array) -> Array:
            slot = jax.lax.rem(step, stages)
            fetch(step + stages - 1)
            tiles.await_fetched(full.at[slot], later=2 * (stages - 1))
            return tiles.product((left.at[slot], tiles.transposed(right.at[slot])), onto=total)

        pl.loop(0, stages - is_portable())(fetch)
        onto = None if job.onto is None else load(job.onto.at[rows, columns], tiles.TILE)
        if is_portable():
            zeros = plgpu.layout_cast(jnp.zeros((height, width), F32), tiles.TILE)
            tile = jax.lax.fori_loop(0, steps, add_step, zeros)
            tiles.await_fetched(full)
        else:
            tile = pl.run_scoped(accumulate, plgpu.ACC((height, width), F32))
        tile = tile if onto is None else tile + onto.astype(F32)
        tiles.send(job.then(tile) if job.then else tile, through, out.at[rows, columns], wait=False)
        tiles.await_sent()

    pl.run_scoped(
        multiply,
        tiles.shared_tiles(stages, height, depth),
        tiles.shared_tiles(stages, width, depth),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        tiles.shared_tiles(height, width),
    )
