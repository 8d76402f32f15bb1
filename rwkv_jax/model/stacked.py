"""One row's state as a few large arrays. On an accelerator, making an array costs more than filling it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from rwkv_jax.model.placing import uncommitted
from rwkv_jax.model.state import State


class StackedState(struct.PyTreeNode):
    """The leaves of a state with a batch of one, with those of one shape and dtype joined along that axis."""

    arrays: tuple[Array, ...]
    structure: Any = struct.field(pytree_node=False)
    # Structures that differ only in their classes are equal, so without these they would share programs.
    classes: int = struct.field(pytree_node=False)
    places: tuple[tuple[int, int], ...] = struct.field(pytree_node=False)  # Each leaf's array and row.
    # Whether it lies on a device or mesh that the user did not choose, which it leaves when it is used.
    is_remote: bool = struct.field(pytree_node=False, default=False)

    @staticmethod
    def of(state: State) -> "StackedState":
        leaves, structure = jax.tree.flatten(state)
        groups: dict[Any, list[Array]] = {}
        places = []
        for leaf in leaves:
            group = groups.setdefault(kind := (leaf.shape, leaf.dtype), [])
            places.append((list(groups).index(kind), len(group)))
            group.append(leaf)
        arrays = tuple(map(jnp.concatenate, groups.values()))
        return StackedState(arrays, structure, hash(structure), tuple(places))

    def split(self) -> State:
        """NumPy's arrays give views."""
        return jax.tree.unflatten(self.structure, [self.arrays[i][row : row + 1] for i, row in self.places])


stacked, _split = jax.jit(StackedState.of), jax.jit(StackedState.split)


def unstacked(state: State | StackedState, *, in_place: bool = False) -> State:
    """With `in_place`, even a remote state stays where it is."""
    if not isinstance(state, StackedState):
        return state
    return _split(
        (uncommitted(state) if state.is_remote and not in_place else state).replace(is_remote=False)
    )
