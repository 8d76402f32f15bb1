"""Running one block and keeping the values at its points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.forward import embed
from rwkv_jax.model.hooks import EMBEDDING, STATE, Hooks, Recurrence, Tokens, by_token, one_array
from rwkv_jax.model.model import Model
from rwkv_jax.model.programs import Program, traced_digest
from rwkv_jax.ops.span import Span

Values = dict[str, Array]
NO_PATCHES = Hooks()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Recorder(Hooks):  # type: ignore[misc]
    wanted: tuple[str, ...]
    at: Int[Array, " P"]
    extra: Hooks  # These follow the model's own patches, and change the state only at `at`.
    values: Values = dataclasses.field(default_factory=dict)

    def __call__(self, point: str, value: Array) -> Array:
        value = self.extra(point, super().__call__(point, value))
        if point in self.wanted:
            self.values[point] = value
        return value

    def changes(self, point: str) -> bool:
        return super().changes(point) or self.extra.changes(point)

    def reaches(self, point: str) -> bool:
        return point in self.wanted or self.changes(point)

    def recur(self, run: Recurrence, tokens: Tokens, state: Any, span: Span, mode: str) -> tuple[Array, Any]:
        if STATE not in self.wanted and not self.changes(STATE):
            return super().recur(run, tokens, state, span, mode)
        count = len(self.at)
        slots = jnp.full(tokens[0].shape[1], count).at[self.at].set(jnp.arange(count), mode="drop")

        def visit(state: Array, position: Array, kept: Array | None) -> tuple[Array, Array | None]:
            new = Hooks.__call__(self, STATE, state)
            new = jnp.where(slots[position] < count, self.extra(STATE, new), new)
            if span.valid is not None:
                new = jnp.where(span.valid[:, position].reshape(-1, *[1] * (new.ndim - 1)), new, state)
            return new, None if kept is None else kept.at[slots[position]].set(new, mode="drop")

        # Only the chosen states are ever held: one for every token would be N times the other values.
        kept = jnp.zeros((count, *one_array(state).shape), jnp.float32) if STATE in self.wanted else None

        def scan(tokens: Tokens, state: Any, kept: Array | None) -> tuple[Array, Any, Any]:
            return by_token(run, tokens, state, span, visit, kept)

        y, state, kept = (_compiled_once(scan) if self.extra.functions else scan)(tokens, state, kept)
        if kept is not None:
            # A position may be named twice. One out of range, which only a traced one can be, gives NaN.
            order = slots.at[self.at].get(mode="fill", fill_value=count)
            self.values[STATE] = jnp.take(kept, order, axis=0).swapaxes(0, 1)
        return y, state


@functools.lru_cache(32)
def _compiled(program: Program) -> Callable[..., Any]:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr))


def _compiled_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """A new closure that computes what an earlier one did, with any arrays, runs that one's program."""

    def call(*arguments: Any) -> Any:
        traced, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        program = _compiled(Program(traced_digest(traced, constants=False), traced.jaxpr))
        return jax.tree.unflatten(
            jax.tree.structure(like), program(traced.consts, *jax.tree.leaves(arguments))
        )

    return call


def record_embedding(model: Model, ids: Array, extra: Hooks) -> tuple[Stream, Array]:
    """The first layer's input, and the embedding before its norm."""
    recorder = _recorder(model.hooks, (EMBEDDING,), ids, extra)
    return embed(model.replace(hooks=recorder), ids), recorder.values[EMBEDDING]


def _recorder(hooks: Hooks, wanted: tuple[str, ...], at: Array, extra: Hooks) -> _Recorder:
    return _Recorder(hooks.functions, hooks.data, hooks.owners, wanted=wanted, at=at, extra=extra)


def record(
    layer: Block,
    x: Stream,
    shared: Any,
    state: Any,
    span: Span,
    at: Int[Array, " P"],
    wanted: tuple[str, ...],
    mode: str,
    extra: Hooks = NO_PATCHES,
) -> tuple[Stream, Any, Any, Values]:
    """What the block returns, and then the values at the `wanted` points, after any patches."""
    recorder = _recorder(layer.hooks, wanted, at, extra)
    return *layer.replace(hooks=recorder)(x, shared, state, span, mode), recorder.values


# Like layers share one program, so a deep model compiles no more than a shallow one.
compiled_record = functools.partial(jax.jit, static_argnames=("wanted", "mode"))(record)
