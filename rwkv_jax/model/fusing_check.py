"""Trying a fused block against the plain one, before a device first uses blocks of that kind."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from rwkv_jax import devices
from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.forward import run_block
from rwkv_jax.model.fusing import fused_blocks
from rwkv_jax.model.projections import is_projection
from rwkv_jax.model.quantized import Fp8Rows, is_quantized
from rwkv_jax.model.split_state import in_form
from rwkv_jax.model.state import State
from rwkv_jax.ops.segments import BAND, NO_SLOT, Segments, arrange
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7.check import relative_error
from rwkv_jax.ops.wkv7.inputs import CHUNK

# Rounding gives 0.024 with int8 activations, and 0.054 with float8. Any mistake gives far more.
TOLERANCE, _FP8_TOLERANCE = 0.06, 0.15
_MOST_ROWS = 256  # Up to this, each size of batch has kernels of its own. Larger ones take some of the last.
_RANDOM_VALUES = 100_003  # A prime, so that repeating them makes no two rows of a matrix alike.


class Trial(NamedTuple):
    """A block's arguments, and the tokens whose results count."""

    layer: Block
    x: Stream
    first_v: Stream
    state: Any
    span: Span | Segments
    counted: Bool[Array, "B T"]


def trial_shape(rows: int, length: int) -> tuple[int, int]:
    """The rows and length of a small step that takes the same kernels as this one."""
    blocks = fused_blocks()
    if length > 1:
        return 1, blocks.LONG_STEP if length >= blocks.LONG_STEP else 2 * CHUNK
    return min(rows, _MOST_ROWS), 1


def kinds_of_layer(layers: Sequence[Block]) -> dict[str, Block]:
    """The last layer of each kind, by a description of it. Adapters and quantisation can differ by layer."""

    def described(tree: Any) -> str:
        return repr((jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]))

    by_matrices = {
        described(list(filter(is_projection, jax.tree.leaves(layer, is_leaf=is_projection)))): layer
        for layer in layers
    }
    return {described(layer): layer for layer in by_matrices.values()}


def make_trial(layer: Block, rows: int, length: int) -> Trial:
    """Random values for a layer like this one, whose own weights may be zeros that would hide a fault."""
    values = np.random.default_rng(0).standard_normal(_RANDOM_VALUES + 1000)
    firsts = iter(np.random.default_rng(1).permutation(1000))

    def random(like: Any, scale: float = 1.0, mean: float = 0.0) -> Any:
        return np.resize(
            (mean + scale * values[next(firsts) :][:_RANDOM_VALUES]).astype(like.dtype), like.shape
        )

    def weight(like: Any) -> Any:
        if is_quantized(like):
            return like
        return random(like, 0.2, 0.5) if like.ndim == 1 else random(like, 1 / math.sqrt(max(like.shape)))

    span, counted = _few_segments(length) if length > 1 else _few_tokens(rows)
    state = jax.eval_shape(lambda: layer.att.empty_state(3 if length > 1 else rows))
    stream = jax.ShapeDtypeStruct((*counted.shape, state.att_shift.shape[1]), jnp.bfloat16)
    layer = jax.tree.map(weight, layer, is_leaf=is_quantized)
    # A small stream, so that the result is mostly what the block adds to it.
    return Trial(layer, random(stream, 0.05), random(stream), jax.tree.map(random, state), span, counted)


def _few_tokens(rows: int) -> tuple[Any, Any]:
    """The second row rests. Where states lag, the rest have several tokens, and the first has one more."""
    blocks = fused_blocks()
    tokens = blocks.lagging.MOST_KEPT + 3 if rows >= blocks.FEWEST_THAT_LAG else 1
    lengths = np.array([tokens, 0, *[max(tokens - 1, 1)] * rows])[:rows]
    is_fed: Any = np.arange(tokens) < lengths[:, None]
    return Span(is_fed, None), is_fed


def _few_segments(size: int) -> tuple[Any, Any]:
    """None ends at a chunk's edge. The last two are a bundle, whose chunk passes the end of the row."""
    lengths = size - 61, 21, 13, 11
    segments, offsets = arrange(lengths, [0, 1, 1, 1], [0, 2, NO_SLOT, NO_SLOT], size, BAND, (2, CHUNK))
    within = np.arange(size) - offsets[:, None]
    return segments, ((within >= 0) & (within < np.array(lengths)[:, None])).any(0, keepdims=True)


_jit = functools.partial(jax.jit, compiler_options=devices.COMPILER_OPTIONS)


@functools.partial(_jit, static_argnames=("skips", "burst"))
def fused_trial(trial: Trial, *, skips: bool = False, burst: int = 7) -> dict[str, Array]:
    blocks = fused_blocks()
    layer = blocks.prepare((trial.layer,) * (1 if trial.layer.att.residual is None else 2))[-1]
    layer = blocks.skipping([layer])[0] if skips else layer
    if isinstance(trial.span, Segments):
        return _by_name(trial, *blocks.run_block(layer, trial.x, trial.first_v, trial.state, trial.span))

    lags = blocks.gains_by_lagging(*trial.state.wkv.shape[:2])
    # A layer that skips leaves its last sum to the next.
    start = in_form(State((trial.state,) * (1 + skips)), lags)

    def step(carry: Any, token: Any) -> Any:
        x, first_v, fed, goes_on = token
        y, *after = blocks.run_step([layer] * (1 + skips), x, carry[0], fed, carry[1], fed & goes_on, first_v)
        return tuple(after), y

    tokens = jax.tree.map(lambda each: each.swapaxes(0, 1), (trial.x, trial.first_v, trial.counted))
    goes_on = jnp.arange(trial.x.shape[1])[::-1] > 0
    first = start.layers, blocks.no_lags(start.layers, burst) if lags else None
    (states, _), y = jax.lax.scan(step, first, (*tokens, goes_on))
    return _by_name(trial, y.swapaxes(0, 1), None, in_form(start.replace(layers=states), False).layers[-1])


@functools.partial(_jit, static_argnames="skips")
def plain_trial(trial: Trial, *, skips: bool = False) -> dict[str, Array]:
    x = trial.x.astype(jnp.float32)
    for _ in range(1 + skips):
        x, _, state = run_block(trial.layer, x, trial.first_v, trial.state, trial.span, "rnn")
    return _by_name(trial, x, None, state)


def _by_name(trial: Trial, x: Stream, _: Any, state: Any) -> dict[str, Array]:
    x = jnp.where(trial.counted[..., None], x, 0)
    # Among all the tokens of a long step, a fault in its bundle would pass for rounding.
    return {"output": x, "last output": x[:, -CHUNK // 2 :]} | vars(state)


def compare(layer: Block, fused: dict[str, Array], plain: dict[str, Array]) -> None:
    has_fp8 = any(isinstance(part, Fp8Rows) for part in jax.tree.leaves(layer, is_leaf=is_quantized))
    for name, wanted in plain.items():
        allowed = _FP8_TOLERANCE if has_fp8 and "output" in name else TOLERANCE
        if not (off := relative_error(fused[name], wanted)) <= allowed:
            raise ArithmeticError(
                f"a block's {name} differs from the plain one's by {off}, and {allowed} is allowed"
            )
