"""An RWKV-7 block on the fused GPU kernels. `rwkv7.py` is its definition."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rwkv_jax import devices
from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.layers import NORM_EPSILON, Norm
from rwkv_jax.model.projections import Dense, LoRA, LowRank, Projection, is_projection
from rwkv_jax.model.quantized import NF4_LEVELS, Fp8Rows, Int8Rows, NF4Blocks, is_quantized
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.ops.fused import grouped, matmul, matrices
from rwkv_jax.ops.fused.head_sequence import head_sequence
from rwkv_jax.ops.fused.head_step import head_step
from rwkv_jax.ops.fused.heads import Channels, Projected
from rwkv_jax.ops.fused.launch import BF16, F32
from rwkv_jax.ops.fused.matvec import Blend, Product, product_and_shift, products
from rwkv_jax.ops.fused.mixes import Shifted, mixes
from rwkv_jax.ops.segments import NO_SLOT, Segments
from rwkv_jax.ops.span import Span

# Up to this many tokens, a product costs only the reading of its weights. Past the second, its arithmetic.
FEW, MANY = 4, 2048
_NARROW = 512  # The most outputs of a low-rank map's first half.

Tokens = Float[Array, "M D"]


def prepare(layers: tuple[Block, ...]) -> tuple[Block, ...]:
    """The layers as the kernels take them. Only their small matrices are copied.

    The first gets a way back to earlier values, which is shut, so that one program serves them all.
    """
    first, like = layers[0], layers[-1].att.residual or layers[0].att.rate
    layers = first.replace(att=first.att.replace(residual=_shut(like))), *layers[1:]
    nodes, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, LowRank | LoRA))
    for index, node in enumerate(nodes):
        if isinstance(node, LoRA):
            down, up = _padded(node.down, node.up, node.gain)
            nodes[index] = LoRA(node.base, down, up, float(len(down)))
        elif isinstance(node, LowRank):
            down, up = _turned(node.down, node.up)
            nodes[index] = LowRank(down, up, node.bias)
    return jax.tree.map(_native, jax.tree.unflatten(structure, nodes), is_leaf=is_quantized)


def _native(node: Any) -> Any:
    has_fp8 = devices.cuda_capability(devices.default_device()) >= (8, 9)  # From Ada on.
    return node.replace(is_native=has_fp8) if isinstance(node, Fp8Rows) else node


@jax.jit
def _shut(like: LowRank) -> LowRank:
    """A map whose sigmoid is exactly 0."""
    assert like.bias is not None
    return LowRank(jnp.zeros_like(like.down), jnp.zeros_like(like.up), jnp.full_like(like.bias, -1e4))


@jax.jit
def _turned(down: Array, up: Array) -> tuple[Any, Any]:
    """A low-rank map's halves, turned like other matrices, so that a program's share is contiguous.

    Zeros fill the rank up to what the kernels take.
    """
    more = (0, -len(up) % grouped.MULTIPLE)
    return Dense(jnp.pad(down.T, [more, (0, 0)])), Dense(jnp.pad(up.T, [(0, 0), more]))


@jax.jit
def _padded(down: Array, up: Array, gain: float) -> tuple[Array, Array]:
    """An adapter's factors with a gain of 1, and a rank that is whole steps of a product."""
    more = (0, -len(down) % matmul.DEPTH)
    return jnp.pad(down, [more, (0, 0)]).astype(BF16), jnp.pad(gain * up, [(0, 0), more]).astype(BF16)


def run_block(
    layer: Block, x: Stream, first_v: Stream | None, state: BlockState, span: Span | Segments
) -> tuple[Stream, Stream, BlockState]:
    """A prepared layer, on segments or on one token a row. What it hands on is its own values."""
    first_v = jnp.zeros_like(x) if first_v is None else first_v
    if isinstance(span, Segments):
        return _block(layer, x, first_v, state, span.targets, span)
    assert span.valid is not None
    targets = jnp.where(span.valid, jnp.arange(len(x), dtype=jnp.int32)[:, None], NO_SLOT)
    is_few = _are_few(len(x), layer, layer.ffn)
    return (_block_for_few if is_few else _block)(layer, x, first_v, state, targets)


