"""One token of RWKV-7 between its projections. The state is read once and written once, in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused import heads
from rwkv_jax.ops.fused.heads import Channels, N, Projected
from rwkv_jax.ops.fused.launch import BF16, F32, by_rows, has_room, kernel, load, rounded, spread, store
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref
from rwkv_jax.ops.wkv7.inputs import Matrix

_STATE = by_rows(8, 4)
# These follow the state's rows, and the rest its columns.
_BY_VALUE = {"v", "gate", "residual", "first_v", "residual_bias", "norm_weight", "norm_bias"}


def head_step(
    x: Projected,
    weights: Channels,
    epsilon: float,
    state: Matrix,
    targets: Int[Array, "B 1"],
) -> tuple[Float[Array, "B D"], Matrix]:
    """What the output projection reads, and the state, which stays as it was where the target is `NO_SLOT`.

    An entry of `x` may be a `Product` with an array [D, rank], of which each head does its own part.
    """
    batch, count = state.shape[:2]

    def wkv7_step(x: Projected, weights: Channels, targets: Ref, state: Ref, *rest: Any) -> None:
        _step(lax.axis_index("row"), lax.axis_index("head"), x, weights, epsilon, targets, state, *rest)

    pending = [job for job in x if isinstance(job, Product)]
    buffers = [plgpu.SMEM((N, job.matrix.shape[1]), BF16) for job in pending]
    scratch: list[Any] = [buffers if has_room(buffers) else []]
    if pending:
        scratch += [plgpu.Barrier(num_arrivals=len(pending)), plgpu.SMEM((2, N), BF16)]
    held = jax.new_ref(state)
    y = kernel(wkv7_step, x.r, {"row": batch, "head": count}, scratch)(x, weights, targets, held)
    return y, jax.freeze(held)


def _step(
    row: Array,
    head: Array,
    x: Projected,
    weights: Channels,
    epsilon: float,
    targets: Ref,
    state: Ref,
    out: Ref,
    *scratch: Any,
) -> None:
    own = pl.ds(head * N, N)

    def fetched(name: str, ref: Any) -> Any:
        return load(ref, _STATE.reduce(int(name in _BY_VALUE)))

    def read(value: Array) -> Array:
        return value.astype(F32)

    def down(key: Array) -> Array:
        return spread(key, (1,), (N, N), _STATE)

    def across(value: Array) -> Array:
        return spread(value, (0,), (N, N), _STATE)

    pending = {name: job for name, job in x._asdict().items() if isinstance(job, Product)}
    for job, held in zip(pending.values(), scratch[0], strict=False):
        tiles.fetch(job.matrix.at[own], held, scratch[1], is_run=True)
    weights = Channels(*(fetched(name, t.at[own]) for name, t in weights._asdict().items()))
    # Waiting for the copies makes the threads meet, so all that can be asked of memory is asked before that.
    s, is_fed = load(state.at[row, head], _STATE), targets[row, 0] >= 0
    given = {name: t for name, t in x._asdict().items() if name not in pending}
    x = x._replace(**{name: fetched(name, t.at[row, own]) for name, t in given.items()})
    if pending:
        matrices = scratch[0] or [job.matrix.at[own] for job in pending.values()]
        x = x._replace(**_finish(pending, row, matrices, *scratch[1:]))

    r, v, gate = read(x.r), heads.values(x, weights, read), read(x.gate)
    k, a, b = heads.keys(x, weights, read, jnp.sum)
    decay = jnp.exp(heads.log_decay(x, weights, read))
    s = s * down(decay) + across((s * down(a)).sum(1)) * down(b) + across(v) * down(k)
    y = heads.normed(rounded((s * down(r)).sum(1)), weights, read, jnp.sum, epsilon)
    store(out.at[row, own], ((y + (r * k * read(weights.bonus)).sum() * v) * gate).astype(BF16))

    @pl.when(is_fed)
    def keep() -> None:
        state[row, head] = s


def _finish(
    pending: dict[str, Product], row: Array, held: list[Ref], arrived: Ref, turn: Ref
) -> dict[str, Array]:
    """The products come out by value, so those that go by key are turned in shared memory."""
    narrow = [load(job.x.at[row], _STATE.reduce(0)) for job in pending.values()]
    tiles.await_fetched(arrived)
    made = {
        name: (load(ref, _STATE).astype(F32) * spread(x.astype(F32), (1,), ref.shape, _STATE))
        .sum(1)
        .astype(BF16)
        for name, x, ref in zip(pending, narrow, held, strict=True)
    }
    by_key = [name for name in made if name not in _BY_VALUE]
    for index, name in enumerate(by_key):
        turn[index] = made[name]
    return made | {name: load(turn.at[index], _STATE.reduce(0)) for index, name in enumerate(by_key)}
