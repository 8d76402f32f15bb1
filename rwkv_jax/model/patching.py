"""Running a user's functions at named points of the forward pass."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from rwkv_jax.errors import UsageError
from rwkv_jax.model.hooks import EMBEDDING, Hooks
from rwkv_jax.model.model import Model, check_model, split_name

Patch = Callable[[Array], ArrayLike | None]


def hook_points(model: Model) -> list[str]:
    """The names of the values that can be reached, such as "layers.3.output", in the order of the pass."""
    check_model(model)
    return [
        EMBEDDING,
        *(f"layers.{i}.{point}" for i, layer in enumerate(model.layers) for point in layer.points),
    ]


def patch(model: Model, patches: Mapping[str, Patch]) -> Model:
    """The model with each function applied to the value of that name. In a name, `*` matches anything.

    A function takes an array [B, T, ...], or a state [B, ...] after each token, and returns one of that shape
    or None to leave it. It is traced, so each new one compiles again, but the arrays of a
    `jax.tree_util.Partial` are data, like weights. Patches add to any that the model has.
    """
    return with_placed(model, placed(model, patches))


# Equal for equal functions, so that patching again with the same one compiles nothing.
@dataclasses.dataclass(frozen=True)
class Checked:
    """A function without its arrays. Of a `Partial`, `leaves` has the rest, and None for each array."""

    point: str
    structure: Any
    leaves: tuple[Any, ...]

    def __call__(self, value: Array, *arrays: Array) -> Array:
        given = iter(arrays)
        function = jax.tree.unflatten(self.structure, [next(given) if x is None else x for x in self.leaves])
        if (new := function(value)) is None:
            return value
        if (found := getattr(new, "shape", type(new).__name__)) != value.shape:
            raise UsageError(
                f"The patch of {self.point!r} returned {found}, and must keep the shape {value.shape}."
            )
        return jnp.asarray(new, value.dtype)


class Placed(NamedTuple):
    """A function at one point. The embedding is in no layer."""

    name: str
    layer: int | None
    point: str
    function: Any
    arrays: tuple[Array, ...]


def placed(model: Model, patches: Mapping[str, Patch]) -> Iterator[Placed]:
    if not isinstance(patches, Mapping) or not all(map(callable, patches.values())):
        raise UsageError(
            'Expected a dict from names to functions, such as {"layers.0.output": lambda x: 2 * x}.'
        )
    for pattern, function in patches.items():
        structure, rest, arrays = split_arrays(function)
        for name in matching(hook_points(model), pattern):
            layer, point = split_name(name)
            yield Placed(name, layer, point, Checked(point, structure, rest), arrays)


def split_arrays(function: Patch) -> tuple[Any, tuple[Any, ...], tuple[Array, ...]]:
    """The `structure` and `leaves` of a `Checked`, and the arrays to call it with."""
    is_partial = isinstance(function, jax.tree_util.Partial)
    leaves, structure = jax.tree.flatten(function, is_leaf=None if is_partial else lambda _: True)
    arrays = tuple(x if isinstance(x, jax.Array) else jnp.array(x) for x in leaves if _is_data(x))
    return structure, tuple(None if _is_data(x) else x for x in leaves), arrays


def with_placed(model: Model, patches: Iterable[Placed]) -> Model:
    check_model(model)
    hooks, layers = model.hooks, list(model.layers)
    for _, layer, *patch in patches:
        if layer is None:
            hooks = hooks.added(*patch)  # type: ignore[arg-type]
        else:
            layers[layer] = layers[layer].replace(hooks=layers[layer].hooks.added(*patch))  # type: ignore[arg-type]
    return model.replace(hooks=hooks, layers=tuple(layers))


def patched_points(model: Model) -> list[str]:
    return model._patched


def all_hooks(model: Model) -> list[Hooks]:
    return [model.hooks, *(layer.hooks for layer in model.layers)]


def with_owners(model: Model, owners: Any) -> Model:
    """The model for a batch whose tokens belong to these texts, if its patches differ by text."""

    def told(part: Any) -> Any:
        return part.replace(hooks=part.hooks.replace(owners=owners)) if part.hooks.is_by_text else part

    return told(model).replace(layers=tuple(map(told, model.layers)))


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)


def matching(names: Sequence[str], pattern: str) -> list[str]:
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]):
        near = difflib.get_close_matches(str(pattern), names, 1, 0)[0]
        raise UsageError(
            f"No value is named {pattern!r:.80}. The nearest is {near!r}; `hook_points` lists them."
        )
    return found