def logits(head: Projection, hidden: Tokens) -> Float[Array, "M V"]:
    job = Product(head, hidden, dtype=F32)
    return _multiply_few([job])[0] if _are_few(len(hidden), head, head) else _multiply(job)


def summarise(head: Projection, hidden: Stream, targets: Int[Array, "B T"]) -> tuple[Array, ...] | None:
    """Each target's log-probability and whether it is the likeliest, or None if the kernel does not fit."""
    if not isinstance(head, Dense) or not _is_large(head, targets.size):
        return None
    logprobs, chosen, best = matmul.summarise_logits(_flat(hidden), head.weight, targets.ravel())
    return logprobs.reshape(targets.shape), (chosen == best).reshape(targets.shape)


@jax.jit  # Like layers share one trace and one lowering.
def _block(
    layer: Block,
    x: Stream,
    first_v: Stream,
    state: BlockState,
    targets: Int[Array, "B T"],
    segments: Segments | None = None,
) -> tuple[Stream, Stream, BlockState]:
    att, ffn, slots = layer.att, layer.ffn, (targets if segments is None else segments.sources, targets)
    blends, att_shift = mixes(_shifted(x, layer.att_norm, state.att_shift), _shares(att), *slots)
    projected = Projected(*_finish(_project(att, list(map(_flat, blends)), first_v, _multiply_all)))
    if segments is None:
        y, wkv = head_step(projected, _channels(att), att.epsilon, state.wkv, targets)
    else:
        y, wkv = head_sequence(projected, _channels(att), att.epsilon, state.wkv, segments)
    x = _added(x, att.output, y)

    (xk,), ffn_shift = mixes(_shifted(x, layer.ffn_norm, state.ffn_shift), [ffn.mix], *slots)
    (hidden,) = _finish(_multiply_all([Product(ffn.key, _flat(xk), then=_squared_relu)]))
    x = _added(x, ffn.value, hidden)
    return x, projected.v.reshape(x.shape), BlockState(att_shift, wkv, ffn_shift)


@jax.jit
def _block_for_few(
    layer: Block, x: Stream, first_v: Stream, state: BlockState, targets: Int[Array, "B 1"]
) -> tuple[Stream, Stream, BlockState]:
    """The same in five launches."""
    att, ffn = layer.att, layer.ffn
    source = _shifted(x, layer.att_norm, state.att_shift)
    projected = _project(att, [Blend(source, share) for share in _shares(att)], first_v, _multiply_few)
    pending = Projected(*(_bare(t) if isinstance(t, Product) else t for t in projected))
    y, wkv = head_step(pending, _channels(att), att.epsilon, state.wkv, targets)
    after, att_shift = product_and_shift(_for_few(Product(att.output, y, onto=_flat(x))), source, targets)

    source = _shifted(after.reshape(x.shape), layer.ffn_norm, state.ffn_shift)
    (hidden,) = _multiply_few([Product(ffn.key, Blend(source, ffn.mix), then=_squared_relu)])
    after, ffn_shift = product_and_shift(_for_few(Product(ffn.value, hidden, onto=after)), source, targets)
    return after.reshape(x.shape), projected.v.reshape(x.shape), BlockState(att_shift, wkv, ffn_shift)


def _project(
    att: Any, blends: list[Any], first_v: Stream, multiply: Callable[[list[Product]], list[Array]]
) -> Projected:
    """The low-rank maps' second halves are left as products to be done."""
    xr, xk, xv, xw, xa, xg = blends
    maps = [
        (att.decay, xw, _tanh),
        (att.rate, xa, None),
        (att.gate, xg, jax.nn.sigmoid),
        (att.residual, xv, None),
    ]
    downs = [Product(low.down, x, then=then) for low, x, then in maps]
    *narrow, r, k, v = multiply([*downs, *map(Product, (att.receptance, att.key, att.value), (xr, xk, xv))])
    ups = [Product(low.up, x) for (low, *_), x in zip(maps, narrow, strict=True)]
    return Projected._make([r, k, v, *ups, _flat(first_v)])


def _shares(att: Any) -> list[Array]:
    return [att.mix_r, att.mix_k, att.mix_v, att.mix_w, att.mix_a, att.mix_g]


