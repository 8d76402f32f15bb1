"""How a model differs from the stock one that it is based on: other classes, settings or parts."""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rwkv_jax.model.architectures import is_ours
from rwkv_jax.model.block import Block
from rwkv_jax.model.hooks import Hooks
from rwkv_jax.model.layers import weight_of
from rwkv_jax.model.model import Model, outline, path_name, stock_config
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.placing import BY_VOCABULARY
from rwkv_jax.model.projections import Dense, LoRA, Padded
from rwkv_jax.model.quantized import is_quantized

# Each differing part's path, such as "layers.0.ffn", and what it is. Files and fingerprints hold these.
Changes = dict[str, str]

_CLASS, _OBJECT = "class ", "object "
_NOT_STRUCTURE = ("config", "dtype", "mesh", "hooks")


def changes_of(model: Model) -> Changes:
    """Empty for a stock model, whatever its adapter, quantisation, dtype and mesh."""
    stock = dict(_parts(outline(stock_config(model.config), model.dtype), ""))
    found = _parts(outline_of(unpatched(model), model.dtype), "")
    changes = {path: part for path, part in found if stock.get(path) != part}
    return changes | dict.fromkeys((f"{point} (patched)" for point in patched_points(model)), "a function")


def has_own_code(changes: Changes) -> bool:
    return any(part.startswith(_CLASS) or _OBJECT in part for part in changes.values())


def in_words(changes: Changes) -> str:
    """Each kind of change once, with its first place. Classes come first."""
    places: dict[str, str] = {}
    for path, part in sorted(changes.items(), key=lambda item: not item[1].startswith(_CLASS)):
        places.setdefault(part, path)
    listed = [f"{part!s:.80} at {path:.80}" for part, path in places.items()]
    return ", ".join(listed[:4]) + ", and more" * (len(listed) > 4) or "the stock parts"


def unpatched(model: Model) -> Model:
    if not patched_points(model):
        return model
    return model.replace(hooks=Hooks(), layers=tuple(layer.replace(hooks=Hooks()) for layer in model.layers))


def outline_of(model: Model, dtype: DTypeLike) -> Model:
    """The model's own structure as `outline` gives a stock one: no values, adapter, quantisation or mesh."""

    def plain(path: tuple[Any, ...], node: Any) -> Any:
        if type(node) is LoRA:
            return jax.tree.map_with_path(plain, node.base, is_leaf=_is_wrapped)
        if isinstance(node, Hooks):
            return node
        shape = tuple(node.shape if _is_wrapped(node) else np.shape(node))
        if model.mesh and path_name(path) in BY_VOCABULARY:  # The mesh may have padded it.
            shape = (model.config.vocab_size, *shape[1:])
        if _is_wrapped(node):
            return Dense(weight_of(*shape))
        return weight_of(*shape) if is_floating(node) else jax.ShapeDtypeStruct(shape, jnp.result_type(node))

    empty = jax.tree.map_with_path(plain, model, is_leaf=lambda x: _is_wrapped(x) or isinstance(x, Hooks))
    layers = tuple(layer.replace(mesh=None) for layer in empty.layers) if model.mesh else empty.layers
    return empty.replace(layers=layers, mesh=None, dtype=np.dtype(dtype))


def cast_weights(model: Model, dtype: DTypeLike) -> Model:
    """Quantised matrices and patches stay as they are, and so do a variant's indices and single numbers."""

    def is_kept(node: Any) -> bool:
        return is_quantized(node) or isinstance(node, Hooks)

    def cast(node: Any) -> Any:
        return node.astype(dtype) if not is_kept(node) and np.ndim(node) and is_floating(node) else node

    return jax.tree.map(cast, model, is_leaf=is_kept)


def is_floating(weight: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(weight), jnp.floating)


def _is_wrapped(node: Any) -> bool:
    return type(node) in (LoRA, Padded) or (is_quantized(node) and is_ours(type(node)))


def _parts(node: Any, path: str) -> Iterator[tuple[str, str]]:
    if node is None or isinstance(node, jax.ShapeDtypeStruct):
        yield path, "None" if node is None else f"an array of shape {node.shape}"
        return
    kind, prefix = type(node), f"{path}." if path else ""
    flat = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    children = {path_name(key): child for key, child in flat}
    if kind in (tuple, list, dict):
        yield path, f"{len(node)} items"
    else:
        yield path or "the top", f"rwkv_jax's {kind.__name__}" if is_ours(kind) else _CLASS + kind.__name__
    for field in dataclasses.fields(node) if dataclasses.is_dataclass(node) else ():
        is_skipped = isinstance(node, Model | Block) and field.name in _NOT_STRUCTURE
        if field.name in children and is_skipped:
            del children[field.name]
        elif field.name not in children and not is_skipped:
            yield prefix + field.name, _setting(getattr(node, field.name))
    for name, child in children.items():
        yield from _parts(child, prefix + name)


def _setting(value: Any) -> str:
    """Never with an address, since another process must say the same."""
    if isinstance(value, enum.Enum):
        return f"{_OBJECT}{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic | np.dtype):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_setting, value))})"
    if isinstance(value, functools.partial):
        return f"{_setting(value.func)} with {_setting((*value.args, *sorted(value.keywords.items())))}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return _setting(sorted(value.items(), key=lambda item: str(item[0])))
    return _OBJECT + getattr(value, "__name__", type(value).__name__)
