"""The recurrence of RWKV-5 and RWKV-6 in plain XLA, by tokens and by chunks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.wkv7.inputs import CHUNK, Starts, Vectors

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


def wkv6_chunked(x: Inputs, state: Matrix, starts: Starts | None) -> tuple[Vectors, Matrix]:
    r, w = x.r, jnp.exp(x.log_w)
    if starts is not None:
        r, w = (jnp.where(starts[..., None, None], 0, t) for t in (r, w))
    y, state = _by_chunk(r, w, x.k, x.v, state)
    return y + _own_term(x), state


def _own_term(x: Inputs) -> Vectors:
    return (x.r.astype(jnp.float32) * x.u * x.k).sum(-1, keepdims=True) * x.v


@jax.checkpoint
def _by_chunk(r: Vectors, w: Vectors, k: Vectors, v: Vectors, state: Matrix) -> tuple[Vectors, Matrix]:
    """Decays are only ever multiplied, never divided, so they may be zero. docs/architectures.md explains."""
    (batch, length, heads, size), dtype = r.shape, r.dtype

    def split(t: Vectors, padding: int) -> Float[Array, "chunks B H C N"]:
        t = jnp.pad(t, [(0, 0), (0, -length % CHUNK), (0, 0), (0, 0)], constant_values=padding)
        return t.reshape(batch, -1, CHUNK, heads, size).transpose(1, 0, 3, 2, 4)

    r, k, v, whole = split(r, 0), split(k, 0), split(v, 0), split(w, 1)
    row, col = jnp.indices((CHUNK, CHUNK))
    weights = jnp.zeros((*r.shape[:-1], CHUNK), jnp.float32)
    # `r` carries the decay since its block began, `k` that until its block ends, and `whole` each block's.
    for level in range(CHUNK.bit_length() - 1):
        across = ((row ^ col) >> level == 1) & (row > col)
        weights = jnp.where(across, matmul(r.astype(dtype), k.astype(dtype).mT), weights)
        left, right, ones = whole[..., ::2, :], whole[..., 1::2, :], jnp.ones_like(whole[..., ::2, :])
        r, k, whole = _scale_pairs(r, ones, left), _scale_pairs(k, right, ones), left * right

    scale, shift = lax.associative_scan(_compose, (whole.mT, matmul(k.astype(dtype).mT, v)))
    after = scale * state + shift
    before = jnp.concatenate([state[None], after[:-1]])
    y = matmul(r.astype(dtype), before) + matmul(weights.astype(dtype), v)
    return y.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, size)[:, :length], after[-1]


def _scale_pairs(t: Float[Array, "... C N"], left: Array, right: Array) -> Float[Array, "... C N"]:
    """Scale the earlier block of each pair by its row of `left`, and the later by its row of `right`."""
    # Heads and blocks share an axis: JAX 0.10.2 crashes a CPU when it sums a product of seven axes.
    factors = jnp.stack([left, right], -2).reshape(*t.shape[:2], -1, 1, t.shape[-1])
    return (t.reshape(*factors.shape[:-2], -1, t.shape[-1]) * factors).reshape(t.shape)


def _compose(earlier: Affine, later: Affine) -> Affine:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]
