"""Many tokens of RWKV-7 between its projections: the WKV-7 kernel, with the work around it inside."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from rwkv_jax.ops.fused import heads
from rwkv_jax.ops.fused.float8 import Sums
from rwkv_jax.ops.fused.heads import Channels, N, Projected
from rwkv_jax.ops.fused.launch import F32, kernel, load
from rwkv_jax.ops.segments import BAND, Segments, set_slots
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu import Scratch, advance, scratch_for
from rwkv_jax.ops.wkv7.gpu_tiles import Ref, across, publish
from rwkv_jax.ops.wkv7.inputs import CHUNK, Matrix
from rwkv_jax.ops.wkv7.modes import is_portable
from rwkv_jax.ops.wkv7.parts import Goal, count_parts, in_parts

_BANDS = CHUNK // BAND  # Half of a wide tile is contiguous only a band of rows at a time.
# Where each token's segment begins in its chunk: row 0 if it is alone, and row n if each has n bands.
_BEGINS = np.array(
    [[-1] * CHUNK, *(np.arange(CHUNK) // width * width for width in range(BAND, CHUNK // 2 + 1, BAND))],
    np.int32,
)
# The state does not depend on r or the gate, and its scale not on the values.
_UNUSED = {"outputs": [], "shift": ["r", "gate"], "scale": ["r", "gate", "v", "residual", "first_v"]}


def head_sequence(
    x: Projected, weights: Channels, epsilon: float, pool: Matrix, segments: Segments
) -> tuple[Float[Array, "T D"], Matrix]:
    """What the output projection reads, and the pool of states.

    Each head has a program for each row of the tile, and those take the bundles in turn. A tile of one row
    is for a lone segment, which is cut into parts that run side by side. `x.r` and `x.k` may be `Sums`.
    """
    (size, width), lanes = x.v.shape, segments.tile[0]
    sums = {name: entry for name, entry in x._asdict().items() if isinstance(entry, Sums)}
    x = x._replace(**{name: entry.values for name, entry in sums.items()})
    # A segment's last chunk may pass the end.
    scales = {name: (jnp.pad(entry.scales[0], (0, CHUNK)), entry.scales[1]) for name, entry in sums.items()}

    def run(table: Array, bundles: Array, lanes: int, goal: Goal, states: Matrix) -> list[Array]:
        used = x._replace(**dict.fromkeys(_UNUSED[goal]))
        copies = len(jax.tree.leaves(used._replace(gate=None, first_v=None))) + _BANDS * (
            used.first_v is not None
        )
        body = functools.update_wrapper(functools.partial(_wkv7_fused, goal, epsilon, lanes), _wkv7_fused)
        held, count = jax.new_ref(states), (bundles[1] > 0).sum(keepdims=True, dtype=jnp.int32)
        outputs = [x.r] if goal == "outputs" else []
        grid, scratch = {"lane": lanes, "head": width // N}, [*scratch_for(copies), plgpu.Barrier()]
        launch = kernel(body, outputs, grid, scratch, sums=1024 if is_portable() else 2048)
        made = launch(used, scales, weights, table, bundles, count, jnp.asarray(_BEGINS), held)
        return [jax.freeze(held), *made]

    if lanes > 1 or (parts := count_parts(width // N, size)) == 1 or size % (parts * CHUNK):
        pool, y = run(segments.table, segments.bundles, lanes, "outputs", pool)
        return y, pool
    _, length, source, target = segments.table[:, :1]
    own, each = jnp.arange(parts, dtype=jnp.int32), size // parts
    table = jnp.stack([own * each, jnp.clip(length - own * each, 0, each), own, own])
    bundles = jnp.stack([own, jnp.minimum(table[1], 1)])
    state, (y,) = in_parts(functools.partial(run, table, bundles, parts), pool[source], parts)
    return y, set_slots(pool, target, state)


def _wkv7_fused(
    goal: Goal,
    epsilon: float,
    lanes: int,
    x: Projected,
    scales: dict[str, tuple[Ref, Ref]],
    weights: Channels,
    table: Ref,
    bundles: Ref,
    count: Ref,
    begins: Ref,
    pool: Ref,
    outputs: list[Ref],
    *scratch: Ref,
) -> None:
    lane, head = lax.axis_index("lane"), lax.axis_index("head")

    def read_together(first: Array, members: Array) -> tuple[Array, int]:
        """Read these columns as one, and return the next to read. After a first try, they go singly."""
        offset, first_length, source, target = (table[row, first] for row in range(4))
        bands = lax.div(first_length + BAND - 1, BAND)
        length = (members - 1) * bands * BAND + table[1, first + members - 1]
        own = begins.at[jnp.where(members > 1, bands, 0)]
        state = load(pool.at[source, head], tiles.TILE)
        state = _walk(goal, epsilon, x, scales, weights, own, outputs, offset, length, state, *scratch)

        @pl.when(target >= 0)
        def keep() -> None:
            pool[target, head] = state

        # A mask's zero times NaN is NaN. Squares also show a key so large that its products may overflow.
        is_spoilt = lax.cond(members > 1, lambda: ~((state * state).sum(1).sum() < jnp.inf), lambda: False)
        pl.when(is_spoilt)(tiles.await_sent)  # Or its outputs could land after the right ones.
        tiles.commit()  # The next segment's copies must not overtake this one's reads.
        return jnp.where(is_spoilt, first, first + members), 1

    @pl.loop(0, lax.div(count[0] - lane + lanes - 1, lanes))
    def each_bundle(turn: Array) -> None:
        first, members = (bundles[row, turn * lanes + lane] for row in range(2))
        lax.while_loop(lambda at: at[0] < first + members, lambda at: read_together(*at), (first, members))

    tiles.await_sent()


def _walk(
    goal: Goal,
    epsilon: float,
    x: Projected,
    scales: dict[str, tuple[Ref, Ref]],
    weights: Channels,
    begins: Ref,
    outputs: list[Ref],
    offset: Array,
    length: Array,
    state: Array,
    *rest: Ref,
) -> Array:
    """One head's state after one bundle. Its last chunk reads on into the next, and masks that out."""
    scratch, gated = Scratch(*rest[:-1]), rest[-1]
    chunks, first_band = lax.div(length + CHUNK - 1, CHUNK), lax.div(offset, BAND)

    def window(ref: Ref, chunk: Array | int, band: Array | int = 0, rows: int = CHUNK) -> Ref:
        first = (first_band + chunk * _BANDS + band) * BAND
        return ref.at[pl.ds(first, rows), pl.ds(lax.axis_index("head") * N, N)]

    def places(chunk: Array | int) -> Projected:
        """The recurrence's inputs are made where their sources arrive.

        With one more tile, two programs would not share a multiprocessor. So the gate borrows the next
        decay's, and the first layer's values half of the system's, each until that is needed.
        """
        r, log_w, k, v, a, b = scratch.inputs(chunk)
        returning = (None, None) if x.residual is None else (a, scratch.system.at[0, :, pl.ds(N, N)])
        return Projected(r, k, v, log_w, b, scratch.inputs(chunk + 1)[1], *returning)

    def fetch(chunk: Array | int, *names: str, barrier: Ref = scratch.arrived) -> None:
        rows = x.k.shape[0] - offset - chunk * CHUNK if is_portable() else None
        for name in names:
            if (source := getattr(x, name)) is not None:
                tiles.fetch(window(source, chunk), getattr(places(chunk), name), barrier, rows=rows)

    def fetch_late(chunk: Array | int) -> None:
        if is_portable():
            return fetch(chunk, "decay", "first_v")
        fetch(chunk, "decay")
        for band in range(0 if x.first_v is None else _BANDS):
            target = places(chunk).first_v.at[pl.ds(band * BAND, BAND)]
            tiles.fetch(window(x.first_v, chunk, band, BAND), target, scratch.arrived)

    def fetch_early(chunk: Array | int) -> None:
        fetch(chunk, "r", "k", *(() if is_portable() else ("v",)), "rate", "residual")
        tiles.fetch(begins, scratch.begins, scratch.arrived)

    def read(ref: Ref) -> Array:
        if len(ref.shape) == 1:
            return tiles.down(load(ref, tiles.BY_COLUMN).astype(F32))
        return tiles.read(ref).astype(F32)

    def total(tile: Array) -> Array:
        return across(tile.sum(1))

    def step(chunk: Array, s: Array) -> Array:
        is_v_late = (
            is_portable() and x.v is not None
        )  # It has one tile, which the last chunk used to its end.
        if is_v_late:
            fetch(chunk, "v")
        tokens = pl.ds((first_band + chunk * _BANDS) * BAND, CHUNK)
        by_token = {name: load(pair[0].at[tokens], tiles.BY_ROW) for name, pair in scales.items()}
        tiles.await_fetched(scratch.arrived, later=int(is_v_late))
        zero = jnp.minimum(scratch.begins[CHUNK - 1] + 1, 0)  # It keeps the weights' loads in the loop.
        channels = pl.ds((lax.axis_index("head") + zero) * N, N)
        own = jax.tree.map(lambda t: t.at[channels], weights)
        here, (r, log_w, k, v, a, b) = places(chunk), scratch.inputs(chunk)
        left = length - chunk * CHUNK

        def put(*writes: tuple[Ref, Array]) -> None:
            # Past the end nothing decays, and nothing is written or erased.
            valid = across(tiles.row_numbers()) < left
            publish(*((ref, jnp.where(valid, tile, 0)) for ref, tile in writes))

        fetch(chunk, "gate", barrier=gated)
        put((log_w, heads.log_decay(here, own, read)))
        for name, (_, by_channel) in scales.items():
            if getattr(x, name) is not None:
                tile = getattr(here, name)
                publish((tile, read(tile) * across(by_token[name]) * read(by_channel.at[channels])))
        if is_v_late:
            tiles.await_fetched(scratch.arrived, later=int(x.gate is not None))
        if x.v is not None:
            put((v, heads.values(here, own, read)))
        made = heads.keys(here, own, read, total)
        bonus: Any = None if x.r is None else (read(r) * made[0] * read(own.bonus)).sum(1)
        put(*zip((k, a, b), made, strict=True))

        def scaled() -> None:
            pl.when(chunk + 1 < chunks)(lambda: fetch_early(chunk + 1))

        def solved() -> Callable[[Array, Ref], None]:
            if x.gate is not None:
                tiles.await_fetched(gated)
                gate = tiles.read(here.gate)
                tiles.commit()  # The copy below must not overtake that read.
            pl.when(chunk + 1 < chunks)(lambda: fetch_late(chunk + 1))

            def send(y: Array, through: Ref) -> None:
                y = heads.normed(y, own, read, total, epsilon) + across(bonus) * read(v)
                publish((through, y * gate))
                pl.when(left >= CHUNK)(lambda: tiles.copy_out(through, window(outputs[0], chunk)))

                @pl.loop(0, jnp.where(left >= CHUNK, 0, lax.div(left + BAND - 1, BAND)))
                def only_its_own(band: Array) -> None:
                    part = through.at[pl.ds(band * BAND, BAND)]
                    tiles.copy_out(part, window(outputs[0], chunk, band, BAND))

            return send

        return advance(scratch, chunk, s, goal, scaled, solved, is_bundle=True)

    fetch_early(0)
    fetch_late(0)
    return lax.fori_loop(0, chunks, step, state)
