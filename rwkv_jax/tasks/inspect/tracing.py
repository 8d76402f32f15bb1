"""The forward pass, keeping chosen values on the way."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from rwkv_jax.errors import UsageError
from rwkv_jax.model.block import Stream
from rwkv_jax.model.forward import check_hidden, check_inputs, embed, head, layer_spans, run_block
from rwkv_jax.model.hooks import EMBEDDING, STATE, Hooks
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import hook_points, matching
from rwkv_jax.model.state import State, check_state, init_state, state_outline
from rwkv_jax.ops.span import Span, as_array, is_traced
from rwkv_jax.tasks.inspect.attention import DERIVED, implied, inputs_needed
from rwkv_jax.tasks.inspect.memory_budget import check_room
from rwkv_jax.tasks.inspect.recording import NO_PATCHES, Values, compiled_record, record, record_embedding

Names = str | Iterable[str]

# About as many arrays of the stream's size as a block holds at once.
_STREAMS_AT_ONCE = 16


def trace(
    model: Model,
    tokens: ArrayLike,
    names: Names,
    state: State | None = None,
    *,
    at: ArrayLike = -1,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    mode: str = "auto",
    max_bytes: float | None = None,
) -> tuple[Values, State]:
    """Read `tokens` [B, T] as `forward` does, and return the values of `names` and the state after them.

    Each value leads with [B, T], except a "state", which is [B, P, ...]: that after each position in `at`.
    """
    ids, span = check_inputs(model, tokens, state, lengths, starts, mode)
    if not ids.size:
        raise UsageError(f"`tokens` has shape {ids.shape}, so there is nothing to trace.")
    state = init_state(model, len(ids)) if state is None else state
    check_state(model, state, len(ids))
    plan = Pass(model, ids, state, span, check_positions(at, ids.shape[1]), find_names(model, names), mode)
    plan.check_room(max_bytes)
    steps = list(plan.run())
    values = {name: value for step in steps for name, value in step.values.items()}
    return values, State(tuple(step.state for step in steps))


def logit_lens(model: Model, stream: Float[Array, "... D"]) -> Float[Array, "... V"]:
    """The logits of a residual stream, such as a layer's "output", if no later layer changed it."""
    return head(model, last_norm(model.replace(layers=()), check_hidden(model, stream)))


class Step(NamedTuple):
    stream: Stream
    state: Any
    values: Values


class Pass(NamedTuple):
    """A trace whose arguments have been checked."""

    model: Model
    ids: Int[Array, "B T"]
    state: State
    span: Span
    at: Int[Array, " P"]
    names: tuple[str, ...]
    mode: str

    def run(self, patches: Mapping[int | None, Hooks] | None = None) -> Iterator[Step]:
        """A step for each layer. A layer with `patches` is not compiled as a whole, so new ones are cheap."""
        ends, shared, first = self.model.replace(layers=()), self.model.layers[0].begin(self.ids), {}
        if EMBEDDING in self.names or None in (patches or {}):
            x, embedded = record_embedding(ends, self.ids, (patches or {}).get(None, NO_PATCHES))
            first = {EMBEDDING: embedded} if EMBEDDING in self.names else {}
        else:
            x = _embed(ends, self.ids)
        layers = zip(self.model.layers, self.state.layers, layer_spans(self.model, self.span), strict=True)
        for index, (layer, before, span) in enumerate(layers):
            prefix, extra = f"layers.{index}.", (patches or {}).get(index, NO_PATCHES)
            points = [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]
            derived = inputs_needed(layer) if any(point in DERIVED for point in points) else ()
            if derived and (layer.hooks.changes(STATE) or extra.changes(STATE)):
                raise UsageError(f"The state of layer {index} is patched, so it implies no attention matrix.")
            if derived and span.restart is not None:
                raise UsageError("With a merged state, attention is implied only without `starts`.")
            wanted = tuple(point for point in layer.points if point in (*points, *derived))
            arguments = layer, x, shared, before, span, self.at, wanted, self.mode
            if extra.functions:
                x, made, after, values = record(*arguments, extra)
            elif wanted:
                x, made, after, values = compiled_record(*arguments)
            else:
                (x, made, after), values = run_block(layer, x, shared, before, span, self.mode), {}
            if derived:
                given = {point: values[point] for point in derived}
                values |= implied(layer.replace(hooks=NO_PATCHES), given, shared, before, span)
            shared = made
            yield Step(
                x, after, ({} if index else first) | {prefix + point: values[point] for point in points}
            )

    def outline(self) -> dict[str, jax.ShapeDtypeStruct]:
        def values(*arrays: Any) -> Values:
            steps = Pass(*arrays, self.names, self.mode).run()  # type: ignore[call-arg]
            return {name: value for step in steps for name, value in step.values.items()}

        return jax.eval_shape(values, *self[:5]) if self.names else {}

    def check_room(self, max_bytes: Any) -> None:
        config = self.model.config
        working = 4 * self.ids.size * (_STREAMS_AT_ONCE * config.width + 2 * config.ffn_width)
        check_room({name: 4 * value.size for name, value in self.outline().items()}, working, max_bytes)


def token_outline(model: Model, names: tuple[str, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and dtype of one token's value, for each name."""
    ids: Any = np.zeros((1, 1), np.int32)
    plan = Pass(model, ids, state_outline(model, 1), Span(None, None), ids[0], names, "rnn")
    return {name: jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for name, x in plan.outline().items()}


def find_names(model: Model, names: Any) -> tuple[str, ...]:
    """The names that match, in the order of the pass. The derived ones are large, so `*` leaves them out."""
    patterns = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if wrong := [pattern for pattern in patterns if not isinstance(pattern, str)]:
        raise UsageError(f'Expected names such as "layers.0.output" or "*.k"; found {wrong[0]!r:.60}.')
    points = hook_points(model)
    derived = [f"layers.{index}.{point}" for index in range(len(model.layers)) for point in DERIVED]
    found = {name for p in patterns for name in matching(derived if p.endswith(DERIVED) else points, p)}
    return tuple(name for name in (*points, *derived) if name in found)


def check_positions(at: Any, length: int) -> Int[Array, " P"]:
    positions = as_array("at", at)
    if positions.ndim > 1 or not positions.size or not jnp.issubdtype(positions.dtype, jnp.integer):
        raise UsageError(f"`at` must be a position or a list of them; found {at!r:.60}.")
    positions = positions.reshape(-1)
    if is_traced(at):
        return jnp.where(positions < -length, length, jnp.where(positions < 0, positions + length, positions))
    positions = np.asarray(at).reshape(-1)
    if (outside := positions[(positions < -length) | (positions >= length)]).size:
        raise UsageError(f"`at` holds {outside[0]}, and the positions are 0 to {length - 1}.")
    return jnp.asarray(positions % length, jnp.int32)


_embed = jax.jit(embed)


@jax.jit
def last_norm(ends: Model, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    return ends.last_norm(x)
