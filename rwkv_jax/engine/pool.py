"""States in device arrays [slots, ...], which are changed in place, and moving rows between such arrays."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rwkv_jax.model.split_state import SplitState, in_form
from rwkv_jax.model.stacked import StackedState
from rwkv_jax.model.state import State
from rwkv_jax.ops.segments import set_slots


class Pool(NamedTuple):
    state: State
    logits: Float[Array, "slots V"]  # Of the next token, where they were asked for.


# Like arrays share one trace. Otherwise tracing every layer's would delay a process's first call.
_pick, _set = jax.jit(operator.getitem), jax.jit(set_slots)
_first_of_each = jax.jit(lambda leaf: leaf[:, 0])


@functools.partial(jax.jit, static_argnums=1)
def repeat(one: Any, count: int) -> Any:
    # Copied even when there is only one, so that the result can be donated.
    return jax.tree.map(lambda leaf: jnp.copy(jnp.repeat(leaf, count, axis=0)), one)


@functools.partial(jax.jit, donate_argnums=0)
def copy_rows(target: Any, rows: Int[Array, " R"], source: Any, slots: Int[Array, " R"]) -> Any:
    """`target`, with the `slots` of `source` in its `rows`. A row of `NO_SLOT` is left out."""
    moved = choose_rows(source, slots)
    moved = moved._replace(state=in_form(moved.state, isinstance(target.state, SplitState)))
    return jax.tree.map(lambda old, new: _set(old, rows, new), target, moved)


@functools.partial(jax.jit, donate_argnums=0)
def put_rows(target: Any, rows: Int[Array, " R"], starts: list[tuple[State | StackedState, Array]]) -> Any:
    """`target`, with a state and its logits in each of its `rows`. It undoes `take_rows`."""
    state, logits = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
    state = jax.vmap(StackedState.split)(state) if isinstance(state, StackedState) else state
    source = Pool(jax.tree.map(_first_of_each, state), logits)
    return copy_rows(target, rows, source, jnp.arange(len(rows)))


@jax.jit
def choose_rows(source: Any, rows: Int[Array, " R"]) -> Any:
    return jax.tree.map(lambda leaf: _pick(leaf, rows), source)


@functools.partial(jax.jit, static_argnames="stacked")
def take_rows(pool: Pool, rows: Int[Array, " R"], stacked: bool) -> list[tuple[State | StackedState, Array]]:
    """Each row's state and logits, in arrays of their own."""
    state, logits = choose_rows(pool, rows[:, None])
    state = in_form(state, False)
    together = jax.vmap(StackedState.of)(state) if stacked else state
    return [jax.tree.map(lambda leaf, at=at: leaf[at], (together, logits[:, 0])) for at in range(len(rows))]
