"""A snapshot as plain data: a JSON header, and named arrays on the host. Every stored format holds these."""

import dataclasses
import functools
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from rwkv_jax.errors import SnapshotError, UsageError
from rwkv_jax.model.hybrid import MixerState
from rwkv_jax.model.rwkv4 import Rwkv4State
from rwkv_jax.model.rwkv5 import Rwkv5State
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.model.state import State
from rwkv_jax.ops.attention import Cache
from rwkv_jax.snapshots.own_states import StoredLayer, own_fields, own_kind

Header = dict[str, Any]

# Stored formats hold these names, and those of each class's fields.
_KINDS: dict[str, Any] = {
    "rwkv7": BlockState,
    "rwkv5": Rwkv5State,
    "rwkv4": Rwkv4State,
    "rwkv7-mixer": MixerState,
    "cache": Cache,
}
_KIND_NAMES: dict[type, str | None] = {type(None): None} | {kind: name for name, kind in _KINDS.items()}
LOGITS = "logits"


class Packed(NamedTuple):
    """The arrays have no batch axis. The header has the checksum of each."""

    header: Header
    tokenizer: str | None
    arrays: dict[str, np.ndarray]


def named_arrays(
    state: State, logits: Any, layers: Collection[int] | None
) -> tuple[list[str | None], dict[str, np.ndarray]]:
    """The kind of each layer that is kept, and the arrays, from a state of one row on the host."""
    kinds = [_KIND_NAMES[type(x)] if type(x) in _KIND_NAMES else own_kind(x) for x in state.layers]
    if layers is not None:
        kept = choose_layers(layers, kinds)
        kinds = [kind if index in kept else None for index, kind in enumerate(kinds)]
    # A view would keep all that it is part of while a batch fills.
    own = np.ascontiguousarray if layers is None else functools.partial(np.array, order="C")
    arrays = {
        name: own(leaf[:1])[0, ...]
        for index, kind in enumerate(kinds)
        for name, leaf in zip(
            leaf_names(index, kind).values(), jax.tree.leaves(state.layers[index]), strict=False
        )
    }
    if logits is not None:
        arrays[LOGITS] = logits
    return kinds, arrays


def plain_metadata(metadata: Any) -> dict[str, Any]:
    if not isinstance(metadata, dict):
        raise SnapshotError(f"The metadata is a {type(metadata).__name__}; it must be a dict.")
    try:
        return _plain(metadata, "metadata")
    except RecursionError:
        raise SnapshotError("The metadata contains itself, or is nested too deep to be JSON.") from None


def build_state(kinds: list[str | None], leaves: Mapping[str, Any]) -> State:
    layers: list[Any] = [None] * len(kinds)
    for index, kind in enumerate(kinds):
        if kind is not None:
            arrays = tuple(leaves[name] for name in leaf_names(index, kind).values())
            layers[index] = _KINDS[kind](*arrays) if kind in _KINDS else StoredLayer(arrays, kind)
    return State(tuple(layers))


@functools.lru_cache(1024)
def leaf_names(index: int, kind: str | None) -> Mapping[str, str]:
    """The stored name of each field of a layer."""
    if kind is None:
        return {}
    fields = (
        [field.name for field in dataclasses.fields(_KINDS[kind])] if kind in _KINDS else own_fields(kind)
    )
    if fields is None:
        raise SnapshotError(f"Layer {index} is of the kind {kind!r}, which is not known. Upgrade rwkv-jax.")
    return {field: f"layers.{index}.{field}" for field in fields}


def choose_layers(layers: Collection[int], kinds: list[str | None]) -> set[int]:
    """Check that a snapshot has `layers`, and count them from the first."""
    for layer in layers:
        if not -len(kinds) <= layer < len(kinds) or kinds[layer] is None:
            held = ", ".join(str(index) for index, kind in enumerate(kinds) if kind)
            raise UsageError(f"The snapshot has no layer {layer}; choose from {held}.")
    return {layer % len(kinds) for layer in layers}


def check_arrays(header: Header, arrays: Mapping[str, np.ndarray]) -> None:
    """Orbax keeps no checksum of the numbers. Like any other failure to read, a mismatch is an OSError."""
    for name, array in arrays.items():
        dtype, shape, digest = header["arrays"][name]
        if describe(array) != (dtype, tuple(shape), digest):
            raise OSError(f"{name} does not match its checksum")


def widened(header: Header, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those that a store has rounded become float32 again."""
    rounded = header.get("rounded", ())
    return {name: array.astype(np.float32) if name in rounded else array for name, array in arrays.items()}


def as_folder(path: str | os.PathLike[str]) -> Path:
    """An absolute path, which orbax needs and a later change of directory leaves alone."""
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise UsageError(f"Expected a path, and found {path!r:.60}.")
    if "://" in name:
        raise UsageError(f"{name} is a URL, but snapshots are kept in local folders. Mount or copy it.")
    try:
        if not os.path.isfile(found := os.path.realpath(Path(name).expanduser())):  # noqa: PTH113
            found.encode()  # Tensorstore takes no other names.
    except UnicodeEncodeError as error:
        raise UsageError(
            f"The path {error.object!a} is not UTF-8, or the locale is not. Rename the folder, or set "
            "PYTHONUTF8=1."
        ) from None
    return Path(found)


def describe(array: np.ndarray) -> tuple[str, tuple[int, ...], str]:
    """The dtype, the shape and a checksum. A batch has thousands, and Python's collector skips tuples."""
    digest = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).view(np.uint8).data)
    return _dtype_name(array.dtype), array.shape, digest


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out each time, more slowly than a small array is hashed.


def _plain(value: Any, place: str) -> Any:
    """A copy that JSON gives back equal."""
    if isinstance(value, np.integer | np.floating | np.bool_):
        value = value.item()
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise SnapshotError(
                f"{place} has the key {odd[0]!r:.40}, but JSON's keys are strings. Convert it."
            )
        return {key: _plain(item, f"{place}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, f"{place}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise SnapshotError(
        f"{place} is the {type(value).__name__} {value!r:.40}, which JSON would not give back. "
        "Use strings, finite numbers, booleans, None, lists and dicts."
    )
