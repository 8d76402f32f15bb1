"""States in the layouts of other programs, and tuned states."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rwkv_jax.errors import UsageError
from rwkv_jax.model.model import Model
from rwkv_jax.model.rwkv4 import Rwkv4State
from rwkv_jax.model.rwkv5 import Rwkv5State
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.model.state import (
    State,
    by_value,
    check_shapes,
    check_state,
    init_state,
    refuse_cache,
    state_from_leaves,
    state_outline,
    with_matrices,
)

_LAYOUTS = ("rwkv", "fla", "tuned")
TUNED_SUFFIX = ".att.time_state"
# RWKV-PEFT's `fullstate` also tunes what the first token is blended with.
_SHIFTS = {"att_shift": ".att.ts_state", "ffn_shift": ".ffn.ts_state"}
STATE_SUFFIXES = (TUNED_SUFFIX, *_SHIFTS.values())


@overload
def export_state(model: Model, state: State, *, layout: Literal["rwkv", "fla"] = ...) -> list[np.ndarray]: ...
@overload
def export_state(model: Model, state: State, *, layout: Literal["tuned"]) -> dict[str, np.ndarray]: ...
def export_state(model: Model, state: State, *, layout: str = "rwkv") -> Any:
    """A state with a batch of one, as float32 arrays with no batch axis.

    "rwkv" is that package's flat list, and "fla" the same list with every matrix as [H, key, value].
    "tuned" maps `blocks.i.att.time_state` to the matrices, as [H, value, key], and leaves out the shifts.
    """
    _check_layout(layout)
    check_state(model, state, 1)
    refuse_cache(state, "exported")
    if layout == "tuned":
        return tuned_tensors(state)
    return [np.array(leaf)[0] for leaf in jax.tree.leaves(_swapped(state) if layout == "fla" else state)]


def import_state(
    model: Model, arrays: Sequence[ArrayLike] | Mapping[str, ArrayLike], *, layout: str = "rwkv"
) -> State:
    """The inverse of `export_state`.

    With "tuned", the shifts are `blocks.i.att.ts_state` and `blocks.i.ffn.ts_state`, or else zero. Any other
    tensor is refused, unless the mapping is a whole model's.
    """
    _check_layout(layout)
    refuse_cache(wanted := state_outline(model, 1), "imported")
    if layout == "tuned":
        return _from_tuned(model, arrays)
    if isinstance(arrays, Mapping):
        raise UsageError(f'The layout {layout!r} is a list of arrays; for named ones, use layout="tuned".')
    leaves = _floats(arrays)
    check_shapes(leaves, [leaf.shape[1:] for leaf in jax.tree.leaves(wanted)], "this model")
    state = state_from_leaves(model, [leaf[None] for leaf in leaves])
    return _swapped(state) if layout == "fla" else state


def tuned_tensors(state: State) -> dict[str, np.ndarray]:
    """The first row's matrices, under the names of a tuned state."""
    _check_tunable(state)
    return {
        f"blocks.{i}{TUNED_SUFFIX}": np.array(by_value(layer, layer.wkv))[0]
        for i, layer in enumerate(state.layers)
    }


def _check_tunable(state: State) -> None:
    if not all(isinstance(layer, BlockState | Rwkv5State) for layer in state.layers):
        raise UsageError(
            "A tuned state holds the matrices of RWKV-5, 6 or 7, and this model is none of those."
        )


def _from_tuned(model: Model, tensors: Any) -> State:
    _check_tunable(empty := init_state(model, 1))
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
    shifts = {f"blocks.{i}{end}": (i, field) for i in range(len(names)) for field, end in _SHIFTS.items()}
    others = {str(name) for name in tensors} - found - shifts.keys()
    if odd := sorted(n for n in others if "emb.weight" not in others or n.endswith(STATE_SUFFIXES)):
        raise UsageError(
            f"The tuned state has {', '.join(odd[:4])}, which this model has no place for. "
            "Ignoring that would give wrong results."
        )
    shape = empty.layers[0].wkv.shape[1:]
    layers = list(with_matrices(empty, [_shaped(name, tensors[name], shape) for name in names]).layers)
    for name in shifts.keys() & tensors.keys():
        index, field = shifts[name]
        shift = _shaped(name, tensors[name], (model.config.width,))
        layers[index] = layers[index].replace(
            **{field: jnp.zeros_like(getattr(layers[index], field)) + shift}
        )
    return State(tuple(layers))


def _shaped(name: str, values: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    (array,) = _floats([values])
    if array.shape not in (shape, (1, *shape), (1, 1, *shape)):
        raise UsageError(
            f"{name} has shape {array.shape}, but this model needs {shape}. "
            "Use the model that it was tuned for."
        )
    return array.reshape(shape)


def _floats(arrays: Iterable[ArrayLike]) -> list[jax.Array]:
    try:
        return [jnp.array(array, jnp.float32) for array in arrays]
    except (TypeError, ValueError) as error:
        raise UsageError(f"Expected arrays, as `export_state` gives: {error}") from error


def _swapped(state: State) -> State:
    if isinstance(state.layers[0], Rwkv4State):
        raise UsageError('RWKV-4 has no matrices, and so no layout "fla". Use "rwkv".')
    return State(tuple(x if isinstance(x, Rwkv5State) else x.replace(wkv=x.wkv.mT) for x in state.layers))


def merge_state(model: Model, state: State) -> Model:
    """The model with the matrices of `state`, a batch of one, as the start of all its documents."""
    check_state(model, state, 1)
    start = tuple(jnp.asarray(matrix) for matrix in tuned_tensors(state).values())
    return model.replace(start=start, config=dataclasses.replace(model.config, tuned=True))


def _check_layout(layout: str) -> None:
    if layout not in _LAYOUTS:
        raise UsageError(f"There is no state layout {layout!r}; choose from {', '.join(_LAYOUTS)}.")
