"""WKV-7 a token at a time. This is the definition that the other implementations must match."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts, Vectors, pad_time


@jax.custom_jvp
def wkv7_scan(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    return _scan(x, state, starts)


def _scan(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    def step(s: Matrix, token: tuple[Inputs, Bool[Array, " B"]]) -> tuple[Matrix, Array]:
        (r, log_w, k, v, a, b), start = token
        s = jnp.where(start[:, None, None, None], 0, s)
        s = s * jnp.exp(log_w)[..., None, :] + _outer(_apply(s, a), b) + _outer(v, k)
        return s, _apply(s, r)

    by_time = jax.tree.map(lambda t: t.swapaxes(0, 1).astype(jnp.float32), x)
    state, y = lax.scan(step, state, (by_time, starts.T))
    return y.swapaxes(0, 1).astype(x.r.dtype), state


@wkv7_scan.defjvp
def _derivative_in_blocks(primals: tuple[Inputs, Matrix, Starts], tangents: tuple) -> tuple:
    """A plain scan's gradient would keep the state of every token. This keeps one a block, and recomputes."""
    batch, length = primals[2].shape
    size = math.isqrt(length)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(state: Matrix, tokens: tuple[Inputs, Starts]) -> tuple[Matrix, Vectors]:
        return _scan(tokens[0], state, tokens[1])[::-1]

    def in_blocks(x: Inputs, state: Matrix) -> tuple[Vectors, Matrix]:
        padded = pad_time(x, primals[2], size)
        blocks = jax.tree.map(lambda t: t.reshape(batch, -1, size, *t.shape[2:]).swapaxes(0, 1), padded)
        state, y = lax.scan(block, state, blocks)
        return y.swapaxes(0, 1).reshape(padded[0].r.shape)[:, :length], state

    return jax.jvp(in_blocks, primals[:2], tangents[:2])


def _apply(s: Matrix, key: Array) -> Array:
    # On a CPU a product is several times faster than the equal multiply-and-sum.
    return matmul(s, key[..., None])[..., 0]


def _outer(value: Array, key: Array) -> Matrix:
    return value[..., :, None] * key[..., None, :]
