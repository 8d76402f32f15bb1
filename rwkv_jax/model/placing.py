"""Putting weights and states on a mesh, and taking them off it."""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rwkv_jax.devices import DATA, MODEL
from rwkv_jax.errors import UsageError
from rwkv_jax.model.block import is_of_our_parts
from rwkv_jax.model.model import Model, path_name
from rwkv_jax.model.projections import Dense, LoRA, Padded, is_projection
from rwkv_jax.model.quantized import NF4_BLOCK, NF4Blocks, NF4Rows, Quantized
from rwkv_jax.model.sharding import (
    INPUTS,
    also_over_data,
    check_mesh,
    node_specs,
    shardings,
    split_axis,
    state_specs,
    weight_specs,
)

BY_VOCABULARY = ("embedding", "head")
_NF4_ZEROS = 0x77


def shard_model(model: Model, mesh: Mesh | None, *, over_data: bool = False) -> Model:
    """The model on `mesh`. Weights that are in place stay there. `over_data` splits them further."""
    if model.mesh is not None and model.mesh != mesh:
        model = unshard_model(model)
        return jax.device_put(model) if mesh is None else shard_model(model, mesh, over_data=over_data)
    if mesh is None:
        return model
    check_mesh(model.config, mesh)
    if model.config.vocab_size % mesh.shape[MODEL] and not is_of_our_parts(model.head):
        raise UsageError(
            f"The mesh has model={mesh.shape[MODEL]}, which does not divide the {model.config.vocab_size} "
            f"tokens, and a head of the class {type(model.head).__name__} cannot be padded. Choose another."
        )
    model = jax.tree.map_with_path(
        lambda path, node: _place(path_name(path), node, mesh, over_data), model, is_leaf=is_projection
    )
    if type(head := model.head) is Dense and len(head.weight) > model.config.vocab_size:
        model = model.replace(head=Padded(head.weight, model.config.vocab_size))
    return _with_mesh(model, mesh)


def place_weight(name: str, weight: Any, mesh: Mesh | None, *, over_data: bool = False) -> Any:
    """Send each device its part of one array or quantised matrix, named as in `map_weights`."""
    if mesh is None:
        return jax.device_put(weight)
    owner = name.removesuffix(".weight")
    if isinstance(weight, Quantized):
        return _place(owner, weight, mesh, over_data)
    if owner != name and weight.ndim == 2:
        return _place(owner, Dense(weight), mesh, over_data).weight
    return _place(name, weight, mesh, over_data)


def unshard_model(model: Model) -> Model:
    """The model as it would be without a mesh. If it had one, its weights are then NumPy arrays."""
    if model.mesh is None:
        return model
    size = model.config.vocab_size

    def plain(path: tuple[Any, ...], node: Any) -> Any:
        node = jax.tree.map(to_host, node)
        if path_name(path) in BY_VOCABULARY:
            node = _by_rows(lambda x: x[:size], Dense(node.weight) if isinstance(node, Padded) else node)
        if isinstance(node, LoRA):
            return node.replace(base=_as_blocks(node.base))
        return _as_blocks(node)

    return _with_mesh(jax.tree.map_with_path(plain, model, is_leaf=is_projection), None)


def place_rows(tree: Any, mesh: Mesh | None) -> Any:
    """Put on the devices a state, or other arrays that lead with rows."""
    if mesh is None:
        return jax.device_put(tree)
    return jax.tree.map(lambda x, spec: put(x, mesh, spec), tree, state_specs(tree, mesh))


def off_mesh(tree: Any) -> Any:
    """Arrays that belong to no mesh, so that a model on any mesh or on none can take them."""
    return jax.tree.map(lambda x: uncommitted(x) if is_on_mesh(x) else x, tree)


def is_on_mesh(x: Any) -> bool:
    return isinstance(getattr(x, "sharding", None), NamedSharding)


def uncommitted(tree: Any) -> Any:
    """On the default device, and free to follow any model's weights."""
    if not any(getattr(x, "committed", True) for x in jax.tree.leaves(tree)):
        return tree  # `device_put` would change nothing, and take a millisecond for a state.
    return jax.device_put(jax.tree.map(lambda x: to_host(x) if getattr(x, "committed", False) else x, tree))


