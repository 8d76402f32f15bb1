"""WKV-7 in plain XLA: each chunk is an affine map of the state, and an associative scan joins them.

docs/kernels.md derives the formulas.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from rwkv_jax import devices
from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.wkv7.inputs import CHUNK, Inputs, Matrix, Starts, Vectors, document_begins, pad_time

# Chunks of one head handled at once. Each needs about twenty 64 x 64 temporaries, which on a CPU
# should stay in its cache.
_CHUNKS_ON_CPU, _CHUNKS_ON_ACCELERATOR = 48, 4096

Square = Float[Array, "... C C"]
Affine = tuple[Array, Array]


@jax.custom_jvp
def wkv7_chunked(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    return _chunked(x, state, starts)


@wkv7_chunked.defjvp
def _derivative_in_float32(primals: tuple[Inputs, Matrix, Starts], tangents: tuple) -> tuple:
    # The decay's gradient is a sum of terms that nearly cancel; bfloat16 products leave it 4% wrong.
    def wide(x: Inputs, state: Matrix) -> tuple[Vectors, Matrix]:
        y, state = _chunked(jax.tree.map(lambda t: t.astype(jnp.float32), x), state, primals[2])
        return y.astype(x.r.dtype), state

    return jax.jvp(wide, primals[:2], tangents[:2])


def _chunked(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    batch, length, heads, size = x.r.shape
    chunks = -(-length // CHUNK)
    at_once = _CHUNKS_ON_CPU if devices.on_cpu() else _CHUNKS_ON_ACCELERATOR
    groups = -(-chunks // max(1, at_once // (batch * heads)))
    group = -(-chunks // groups)
    x, starts = pad_time(x, starts, groups * group * CHUNK)

    def split(t: Array) -> Float[Array, "groups group B H C N"]:
        return t.reshape(batch, groups, group, CHUNK, heads, size).transpose(1, 2, 0, 4, 3, 5)

    begins = document_begins(starts).swapaxes(0, 1).reshape(groups, group, batch, 1, CHUNK, 1)
    # Recomputing keeps the backward pass's memory to one group as well.
    state, y = lax.scan(jax.checkpoint(_group, prevent_cse=False), state, (jax.tree.map(split, x), begins))
    return y.transpose(2, 0, 1, 4, 3, 5).reshape(x.r.shape)[:, :length], state


def _group(state: Matrix, chunks: tuple[Inputs, Int[Array, "group B 1 C 1"]]) -> tuple[Matrix, Array]:
    x, begin = chunks
    dtype = x.r.dtype

    def dot(p: Array, q: Array) -> Array:
        return matmul(p.astype(dtype), q)

    row, col = jnp.indices((CHUNK, CHUNK))
    lower, strict = (col >= begin) & (col <= row), (col >= begin) & (col < row)
    first, last = begin < 0, begin == begin[..., -1:, :]

    r, log_w, k, v, a, b = (t.astype(jnp.float32) for t in x)
    g = matmul(lower.astype(jnp.float32), log_w)
    r, a, k, b = r * jnp.exp(g), a * jnp.exp(g - log_w), k * jnp.exp(-g), b * jnp.exp(-g)
    ab, ak = (jnp.where(strict, dot(a, t.mT), 0) for t in (b, k))
    rb, rk = (jnp.where(lower, dot(r, t.mT), 0) for t in (b, k))

    # U = u_state @ S^T + u_own, and so Y and the next state are affine in S too.
    inverse = invert(ab, dot, row, col)
    u_state, u_own = dot(inverse, jnp.where(first, a, 0)), dot(dot(inverse, ak), v)
    b, k, decay = jnp.where(last, b, 0), jnp.where(last, k, 0), jnp.exp(g[..., -1:, :])
    carried = jnp.where(first[..., -1:, :], jnp.eye(r.shape[-1], dtype=jnp.float32), 0)
    maps = (carried + dot(u_state.mT, b)) * decay, (dot(u_own.mT, b) + dot(v.mT, k)) * decay

    scale, shift = lax.associative_scan(_compose, maps)
    after = matmul(jnp.broadcast_to(state, scale.shape), scale) + shift
    before = jnp.concatenate([state[None], after[:-1]])
    y = dot(jnp.where(first, r, 0) + dot(rb, u_state), before.mT) + dot(rb, u_own) + dot(rk, v)
    return after[-1], y.astype(dtype)


def _compose(earlier: Affine, later: Affine) -> Affine:
    return matmul(earlier[0], later[0]), matmul(earlier[1], later[0]) + later[1]


def invert(strict: Square, dot: Callable[[Array, Array], Array], row: Array, col: Array) -> Square:
    """(I - strict)^-1, by merging diagonal blocks. Powers of `strict` overflow on repeated tokens.

    `strict` is either triangle, and `row` and `col` number its entries.
    """
    inverse = jnp.where(row == col, 1, jnp.where((row ^ col) == 1, strict, 0))
    for level in range(1, CHUNK.bit_length() - 1):
        joining = jnp.where((row ^ col) >> level == 1, dot(inverse, strict), 0)
        inverse += dot(joining, inverse)
    return inverse
