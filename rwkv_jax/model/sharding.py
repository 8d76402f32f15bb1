"""Which axis of each weight and state a mesh splits.

`data` splits rows. `model` splits whole heads, the feed-forward network's hidden units and the vocabulary,
so a mixer and a feed-forward network each need one sum across devices, and the recurrence needs none.
"""

import re
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rwkv_jax.devices import DATA, MODEL
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config, kernel_head_size
from rwkv_jax.model.model import path_name, split_name
from rwkv_jax.model.projections import is_projection

OUTPUTS, INPUTS = 0, 1

# By name within a layer. Whatever is not here is whole on every device.
_PROJECTIONS = {
    r"head|att\.(receptance|key|value|gate|query)|ffn\.(key|gate)": OUTPUTS,
    r"att\.output|ffn\.(value|receptance)": INPUTS,
}
_ARRAYS = {
    r"embedding|start\.\d+": 0,
    r"att\.(decay|rate|residual|gate|fade)\.up": 1,
    r"att\.(decay|rate|residual|fade)\.bias|att\.norm\.(weight|bias)|att\.(query|key|value)_bias": 0,
    r"att\.(erase_scale|write_rate|bonus|boost|log_boost|fade)": 0,
}
_STATES = {"wkv|numerator|denominator|exponent": 1, "keys|values": 2}


def check_mesh(config: Config, mesh: Mesh | None) -> None:
    if mesh is None:
        return
    counts = {}
    if config.base == "rwkv4":
        counts["channels"] = config.width
    elif config.hybrid is None or kernel_head_size(config):
        counts["heads"] = config.heads
    if config.hybrid and config.hybrid.attention:
        counts["key/value heads"] = config.hybrid.key_heads
    counts["feed-forward units"] = config.ffn_width
    parts = mesh.shape[MODEL]
    for what, count in counts.items():
        if count % parts:
            fits = [n for n in range(1, 65) if not any(other % n for other in counts.values())]
            raise UsageError(
                f"The mesh has model={parts}, which does not divide the model's {count} {what}. "
                f"Choose model from {', '.join(map(str, fits))}."
            )


def split_axis(name: str, node: Any) -> int | None:
    """The axis that `model` splits in the projection or array of that name."""
    return _find(_PROJECTIONS if is_projection(node) else _ARRAYS, split_name(name)[1])


def weight_specs(tree: Any, mesh: Mesh) -> Any:
    """A spec in place of each weight of a model or a block."""
    return jax.tree.map_with_path(
        lambda path, node: node_specs(path_name(path), node, mesh), tree, is_leaf=is_projection
    )


def node_specs(name: str, node: Any, mesh: Mesh) -> Any:
    """The same for one projection or array."""
    axis = split_axis(name, node)

    def spec(path: tuple[Any, ...], leaf: Any) -> PartitionSpec:
        part = path_name(path[-1:])
        # An adapter's factors each have only one of the matrix's axes, and int8's scales only the first.
        lacks_it = part in ("source", "down" if axis == OUTPUTS else "up") or (axis or 0) >= leaf.ndim
        return partition(mesh, split=None if lacks_it else axis)

    return jax.tree.map_with_path(spec, node)


def state_specs(state: Any, mesh: Mesh) -> Any:
    """A spec in place of each array of a state, of a layer's state, or of anything that leads with rows."""
    return jax.tree.map_with_path(
        lambda path, leaf: partition(mesh, rows=leaf.shape[0], split=_find(_STATES, path_name(path[-1:]))),
        state,
    )


def partition(mesh: Mesh, *, rows: int | None = None, split: int | None = None) -> PartitionSpec:
    """`data` on the first axis if it divides `rows`, and `model` on the axis `split`."""
    names = {} if split is None or mesh.shape[MODEL] == 1 else {split: MODEL}
    if rows and mesh.shape[DATA] > 1 and not rows % mesh.shape[DATA]:
        names[0] = DATA
    return PartitionSpec(*map(names.get, range(max(names, default=-1) + 1)))


def also_over_data(spec: PartitionSpec, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """`spec`, with `data` on the longest axis of a matrix that is free for it."""
    names = [*spec, *[None] * (len(shape) - len(spec))]
    free = [axis for axis, size in enumerate(shape) if not (names[axis] or size % mesh.shape[DATA])]
    if len(shape) < 2 or not free or mesh.shape[DATA] == 1:
        return spec
    names[max(free, key=shape.__getitem__)] = DATA
    return PartitionSpec(*names)


def shardings(specs: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def keep_rows_split(tree: Any, mesh: Mesh | None) -> Any:
    """Under jit, hold a state or other rows to their place, so that the compiler picks no other."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings(state_specs(tree, mesh), mesh))


def _find(table: dict[str, int], name: str) -> int | None:
    return next((axis for pattern, axis in table.items() if re.fullmatch(pattern, name)), None)
