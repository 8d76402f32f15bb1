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

# An update is kept as what it is made from, in two vectors of words: k with the rate, and the decay with v.
Kept = UInt32[Array, "B groups kept 2 HEADS N"]


class _Update(NamedTuple):
    decay: Array
    k: Array
    a: Array
    b: Array
    v: Array


class Lag(NamedTuple):
    """Whether each row has a token, and how many updates it keeps before that and after."""

    fed: Any
    before: Any
    after: Any


def room_to_keep(rows: int, count: int, tokens: int) -> Kept:
    """For that many tokens in a row, which are cut into runs of one length. Each run ends in a write."""
    run = pl.cdiv(tokens, pl.cdiv(tokens, MOST_KEPT + 1))
    return lax.empty((rows, count // HEADS, max(run - 1, 1), 2, HEADS, N), jnp.uint32)


def next_lag(kept: Kept, counts: Int[Array, " B"], fed: Bool[Array, " B"], goes_on: Bool[Array, " B"]) -> Lag:
    """A row that may stop after this token keeps none."""
    return Lag(fed.astype(jnp.int32), counts, jnp.where(fed & goes_on, (counts + 1) % (kept.shape[2] + 1), 0))


def lagging_step(
    x: Projected, weights: Channels, epsilon: float, state: Ref, kept: Ref, lag: Lag
) -> Float[Array, "M D"]:
    """What the output projection reads. It is zero for a row that rests."""
    rows, groups, most = kept.shape[:3]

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
        plgpu.SMEM((most + 1, 3, HEADS, N), kept.dtype),
        plgpu.SMEM((HEADS, N), F32),
        plgpu.Barrier(num_arrivals=HEADS),
        plgpu.Barrier(num_barriers=most),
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

    @pl.loop(0, count)
    def _(at: Array) -> None:
        tiles.fetch(kept.at[at], updates.at[at, pl.ds(0, 2)], has_update.at[at], is_run=True)

    def made_from(k: Array, rate: Array, decay: Array, v: Array) -> _Update:
        own = x._replace(k=k, rate=rate, decay=decay)
        return _Update(
            jnp.exp(heads.log_decay(own, weights, _read)), *heads.keys(own, weights, _read, _total), v
        )

    def earlier(at: Array) -> _Update:
        first, second = (load(updates.at[at, index], _VECTORS) for index in range(2))
        return made_from(*_unpaired(first), *_unpaired(second))

    r, sources = _read(x.r), (*map(_read, (x.k, x.rate, x.decay)), heads.values(x, weights, _read))
    newest, words = made_from(*sources), (_paired(*sources[:2]), _paired(*sources[2:]))
    bonus = _total(r * newest.k * _read(weights.bonus)) * newest.v
    pl.loop(0, count)(lambda at: tiles.await_fetched(has_update.at[at]))

    def put_off() -> Array:
        for index, each in enumerate(words):
            store(kept.at[count, index], each)
        first = _undo(newest, r, _zeros())
        query, y = lax.fori_loop(0, count, lambda at, c: _undo(earlier(count - 1 - at), *c), first)
        turn[...] = query
        tiles.await_fetched(has_halves)
        _answer(turn, [(head, _unpaired(load(halves.at[head], _STATE))) for head in range(HEADS)])
        return y + load(turn, _VECTORS)

    def share(at: Array) -> None:
        u = earlier(at)
        for index, each in enumerate((to_bits(u.decay), _paired(u.a, u.b), _paired(u.k, u.v))):
            updates[at, index] = each

    def catch_up() -> Array:
        # One piece of code makes them all, so that a state does not depend on when it was written.
        updates[count, 0], updates[count, 1] = words
        pl.loop(0, count + 1)(share)
        turn[...] = r
        _catch_up(state, halves, has_halves, updates, count + lag.fed, turn)
        return load(turn, _VECTORS)

    y = rounded(lax.cond(lag.after > 0, put_off, catch_up))
    return (heads.normed(y, weights, _read, _total, epsilon) + bonus) * _read(x.gate)


def _undo(u: _Update, query: Array, y: Array) -> tuple[Array, Array]:
    """With S the state after an update, `S query + y` is the same for the results and the state before."""
    return query * u.decay + u.a * _total(u.b * query), y + u.v * _total(u.k * query)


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
