"""The recurrence of RWKV-5 and RWKV-6 in plain XLA, by tokens and by chunks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.wkv7.inputs import CHUNK, Starts, Vectors

# Its exponential is exactly 0, and yet it is finite, so that a mask's zeros can multiply it.
FORGET = -256.0

Matrix = Float[Array, "B H key value"]
Affine = tuple[Array, Array]


class Inputs(NamedTuple):
    r: Vectors
    log_w: Vectors  # Float32, and anywhere below 0.
    k: Vectors
    v: Vectors
    u: Float[Array, "H N"]  # Or [H, 1].


def wkv6_scan(x: Inputs, state: Matrix, starts: Starts | None) -> tuple[Vectors, Matrix]:
    def step(s: Matrix, token: tuple) -> tuple[Matrix, Array]:
        (r, w, k, v), start = token
        if start is not None:  # Multiplying by 0 would keep a NaN.
            s = jnp.where(start[:, None, None, None], 0, s)
        return w[..., None] * s + k[..., None] * v[..., None, :], matmul(r[..., None, :], s)[..., 0, :]

    vectors = [t.swapaxes(0, 1).astype(jnp.float32) for t in (x.r, jnp.exp(x.log_w), x.k, x.v)]
    state, y = lax.scan(step, state, (vectors, None if starts is None else starts.T))
    return y.swapaxes(0, 1) + _own_term(x), state


# Nothing is computed ahead of the checkpoint. On a GPU, XLA takes a value and its checkpointed twin for two
# arrays, and may write a gradient over the one while it still reads the other.
@jax.checkpoint
def wkv6_chunked(x: Inputs, state: Matrix, starts: Starts | None) -> tuple[Vectors, Matrix]:
    r, log_w = x.r, jnp.maximum(x.log_w, FORGET)
    if starts is not None:
        fresh = starts[..., None, None]
        r, log_w = jnp.where(fresh, 0, r), jnp.where(fresh, FORGET, log_w)
    y, state = _by_chunk(r, log_w, x.k, x.v, state)
    return y + _own_term(x), state


def _own_term(x: Inputs) -> Vectors:
    return (x.r.astype(jnp.float32) * x.u * x.k).sum(-1, keepdims=True) * x.v


def _by_chunk(r: Vectors, log_w: Vectors, k: Vectors, v: Vectors, state: Matrix) -> tuple[Vectors, Matrix]:
    """No decay is ever divided by, so one may be zero. docs/architectures.md explains."""
    (batch, length, heads, size), dtype = r.shape, r.dtype

    # Axes are few, to leave room for `vmap`: JAX 0.10.2 crashes a CPU when it sums a product of seven.
    def split(t: Vectors) -> Float[Array, "chunks B*H C N"]:
        t = jnp.pad(t, [(0, 0), (0, -length % CHUNK), (0, 0), (0, 0)])
        return lax.collapse(t.reshape(batch, -1, CHUNK, heads, size).transpose(1, 0, 3, 2, 4), 1, 3)

    r, log_w, k, v = map(split, (r, log_w, k, v))
    row, col = jnp.indices((CHUNK, CHUNK))

    # Summed by a product, so that no fused elementwise kernel reads another token's decay.
    def decay_over(tokens: Bool[Array, "C C"]) -> Array:
        return jnp.exp(matmul(jnp.broadcast_to(tokens, (*r.shape[:-1], CHUNK)).astype(jnp.float32), log_w))

    weights = jnp.zeros((*r.shape[:-1], CHUNK), jnp.float32)
    for level in range(CHUNK.bit_length() - 1):
        # Of two neighbouring blocks, the later decays since it began, and the earlier until it ends.
        is_later, apart = (row >> level) & 1 == 1, (row ^ col) >> level
        decay = decay_over((apart == 0) & jnp.where(is_later, col < row, col > row)) if level else 1
        met = matmul((r * decay).astype(dtype), (k * decay).astype(dtype).mT)
        weights = jnp.where((apart == 1) & is_later, met, weights)

    r, k = (r * decay_over(col < row)).astype(dtype), (k * decay_over(col > row)).astype(dtype)
    scale, shift = lax.associative_scan(_compose, (jnp.exp(log_w.sum(-2))[..., None], matmul(k.mT, v)))
    first = state.reshape(1, -1, size, size)
    after = scale * first + shift
    y = matmul(r, jnp.concatenate([first, after[:-1]])) + matmul(weights.astype(dtype), v)
    y = y.reshape(-1, batch, heads, CHUNK, size).transpose(1, 0, 3, 2, 4)
    return y.reshape(batch, -1, heads, size)[:, :length], after[-1].reshape(state.shape)


def _compose(earlier: Affine, later: Affine) -> Affine:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]
