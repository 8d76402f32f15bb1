"""Moving rows between batches of state. Each works a layer at a time, so it compiles once for any depth."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from rwkv_jax.devices import DATA, MODEL
from rwkv_jax.model.model import Model
from rwkv_jax.model.placing import is_on_mesh, place_rows
from rwkv_jax.model.sharding import also_over_data, keep_rows_split, shardings, state_specs
from rwkv_jax.model.state import State, init_state


def state_bytes(model: Model) -> int:
    """The size of one row's state and logits."""
    leaves = jax.tree.leaves(jax.eval_shape(lambda model: init_state(model, 1), model))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) + 4 * model.config.vocab_size


def stack_rows(states: Sequence[State], batch: int, mesh: Mesh | None = None) -> State:
    """A new batch from states of one row, filled up with the first."""
    if mesh is not None:  # Each mixture of placements would compile again.
        distinct = {id(state): state for state in states}
        placed = {key: jax.device_put(state, _waiting(state, mesh)) for key, state in distinct.items()}
        states = [placed[id(state)] for state in states]
    padded = [*states, *[states[0]] * (batch - len(states))]
    return State(
        tuple(_stack(layers, mesh) for layers in zip(*(state.layers for state in padded), strict=True))
    )


def take_row(state: State, row: int) -> State:
    mesh = _mesh_of(state)
    return State(tuple(_take(layer, row, mesh) for layer in state.layers))


def first_rows(state: State, logits: Float[Array, "B V"], count: int) -> list[tuple[State, Array]]:
    """Each of the first rows' state and logits."""
    if count == 1 or _mesh_of(state) is not None:
        return [(take_row(state, row), take_logits(logits, row)) for row in range(count)]
    layers = zip(*map(_split, state.layers), strict=True)
    return list(zip(map(State, layers), _unstack(logits), strict=True))[:count]


def take_logits(logits: Float[Array, "B V"], row: int) -> Float[Array, " V"]:
    return logits[row] if (mesh := _mesh_of(logits)) is None else _take(logits, row, mesh)[0]


def copy_rows(source: State, rows: Int[np.ndarray | jax.Array, " B"], target: State) -> State:
    """`target`, with each row replaced by the row of `source` that `rows` names, unless that is -1."""
    if (mesh := _mesh_of(target)) is not None and isinstance(rows, np.ndarray):
        return _copy_on_mesh(source, rows, target, mesh)
    on_device = jax.device_put(rows)
    pairs = zip(source.layers, target.layers, strict=True)
    return State(tuple(_copy(old, on_device, new, mesh) for old, new in pairs))


def _copy_on_mesh(source: State, rows: Int[np.ndarray, " B"], target: State, mesh: Mesh) -> State:
    """Each row comes to every device first, so that the compiled program has no collectives."""
    for row in np.unique(rows[rows >= 0]):
        # Only a change of shape moves a row out of a batch, which is rare enough to go by the host.
        one = source if source.batch == 1 else jax.tree.map(lambda x, at=row: np.asarray(x)[at, None], source)
        one, chosen = place_rows((one, rows == row), mesh)
        target = State(
            tuple(_fill(old, chosen, new) for old, new in zip(one.layers, target.layers, strict=True))
        )
    return target


def _mesh_of(tree: Any) -> Mesh | None:
    leaf = jax.tree.leaves(tree)[0]
    return leaf.sharding.mesh if is_on_mesh(leaf) and leaf.sharding.mesh.axis_names == (DATA, MODEL) else None


@functools.partial(jax.jit, static_argnums=1)
def _stack(layers: tuple[Any, ...], mesh: Mesh | None) -> Any:
    # Copied even when there is only one, so that the result can be donated.
    return keep_rows_split(jax.tree.map(lambda *leaves: jnp.copy(jnp.concatenate(leaves)), *layers), mesh)


@functools.partial(jax.jit, static_argnums=2)
def _take(layer: Any, row: int, mesh: Mesh | None) -> Any:
    if mesh is None:
        return jax.tree.map(lambda leaf: leaf[row][None], layer)
    # A gather sends only the row between devices, where a slice would send the whole batch.
    taken = jax.tree.map(lambda leaf: leaf[jnp.full(1, row)], layer)
    return jax.lax.with_sharding_constraint(taken, _waiting(taken, mesh))


@jax.jit
def _split(layer: Any) -> list[Any]:
    rows = range(len(jax.tree.leaves(layer)[0]))
    return [jax.tree.map(lambda leaf, row=row: leaf[row : row + 1], layer) for row in rows]


_unstack = jax.jit(jnp.unstack)


def _waiting(row: Any, mesh: Mesh) -> Any:
    """Where a row lies between batches: in pieces, or every device would hold every row."""
    specs = jax.tree.map(lambda x, spec: also_over_data(spec, x.shape, mesh), row, state_specs(row, mesh))
    return shardings(specs, mesh)


@jax.jit
def _fill(one: Any, chosen: jax.Array, target: Any) -> Any:
    return jax.tree.map(
        lambda old, new: jnp.where(chosen.reshape(-1, *[1] * (new.ndim - 1)), old, new), one, target
    )


@functools.partial(jax.jit, static_argnums=3)
def _copy(source: Any, rows: jax.Array, target: Any, mesh: Mesh | None) -> Any:
    def choose(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(rows.reshape(-1, *[1] * (new.ndim - 1)) < 0, new, old[rows])

    return keep_rows_split(jax.tree.map(choose, source, target), mesh)
