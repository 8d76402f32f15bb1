"""Running a user's functions at named points of the forward pass."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jaxtyping import Array

from rwkv_jax.errors import UsageError
from rwkv_jax.model.block import Hooks
from rwkv_jax.model.model import Model, check_model

Patch = Callable[[Array], Array | None]


def hook_points(model: Model) -> list[str]:
    """The names of the values that can be reached, such as "layers.3.output", in the order of the pass."""
    check_model(model)
    return [f"layers.{index}.{point}" for index, layer in enumerate(model.layers) for point in layer.points]


def patch(model: Model, patches: Mapping[str, Patch]) -> Model:
    """The model with each function applied to the value of that name. In a name, `*` matches anything.

    A function takes an array [B, T, ...] and returns one of that shape, or None to leave it. It is traced,
    so it must be pure, and each new one compiles again. Patches add to any that the model has.
    """
    if not isinstance(patches, Mapping) or not all(map(callable, patches.values())):
        raise UsageError(
            'Expected a dict from names to functions, such as {"layers.0.output": lambda x: 2 * x}.'
        )
    check_model(model)
    layers = list(model.layers)
    for pattern, function in patches.items():
        for name in matching_points(model, pattern):
            _, index, point = name.split(".")
            layer = layers[int(index)]
            layers[int(index)] = layer.replace(
                hooks=Hooks((*layer.hooks.functions, (point, _Checked(point, function))))
            )
    return model.replace(layers=tuple(layers))


def matching_points(model: Model, pattern: str) -> list[str]:
    names = hook_points(model)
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


# Equal for equal functions, so that patching again with the same one compiles nothing.
@dataclasses.dataclass(frozen=True)
class _Checked:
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
