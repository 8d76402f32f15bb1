"""RWKV-7's blocks on the fused GPU kernels. `rwkv7.py` is their definition."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax import devices
from rwkv_jax.model import fused_products as products
from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.layers import NORM_EPSILON, Norm
from rwkv_jax.model.projections import Dense, LoRA, LowRank, Projection
from rwkv_jax.model.quantized import Fp8Rows, is_quantized
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.ops.fused import grouped, lagging, matmul, sparse
from rwkv_jax.ops.fused.chain import Chain, Counters, zero_counters
from rwkv_jax.ops.fused.head_sequence import head_sequence
from rwkv_jax.ops.fused.head_step import head_step
from rwkv_jax.ops.fused.heads import Channels, Projected
from rwkv_jax.ops.fused.launch import BF16, F32
from rwkv_jax.ops.fused.matvec import Blend, Product
from rwkv_jax.ops.fused.mixes import Shifted, Tokens, mixes, step_mixes
from rwkv_jax.ops.segments import NO_SLOT, Segments
from rwkv_jax.ops.wkv7.modes import interpreting

LONG_STEP = 2048  # From this many tokens on, every step takes the same kernels.
SMALL_BATCH = 64  # Up to this many rows, a layer's time is mostly the reading of its weights.
FEWEST_THAT_LAG = 64
_ADA = (8, 9)
_MOST_HEADS_IN_A_CHAIN = 512  # Of all rows together.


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


def skipping_bytes(layers: Sequence[Block]) -> int | None:
    """The memory that `skipping` takes, or None if it cannot serve these layers."""
    values = [layer.ffn.value for layer in layers]
    rests = [layer.replace(ffn=layer.ffn.replace(value=None)) for layer in layers]
    if all(map(products.can_skip, values)) and all(products.are_few(1, rest, rest.ffn) for rest in rests):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(values))
    return None


def skipping(layers: Sequence[Block]) -> tuple[Block, ...]:
    """Prepared layers for one row, which skip the neurons that are zero. That takes a copy of a matrix."""
    return tuple(
        each.replace(ffn=each.ffn.replace(value=products.by_columns(each.ffn.value))) for each in layers
    )


def _native(node: Any) -> Any:
    has_fp8 = bool(interpreting()) or devices.cuda_capability(devices.default_device()) >= _ADA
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


@jax.jit  # Like layers share one trace and one lowering.
def run_block(
    layer: Block, x: Stream, first_v: Stream | None, state: BlockState, segments: Segments
) -> tuple[Stream, Stream, BlockState]:
    """A prepared layer, on segments. What it hands on is its own values."""
    att, ffn, chain, slots = layer.att, layer.ffn, Chain(), segments.slots
    x, first_v = x[0], jnp.zeros_like(x[0]) if first_v is None else first_v[0]
    # In float8, the values' blend is made twice, since a low-rank map takes it unrounded.
    shares = _shares(att) + [att.mix_v] * products.takes_float8(att.value)
    in_float8 = [products.takes_float8(matrix) for matrix in (att.receptance, att.key, att.value)]
    in_float8 += [False] * len(shares[3:])
    blends, att_shift = mixes(_shifted(x, layer.att_norm, state.att_shift), shares, in_float8, slots)
    projected = _project(att, blends, first_v, functools.partial(products.multiply_all, chain))
    projected = Projected(*products.finish(chain, projected))
    y, wkv = head_sequence(projected, _channels(att), att.epsilon, state.wkv, segments)
    x = products.added(chain, x, att.output, products.input_of(chain, att.output, y))

    source = _shifted(x, layer.ffn_norm, state.ffn_shift)
    (xk,), ffn_shift = mixes(source, [ffn.mix], [products.takes_float8(ffn.key)], slots)
    hidden = products.input_of(chain, ffn.value, Product(ffn.key, xk, then=_squared_relu))
    x = products.added(chain, x, ffn.value, hidden)
    return x[None], projected.v[None], BlockState(att_shift, wkv, ffn_shift)


class Lags(NamedTuple):
    """The updates that each layer's state has yet to take, and how many each row has."""

    kept: tuple[lagging.Kept, ...]
    counts: Int[Array, " B"]


def gains_by_lagging(rows: int, heads: int) -> bool:
    return rows >= FEWEST_THAT_LAG and heads % lagging.HEADS == 0


def no_lags(states: Sequence[BlockState], tokens: int) -> Lags:
    rows, heads = states[0].wkv.shape[:2]
    return Lags(tuple(lagging.room_to_keep(rows, heads, tokens) for _ in states), jnp.zeros(rows, jnp.int32))


