"""`head_step` for large batches, where moving the states would take most of a step.

A state takes several tokens' updates at once. Until then they are kept beside it, and a token's result is
found by passing its query back through them, to meet the state as it last was. For that, the upper 16 bits
of each entry are enough, so the state is held as `halves.split` leaves it. Only the results are rounded so:
the state takes each update whole, in float32.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int, UInt32

from rwkv_jax.ops.fused import heads
from rwkv_jax.ops.fused.halves import joined_words, split_words, to_bits, to_float, upper
from rwkv_jax.ops.fused.heads import Channels, N, Projected
from rwkv_jax.ops.fused.launch import BF16, F32, by_rows, kernel, load, rounded, spread, store
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

HEADS = 4  # Of a program. Each warp works out one's vectors.
MOST_KEPT = 6
_HALF = N // 2
_VECTORS, _STATE = by_rows(32, 2), by_rows(8, 4)
_BY_KEY, _BY_VALUE = _STATE.reduce(0), _STATE.reduce(1)

# An update is three vectors of words: the decay, a with b, and k with v.
Kept = UInt32[Array, "B groups kept 3 HEADS N"]


class Lag(NamedTuple):
    """Whether each row has a token, and how many updates it keeps before that and after."""

    fed: Any
    before: Any
    after: Any


def room_to_keep(rows: int, count: int) -> Kept:
    return lax.empty((rows, count // HEADS, MOST_KEPT, 3, HEADS, N), jnp.uint32)


def next_lag(counts: Int[Array, " B"], fed: Bool[Array, " B"], goes_on: Bool[Array, " B"]) -> Lag:
    """A row that may stop after this token keeps none."""
    return Lag(fed.astype(jnp.int32), counts, jnp.where(fed & goes_on, (counts + 1) % (MOST_KEPT + 1), 0))


def lagging_step(
    x: Projected, weights: Channels, epsilon: float, state: Ref, kept: Ref, lag: Lag
) -> Float[Array, "M D"]:
    """What the output projection reads. It is zero for a row that rests."""
    rows, groups = kept.shape[:2]

    def wkv7_lagging(
        x: Projected, weights: Channels, state: Ref, kept: Ref, lag: Lag, out: Ref, *own: Ref
    ) -> None:
        program = lax.axis_index("program")
        at = row, group = lax.div(program, groups), lax.rem(program, groups)
        lag = Lag(*(ref[row] for ref in lag))

        def work() -> Array:
            given = Projected(*(ref.at[at] for ref in x)), Channels(*(ref.at[group] for ref in weights))
            return _step(*given, epsilon, state.at[row, pl.ds(group * HEADS, HEADS)], kept.at[at], lag, *own)

        store(out.at[at], lax.cond(lag.fed + lag.before > 0, work, _zeros).astype(BF16))

    scratch = (
        plgpu.SMEM((HEADS, _HALF, N), state.dtype),
        plgpu.SMEM((MOST_KEPT + 1, *kept.shape[3:]), kept.dtype),
        plgpu.SMEM((HEADS, N), F32),
        plgpu.Barrier(num_arrivals=HEADS),
        plgpu.Barrier(num_barriers=MOST_KEPT),
    )
    x, weights = jax.tree.map(lambda t: t.reshape(*t.shape[:-1], groups, HEADS, N), (x, weights))
    run = kernel(wkv7_lagging, x.r, {"program": rows * groups}, scratch, sums=256)
    return run(x, weights, state, kept, lag).reshape(len(x.r), -1)


def _step(
    x: Projected,
    weights: Channels,
    epsilon: float,
    state: Ref,
    kept: Ref,
    lag: Lag,
    halves: Ref,
    updates: Ref,
    turn: Ref,
    has_halves: Ref,
    has_update: Ref,
) -> Array:
    count = lag.before
    x, weights = jax.tree.map(lambda ref: load(ref, _VECTORS), (x, weights))
    for head in range(HEADS):
        tiles.fetch(state.at[head, pl.ds(0, _HALF)], halves.at[head], has_halves, is_run=True)
    pl.loop(0, count)(lambda at: tiles.fetch(kept.at[at], updates.at[at], has_update.at[at], is_run=True))

    r, v, (k, a, b) = _read(x.r), heads.values(x, weights, _read), heads.keys(x, weights, _read, _total)
    bonus = _total(r * k * _read(weights.bonus)) * v
    newest = to_bits(jnp.exp(heads.log_decay(x, weights, _read))), _paired(a, b), _paired(k, v)
    for index, words in enumerate(newest):
        updates[count, index] = words
    pl.loop(0, count)(lambda at: tiles.await_fetched(has_update.at[at]))

    def put_off() -> Array:
        for index, words in enumerate(newest):
            store(kept.at[count, index], words)
        query, y = lax.fori_loop(0, count + 1, lambda at, c: _undo(updates.at[count - at], *c), (r, _zeros()))
        turn[...] = query
        tiles.await_fetched(has_halves)
        _answer(turn, [(head, _unpaired(load(halves.at[head], _STATE))) for head in range(HEADS)])
        return y + load(turn, _VECTORS)

    def catch_up() -> Array:
        turn[...] = r
        _catch_up(state, halves, has_halves, updates, count + lag.fed, turn)
        return load(turn, _VECTORS)

    y = rounded(lax.cond(lag.after > 0, put_off, catch_up))
    return (heads.normed(y, weights, _read, _total, epsilon) + bonus) * _read(x.gate)


def _undo(update: Ref, query: Array, y: Array) -> tuple[Array, Array]:
    """With S the state after an update, `S query + y` is the same for the results and the state before."""
    decay, erase, write = (load(update.at[index], _VECTORS) for index in range(3))
    (a, b), (k, v) = _unpaired(erase), _unpaired(write)
    return query * to_float(decay) + a * _total(b * query), y + v * _total(k * query)


def _catch_up(state: Ref, halves: Ref, arrived: Ref, updates: Ref, count: Array, turn: Ref) -> None:
    """Each head's state takes `count` updates, and is written."""

    def second_half(head: Array | int) -> Array:
        return load(state.at[head, pl.ds(_HALF, _HALF)], _STATE)

    def apply(head: Array, at: Array, s: list[Array]) -> list[Array]:
        decay, erase, write = (load(updates.at[at, index, head], _BY_KEY) for index in range(3))
        decay, a, b, k = map(_down, (to_float(decay), *_unpaired(erase), _unpaired(write)[0]))
        values = (load(updates.at[at, 2, head, pl.ds(first, _HALF)], _BY_VALUE) for first in (0, _HALF))
        return [
            half * decay + _across((half * a).sum(1)) * b + _across(_unpaired(words)[1]) * k
            for half, words in zip(s, values, strict=True)
        ]

    def each_head(head: Array, second: Array) -> Array:
        first, following = load(halves.at[head], _STATE), second_half(lax.rem(head + 1, HEADS))
        s = list(map(to_float, joined_words(first, second)))
        s = lax.fori_loop(0, count, functools.partial(apply, head), s)
        _answer(turn, [(head, s)])
        for start, half in zip((0, _HALF), split_words(*map(to_bits, s)), strict=True):
            state[head, pl.ds(start, _HALF)] = half
        return following

    second = second_half(0)
    tiles.await_fetched(arrived)
    lax.fori_loop(0, HEADS, each_head, second)


def _answer(turn: Ref, states: list[tuple[Any, Any]]) -> None:
    """Replace these heads' queries by their products with the two halves of a state."""
    ys = [[(half * _down(load(turn.at[head], _BY_KEY))).sum(1) for half in s] for head, s in states]
    for (head, _), y in zip(states, ys, strict=True):
        turn[head, pl.ds(0, _HALF)], turn[head, pl.ds(_HALF, _HALF)] = y


def _paired(first: Array, second: Array) -> Array:
    """Both are rounded to bfloat16 already."""
    return to_bits(first) | to_bits(second) >> 16


def _unpaired(words: Array) -> tuple[Array, Array]:
    return to_float(upper(words)), to_float(words << 16)


def _read(x: Array) -> Array:
    return x.astype(F32)


def _zeros() -> Array:
    return plgpu.layout_cast(jnp.zeros((HEADS, N), F32), _VECTORS)


def _total(x: Array) -> Array:
    return spread(x.sum(1), (0,), x.shape, _VECTORS)


def _down(key: Array) -> Array:
    return spread(key, (1,), (_HALF, N), _STATE)


def _across(value: Array) -> Array:
    return spread(value, (0,), (_HALF, N), _STATE)
