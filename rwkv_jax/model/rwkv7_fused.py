"""An RWKV-7 block on the fused Hopper kernels. `rwkv7.py` is its definition."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.layers import NORM_EPSILON, Norm
from rwkv_jax.model.projections import Dense, Projection
from rwkv_jax.model.quantized import NF4_LEVELS, Int8Rows, NF4Blocks
from rwkv_jax.model.rwkv7 import BlockState, TimeMix
from rwkv_jax.ops.fused import matmul, matvec
from rwkv_jax.ops.fused.head_sequence import head_sequence
from rwkv_jax.ops.fused.head_step import head_step
from rwkv_jax.ops.fused.heads import Channels, Projected
from rwkv_jax.ops.fused.launch import BF16, F32, rounded
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.fused.mixes import marks_of, mixes
from rwkv_jax.ops.matmul import einsum
from rwkv_jax.ops.span import Span

# Up to this many tokens, a product costs only the reading of its weights. Past the second, its arithmetic.
_FEW, _MANY = 4, 2048

Tokens = Float[Array, "M D"]


def run_layers(
    layers: tuple[Block, ...], x: Stream, first_v: Stream | None, states: tuple[BlockState, ...], span: Span
) -> tuple[Stream, Stream | None, tuple[BlockState, ...]]:
    marks, after = marks_of(span, *x.shape[:2]), []
    for layer, before in zip(layers, states, strict=True):
        x, first_v, state = _block(layer, x, first_v, before, span, marks)
        after.append(state)
    return x, first_v, tuple(after)


def logits(head: Projection, hidden: Tokens) -> Float[Array, "M V"]:
    return _multiply(Product(head, hidden, dtype=F32))[0]


def summarise(head: Projection, hidden: Stream, targets: Int[Array, "B T"]) -> tuple[Array, ...] | None:
    """Each target's log-probability and whether it is the likeliest, or None if the kernel does not fit."""
    if not _is_large(head, targets.size):
        return None
    logprobs, chosen, best = matmul.summarise_logits(_flat(hidden), head.weight, targets.ravel())
    return logprobs.reshape(targets.shape), (chosen == best).reshape(targets.shape)


@jax.jit  # Like layers share one trace and one lowering.
def _block(
    layer: Block, x: Stream, first_v: Stream | None, state: BlockState, span: Span, marks: Int[Array, "B T"]
) -> tuple[Stream, Stream, BlockState]:
    att, ffn = layer.att, layer.ffn
    shares = att.mix_r, att.mix_k, att.mix_v, att.mix_w, att.mix_a, att.mix_g
    blends, att_shift = mixes(x, _parts(layer.att_norm), shares, state.att_shift, marks)
    projected, weights = _project(att, *map(_flat, blends), first_v), _channels(att)
    if x.shape[1] == 1:
        y, wkv = head_step(projected, weights, att.epsilon, state.wkv, marks)
    else:
        by_row = jax.tree.map(lambda t: t.reshape(x.shape), projected)
        y, wkv = head_sequence(by_row, weights, att.epsilon, state.wkv, span)
    (between,) = _multiply(Product(att.output, _flat(y), onto=_flat(x)))

    (xk,), ffn_shift = mixes(between.reshape(x.shape), _parts(layer.ffn_norm), [ffn.mix], state.ffn_shift, marks)
    (hidden,) = _multiply(Product(ffn.key, _flat(xk), then=_squared_relu))
    (after,) = _multiply(Product(ffn.value, hidden, onto=between))
    first_v = projected.v.reshape(x.shape) if projected.first_v is None else first_v
    return after.reshape(x.shape), first_v, BlockState(att_shift, wkv, ffn_shift)


def _project(
    att: TimeMix, xr: Tokens, xk: Tokens, xv: Tokens, xw: Tokens, xa: Tokens, xg: Tokens, first_v: Stream | None
) -> Projected:
    maps: list[tuple[Any, Tokens, Callable[[Array], Array] | None]] = [
        (att.decay, xw, _tanh),
        (att.rate, xa, None),
        (att.gate, xg, jax.nn.sigmoid),
    ]
    if returns := att.residual is not None and first_v is not None:
        maps.append((att.residual, xv, None))
    *narrow, r, k, v = _multiply(
        *(Product(low.down, x, then=then) for low, x, then in maps),
        *map(Product, (att.receptance, att.key, att.value), (xr, xk, xv)),
    )
    wide = _multiply(*(Product(low.up, x) for (low, *_), x in zip(maps, narrow, strict=True)))
    return Projected(r, k, v, *wide, *([_flat(first_v)] if returns else [None, None]))


def _channels(att: Any) -> Channels:
    biases = (None if low is None else low.bias for low in (att.decay, att.rate, att.residual))
    return Channels(*biases, att.erase_scale, att.write_rate, att.bonus.ravel(), att.norm.weight, att.norm.bias)


def _multiply(*jobs: Product) -> list[Array]:
    """Here a job's matrix is a projection, or half of a low-rank map."""
    matrices = [_for_few_tokens(job.matrix) for job in jobs]
    if len(jobs[0].x) > _FEW or any(matrix is None for matrix in matrices):
        return [_multiply_many(job) for job in jobs]
    return matvec.products(*(job.replace(matrix=matrix) for job, matrix in zip(jobs, matrices, strict=True)))


def _for_few_tokens(matrix: Any) -> matvec.Matrix | None:
    if isinstance(matrix, jax.Array):
        return matvec.Transposed(matrix)
    if matrix.shape[0] % 8:
        return None
    if isinstance(matrix, NF4Blocks):
        rows = matrix.shape[0]
        levels = tuple(NF4_LEVELS.tolist())
        return matvec.Nibbles(matrix.codes.reshape(rows, -1, 32), matrix.scale.reshape(rows, -1), levels)
    if isinstance(matrix, Int8Rows):
        return None if matrix.activations else matvec.Int8(matrix.codes, matrix.scale)
    return matvec.Matrix(matrix.weight)


def _multiply_many(job: Any) -> Array:
    if isinstance(job.matrix, jax.Array):
        y = einsum("mi,io->mo", job.x, job.matrix, out=F32 if job.then else job.dtype)
    elif job.then and _is_large(job.matrix, len(job.x)):
        return matmul.product_then(job.x, job.matrix.weight, job.then)
    else:
        y = job.matrix(job.x, job.dtype)
    y = (job.then(y) if job.then else y).astype(job.dtype)
    return y if job.onto is None else job.onto + y


def _is_large(projection: Any, tokens: int) -> bool:
    return type(projection) is Dense and tokens >= _MANY and matmul.fits(tokens, projection.weight)


def _squared_relu(x: Array) -> Array:
    positive = jnp.maximum(x, 0)
    return positive * positive


def _tanh(x: Array) -> Array:
    return 2 * jax.nn.sigmoid(2 * x) - 1  # The GPU's own instruction has only eleven good bits.


def _parts(norm: Norm) -> tuple[Array, Array, float]:
    return norm.weight, norm.bias, NORM_EPSILON


def _flat(x: Array) -> Tokens:
    return x.reshape(-1, x.shape[-1])
