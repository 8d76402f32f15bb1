"""What the machine can do. Nothing here touches a device until it is called."""

import jax
import jax.numpy as jnp
import numpy as np


def default_device() -> jax.Device:
    """The device that new arrays go to, following `jax.default_device`."""
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def is_hopper(device: jax.Device) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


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