def replica(model: Model, devices: np.ndarray) -> Model:
    """A whole copy of the model on one row of a mesh. Weights that are there already are not copied."""
    if len(devices) == 1:
        return jax.device_put(_with_mesh(model, None), devices[0])
    mesh = Mesh(devices[None], (DATA, MODEL), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    return _with_mesh(jax.device_put(model, shardings(weight_specs(model, mesh), mesh)), mesh)


def put(x: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding)
    # `device_put` would send the whole array between hosts, to check that they agree.
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def to_host(x: Any) -> np.ndarray:
    """A whole copy that outlives `x`. If `x` spans hosts, they must all call this."""
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if not (x.is_fully_addressable or x.is_fully_replicated):
        return np.array(multihost_utils.process_allgather(x, tiled=True))
    return np.array(x)


def copy_to_host(tree: Any) -> Any:
    """NumPy arrays that nothing else refers to. JAX would keep what it fetches for as long as the array."""

    def begin(x: Any) -> Any:
        if not isinstance(x, jax.Array) or next(iter(x.devices())).platform == "cpu":
            return np.array(x)
        return jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))

    # Waiting raises the error of a copy that failed. Reading such a copy would crash the process.
    return jax.tree.map(np.asarray, jax.block_until_ready(jax.tree.map(begin, tree)))


def _place(name: str, node: Any, mesh: Mesh, over_data: bool) -> Any:
    parts = mesh.shape[MODEL]
    if isinstance(node, LoRA):
        node = node.replace(base=_as_rows(name, node.base, parts))
    node = _as_rows(name, node, parts)
    if name in BY_VOCABULARY:
        node = _by_rows(lambda x: pad_rows(x, len(x) + -len(x) % parts), node)

    def place(x: Any, spec: PartitionSpec) -> jax.Array:
        return put(x, mesh, also_over_data(spec, x.shape, mesh) if over_data else spec)

    return jax.tree.map(place, node, node_specs(name, node, mesh))


def pad_rows(x: Any, count: int) -> Any:
    return x if len(x) == count else np.pad(x, [(0, count - len(x)), *[(0, 0)] * (x.ndim - 1)])


def _by_rows(change: Any, node: Any) -> Any:
    if isinstance(node, Quantized):
        return node.replace(codes=change(node.codes), scale=change(node.scale))
    return jax.tree.map(change, node)


def _as_rows(name: str, node: Any, parts: int) -> Any:
    """NF4's blocks, cut where a row or a device's share of one ends. The pieces repeat the block's scale."""
    if type(node) is not NF4Blocks or parts == 1:
        return node
    outputs, inputs = node.shape
    share = inputs // parts if split_axis(name, node) == INPUTS else inputs
    if share % 2:
        raise UsageError(
            f"NF4 packs weights in pairs, and model={parts} leaves each device {share} of a row of {name}. "
            "Choose a smaller model axis, or int8."
        )
    size = math.gcd(share, NF4_BLOCK)
    codes = np.asarray(node.codes).ravel()[: node.size // 2].reshape(outputs, -1, size // 2)
    scale = np.asarray(node.scale).repeat(NF4_BLOCK // size)[: node.size // size].reshape(outputs, -1)
    return NF4Rows(codes, scale, node.source, node.shape)  # type: ignore[arg-type]


def _as_blocks(node: Any) -> Any:
    if not isinstance(node, NF4Rows):
        return node
    codes = np.pad(node.codes.ravel(), (0, -node.size % NF4_BLOCK // 2), constant_values=_NF4_ZEROS)
    scale = node.scale.ravel()[:: NF4_BLOCK // (2 * node.codes.shape[2])].copy()
    return NF4Blocks(codes.reshape(-1, NF4_BLOCK // 2), scale, node.source, node.shape)  # type: ignore[arg-type]


def _with_mesh(model: Model, mesh: Mesh | None) -> Model:
    return model.replace(mesh=mesh, layers=tuple(layer.replace(mesh=mesh) for layer in model.layers))
