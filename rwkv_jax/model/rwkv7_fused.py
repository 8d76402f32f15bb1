"""An RWKV-7 block on the fused Hopper kernels. `rwkv7.py` is its definition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.layers import NORM_EPSILON, Norm
from rwkv_jax.model.projections import Dense, LowRank, Projection, is_projection
from rwkv_jax.model.quantized import NF4_LEVELS, Int8Rows, NF4Blocks
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.ops.fused import grouped, matmul, matrices
from rwkv_jax.ops.fused.head_sequence import head_sequence
from rwkv_jax.ops.fused.head_step import head_step
from rwkv_jax.ops.fused.heads import Channels, Projected
from rwkv_jax.ops.fused.launch import F32
from rwkv_jax.ops.fused.matvec import Blend, Product, product_and_shift, products
from rwkv_jax.ops.fused.mixes import Shifted, marks_of, mixes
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
        few = x.shape[1] == 1 and isinstance(layer.att.decay.down, Dense) and _are_few(len(x), layer)
        block = _block_for_few if few else _block
        x, first_v, state = block(layer, x, first_v, before, span, marks)
        after.append(state)
    return x, first_v, tuple(after)


def for_steps(part: Any) -> Any:
    """With the low-rank maps' halves turned like other matrices, so that a program's share is contiguous."""

    def is_due(node: Any) -> bool:
        return isinstance(node, LowRank) and not isinstance(node.down, Dense)

    nodes, structure = jax.tree.flatten(part, is_leaf=is_due)
    turned = iter(_turn(due) if (due := list(filter(is_due, nodes))) else ())
    return jax.tree.unflatten(structure, [next(turned) if is_due(node) else node for node in nodes])


@jax.jit
def _turn(maps: list[LowRank]) -> list[LowRank]:
    return [low.replace(down=Dense(low.down.T), up=Dense(low.up.T)) for low in maps]


def logits(head: Projection, hidden: Tokens) -> Float[Array, "M V"]:
    job = Product(head, hidden, dtype=F32)
    return _multiply_few([job])[0] if _are_few(len(hidden), head) else _multiply(job)


def summarise(head: Projection, hidden: Stream, targets: Int[Array, "B T"]) -> tuple[Array, ...] | None:
    """Each target's log-probability and whether it is the likeliest, or None if the kernel does not fit."""
    if not isinstance(head, Dense) or not _is_large(head, targets.size):
        return None
    logprobs, chosen, best = matmul.summarise_logits(_flat(hidden), head.weight, targets.ravel())
    return logprobs.reshape(targets.shape), (chosen == best).reshape(targets.shape)


@jax.jit  # Like layers share one trace and one lowering.
def _block(
    layer: Block, x: Stream, first_v: Stream | None, state: BlockState, span: Span, marks: Int[Array, "B T"]
) -> tuple[Stream, Stream, BlockState]:
    att, ffn = layer.att, layer.ffn
    source = _shifted(x, layer.att_norm, state.att_shift)
    blends, att_shift = mixes(source, _shares(att), marks)
    projected = _project(att, list(map(_flat, blends)), first_v, _multiply_all)
    pending = {name: job for name, job in projected._asdict().items() if isinstance(job, Product)}
    projected = projected._replace(**dict(zip(pending, _multiply_all(list(pending.values())), strict=True)))
    if x.shape[1] == 1:
        y, wkv = head_step(projected, _channels(att), att.epsilon, state.wkv, marks)
    else:
        by_row = jax.tree.map(lambda t: t.reshape(x.shape), projected)
        y, wkv = head_sequence(by_row, _channels(att), att.epsilon, state.wkv, span)
    x = x + att.output(y.reshape(x.shape))

    (xk,), ffn_shift = mixes(_shifted(x, layer.ffn_norm, state.ffn_shift), [ffn.mix], marks)
    (hidden,) = _multiply_all([Product(ffn.key, _flat(xk), then=_squared_relu)])
    x = x + ffn.value(hidden).reshape(x.shape)
    return x, _first_values(projected, x.shape), BlockState(att_shift, wkv, ffn_shift)


@jax.jit
def _block_for_few(
    layer: Block, x: Stream, first_v: Stream | None, state: BlockState, span: Span, marks: Int[Array, "B 1"]
) -> tuple[Stream, Stream, BlockState]:
    """The same in five launches."""
    att, ffn = layer.att, layer.ffn
    source = _shifted(x, layer.att_norm, state.att_shift)
    projected = _project(att, [Blend(source, share) for share in _shares(att)], first_v, _multiply_few)
    pending = Projected(*(_bare(t) if isinstance(t, Product) else t for t in projected))
    y, wkv = head_step(pending, _channels(att), att.epsilon, state.wkv, marks)
    after, att_shift = product_and_shift(_for_few(Product(att.output, y, onto=_flat(x))), source, marks)

    source = _shifted(after.reshape(x.shape), layer.ffn_norm, state.ffn_shift)
    (hidden,) = _multiply_few([Product(ffn.key, Blend(source, ffn.mix), then=_squared_relu)])
    after, ffn_shift = product_and_shift(_for_few(Product(ffn.value, hidden, onto=after)), source, marks)
    return after.reshape(x.shape), _first_values(projected, x.shape), BlockState(att_shift, wkv, ffn_shift)


