"""All that a model has read, as one fixed-size value."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from rwkv_jax.errors import UsageError
from rwkv_jax.model.model import Model, check_model
from rwkv_jax.model.rwkv7 import BlockState


class State(struct.PyTreeNode):
    """One entry a layer. Every leaf is float32 and leads with the batch axis."""

    layers: tuple[BlockState, ...]

    @property
    def batch(self) -> int:
        return jax.tree.leaves(self.layers[0])[0].shape[0]

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), self.layers[0])
        return f"State({len(self.layers)} layers, the first {shapes})"


def init_state(model: Model, batch: int) -> State:
    """The state of `batch` rows that have read nothing."""
    check_model(model)
    if not isinstance(batch, int | np.integer) or batch < 0:
        raise UsageError(f"The batch is {batch!r}; it must be a number of rows.")
    return State(tuple(layer.empty_state(batch) for layer in model.layers))


def check_state(model: Model, state: Any, batch: int) -> None:
    if not isinstance(state, State):
        raise UsageError(
            f"Expected a state, and found a {type(state).__name__}. "
            "Pass one from `forward`, `init_state` or `import_state`."
        )
    _check_shapes(jax.tree.leaves(state), _leaf_shapes(model, batch), f"this model with a batch of {batch}")


def export_state(model: Model, state: State, *, layout: str = "rwkv") -> list[np.ndarray]:
    """A state with a batch of one, as the `rwkv` package's flat list of float32 arrays."""
    _check_layout(layout)
    check_state(model, state, 1)
    return [np.array(leaf)[0] for leaf in jax.tree.leaves(state)]


def import_state(model: Model, arrays: Sequence[ArrayLike], *, layout: str = "rwkv") -> State:
    """The inverse of `export_state`."""
    _check_layout(layout)
    try:
        leaves = [jnp.array(array, jnp.float32) for array in arrays]
    except (TypeError, ValueError) as error:
        raise UsageError(f"Expected a list of arrays, as `export_state` gives: {error}") from error
    _check_shapes(leaves, [shape[1:] for shape in _leaf_shapes(model, 1)], "this model")
    return state_from_leaves(model, [leaf[None] for leaf in leaves])


def state_from_leaves(model: Model, leaves: Sequence[Any]) -> State:
    return jax.tree.unflatten(jax.tree.structure(_outline(model, 1)), leaves)


def _outline(model: Model, batch: int) -> State:
    check_model(model)
    return _shapes_only(batch).eval_shape(model)


@functools.lru_cache(maxsize=256)
def _shapes_only(batch: int) -> Any:
    # jit remembers the trace, so that checking a state costs little on each call.
    return jax.jit(functools.partial(init_state, batch=batch))


def _leaf_shapes(model: Model, batch: int) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(_outline(model, batch))]


def _check_shapes(leaves: Sequence[Any], shapes: Sequence[tuple[int, ...]], user: str) -> None:
    if len(leaves) != len(shapes):
        raise UsageError(f"The state has {len(leaves)} arrays, but {user} needs {len(shapes)}.")
    for index, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
        if leaf.shape != shape:
            raise UsageError(f"The state's array {index} has shape {leaf.shape}, but {user} needs {shape}.")


def _check_layout(layout: str) -> None:
    if layout != "rwkv":
        raise UsageError(f'There is no state layout {layout!r}; use "rwkv".')