class _Passed(NamedTuple):
    """What goes from layer to layer. The stream is `x` plus any parts."""

    x: Tokens
    parts: Float[Array, "M parts*D"] | None
    counters: Counters | None


def run_step(
    layers: Sequence[Block],
    x: Tokens,
    states: Sequence[BlockState],
    fed: Bool[Array, " B"],
    lags: Lags | None,
    goes_on: Bool[Array, " B"],
    first_v: Tokens | None = None,
) -> tuple[Tokens, tuple[BlockState, ...], Lags | None]:
    """Prepared layers, on one token a row.

    With `lags`, the states are those of a `SplitState`, and that of a row that `goes_on` may be left lagging.
    """
    rows, width = x.shape
    targets = jnp.where(fed, jnp.arange(rows, dtype=jnp.int32), NO_SLOT)
    is_few = all(products.are_few(rows, layer, layer.ffn) for layer in layers)
    if not is_few:
        x, first_v = _in_eights(x), _in_eights(first_v)
    lasts = [matrix for layer in layers for matrix in (layer.att.output, layer.ffn.value)]
    is_small = rows <= SMALL_BATCH
    count = products.count_parts(lasts, len(x), width) if is_small and not is_few else None
    parts = None if count is None else jnp.zeros((len(x), count * width), F32)
    if isinstance(layers[0].ffn.value, sparse.Columns):
        parts = products.no_parts(layers[0].ffn.key)
    passed = _Passed(x, parts, zero_counters() if is_small else None)
    lag: Any = lags and lagging.next_lag(lags.kept[0], lags.counts, fed, goes_on)
    after, kept = [], []
    for index, (layer, state) in enumerate(zip(layers, states, strict=True)):
        passed, v, state, own = _step(
            layer,
            passed,
            x if first_v is None else first_v,
            state,
            targets,
            lags and lags.kept[index],
            lag,
            is_few,
        )
        first_v = v if first_v is None else first_v
        after.append(state)
        kept.append(own)
    x = passed.x
    if passed.parts is not None:
        x = (x + passed.parts.reshape(len(x), -1, width).sum(1, dtype=F32)).astype(BF16)
    return x[:rows], tuple(after), lags and Lags(tuple(kept), lag.after)


def logits(head: Projection, hidden: Tokens) -> Float[Array, "M V"]:
    rows = len(hidden)
    if products.are_few(rows, head, head):
        return products.multiply_few(Chain(), [Product(head, hidden, dtype=F32)])[0]
    if rows > SMALL_BATCH:
        return products.multiply(Product(head, hidden, dtype=F32))
    return products.finish(Chain(), [Product(head, _in_eights(hidden), dtype=F32)])[0][:rows]


def summarise(head: Projection, hidden: Stream, targets: Int[Array, "B T"]) -> tuple[Array, ...] | None:
    """Each target's log-probability and whether it is the likeliest, or None if the kernel does not fit."""
    if not isinstance(head, Dense) or not products.is_large(head, targets.size):
        return None
    logprobs, chosen, best = matmul.summarise_logits(hidden[0], head.weight, targets.ravel())
    return logprobs.reshape(targets.shape), (chosen == best).reshape(targets.shape)


@functools.partial(jax.jit, static_argnames="is_few")
def _step(
    layer: Block,
    passed: _Passed,
    first_v: Tokens,
    state: BlockState,
    targets: Int[Array, " B"],
    kept: lagging.Kept | None,
    lag: lagging.Lag | None,
    is_few: bool,
) -> tuple[_Passed, Tokens, BlockState, lagging.Kept | None]:
    chain, held = Chain(passed.counters), jax.tree.map(jax.new_ref, (state, kept))
    given = chain, layer, passed.x, passed.parts, first_v, held[0], targets
    results = _stages_for_few(*given) if is_few else _stages(*given, held[1], lag)
    x, parts, v = chain.run(results)
    state, kept = jax.tree.map(jax.freeze, held)
    return _Passed(x, parts, chain.counters), v, state, kept


