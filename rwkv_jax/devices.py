"""What the machine can do, and meshes of its devices. Nothing here touches a device until it is called."""

import contextlib
import math
import numbers
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh

from rwkv_jax.errors import UsageError

DATA, MODEL = "data", "model"
MeshLike = str | Mapping[str, int] | Mesh

# Trying Triton's matrix products doubles the compile time, and at these sizes cuBLAS wins.
# Joined hosts that score compile different programs, so they cannot share the tuning.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_shard_autotuning": False}

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SIZE = re.compile(r"\s*(\w+)\s*=\s*(\d{1,9})\s*", re.ASCII)


def default_device() -> jax.Device:
    """The device that new arrays go to, following `jax.default_device`."""
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def memory_limit(device: jax.Device) -> int:
    """What JAX may take of a device's memory. Where it does not say, that is plenty."""
    return (device.memory_stats() or {}).get("bytes_limit") or 2**40


def free_bytes() -> float:
    """The memory that is free on the default device, which for a CPU is the host's."""
    if device := default_device().memory_stats():
        return (device.get("bytes_limit") or math.inf) - device.get("bytes_in_use", 0)
    return free_host_bytes()


def free_host_bytes() -> float:
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(min(limits), 0)


def cuda_capability(device: jax.Device) -> tuple[int, int]:
    """An NVIDIA GPU's compute capability, and (0, 0) for anything else. AMD's are names, such as "gfx942"."""
    found = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def is_hopper(device: jax.Device) -> bool:
    return cuda_capability(device) == (9, 0)


def is_tpu(device: jax.Device) -> bool:
    return device.platform == "tpu"


def default_dtype() -> np.dtype:
    return jnp.dtype(jnp.float32 if on_cpu() else jnp.bfloat16)


def is_partitioned(x: jax.Array) -> bool:
    """Whether the compiler may split `x` over devices, which it cannot do through a kernel."""
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    return any(
        size > 1 and name not in mesh.manual_axes for mesh in meshes for name, size in mesh.shape.items()
    )


def make_mesh(layout: MeshLike, *, all_hosts: bool = False) -> Mesh | None:
    """A mesh with both axes over this host's devices, or with `all_hosts` over every host's.

    Left out, `model` is 1 and `data` takes the devices that remain. None means the only device there is.
    """
    platform = default_device().platform
    found = jax.devices(platform) if all_hosts else jax.local_devices(backend=platform)
    if isinstance(layout, Mesh):
        grid = _grid_of(layout, _sizes(layout.shape))
        if not all_hosts and grid.size != len(layout.local_devices):
            raise UsageError("The mesh has other hosts' devices. Make it from `jax.local_devices()`.")
    else:
        sizes = _sizes(layout)
        model = sizes.get(MODEL, 1)
        data = sizes.get(DATA, max(len(found) // model, 1))
        if data * model > len(found):
            raise UsageError(
                f"The mesh data={data},model={model} needs {data * model} devices, and JAX finds "
                f"{len(found)} ({platform}). Choose sizes whose product is at most that."
            )
        # Neighbours share a model, since that axis carries the most traffic.
        grid = np.array(sorted(found, key=lambda device: device.process_index)[: data * model])
        grid = grid.reshape(data, model) if grid.size > 1 else np.array([[default_device()]])
    if all_hosts and len({device.process_index for device in grid.flat}) < jax.process_count():
        raise UsageError(
            f"A mesh of {grid.size} devices leaves some of the {jax.process_count()} hosts with none. "
            "Leave out data, and it takes them all."
        )
    if list(grid.flat) == found == [default_device()]:
        return None
    return Mesh(grid, (DATA, MODEL), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def default_mesh(*, all_hosts: bool = False) -> Mesh | None:
    """Data parallel over every device, unless `jax.default_device` or `jax.set_mesh` has chosen some."""
    is_chosen = (
        isinstance(jax.config.jax_default_device, jax.Device) or jax.sharding.get_abstract_mesh().shape
    )
    if is_chosen and not (all_hosts and jax.process_count() > 1):
        return None
    return make_mesh({}, all_hosts=all_hosts)


def check_mesh_context(mesh: Mesh | None) -> None:
    """A model that is on a mesh runs inside `jax.set_mesh` only if that was given the same one."""
    if mesh is None or (around := jax.sharding.get_abstract_mesh()).empty or around.manual_axes:
        return
    try:
        is_same = jax.sharding.get_mesh() == mesh
    except ValueError:  # Under `jax.jit`, its devices are not known.
        is_same = around == mesh.abstract_mesh
    if not is_same:
        raise UsageError(
            f"The model is on its own mesh, {dict(mesh.shape)}, and `jax.set_mesh` has set another, "
            f"{dict(around.shape)}, whose axes, axis types or devices differ. "
            "Call it outside that, or inside `jax.set_mesh(model.mesh)`."
        )


def axis_size(mesh: Mesh | None, axis: str) -> int:
    return 1 if mesh is None else mesh.shape[axis]


def _sizes(layout: Any) -> dict[str, int]:
    pairs: list[Any] | None = list(layout.items()) if isinstance(layout, Mapping) else None
    if isinstance(layout, str) and all(parts := [_SIZE.fullmatch(part) for part in layout.split(",")]):
        pairs = [(part[1], int(part[2])) for part in parts if part]
    if (
        pairs is None
        or len(dict(pairs)) < len(pairs)
        or not all(axis in (DATA, MODEL) and _is_count(size) for axis, size in pairs)
    ):
        found = dict(layout) if isinstance(layout, Mapping) else layout
        raise UsageError(
            f"The mesh is {found!r:.80}. Give a positive size for data, model or both, once each, "
            'as in "data=4,model=2".'
        )
    return {axis: int(size) for axis, size in pairs}


def _is_count(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) > 0


def _grid_of(mesh: Mesh, sizes: Mapping[str, int]) -> np.ndarray:
    grid = mesh.devices.T if mesh.axis_names == (MODEL, DATA) else mesh.devices
    return grid.reshape(sizes.get(DATA, 1), sizes.get(MODEL, 1))
