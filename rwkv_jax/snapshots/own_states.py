"""States of users' own classes. A file names the class and its arrays, and the model supplies the class."""

import re
from typing import Any

import jax
from flax import struct

from rwkv_jax.errors import SnapshotError
from rwkv_jax.model.model import Model, path_name
from rwkv_jax.model.state import State, state_outline

_KIND = re.compile(r"\w+\((\w+(?:[.,]\w+)*)\)")


class StoredLayer(struct.PyTreeNode):
    """Such a layer's state, as it is read with no model."""

    arrays: tuple[Any, ...]
    kind: str = struct.field(pytree_node=False)


def own_kind(layer: Any) -> str:
    """Such as "Memory(shift,sums)"."""
    if isinstance(layer, StoredLayer):
        return layer.kind
    fields = ",".join(path_name(path) for path, _ in jax.tree.leaves_with_path(layer))
    if not _KIND.fullmatch(kind := f"{type(layer).__name__}({fields})"):
        raise SnapshotError(f"Cannot store the state {kind}. Make it a dataclass of arrays.")
    return kind


def own_fields(kind: str) -> list[str] | None:
    match = _KIND.fullmatch(kind)
    return match[1].split(",") if match else None


def in_classes_of(model: Model, state: State) -> State:
    """`state`, with each stored layer in the model's own class, if that is of its kind."""
    if not any(isinstance(layer, StoredLayer) for layer in state.layers):
        return state
    wanted = dict(enumerate(state_outline(model, 1).layers))
    return State(
        tuple(
            jax.tree.unflatten(jax.tree.structure(wanted[index]), layer.arrays)
            if isinstance(layer, StoredLayer) and index in wanted and own_kind(wanted[index]) == layer.kind
            else layer
            for index, layer in enumerate(state.layers)
        )
    )
