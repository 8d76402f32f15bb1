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
from rwkv_jax.ops.fused.launch import BF16, F32, by_rows, kernel, load, rounded, spread
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.wkv7.hopper_tiles import Ref
from rwkv_jax.ops.wkv7.inputs import Matrix

PREFETCH = 1
_BY_VALUE = {
    "v",
    "gate",
    "residual",
    "first_v",
    "residual_bias",
    "norm_weight",
    "norm_bias",
}  # The rest go by key.


def head_step(
    x: Projected, weights: Channels, epsilon: float, state: Matrix, fed: Int[Array, "B 1"], ahead: Any = ()
) -> tuple[Float[Array, "B D"], Matrix]:
    """What the output projection reads, and the state, which stays as it was where `fed` is 0.

    An entry of `x` may be a `Product` with a low-rank map's second half, which each head finishes for itself.
    """
    layout = by_rows(8, 4)

    def wkv7_step(
        x: Projected, weights: Channels, fed: Ref, state: Ref, ahead: Any, out: Ref, *scratch: Any
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        own = pl.ds(head * N, N)
        pending = {name: job for name, job in x._asdict().items() if isinstance(job, Product)}
        for job, (held, _, arrived) in zip(pending.values(), scratch, strict=True):
            job.matrix.fetch(*job.matrix.parts(own), held, arrived)
        s, is_fed = load(state.at[row, head], layout), fed[row, 0] > 0
        for ref in ahead:
            for at in range(0, ref.shape[1], 256):
                plgpu.async_prefetch(ref.at[head, pl.ds(at, min(256, ref.shape[1] - at))])
        made = {name: result for name, (_, result, _) in zip(pending, scratch, strict=True)}
        x = Projected(
            *(
                made.get(name) if name in made or t is None else t.at[row, own]
                for name, t in x._asdict().items()
            )
        )
        weights = jax.tree.map(lambda t: t.at[own], weights)

        # A store makes the threads meet, so whatever can be asked of memory is asked before the first.
        layouts = {
            name: layout.reduce(int(name in _BY_VALUE)) for name in (*Projected._fields, *Channels._fields)
        }

        def fetched(refs: Any) -> Any:
            wanted = {
                name: ref for name, ref in refs._asdict().items() if ref is not None and name not in made
            }
            return refs._replace(**{name: load(ref, layouts[name]) for name, ref in wanted.items()})

        x, weights = fetched(x), fetched(weights)
        sums = []
        for job, (held, _, arrived) in zip(pending.values(), scratch, strict=True):
            plgpu.barrier_wait(arrived)
            sums.append(job.matrix.times(job.x.at[row], [held]).astype(BF16))
        for ref, total in zip(made.values(), sums, strict=True):
            ref[...] = total
        x = x._replace(**{name: load(ref, layouts[name]) for name, ref in made.items()})

        def read(value: Array) -> Array:
            return value.astype(F32)

        def down(key: Array) -> Array:
            return spread(key, (1,), (N, N), layout)

        def across(value: Array) -> Array:
            return spread(value, (0,), (N, N), layout)

        r, v, gate = read(x.r), heads.values(x, weights, read), read(x.gate)
        k, a, b = heads.keys(x, weights, read, jnp.sum)
        decay = jnp.exp(heads.log_decay(x, weights, read))
        s = s * down(decay) + across((s * down(a)).sum(1)) * down(b) + across(v) * down(k)
        y = heads.normed(rounded((s * down(r)).sum(1)), weights, read, jnp.sum, epsilon)
        out[row, own] = ((y + (r * k * read(weights.bonus)).sum() * v) * gate).astype(BF16)

        @pl.when(is_fed)
        def keep() -> None:
            state[row, head] = s

    held = jax.new_ref(state)
    scratch = [
        (
            plgpu.SMEM((job.matrix.inputs, N), BF16),
            plgpu.SMEM((N,), BF16),
            plgpu.Barrier(num_arrivals=job.matrix.copies),
        )
        for job in x
        if isinstance(job, Product)
    ]
    ahead = [t.reshape(state.shape[1], -1, 256) for t in ahead[:PREFETCH]]
    y = kernel(wkv7_step, x.r, {"row": len(state), "head": state.shape[1]}, scratch)(
        x, weights, fed, held, ahead
    )
    return y, jax.freeze(held)
