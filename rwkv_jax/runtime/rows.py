"""Moving rows between batches of state. Each works a layer at a time, so it compiles once for any depth."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State, init_state


def state_bytes(model: Model) -> int:
    """The size of one row's state and logits."""
    leaves = jax.tree.leaves(jax.eval_shape(lambda model: init_state(model, 1), model))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) + 4 * model.config.vocab_size


def stack_rows(states: Sequence[State], batch: int) -> State:
    """A new batch from states of one row, filled up with the first."""
    padded = [*states, *[states[0]] * (batch - len(states))]
    return State(tuple(_stack(layers) for layers in zip(*(state.layers for state in padded), strict=True)))


def take_row(state: State, row: int) -> State:
    return State(tuple(_take(layer, row) for layer in state.layers))


def copy_rows(source: State, rows: Int[np.ndarray | jax.Array, " B"], target: State) -> State:
    """`target`, with each row replaced by the row of `source` that `rows` names, unless that is -1."""
    on_device = jax.device_put(rows)
    pairs = zip(source.layers, target.layers, strict=True)
    return State(tuple(_copy(old, on_device, new) for old, new in pairs))


@jax.jit
def _stack(layers: tuple[Any, ...]) -> Any:
    # Copied even when there is only one, so that the result can be donated.
    return jax.tree.map(lambda *leaves: jnp.copy(jnp.concatenate(leaves)), *layers)


@jax.jit
def _take(layer: Any, row: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[row][None], layer)


@jax.jit
def _copy(source: Any, rows: jax.Array, target: Any) -> Any:
    def choose(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(rows.reshape(-1, *[1] * (new.ndim - 1)) < 0, new, old[rows])

    return jax.tree.map(choose, source, target)