def _project(
    att: Any, blends: list[Any], first_v: Stream | None, multiply: Callable[[list[Product]], list[Array]]
) -> Projected:
    """The low-rank maps' second halves are left as products to be done."""
    xr, xk, xv, xw, xa, xg = blends
    maps = [(att.decay, xw, _tanh), (att.rate, xa, None), (att.gate, xg, jax.nn.sigmoid)]
    if att.residual is not None:
        maps.append((att.residual, xv, None))
    downs = [Product(low.down, x, then=then) for low, x, then in maps]
    *narrow, r, k, v = multiply([*downs, *map(Product, (att.receptance, att.key, att.value), (xr, xk, xv))])
    ups = [Product(low.up, x) for (low, *_), x in zip(maps, narrow, strict=True)]
    return Projected(r, k, v, *ups, *([None, None] if first_v is None else [_flat(first_v)]))


def _first_values(projected: Projected, shape: tuple[int, ...]) -> Stream:
    return (projected.v if projected.first_v is None else projected.first_v).reshape(shape)


def _shares(att: Any) -> list[Array]:
    return [att.mix_r, att.mix_k, att.mix_v, att.mix_w, att.mix_a, att.mix_g]


def _channels(att: Any) -> Channels:
    biases = att.decay.bias, att.rate.bias, None if att.residual is None else att.residual.bias
    scales = att.erase_scale, att.write_rate, att.bonus.ravel()
    return Channels(*biases, *scales, att.norm.weight, att.norm.bias)


def _multiply_all(jobs: list[Product]) -> list[Array]:
    if len(jobs[0].x) in grouped.TOKENS and all(type(job.matrix) is Dense for job in jobs):
        return grouped.grouped(list(map(_bare, jobs)))
    return list(map(_multiply, jobs))


def _bare(job: Product) -> Product:
    return job.replace(matrix=job.matrix.weight)


def _multiply(job: Product) -> Array:
    """Here a job's matrix is a projection, or half of a low-rank map."""
    if isinstance(job.matrix, jax.Array):
        y = einsum("mi,io->mo", job.x, job.matrix, out=F32 if job.then else job.dtype)
    elif job.then and _is_large(job.matrix, len(job.x)):
        return matmul.product_then(job.x, job.matrix.weight, job.then)
    else:
        y = job.matrix(job.x, job.dtype)
    return (job.then(y.astype(F32)) if job.then else y).astype(job.dtype)


def _multiply_few(jobs: list[Product]) -> list[Array]:
    return products(list(map(_for_few, jobs)))


def _for_few(job: Product) -> Product:
    return job.replace(matrix=_matrix(job.matrix))


def _matrix(weights: Any) -> matrices.Matrix:
    if isinstance(weights, NF4Blocks):
        rows, levels = weights.shape[0], tuple(NF4_LEVELS.tolist())
        return matrices.Nibbles(weights.codes.reshape(rows, -1, 32), weights.scale.reshape(rows, -1), levels)
    if isinstance(weights, Int8Rows):
        return matrices.Int8(weights.codes, weights.scale)
    return matrices.Matrix(weights.weight)


def _are_few(tokens: int, part: Any) -> bool:
    """Whether the kernels for few tokens can do all the products in a part of the model."""
    projections = filter(is_projection, jax.tree.leaves(part, is_leaf=is_projection))
    return tokens <= _FEW and not any(p.shape[0] % 8 or getattr(p, "activations", False) for p in projections)


def _is_large(projection: Any, tokens: int) -> bool:
    return type(projection) is Dense and tokens >= _MANY and matmul.fits(tokens, projection.weight)


def _squared_relu(x: Array) -> Array:
    positive = jnp.maximum(x, 0)
    return positive * positive


def _tanh(x: Array) -> Array:
    return 2 * jax.nn.sigmoid(2 * x) - 1  # The GPU's own instruction has only eleven good bits.


def _shifted(x: Stream, norm: Norm, last: Float[Array, "B D"]) -> Shifted:
    return Shifted(x, norm.weight, norm.bias, last, NORM_EPSILON)


def _flat(x: Array) -> Tokens:
    return x.reshape(-1, x.shape[-1])
