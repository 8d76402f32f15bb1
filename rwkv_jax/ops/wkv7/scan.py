"""WKV-7 a token at a time. This is the definition that the other implementations must match."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts, Vectors


def wkv7_scan(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    def step(s: Matrix, token: tuple[Inputs, Bool[Array, " B"]]) -> tuple[Matrix, Array]:
        (r, log_w, k, v, a, b), start = token
        s = jnp.where(start[:, None, None, None], 0, s)
        s = s * jnp.exp(log_w)[..., None, :] + _outer(_apply(s, a), b) + _outer(v, k)
        return s, _apply(s, r)

    by_time = jax.tree.map(lambda t: t.swapaxes(0, 1).astype(jnp.float32), x)
    state, y = lax.scan(step, state, (by_time, starts.T))
    return y.swapaxes(0, 1).astype(x.r.dtype), state


def _apply(s: Matrix, key: Array) -> Array:
    # On a CPU a product is several times faster than the equal multiply-and-sum.
    return matmul(s, key[..., None])[..., 0]


def _outer(value: Array, key: Array) -> Matrix:
    return value[..., :, None] * key[..., None, :]
