"""One token of RWKV-7 between its projections. The state is read once and written once, in place."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.fused import heads
from rwkv_jax.ops.fused.heads import Channels, N, Projected
from rwkv_jax.ops.fused.launch import BF16, F32, await_inputs, by_rows, kernel, load, rounded, spread
from rwkv_jax.ops.wkv7.hopper_tiles import Ref
from rwkv_jax.ops.wkv7.inputs import Matrix


def head_step(
    x: Projected, weights: Channels, epsilon: float, state: Matrix, fed: Int[Array, "B 1"]
) -> tuple[Float[Array, "B D"], Matrix]:
    """What the output projection reads, and the state, which stays as it was where `fed` is 0."""
    layout = by_rows(8, 4)

    def wkv7_step(x: Projected, weights: Channels, fed: Ref, state: Ref, out: Ref) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        own = pl.ds(head * N, N)
        x, weights = jax.tree.map(lambda t: t.at[row, own], x), jax.tree.map(lambda t: t.at[own], weights)

        def by_key(ref: Ref) -> Array:
            return load(ref, layout.reduce(0)).astype(F32)

        def by_value(ref: Ref) -> Array:
            return load(ref, layout.reduce(1)).astype(F32)

        def down(key: Array) -> Array:
            return spread(key, (1,), (N, N), layout)

        def across(value: Array) -> Array:
            return spread(value, (0,), (N, N), layout)

        await_inputs()
        s, is_fed = load(state.at[row, head], layout), fed[row, 0] > 0
        r, v, gate = by_key(x.r), heads.values(x, weights, by_value), by_value(x.gate)
        k, a, b = heads.keys(x, weights, by_key, jnp.sum)
        decay = jnp.exp(heads.log_decay(x, weights, by_key))
        s = s * down(decay) + across((s * down(a)).sum(1)) * down(b) + across(v) * down(k)
        y = heads.normed(rounded((s * down(r)).sum(1)), weights, by_value, jnp.sum, epsilon)
        out[row, own] = ((y + (r * k * by_key(weights.bonus)).sum() * v) * gate).astype(BF16)

        @pl.when(is_fed)
        def keep() -> None:
            state[row, head] = s

    held = jax.new_ref(state)
    y = kernel(wkv7_step, x.r, {"row": len(state), "head": state.shape[1]})(x, weights, fed, held)
    return y, jax.freeze(held)
