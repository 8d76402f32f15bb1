"""All that a model has read, as one fixed-size value."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from rwkv_jax.errors import UsageError
from rwkv_jax.model.model import Model, check_model
from rwkv_jax.model.rwkv7 import BlockState

_LAYOUTS = ("rwkv", "fla", "tuned")
TUNED_SUFFIX = ".att.time_state"


class _NoSuchRow(UsageError, IndexError):
    """As an IndexError, it also ends `for row in state`."""


class State(struct.PyTreeNode):
    """One entry a layer. Every leaf is float32 and leads with the batch axis.

    A state from a store that keeps chosen layers has None for the others.
    """

    layers: tuple[BlockState, ...]

    @property
    def batch(self) -> int:
        return jax.tree.leaves(self.layers)[0].shape[0]

    def __repr__(self) -> str:
        kept = [layer for layer in self.layers if layer is not None]
        shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), kept[0] if kept else None)
        some = "" if len(kept) == len(self.layers) else f"{len(kept)} of "
        return f"State({some}{len(self.layers)} layers, the first {shapes})"

    def __getitem__(self, rows: int | slice | Sequence[int] | ArrayLike) -> "State":
        """The chosen rows, always as a batch. A traced index cannot be checked: out of range it gives NaN."""
        if isinstance(rows, slice):
            return jax.tree.map(lambda leaf: leaf[rows], self)
        index = _row_index(rows, self.batch)
        return jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0), self)

    def fork(self, n: int) -> "State":
        """Each row `n` times over: rows a, b become a, a, b, b."""
        if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
            raise UsageError(f"Cannot fork {n!r} times; give a positive integer, which is static under jit.")
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, n, axis=0), self)

    @staticmethod
    def stack(states: Iterable["State"]) -> "State":
        """The rows of all of `states`, in order, as one batch."""
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *alike(states, "stack", from_axis=1))

    @staticmethod
    def mix(states: Iterable["State"], weights: Sequence[float] | ArrayLike | None = None) -> "State":
        """The sum of `states`, each times its weight; by default their mean. Weights are not normalised."""
        states = alike(states, "mix")
        shares = _shares(weights, len(states))
        return jax.tree.map(lambda *leaves: sum(shares[i] * leaf for i, leaf in enumerate(leaves)), *states)


def alike(states: Iterable[State], verb: str, *, from_axis: int = 0) -> list[State]:
    """Check that there are states, and that they have the same layers and shapes."""
    if not isinstance(states, Iterable):
        raise UsageError(f"Expected a list of states to {verb}, and found a {type(states).__name__}.")
    if not (states := list(states)):
        raise UsageError(f"There are no states to {verb}; give at least one.")
    outlines = []
    for index, state in enumerate(states):
        if not isinstance(state, State):
            raise UsageError(
                f"Expected states to {verb}, and item {index} is a {type(state).__name__}. "
                "A snapshot's state is its `.state`."
            )
        leaves, structure = jax.tree.flatten(state)
        outlines.append((structure, [leaf.shape[from_axis:] for leaf in leaves]))
        if outlines[-1] != outlines[0]:
            raise UsageError(
                f"Cannot {verb} states that differ in their layers or shapes: item 0 is {states[0]}, "
                f"and item {index} is {state}."
            )
    return states


def _row_index(rows: Any, batch: int) -> Any:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(rows))
    try:
        # A tuple would read as one index an axis, which a state does not have.
        index = None if isinstance(rows, tuple) else (jnp if traced else np).asarray(rows)
    except (TypeError, ValueError):
        index = None
    if index is not None and not traced and index.dtype == bool and index.shape == (batch,):
        return np.flatnonzero(index)
    if index is None or index.ndim > 1 or (index.size and index.dtype.kind not in "iu"):
        raise UsageError(
            f"Cannot choose rows by {rows!r:.80}. Use an integer, a slice, a flat list or array of integers, "
            f"or an untraced mask of {batch} booleans."
        )
    index = index.reshape(-1)
    if not traced and (outside := index[(index < -batch) | (index >= batch)]).size:
        raise _NoSuchRow(f"There is no row {outside[0]} in a state with a batch of {batch}.")
    return index.astype(np.int32)


def _shares(weights: Any, count: int) -> Any:
    if weights is None:
        return np.full(count, 1 / count, np.float32)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(weights))
    try:
        shares = (jnp if traced else np).asarray(weights, np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The weights must be numbers: {error}") from error
    if shares.shape != (count,):
        raise UsageError(f"The weights have shape {shares.shape}; give one for each of the {count} states.")
    if not traced and not np.isfinite(shares).all():
        raise UsageError(f"The weights are {shares}; each must be finite.")
    return shares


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


@overload
def export_state(model: Model, state: State, *, layout: Literal["rwkv", "fla"] = ...) -> list[np.ndarray]: ...
@overload
def export_state(model: Model, state: State, *, layout: Literal["tuned"]) -> dict[str, np.ndarray]: ...
def export_state(model: Model, state: State, *, layout: str = "rwkv") -> Any:
    """A state with a batch of one, as float32 arrays with no batch axis.

    "rwkv" is that package's flat list, with matrices as [H, value, key], and "fla" the same list with
    [H, key, value]. "tuned" maps `blocks.i.att.time_state` to the matrices, and leaves out the shifts.
    """
    _check_layout(layout)
    check_state(model, state, 1)
    if layout == "tuned":
        return tuned_tensors(state)
    return [np.array(leaf)[0] for leaf in jax.tree.leaves(_swapped(state) if layout == "fla" else state)]


def import_state(
    model: Model, arrays: Sequence[ArrayLike] | Mapping[str, ArrayLike], *, layout: str = "rwkv"
) -> State:
    """The inverse of `export_state`. With "tuned" the shifts are zero, and other tensors are ignored."""
    _check_layout(layout)
    if layout == "tuned":
        return _from_tuned(model, arrays)
    if isinstance(arrays, Mapping):
        raise UsageError(f'The layout {layout!r} is a list of arrays; for named ones, use layout="tuned".')
    leaves = _floats(arrays)
    _check_shapes(leaves, [shape[1:] for shape in _leaf_shapes(model, 1)], "this model")
    state = state_from_leaves(model, [leaf[None] for leaf in leaves])
    return _swapped(state) if layout == "fla" else state


def tuned_tensors(state: State) -> dict[str, np.ndarray]:
    """The first row's matrices, under the names of a tuned state."""
    return {f"blocks.{i}{TUNED_SUFFIX}": np.array(layer.wkv)[0] for i, layer in enumerate(state.layers)}


