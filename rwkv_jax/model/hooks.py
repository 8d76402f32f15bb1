"""The named points of a block, at which values can be replaced."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from rwkv_jax.ops.segments import Segments, Tokens, over_segments
from rwkv_jax.ops.span import Span

STATE = "state"

Recurrence = Callable[[Tokens, Any, Span, str], tuple[Array, Any]]
Visit = Callable[[Array, Array, Any], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The functions that replace a block's values, by the name of the point. With none it costs nothing."""

    functions: tuple[tuple[str, Callable[[Array], Array]], ...] = ()

    def __call__(self, point: str, value: Array) -> Array:
        for name, function in self.functions:
            if name == point:
                value = function(value)
        return value

    def changes(self, point: str) -> bool:
        return any(name == point for name, _ in self.functions)

    def recur(self, run: Recurrence, tokens: Tokens, state: Any, span: Span, mode: str) -> tuple[Array, Any]:
        """Run a recurrence, with any patch of its state applied after each token."""
        if isinstance(span, Segments):
            return over_segments(functools.partial(self.recur, run, mode=mode), tokens, state, span)
        if not self.changes(STATE) and span.restart is None:
            return run(tokens, state, span, mode)
        return by_token(run, tokens, state, span, lambda s, *_: (self(STATE, s), None), None)[:2]


def by_token(
    run: Recurrence, tokens: Tokens, state: Any, span: Span, visit: Visit, notes: Any
) -> tuple[Array, Any, Any]:
    """After each token, `visit(state, position, notes)` gives a new state and new notes."""

    def step(carry: tuple[Any, Any], token: tuple[Any, ...]) -> tuple[tuple[Any, Any], Array]:
        (state, notes), (position, values, span) = carry, token
        if restart is not None:
            state, span = jnp.where(span.starts[..., None, None], restart, state), Span(span.valid, None)
        y, state = run(values, state, span, "rnn")
        old = one_array(state)
        new, notes = visit(old, position, notes)
        if span.valid is not None:
            new = jnp.where(span.valid.reshape(-1, *[1] * (old.ndim - 1)), new, old)
        return (type(state)(*jnp.unstack(new, axis=1)) if isinstance(state, tuple) else new, notes), y[:, 0]

    restart = span.restart
    by_time = jax.tree.map(lambda t: t.swapaxes(0, 1)[:, :, None], (tokens, span._replace(restart=None)))
    (state, notes), y = lax.scan(step, (state, notes), (jnp.arange(tokens[0].shape[1]), *by_time))
    return y.swapaxes(0, 1), state, notes


def one_array(state: Any) -> Array:
    """A matrix state as it is, and RWKV-4's three vectors as [B, 3, D]."""
    return jnp.stack(state, axis=1) if isinstance(state, tuple) else state
