"""Running a user's functions at named points of the forward pass."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from rwkv_jax.errors import UsageError
from rwkv_jax.model.hooks import Hooks
from rwkv_jax.model.model import Model, check_model

Patch = Callable[[Array], ArrayLike | None]


def hook_points(model: Model) -> list[str]:
    """The names of the values that can be reached, such as "layers.3.output", in the order of the pass."""
    check_model(model)
    return [f"layers.{index}.{point}" for index, layer in enumerate(model.layers) for point in layer.points]


def patch(model: Model, patches: Mapping[str, Patch]) -> Model:
    """The model with each function applied to the value of that name. In a name, `*` matches anything.

    A function takes an array [B, T, ...], or a state [B, ...] after each token, and returns one of that shape
    or None to leave it. It is traced, so each new one compiles again. Patches add to any that the model has.
    """
    return with_patches(model, patches, lambda checked: checked)


# Equal for equal functions, so that patching again with the same one compiles nothing.
@dataclasses.dataclass(frozen=True)
class Checked:
    point: str
    function: Patch

    def __call__(self, value: Array) -> Array:
        if (new := self.function(value)) is None:
            return value
        if (found := getattr(new, "shape", type(new).__name__)) != value.shape:
            raise UsageError(
                f"The patch of {self.point!r} returned {found}, and must keep the shape {value.shape}."
            )
        return jnp.asarray(new, value.dtype)


def with_patches(
    model: Model, patches: Mapping[str, Patch], adapt: Callable[[Checked], Callable[[Array], Array]]
) -> Model:
    """`adapt` fits a function to the batches of the pass."""
    check_model(model)
    layers = list(model.layers)
    for index, checked in placed(model, patches):
        added = (*layers[index].hooks.functions, (checked.point, adapt(checked)))
        layers[index] = layers[index].replace(hooks=Hooks(added))
    return model.replace(layers=tuple(layers))


def placed(model: Model, patches: Mapping[str, Patch]) -> Iterator[tuple[int, Checked]]:
    """Each function, with each layer that it goes in."""
    if not isinstance(patches, Mapping) or not all(map(callable, patches.values())):
        raise UsageError(
            'Expected a dict from names to functions, such as {"layers.0.output": lambda x: 2 * x}.'
        )
    for pattern, function in patches.items():
        for name in matching(hook_points(model), pattern):
            _, index, point = name.split(".")
            yield int(index), Checked(point, function)


def matching(names: Sequence[str], pattern: str) -> list[str]:
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]):
        near = difflib.get_close_matches(str(pattern), names, 1, 0)[0]
        raise UsageError(
            f"No value is named {pattern!r:.80}. The nearest is {near!r}; `hook_points` lists them."
        )
    return found


def patched_points(model: Model) -> list[str]:
    return [
        f"layers.{i}.{point}" for i, layer in enumerate(model.layers) for point, _ in layer.hooks.functions
    ]
