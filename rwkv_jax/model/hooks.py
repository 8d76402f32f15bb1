"""The named points of a block, at which values can be replaced."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization, struct
from jax import lax
from jaxtyping import Array, Int

from rwkv_jax.ops.segments import Segments, Tokens, over_segments
from rwkv_jax.ops.span import Span

STATE, EMBEDDING, NEURONS = "state", "embedding", "neurons"

Recurrence = Callable[[Tokens, Any, Span, str], tuple[Array, Any]]
Visit = Callable[[Array, Array, Any], tuple[Array, Any]]


@struct.dataclass
class Hooks:
    """The functions that replace a block's values, by the name of the point. With none it costs nothing.

    Each is called with the value and then its arrays in `data`, which are leaves, so that new ones compile
    nothing. The arrays of a function that `is_by_text` have a row a text, and `owners` has each token's row.
    """

    functions: tuple[tuple[str, Callable[..., Array]], ...] = struct.field(pytree_node=False, default=())
    data: tuple[tuple[Array, ...], ...] = ()
    owners: Int[Array, "B T"] | None = None

    def __call__(self, point: str, value: Array) -> Array:
        for (name, function), arrays in zip(self.functions, self.data, strict=True):
            if name == point and getattr(function, "is_by_text", False):
                rows = jnp.broadcast_to(0 if self.owners is None else self.owners, value.shape[:2])
                value = function(value, *(array[rows] for array in arrays))
            elif name == point:
                value = function(value, *arrays)
        return value

    def added(self, point: str, function: Callable[..., Array], arrays: tuple[Array, ...] = ()) -> "Hooks":
        return Hooks((*self.functions, (point, function)), (*self.data, arrays), self.owners)

    @property
    def is_by_text(self) -> bool:
        return any(getattr(function, "is_by_text", False) for _, function in self.functions)

    def reaches(self, point: str) -> bool:
        """Whether anything looks at that value, for those that take extra steps to show."""
        return self.changes(point)

    def changes(self, point: str) -> bool:
        return any(name == point for name, _ in self.functions)

    def recur(self, run: Recurrence, tokens: Tokens, state: Any, span: Span, mode: str) -> tuple[Array, Any]:
        """Run a recurrence, with any patch of its state applied after each token."""
        if isinstance(span, Segments):
            return over_segments(functools.partial(self.recur, run, mode=mode), tokens, state, span)
        if not self.changes(STATE) and span.restart is None:
            return run(tokens, state, span, mode)
        return by_token(run, tokens, state, span, lambda s, *_: (self(STATE, s), None), None)[:2]


def serialised_without_hooks(cls: Any) -> Any:
    """Patches are no part of the weights, so Flax's state dicts of this class leave them out."""
    fields = dataclasses.fields(cls)
    names = [f.name for f in fields if f.metadata.get("pytree_node", True) and f.name != "hooks"]

    def save(node: Any) -> dict[str, Any]:
        return {name: serialization.to_state_dict(getattr(node, name)) for name in names}

    def restore(node: Any, saved: dict[str, Any]) -> Any:
        if odd := sorted(saved.keys() ^ set(names)):
            raise ValueError(f"The state dict and the {cls.__name__} differ in the field {odd[0]!r}.")
        parts = {
            name: serialization.from_state_dict(getattr(node, name), saved[name], name) for name in names
        }
        return node.replace(**parts)

    serialization.register_serialization_state(cls, save, restore, override=True)
    return cls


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
