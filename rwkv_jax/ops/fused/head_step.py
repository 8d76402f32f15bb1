"""One token of RWKV-7 between its projections. The state is read once, and changed in place."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused import heads
from rwkv_jax.ops.fused.chain import ROOM, Chain, Wait
from rwkv_jax.ops.fused.dots import dots
from rwkv_jax.ops.fused.heads import Channels, N, Projected
from rwkv_jax.ops.fused.launch import BF16, F32, Layout, by_rows, flat, load, rounded, spread, store
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref

_STATE = by_rows(8, 4)
_BY_KEY, _BY_VALUE, _VECTOR = _STATE.reduce(0), _STATE.reduce(1), flat(N)


def head_step(
    chain: Chain,
    x: Projected,
    weights: Channels,
    epsilon: float,
    state: Ref,
    targets: Int[Array, " B"],
) -> Float[Array, "M D"]:
    """What the output projection reads. A row's state takes the token unless its target is `NO_SLOT`.

    An entry of `x` may be a `Product` with an array [D, rank], of which each head does its own part.
    """
    batch, count = state.shape[:2]

    def wkv7_step(program: Array, wait: Wait, *refs: Any) -> None:
        _step(lax.div(program, count), lax.rem(program, count), wait, epsilon, *refs)

    # Shared memory holds the largest matrices. The rest wait in registers.
    sizes = {name: job.matrix.shape[1] for name, job in x._asdict().items() if isinstance(job, Product)}
    held: dict[str, Any] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if 2 * N * sum(sizes[each] for each in (*held, name)) < ROOM:
            held[name] = plgpu.SMEM((N, sizes[name]), BF16)
    scratch = plgpu.SMEM((6, N), F32), held, plgpu.Barrier(num_arrivals=max(len(held), 1))
    return chain.add(wkv7_step, x.r, batch * count, x, weights, state, targets, scratch=scratch)


def _step(
    row: Array,
    head: Array,
    wait: Wait,
    epsilon: float,
    x: Projected,
    weights: Channels,
    state: Ref,
    targets: Ref,
    out: Ref,
    turn: Ref,
    held: dict[str, Ref],
    arrived: Ref,
) -> None:
    """A thread works out two entries of each vector. They pass through `turn` to meet the state."""
    own = pl.ds(head * N, N)

    def read(value: Array) -> Array:
        return value.astype(F32)

    def turned(vectors: Sequence[Array], layouts: Sequence[Layout]) -> list[Array]:
        for index, vector in enumerate(vectors):
            turn[index] = vector
        return [load(turn.at[index], layout) for index, layout in enumerate(layouts)]

    pending = {name: job for name, job in x._asdict().items() if isinstance(job, Product)}
    for name, buffer in held.items():
        tiles.fetch(pending[name].matrix.at[own], buffer, arrived, is_run=True)
    s, is_fed = load(state.at[row, head], _STATE), targets[row] >= 0
    weights = Channels(*(load(ref.at[own], _VECTOR) for ref in weights))
    ups = {name: load(job.matrix.at[own], _STATE) for name, job in pending.items() if name not in held}
    wait()
    given = {name: load(t.at[row, own], _VECTOR) for name, t in x._asdict().items() if name not in pending}
    # Waiting for the copies makes the threads meet, so all that can be asked of memory is asked before that.
    narrow = {name: load(job.x.at[row], _BY_KEY) for name, job in pending.items()}
    if held:
        tiles.await_fetched(arrived)
    ups |= {name: load(buffer, _STATE) for name, buffer in held.items()}
    made = [rounded(dots(ups[name], t, 8, 4).sum(1)) for name, t in narrow.items()]
    x = Projected(**given, **dict(zip(pending, turned(made, [_VECTOR] * len(made)), strict=True)))
    r, v, (k, a, b) = read(x.r), heads.values(x, weights, read), heads.keys(x, weights, read, jnp.sum)
    bonus, decay = (r * k * read(weights.bonus)).sum() * v, jnp.exp(heads.log_decay(x, weights, read))
    r, a, decay, b, k, v = turned([r, a, decay, b, k, v], [_BY_KEY] * 5 + [_BY_VALUE])
    new = s * _down(decay) + _across((s * _down(a)).sum(1)) * _down(b) + _across(v) * _down(k)

    @pl.when(is_fed)
    def write() -> None:
        state[row, head] = new

    (y,) = turned([rounded((new * _down(r)).sum(1))], [_VECTOR])
    y = heads.normed(y, weights, read, jnp.sum, epsilon) + bonus
    store(out.at[row, own], (y * x.gate).astype(BF16))


def _down(key: Array) -> Array:
    return spread(key, (1,), (N, N), _STATE)


def _across(value: Array) -> Array:
    return spread(value, (0,), (N, N), _STATE)