def _channels(att: Any) -> Channels:
    biases = att.decay.bias, att.rate.bias, att.residual.bias
    scales = att.erase_scale, att.write_rate, att.bonus.ravel()
    return Channels(*biases, *scales, att.norm.weight, att.norm.bias)


def _multiply_all(jobs: list[Product]) -> list[Any]:
    """In one launch, if that pays. An adapter's second half is then left as a product to be done."""
    bases = [job.replace(matrix=job.matrix.base, then=None) if _is_adapted(job) else job for job in jobs]
    if not all(type(job.matrix) is Dense and grouped.fits(len(job.x), job.matrix.weight) for job in bases):
        return list(map(_multiply, jobs))
    downs = [Product(job.matrix.down, job.x) for job in jobs if _is_adapted(job)]
    results = grouped.grouped([*downs, *map(_bare, bases)])
    narrow = iter(results)
    return [
        Product(Dense(job.matrix.up), next(narrow), onto=y, then=job.then) if _is_adapted(job) else y
        for job, y in zip(jobs, results[len(downs) :], strict=True)
    ]


def _finish(items: Sequence[Any]) -> list[Any]:
    """With each product replaced by its result."""
    pending = [item for item in items if isinstance(item, Product)]
    results = iter(_multiply_all(pending) if pending else ())
    return [next(results) if isinstance(item, Product) else item for item in items]


def _added(x: Stream, matrix: Projection, y: Tokens) -> Stream:
    """The stream plus a product. These have too few outputs to gain from our kernels, unless adapted."""
    job = Product(matrix, y, onto=_flat(x))
    if not isinstance(matrix, LoRA) or len(y) not in grouped.TOKENS:
        return _multiply(job).reshape(x.shape)
    if matrix.base.shape[1] == x.shape[-1]:
        pending = _multiply_all([job])
    else:
        pending = [
            Product(Dense(matrix.up), Dense(matrix.down)(y), onto=_multiply(job.replace(matrix=matrix.base)))
        ]
    return _finish(pending)[0].reshape(x.shape)


def _is_adapted(job: Product) -> bool:
    return isinstance(job.matrix, LoRA)


def _bare(job: Product) -> Product:
    return job.replace(matrix=job.matrix.weight)


def _multiply(job: Product) -> Array:
    terms = [(job.x, job.matrix)]
    if _is_adapted(job):
        terms = [(job.x, job.matrix.base), (Dense(job.matrix.down)(job.x), Dense(job.matrix.up))]
    is_narrow = terms[0][1].shape[0] <= _NARROW
    if job.then and not is_narrow and _is_large(terms[0][1], len(job.x)):
        return matmul.product_then([(x, matrix.weight) for x, matrix in terms], job.then)
    y = job.onto
    for x, matrix in terms:  # Written in this order, each sum is part of its product.
        term = matrix(x, F32 if job.then and is_narrow else job.dtype)
        y = term if y is None else term + y
    assert y is not None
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


def _are_few(tokens: int, part: Any, wide: Any) -> bool:
    """Whether the kernels for few tokens can do all the products in a part of the model.

    The matrices in `wide` have between them each width of input that those kernels would meet.
    """
    if tokens > FEW or any(
        isinstance(p, LoRA) or p.shape[0] % 8 or getattr(p, "activations", False) for p in _projections(part)
    ):
        return False
    return not any(p.shape[1] % matrices.MULTIPLE for p in _projections(wide))


def _projections(part: Any) -> list[Any]:
    return list(filter(is_projection, jax.tree.leaves(part, is_leaf=is_projection)))


def _is_large(projection: Any, tokens: int) -> bool:
    return type(projection) is Dense and tokens >= MANY and matmul.fits(tokens, projection.weight)


def _squared_relu(x: Array) -> Array:
    positive = jnp.maximum(x, 0)
    return positive * positive


def _tanh(x: Array) -> Array:
    return 2 * jax.nn.sigmoid(2 * x) - 1  # The GPU's own instruction has only eleven good bits.


def _shifted(x: Stream, norm: Norm, last: Float[Array, "B D"]) -> Shifted:
    return Shifted(x, norm.weight, norm.bias, last, NORM_EPSILON)


def _flat(x: Array) -> Tokens:
    return x.reshape(-1, x.shape[-1])
