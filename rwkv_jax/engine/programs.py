"""What is compiled: the parts of a step that reads, and the loop that decodes.

Reading runs a layer at a time, so the time to compile does not grow with depth.
"""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from rwkv_jax import devices
from rwkv_jax.engine.pool import Pool, repeat
from rwkv_jax.engine.request import MOST_ALTERNATIVES, BurstInputs
from rwkv_jax.engine.sampler import Rules, SamplerInputs, Scores, TokenSets, holds, is_steered, sample
from rwkv_jax.engine.stops import DEPTH, Spellings, may_stop
from rwkv_jax.model.block import is_plain
from rwkv_jax.model.forward import embed, head, run_block
from rwkv_jax.model.fusing import FUSED, fused_blocks
from rwkv_jax.model.hooks import EMBEDDING, Hooks
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.model import Model
from rwkv_jax.model.sharding import keep_rows_split
from rwkv_jax.model.split_state import SplitState, in_form
from rwkv_jax.model.state import State
from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.segments import Segments, set_slots
from rwkv_jax.ops.span import Span

Stream = Float[Array, "1 N D"]

# Positions whose logits are held at once.
_BLOCK_ON_CPU, _BLOCK_ON_ACCELERATOR = 256, 2048

# Outside a GPU's graph of launches, a loop would return to the host at each turn.
_WITH_LOOPS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}
_options = {} if "command_buffer" in os.environ.get("XLA_FLAGS", "") else _WITH_LOOPS
_jit = functools.partial(jax.jit, compiler_options=devices.COMPILER_OPTIONS | _options)


def _block(layer: Any, x: Array, shared: Any, state: Any, span: Span | Segments, mode: str) -> Any:
    if mode == FUSED:
        return fused_blocks().run_block(layer, x, shared, state, span)
    return run_block(layer, x, shared, state, span, mode)


def _logits(ends: Model, hidden: Float[Array, "R D"], mode: str) -> Float[Array, "R V"]:
    """On a mesh every device gets them all, so that sampling needs no communication."""
    if mode == FUSED:
        return fused_blocks().logits(ends.head, hidden)
    return keep_rows_split(head(ends, hidden), ends.mesh)


def _opening(layers: Any, tokens: Array, mode: str) -> Any:
    return None if mode == FUSED else layers[0].begin(tokens)


def _blocks(layers: Any, x: Array, shared: Any, states: Any, span: Span | Segments, mode: str) -> Any:
    """The stream, what the layers hand on, and their states. Of fused ones, that is what the first would."""
    first, after = None, []
    for layer, before in zip(layers, states, strict=True):
        x, made, state = _block(layer, x, first if shared is None else shared, before, span, mode)
        first = made if first is None or mode != FUSED else first
        shared = shared if mode == FUSED else made
        after.append(state)
    return x, first, tuple(after)


@functools.partial(_jit, static_argnames="mode", donate_argnames="states")
def begin(ends: Model, tokens: Array, layers: Any, states: Any, segments: Segments, *, mode: str) -> Any:
    """The embedding and any first layers. `ends` is the model without its layers.

    The segments come back too, so that later calls find them on the device.
    """
    x = embed(ends, tokens)
    if not layers:
        return x, jnp.zeros_like(x), (), segments
    return *_blocks(layers, x, _opening(layers, tokens, mode), states, segments, mode), segments


# A product adds to the stream in place, so one that is not donated would be copied first.
@functools.partial(_jit, static_argnames="mode", donate_argnames=("x", "states"))
def go_on(x: Stream, shared: Any, layers: Any, states: Any, segments: Segments, *, mode: str) -> Any:
    x, made, states = _blocks(layers, x, shared, states, segments, mode)
    # Plain blocks hand on what they got, which need not be copied out again.
    is_same = shared is not None and mode != FUSED and all(map(is_plain, layers))
    return x, None if is_same else made, states


@_jit
def tap_embedding(ends: Model, tokens: Array, layers: Any) -> tuple[Stream, Any, dict[str, Array]]:
    """The first layer's input, what it is handed, and the embedding before its norm."""
    found: dict[str, Array] = {}
    x = embed(ends.replace(hooks=_keeping(ends.hooks, (EMBEDDING,), found)), tokens)
    return x, layers[0].begin(tokens), found


@functools.partial(_jit, static_argnames=("points", "mode"), donate_argnames="state")
def tap(x: Stream, shared: Any, layer: Any, state: Any, segments: Segments, *, points: Any, mode: str) -> Any:
    """What a plain block returns, and then its values at `points`."""
    found: dict[str, Array] = {}
    run = (
        layer.replace(hooks=_keeping(layer.hooks, points, found))
        if points
        else functools.partial(run_block, layer)
    )
    return *run(x, shared, state, segments, mode), found


def _keeping(hooks: Hooks, points: tuple[str, ...], found: dict[str, Array]) -> Hooks:
    for point in points:
        hooks = hooks.added(point, functools.partial(found.setdefault, point))
    return hooks


@_jit
def values_at(x: Float[Array, "1 N F"], places: Int[Array, " P"]) -> Float[Array, "P F"]:
    return x[0, places].astype(jnp.float32)