def _from_tuned(model: Model, tensors: Any) -> State:
    empty = init_state(model, 1)
    names = [f"blocks.{i}{TUNED_SUFFIX}" for i in range(len(empty.layers))]
    if not isinstance(tensors, Mapping):
        raise UsageError(
            f"A tuned state maps names like {names[0]} to arrays; found {type(tensors).__name__}."
        )
    found = {name for name in tensors if str(name).endswith(TUNED_SUFFIX)}
    if odd := sorted(found.symmetric_difference(names)):
        raise UsageError(
            f"The tuned state has {len(found)} layers and {'has' if odd[0] in found else 'lacks'} {odd[0]}, "
            f"but this model has {len(names)}. Use the model that it was tuned for."
        )
    layers = []
    for name, layer, matrix in zip(names, empty.layers, _floats(tensors[n] for n in names), strict=True):
        if matrix.shape != layer.wkv.shape[1:]:
            raise UsageError(
                f"{name} has shape {matrix.shape}, but this model needs {layer.wkv.shape[1:]}. "
                "Use the model that it was tuned for."
            )
        layers.append(layer.replace(wkv=matrix[None]))
    return State(tuple(layers))


def _floats(arrays: Iterable[ArrayLike]) -> list[jax.Array]:
    try:
        return [jnp.array(array, jnp.float32) for array in arrays]
    except (TypeError, ValueError) as error:
        raise UsageError(f"Expected arrays, as `export_state` gives: {error}") from error


def _swapped(state: State) -> State:
    return State(tuple(layer.replace(wkv=jnp.swapaxes(layer.wkv, -1, -2)) for layer in state.layers))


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
    if layout not in _LAYOUTS:
        raise UsageError(f"There is no state layout {layout!r}; choose from {', '.join(_LAYOUTS)}.")
