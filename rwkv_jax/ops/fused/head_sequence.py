"""Many tokens of RWKV-7 between its projections: the WKV-7 kernel, with the work around it inside."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from rwkv_jax.ops.fused import heads
from rwkv_jax.ops.fused.heads import Channels, N, Projected
from rwkv_jax.ops.fused.launch import F32, kernel, load
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import hopper_tiles as tiles
from rwkv_jax.ops.wkv7.hopper import Scratch, advance, scratch_for, walk
from rwkv_jax.ops.wkv7.hopper_tiles import Ref, across, publish, window
from rwkv_jax.ops.wkv7.inputs import CHUNK, Matrix, document_begins
from rwkv_jax.ops.wkv7.parts import Goal, count_parts, in_parts

_BANDS = CHUNK // 8  # Half of a wide tile is contiguous only eight rows at a time.


def head_sequence(
    x: Projected, weights: Channels, epsilon: float, state: Matrix, span: Span
) -> tuple[Float[Array, "B T D"], Matrix]:
    """What the output projection reads, and the last state. T is a whole number of chunks."""
    batch, length, width = x.r.shape
    parts = count_parts(batch * width // N, length)
    parts = 1 if length % (parts * CHUNK) else parts
    span = span._replace(starts=jnp.zeros((batch, length), bool) if span.starts is None else span.starts)
    x, span = jax.tree.map(lambda t: t.reshape(batch * parts, -1, *t.shape[2:]), (x, span))
    begins = document_begins(span.starts)

    def run(goal: Goal, state: Matrix) -> list[Array]:
        # The state does not depend on r or the gate, and its scale not on the values.
        unused = {"outputs": [], "shift": ["r", "gate"], "scale": ["r", "gate", "v", "residual", "first_v"]}
        used = x._replace(**dict.fromkeys(unused[goal]))
        copies = len(jax.tree.leaves(used._replace(gate=None, first_v=None))) + _BANDS * (
            used.first_v is not None
        )
        scratch = [*scratch_for(copies), plgpu.Barrier()]
        body = functools.update_wrapper(functools.partial(_wkv7_fused, goal, epsilon), _wkv7_fused)
        outputs = [state, x.r] if goal == "outputs" else [state]
        grid = {"sequence": len(state), "head": width // N}
        return kernel(body, outputs, grid, scratch)(used, weights, begins, span.lengths, state)

    state, (y,) = in_parts(run, state, parts)
    return y.reshape(batch, length, width), state


def _wkv7_fused(
    goal: Goal,
    epsilon: float,
    x: Projected,
    weights: Channels,
    begins: Ref,
    lengths: Ref | None,
    state_in: Ref,
    outputs: list[Ref],
    *rest: Ref,
) -> None:
    scratch, gated = Scratch(*rest[:-1]), rest[-1]
    sequence, chunks = lax.axis_index("sequence"), begins.shape[1]

    def places(chunk: Array | int) -> Projected:
        """The recurrence's inputs are made where their sources arrive.

        With one more tile, two programs would not share a multiprocessor. So the gate borrows the next
        decay's, and the first layer's values half of the system's, each until that is needed.
        """
        r, log_w, k, v, a, b = scratch.inputs(chunk)
        returning = (None, None) if x.residual is None else (a, scratch.system.at[0, :, pl.ds(N, N)])
        return Projected(r, k, v, log_w, b, scratch.inputs(chunk + 1)[1], *returning)

    def fetch(chunk: Array | int, *names: str, barrier: Ref = scratch.arrived) -> None:
        for name in names:
            if (source := getattr(x, name)) is not None:
                plgpu.copy_gmem_to_smem(window(source, chunk), getattr(places(chunk), name), barrier)

    def fetch_late(chunk: Array | int) -> None:
        fetch(chunk, "decay")
        for band in (pl.ds(8 * index, 8) for index in range(0 if x.first_v is None else _BANDS)):
            source, target = window(x.first_v, chunk), places(chunk).first_v
            plgpu.copy_gmem_to_smem(source.at[band], target.at[band], scratch.arrived)

    def fetch_early(chunk: Array | int) -> None:
        fetch(chunk, "r", "k", "v", "rate", "residual")
        plgpu.copy_gmem_to_smem(begins.at[sequence, chunk], scratch.begins, scratch.arrived)

    def read(ref: Ref) -> Array:
        if len(ref.shape) == 1:
            return tiles.down(load(ref, tiles.BY_COLUMN).astype(F32))
        return tiles.read(ref).astype(F32)

    def total(tile: Array) -> Array:
        return across(tile.sum(1))

    def step(chunk: Array, s: Array) -> Array:
        plgpu.barrier_wait(scratch.arrived)
        zero = jnp.minimum(scratch.begins[CHUNK - 1] + 1, 0)  # It keeps the weights' loads in the loop.
        own = jax.tree.map(lambda t: t.at[pl.ds((lax.axis_index("head") + zero) * N, N)], weights)
        here, (r, log_w, k, v, a, b) = places(chunk), scratch.inputs(chunk)

        def put(*writes: tuple[Ref, Array]) -> None:
            if lengths is not None:  # In padding nothing decays, and nothing is written or erased.
                valid = across(tiles.row_numbers()) < lengths[sequence] - chunk * CHUNK
                writes = tuple((ref, jnp.where(valid, tile, 0)) for ref, tile in writes)
            publish(*writes)

        fetch(chunk, "gate", barrier=gated)
        put((log_w, heads.log_decay(here, own, read)))
        if x.v is not None:
            put((v, heads.values(here, own, read)))
        made = heads.keys(here, own, read, total)
        bonus: Any = None if x.r is None else (read(r) * made[0] * read(own.bonus)).sum(1)
        put(*zip((k, a, b), made, strict=True))

        def scaled() -> None:
            pl.when(chunk + 1 < chunks)(lambda: fetch_early(chunk + 1))

        def solved() -> Callable[[Array], Array]:
            if x.gate is not None:
                plgpu.barrier_wait(gated)
                gate = tiles.read(here.gate)
                plgpu.commit_smem()  # The copy below must not overtake that read.
            pl.when(chunk + 1 < chunks)(lambda: fetch_late(chunk + 1))
            return lambda y: (heads.normed(y, own, read, total, epsilon) + across(bonus) * read(v)) * gate

        return advance(scratch, chunk, s, goal, outputs[1:], scaled, solved)

    fetch_early(0)
    fetch_late(0)
    walk(step, chunks, state_in, outputs[0])
