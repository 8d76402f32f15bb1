"""Large products whose results are finished in registers, before they would be written.

A program stays on its multiprocessor and takes one tile of 128 x 256 after another. Two warpgroups multiply
half each, while a third keeps a ring of operands filled.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rwkv_jax import devices
from rwkv_jax.ops.fused.launch import BF16, F32, kernel, load
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref
from rwkv_jax.ops.wkv7.modes import is_portable

ROWS, COLUMNS, DEPTH = 128, 256, 64
_STAGES = 4
_BAND = 16  # Tiles of rows that are worked on together, so that their operands stay in the cache.
_PAIR = 2  # Programs that share each copy of the weights.

Tokens = Float[Array, "M In"]
Weights = Float[Array, "Out In"]
Term = tuple[Tokens, Weights]


def fits(tokens: int, weights: Weights) -> bool:
    if is_portable():  # These kernels are built around Hopper's instructions.
        return False
    return not (tokens % (ROWS * _PAIR) or weights.shape[0] % COLUMNS or weights.shape[1] % DEPTH)


def product_then(terms: Sequence[Term], then: Callable[[Array], Array]) -> Float[Array, "M Out"]:
    """`then` of the sum of the terms' products."""

    def finish(tile: Array, rows: pl.Slice, column: Array, out: Ref, staging: Ref) -> None:
        for part in range(COLUMNS // 64):
            through = staging.at[lax.axis_index("role"), part % 2]
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            target = out.at[rows, pl.ds(column * COLUMNS + part * 64, 64)]
            tiles.send(then(tile[:, part * 64 : part * 64 + 64]), through, target, wait=False)

    out = jax.ShapeDtypeStruct((len(terms[0][0]), len(terms[0][1])), BF16)
    return _tiled(finish, terms, (), out, [tiles.shared_tiles(2, 2, 64, 64)])


def summarise_logits(x: Tokens, weights: Weights, targets: Int[Array, " M"]) -> tuple[Array, Array, Array]:
    """Each target's log-probability, its logit, and the largest logit. No logits reach memory."""

    def finish(tile: Array, rows: pl.Slice, column: Array, targets: Ref, outs: Sequence[Ref]) -> None:
        place = tiles.across(load(targets.at[rows], tiles.BY_ROW) - column * COLUMNS, COLUMNS)
        chosen = jnp.where(place == tiles.down(tiles.column_numbers(COLUMNS)), tile, 0).sum(1)
        best = tile.max(1)
        total = jnp.exp(tile - tiles.across(best, COLUMNS)).sum(1)
        for out, value in zip(outs, (chosen, best, total), strict=True):
            out[column, rows] = value

    outs = [jax.ShapeDtypeStruct((len(weights) // COLUMNS, len(x)), F32)] * 3
    chosen, tops, totals = _tiled(finish, [(x, weights)], (targets,), outs, [])
    chosen, best = chosen.sum(0), tops.max(0)
    return chosen - best - jnp.log((totals * jnp.exp(tops - best)).sum(0)), chosen, best


def _tiled(
    finish: Callable[..., None], terms: Sequence[Term], more: tuple, out: Any, scratch: list[Any]
) -> Any:
    down, across = len(terms[0][0]) // (ROWS * _PAIR), len(terms[0][1]) // COLUMNS
    *firsts, steps = itertools.accumulate((x.shape[1] // DEPTH for x, _ in terms), initial=0)
    band = math.gcd(down, _BAND // _PAIR)
    pairs = min(getattr(devices.default_device(), "core_count", 4) // _PAIR, down * across)

    def matmul(
        terms: Sequence[Term], more: tuple, out: Any, left: Ref, right: Ref, full: Ref, free: Ref, *own: Ref
    ) -> None:
        role, pair = lax.axis_index("role"), lax.axis_index("pair")
        turns = lax.div(down * across - pair + pairs - 1, pairs)

        def place(turn: Array) -> tuple[Array, Array]:
            """The first row of a tile, and the number of its column."""
            index = turn * pairs + pair
            row = lax.div(index, band * across) * band + lax.rem(index, band)
            return (row * _PAIR + lax.axis_index("twin")) * ROWS, lax.rem(lax.div(index, band), across)

        @pl.when(role == 2)
        def supply() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, turns)
            def each_tile(turn: Array) -> None:
                row, column = place(turn)

                def fetch(x: Ref, weights: Ref, first: int, step: Array) -> None:
                    count, depth = turn * steps + first + step, pl.ds(step * DEPTH, DEPTH)
                    slot = lax.rem(count, _STAGES)
                    pl.when(count >= _STAGES)(lambda: plgpu.barrier_wait(free.at[slot]))
                    plgpu.copy_gmem_to_smem(x.at[pl.ds(row, ROWS), depth], left.at[slot], full.at[slot])
                    source = weights.at[pl.ds(column * COLUMNS, COLUMNS), depth]
                    plgpu.copy_gmem_to_smem(source, right.at[slot], full.at[slot], collective_axes="twin")

                for (x, weights), first in zip(terms, firsts, strict=True):
                    pl.loop(0, x.shape[1] // DEPTH)(functools.partial(fetch, x, weights, first))

            # Its twin may still signal to this program, which must not have ended by then.
            pl.loop(0, jnp.minimum(turns * steps, _STAGES))(lambda slot: plgpu.barrier_wait(free.at[slot]))

        @pl.when(role < 2)
        def multiply() -> None:
            plgpu.set_max_registers(232, action="increase")

            def release(count: Array) -> None:
                plgpu.barrier_arrive(free.at[lax.rem(count, _STAGES)])

            @pl.loop(0, turns)
            def each_tile(turn: Array) -> None:
                def accumulate(total: Ref) -> Array:
                    @pl.loop(0, steps)
                    def each_step(step: Array) -> None:
                        slot = lax.rem(turn * steps + step, _STAGES)
                        plgpu.barrier_wait(full.at[slot])
                        plgpu.wgmma(
                            total, left.at[slot, pl.ds(role * 64, 64)], tiles.transposed(right.at[slot])
                        )
                        plgpu.wgmma_wait(1)
                        pl.when(step > 0)(lambda: release(turn * steps + step - 1))

                    return total[...]

                tile = pl.run_scoped(accumulate, plgpu.ACC((64, COLUMNS), F32))
                release(turn * steps + steps - 1)
                row, column = place(turn)
                finish(tile, pl.ds(row + role * 64, 64), column, *more, out, *own)

            plgpu.wait_smem_to_gmem(0)

    ring = [
        tiles.shared_tiles(_STAGES, ROWS, DEPTH),
        tiles.shared_tiles(_STAGES, COLUMNS, DEPTH),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        plgpu.ClusterBarrier(collective_axes=("twin",), num_arrivals=2, num_barriers=_STAGES),
    ]
    mesh: dict[str, Any] = {
        "cluster": (_PAIR,),
        "cluster_names": ("twin",),
        "num_threads": 3,
        "thread_name": "role",
    }
    return kernel(matmul, out, {"pair": pairs}, [*ring, *scratch], **mesh)(terms, more)
