"""Which implementation runs. This is decided in Python, before anything is traced."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.errors import UsageError

MODES = ("auto", "rnn", "parallel", "pallas")

_KERNEL_JAX = (0, 11, 2)
# Below these lengths the scan is about as fast as a padded chunk, and it is exact.
_SHORTEST = {"pallas": 2, "parallel": 8}
_INTERPRETERS = {"InterpretGPUParams": "cuda", "InterpretParams": "tpu"}

# A device, the platform whose kernels it runs, and their dtype.
KernelUse = tuple[Any, str | None, str]
faults: dict[KernelUse, str] = {}  # What `check_kernel` has found.


def choose_mode(
    mode: str, dtype: DTypeLike, head_size: int | None, length: int, *, beside: Array | None = None
) -> str:
    """The mode that will run. One asked for by name is returned, or refused with the reason.

    `beside` is one of the arrays involved, whose placement may rule out the kernel. `head_size` is None
    for a model with no RWKV-7 layer.
    """
    if mode not in MODES:
        raise UsageError(f"There is no mode {mode!r}; choose from {', '.join(MODES)}.")
    if mode in ("rnn", "parallel"):
        return mode
    obstacle = kernel_obstacle(dtype, head_size, beside=beside)
    if mode == "pallas":
        if obstacle:
            raise UsageError(f'Mode "pallas" cannot run: {obstacle}. Use mode "auto".')
        return mode
    if obstacle and devices.on_cpu():
        return "rnn"
    best = "parallel" if obstacle else "pallas"
    return best if length >= _SHORTEST[best] else "rnn"


def plain_mode(mode: str, length: int) -> str:
    """The mode of a recurrence that has no kernel."""
    return choose_mode(mode, jnp.float32, None, length)


def kernel_obstacle(dtype: DTypeLike, head_size: int | None, *, beside: Array | None = None) -> str | None:
    """Why the Pallas kernel cannot run here, or None if it can."""
    if head_size is None:
        return "the kernel is for RWKV-7"
    if (platform := kernel_platform()) is None:
        kind = devices.default_device().device_kind
        return f"the kernel needs a Hopper GPU (H100, H200) or a TPU, and the device is {kind}"
    if platform == "cuda" and (obstacle := _hopper_obstacle(dtype)):
        return obstacle
    if head_size != 64:
        return f"the kernel needs heads of 64, and these are of {head_size}"
    if beside is not None and devices.is_partitioned(beside):
        return "under a mesh, the kernel must be called inside `shard_map`"
    return faults.get(kernel_use(dtype))


def _hopper_obstacle(dtype: DTypeLike) -> str | None:
    if jax.__version_info__ < _KERNEL_JAX:
        return (
            f"the kernel needs JAX {'.'.join(map(str, _KERNEL_JAX))} or newer, and this is {jax.__version__}"
        )
    if importlib.util.find_spec("absl") is None:
        return "the kernel needs absl-py, which the `cuda` extra installs"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"the kernel needs bfloat16, and the dtype is {jnp.dtype(dtype)}"
    return None


def kernel_platform() -> str | None:
    """Whose kernels apply here: "cuda", "tpu" or None."""
    device = devices.default_device()
    return interpreting() or (
        "cuda" if devices.is_hopper(device) else "tpu" if devices.is_tpu(device) else None
    )


def kernel_use(dtype: DTypeLike) -> KernelUse:
    return devices.default_device(), kernel_platform(), jnp.dtype(dtype).name


def interpreting() -> str | None:
    """The platform of the Pallas `force_..._interpret_mode` that we are inside. It has no public getter."""
    setting = getattr(jax._src.config, "pallas_tpu_interpret_mode_context_manager", None)
    return _INTERPRETERS.get(type(getattr(setting, "value", None)).__name__)