def _stages(
    chain: Chain,
    layer: Block,
    x: Any,
    parts: Any,
    first_v: Tokens,
    state: Any,
    targets: Array,
    kept: Any,
    lag: lagging.Lag | None,
) -> tuple[Any, Any, Any]:
    att, ffn = layer.att, layer.ffn
    count = None if parts is None else parts.shape[1] // x.shape[1]

    def add(x: Any, matrix: Projection, y: Any) -> tuple[Any, Any]:
        if count is None:
            return products.added(chain, x, matrix, y), None
        return x, products.in_parts(chain, matrix, y, count)

    x, blends = step_mixes(chain, _shifted(x, layer.att_norm, state.att_shift), parts, _shares(att), targets)
    projected = _project(att, blends, first_v, functools.partial(products.multiply_all, chain))
    projected = Projected(*products.finish(chain, projected))
    if lag is not None:
        y = lagging.lagging_step(chain.run(projected), _channels(att), att.epsilon, state.wkv, kept, lag)
    else:
        is_alone = len(targets) * state.wkv.shape[1] > _MOST_HEADS_IN_A_CHAIN
        with chain.apart() if is_alone else contextlib.nullcontext():
            y = head_step(chain, projected, _channels(att), att.epsilon, state.wkv, targets)
    x, parts = add(x, att.output, y)

    x, (xk,) = step_mixes(chain, _shifted(x, layer.ffn_norm, state.ffn_shift), parts, [ffn.mix], targets)
    (hidden,) = products.finish(chain, [Product(ffn.key, xk, then=_squared_relu)])
    return *add(x, ffn.value, hidden), projected.v


def _stages_for_few(
    chain: Chain, layer: Block, x: Any, parts: Any, first_v: Tokens, state: Any, targets: Array
) -> tuple[Any, Any, Any]:
    """The same in fewer stages. Each head ends its low-rank maps, and the key's programs blend its input."""
    att, ffn, multiply = layer.att, layer.ffn, functools.partial(products.multiply_few, chain)
    x = x if parts is None else sparse.add_parts(chain, x, parts)
    _, blends = step_mixes(chain, _shifted(x, layer.att_norm, state.att_shift), None, _shares(att), targets)
    projected = _project(att, blends, first_v, multiply)
    pending = Projected(
        *(t.replace(matrix=t.matrix.weight) if isinstance(t, Product) else t for t in projected)
    )
    y = head_step(chain, pending, _channels(att), att.epsilon, state.wkv, targets)
    x, previous = multiply([Product(att.output, y, onto=x)], state.ffn_shift)

    blend = Blend(_shifted(x, layer.ffn_norm, state.ffn_shift), previous, ffn.mix, targets)
    key = Product(ffn.key, blend, then=_squared_relu)
    if parts is not None:
        return x, products.skip_zeros(chain, key, ffn.value), projected.v
    (hidden,) = multiply([key])
    (x,) = multiply([Product(ffn.value, hidden, onto=x)])
    return x, None, projected.v


def _project(
    att: Any, blends: list[Any], first_v: Tokens, multiply: Callable[[list[Product]], list[Array]]
) -> Projected:
    """The low-rank maps' second halves are left as products to be done."""
    xr, xk, xv, xw, xa, xg, *unrounded_v = blends
    maps = [
        (att.decay, xw, _tanh),
        (att.rate, xa, None),
        (att.gate, xg, jax.nn.sigmoid),
        (att.residual, unrounded_v[0] if unrounded_v else xv, None),
    ]
    downs = [Product(low.down, x, then=then) for low, x, then in maps]
    # The values are handed on to other layers, so only r and k can leave their scales to the WKV-7 kernel.
    deferred = Product(att.receptance, xr, defers_scales=True), Product(att.key, xk, defers_scales=True)
    *narrow, r, k, v = multiply([*downs, *deferred, Product(att.value, xv)])
    ups = [Product(low.up, x) for (low, *_), x in zip(maps, narrow, strict=True)]
    return Projected._make([r, k, v, *ups, first_v])


def _shares(att: Any) -> list[Array]:
    return [att.mix_r, att.mix_k, att.mix_v, att.mix_w, att.mix_a, att.mix_g]


def _channels(att: Any) -> Channels:
    biases = att.decay.bias, att.rate.bias, att.residual.bias
    scales = att.erase_scale, att.write_rate, att.bonus.ravel()
    return Channels(*biases, *scales, att.norm.weight, att.norm.bias)


def _squared_relu(x: Array) -> Array:
    positive = jnp.maximum(x, 0)
    return positive * positive


def _tanh(x: Array) -> Array:
    return 2 * jax.nn.sigmoid(2 * x) - 1  # The GPU's own instruction has only eleven good bits.


def _shifted(x: Tokens, norm: Norm, last: Float[Array, "B D"]) -> Shifted:
    return Shifted(x, norm.weight, norm.bias, last, NORM_EPSILON)


def _in_eights(x: Any) -> Any:
    """With more rows, up to a number that the tensor cores take."""
    return None if x is None else jnp.pad(x, [(0, -len(x) % 8), (0, 0)])