@functools.partial(_jit, static_argnames=("top", "mode"))
def score(ends: Model, x: Stream, wanted: Int[Array, "2 N"], *, top: bool, mode: str) -> tuple[Array, ...]:
    """For each position and target in `wanted`, the log-probability and whether it is the likeliest.

    With `top`, the alternatives follow. The positions that are not wanted come last, and are -1.
    """

    def judge(wanted: Array) -> tuple[Array, ...]:
        hidden, targets = ends.last_norm(x[0, wanted[0]]), wanted[1]
        if not top:
            return judge_targets(ends, hidden, targets)[:2]
        logits = _logits(ends, hidden, mode)
        best, ids = likeliest(logits)
        chosen = logits[jnp.arange(len(logits)), targets]
        return chosen - jax.nn.logsumexp(logits, -1), chosen == logits.max(-1), best, ids

    if mode == FUSED and not top:
        hidden = ends.last_norm(x[:, wanted[0]])
        if verdict := fused_blocks().summarise(ends.head, hidden, wanted[1]):
            return verdict
    size, block = wanted.shape[1], _BLOCK_ON_CPU if devices.on_cpu() else _BLOCK_ON_ACCELERATOR
    if size <= block:
        return judge(wanted)

    def each_block(index: Array, results: Any) -> Any:
        first = jnp.minimum(index * block, size - block)
        found = judge(lax.dynamic_slice_in_dim(wanted, first, block, 1))
        return jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first, 0), results, found
        )

    like = jax.eval_shape(judge, wanted[:, :block])
    empty = jax.tree.map(lambda part: jnp.zeros((size, *part.shape[1:]), part.dtype), like)
    return lax.fori_loop(0, -(-(wanted[0] >= 0).sum() // block), each_block, empty)


@jax.jit
def likeliest(logits: Float[Array, "B V"]) -> tuple[Float[Array, "B K"], Int[Array, "B K"]]:
    best, ids = lax.top_k(logits, min(MOST_ALTERNATIVES, logits.shape[-1]))
    return best - jax.nn.logsumexp(logits, -1, keepdims=True), ids


@_jit
def vectors_at(norm: Any, x: Stream, places: Int[Array, " slots"], normed: bool) -> Float[Array, "slots D"]:
    return jnp.where(normed, norm(x[0, places]), x[0, places]).astype(jnp.float32)


@_jit
def sums_within(norm: Any, x: Stream, bounds: Int[Array, "2 slots"], normed: bool) -> Float[Array, "slots D"]:
    """The sum of the vectors from each first bound up to the second."""
    vectors, at = jnp.where(normed, norm(x[0]), x[0]).astype(jnp.float32), jnp.arange(x.shape[1])
    is_within, is_finite = (
        (at >= bounds[0, :, None]) & (at < bounds[1, :, None]),
        jnp.isfinite(vectors).all(1),
    )
    # Zero times NaN would pass a neighbour's on.
    sums = matmul(is_within.astype(jnp.float32), jnp.where(is_finite[:, None], vectors, 0))
    return jnp.where((is_within & ~is_finite).any(1, keepdims=True), jnp.nan, sums)


@functools.partial(_jit, static_argnames="mode", donate_argnames="logits")
def predict(ends: Model, logits: Array, hidden: Array, slots: Int[Array, " R"], mode: str) -> Any:
    """The pool's `logits`, with those of the `hidden` vectors of `slots`; and whether each is finite."""
    new = _logits(ends, hidden[slots].astype(ends.dtype), mode)
    return set_slots(logits, slots, new), jnp.isfinite(new).all(1)


class Tables(NamedTuple):
    """What a request brings to its row of the decoding batch, besides a state."""

    counts: Scores
    bias: Scores
    ends: TokenSets
    stops: TokenSets
    stop_strings: UInt32[Array, "B DEPTH 256"]
    recent: UInt8[Array, "B DEPTH"]
    halted: Bool[Array, " B"]


class Rows(NamedTuple):
    state: Any  # A `SplitState` in a batch whose states lag, and otherwise a `State`.
    logits: Scores
    tables: Tables


@functools.partial(jax.jit, static_argnums=(1, 2))
def empty_rows(one: Pool, size: int, is_split: bool) -> tuple[Rows, TokenSets]:
    """A batch of copies of one row, and the sets of all tokens."""
    one, vocab_size = one._replace(state=in_form(one.state, is_split)), one.logits.shape[1]
    shapes = [*[(vocab_size,)] * 2, *[(-(-vocab_size // 8),)] * 2, (DEPTH, 256), (DEPTH,), ()]
    dtypes: Any = jnp.float32, jnp.float32, jnp.uint8, jnp.uint8, jnp.uint32, jnp.uint8, bool
    tables = Tables._make(jnp.zeros((size, *s), dtype) for s, dtype in zip(shapes, dtypes, strict=True))
    return Rows._make([*repeat(one, size), tables]), ~tables.ends


def rules_of(tables: Tables, orders: BurstInputs) -> Rules:
    return Rules._make([orders.top_k, *orders.amounts, tables.bias, tables.ends, orders.keys])


@functools.partial(jax.jit, donate_argnames="tables")
def set_tables(tables: Tables, chosen: Bool[Array, " B"], one: Tables) -> Tables:
    return jax.tree.map(
        lambda old, new: jnp.where(jnp.expand_dims(chosen, range(1, old.ndim)), new, old), tables, one
    )


class _Decoding(NamedTuple):
    """A burst under way. Until a row `has_read`, its logits are right only for the first draw.

    Choosing between new and old `hidden` vectors moves far less memory than doing so between logits.
    """

    turn: Array
    state: State | SplitState
    lags: Any
    hidden: Float[Array, "B D"]
    has_read: Bool[Array, " B"]
    logits: Scores
    counts: Scores
    recent: UInt8[Array, "B DEPTH"]
    halted: Bool[Array, " B"]
    tokens: Int[Array, "burst B"]
    logprobs: Float[Array, "burst B"]


@functools.partial(_jit, static_argnames="mode", donate_argnames="rows")
def decode(
    model: Model,
    rows: Rows,
    orders: Any,
    allowed: TokenSets,
    words: Spellings,
    *,
    mode: str,
) -> tuple[Rows, tuple[Array, Array, Array]]:
    """Draw and read up to a burst of tokens in each row. A row that halts is left as it is.

    Returns the rows, and then the tokens [B, burst], which are -1 where none was drawn, their
    log-probabilities, and the rows that are halted.
    """
    burst, size = orders.temperature.shape
    fixed = rows.tables
    rules = rules_of(fixed, orders)
    steers, is_split = is_steered(rules, allowed), isinstance(rows.state, SplitState)

    def step(c: _Decoding) -> _Decoding:
        active, is_given = ~c.halted & (c.turn < orders.tokens), orders.given >= 0
        temperature, steps = orders.temperature[c.turn], orders.step + c.turn.astype(jnp.uint32)
        inputs = SamplerInputs(c.logits, rules, c.counts, temperature, steps, active & ~is_given, allowed)
        draw, counts = sample(inputs, steers)
        token, fed = jnp.where(is_given, orders.given, draw.tokens), draw.fed | (active & is_given)
        found, recent = may_stop(fixed.stop_strings, c.recent, words, token)
        is_last = ~draw.fed | holds(fixed.stops, token) | found
        halted = c.halted | (active & is_last & ~is_given)
        goes_on = ~halted & (c.turn + 1 < orders.tokens)
        x, layers, lags = _read_one(model, token, c.state.layers, c.lags, fed, goes_on, mode)
        hidden = jnp.where(fed[:, None], model.last_norm(x), c.hidden)
        return _Decoding(
            turn=c.turn + 1,
            state=c.state.replace(layers=layers),
            lags=lags,
            hidden=hidden,
            has_read=c.has_read | fed,
            logits=_logits(model, hidden, mode),
            counts=counts,
            recent=jnp.where(fed[:, None], recent, c.recent),
            halted=halted,
            tokens=c.tokens.at[c.turn].set(jnp.where(active, token, -1)),
            logprobs=c.logprobs.at[c.turn].set(draw.logprobs),
        )

    first = _Decoding(
        turn=jnp.int32(0),
        state=in_form(rows.state, is_split and mode == FUSED),  # The plain blocks stand in after a fault.
        lags=_no_lags(rows.state, burst, mode),
        hidden=jnp.zeros((size, model.config.width), model.dtype),
        has_read=jnp.zeros(size, bool),
        logits=rows.logits,
        counts=fixed.counts,
        recent=fixed.recent,
        halted=fixed.halted & ~orders.resume,
        tokens=jnp.full((burst, size), -1, jnp.int32),
        logprobs=jnp.zeros((burst, size), jnp.float32),
    )
    # Inside a loop, a CPU would widen quantised matrices whole, and be twenty times slower.
    last = (
        step(first)
        if burst == 1
        else lax.while_loop(lambda c: (~c.halted & (c.turn < orders.tokens)).any(), step, first)
    )
    logits = jnp.where(last.has_read[:, None], last.logits, rows.logits)
    tables = fixed._replace(counts=last.counts, recent=last.recent, halted=last.halted)
    after = Rows(in_form(last.state, is_split), logits, tables)
    return after, (last.tokens.T, last.logprobs.T, jnp.copy(last.halted))


def _no_lags(state: State | SplitState, burst: int, mode: str) -> Any:
    lags = mode == FUSED and isinstance(state, SplitState)
    return fused_blocks().no_lags(state.layers, burst) if lags else None


def _read_one(
    model: Model, token: Array, states: Any, lags: Any, fed: Array, goes_on: Array, mode: str
) -> Any:
    """The last layer's output for a token in each row, the layers' states, and what those lag by."""
    x = embed(model, token[:, None])
    if mode == FUSED:
        return fused_blocks().run_step(model.layers, x[:, 0], states, fed, lags, goes_on)
    opening = _opening(model.layers, token[:, None], mode)
    x, _, states = _blocks(model.layers, x, opening, states, Span(fed[:, None], None), mode)
    return x[:, 0], states, None
