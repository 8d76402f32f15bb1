"""WKV-7 a token at a time. This is the definition that the other implementations must match."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from rwkv_jax.ops.matmul import is_plain_cpu, matmul
from rwkv_jax.ops.wkv7.inputs import Inputs, Matrix, Starts, Vectors, pad_time

# A larger state leaves a core's cache, and XLA shares each token's work among threads, which is slower.
_CPU_STATE = 12 * 64 * 64


@jax.custom_jvp
def wkv7_scan(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    return _scan_in_groups(x, state, starts)


def _scan(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    def step(s: Matrix, token: tuple[Inputs, Array, Bool[Array, " B"]]) -> tuple[Matrix, Array]:
        (r, _, k, v, a, b), w, start = token

        # Emptied at each use, the state is not copied first. Multiplying by 0 would keep a NaN.
        def kept(t: Array) -> Array:
            return jnp.where(jnp.expand_dims(start, range(1, t.ndim)), 0, t)

        s = kept(s) * w[..., None, :] + _outer(kept(_apply(s, kept(a))), b) + _outer(v, k)
        return s, _apply(s, r)

    by_time = jax.tree.map(lambda t: t.swapaxes(0, 1).astype(jnp.float32), x)
    tokens = by_time, jnp.exp(by_time.log_w), starts.T
    if starts.shape[1] == 1 and is_plain_cpu(x.r):
        # With no loop between them, a token's vectors would be worked out again for each row of the state.
        tokens = lax.optimization_barrier(tokens)
    state, y = lax.scan(step, state, tokens)
    return y.swapaxes(0, 1).astype(x.r.dtype), state


def _scan_in_groups(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    """On a CPU, take a few heads through all the tokens, and then the next few."""
    batch, length, heads, size = x.r.shape
    if not is_plain_cpu(x.r) or length == 1 or state.size <= max(_CPU_STATE, size * size):
        return _scan(x, state, starts)
    count = batch * heads
    each = max(n for n in range(1, max(_CPU_STATE // size**2, 1) + 1) if count % n == 0)
    # Heads are independent, so each can be a row of its own.
    every = jnp.broadcast_to(starts[:, None], (batch, heads, length))
    rows = jax.tree.map(lambda t: t.swapaxes(1, 2)[..., None, :], x), state[:, :, None], every
    groups = jax.tree.map(lambda t: t.reshape(count // each, each, *t.shape[2:]), rows)
    y, after = lax.map(lambda group: _scan(*group), groups)
    return y.reshape(batch, heads, length, size).swapaxes(1, 2), after.reshape(state.shape)


@wkv7_scan.defjvp
def _derivative_in_blocks(primals: tuple[Inputs, Matrix, Starts], tangents: tuple) -> tuple:
    """A plain scan's gradient would keep the state of every token. This keeps one a block, and recomputes."""
    batch, length = primals[2].shape
    size = math.isqrt(length)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(state: Matrix, tokens: tuple[Inputs, Starts]) -> tuple[Matrix, Vectors]:
        return _scan_in_groups(tokens[0], state, tokens[1])[::-1]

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
