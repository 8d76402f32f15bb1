"""Which implementation runs. This is decided in Python, before anything is traced."""

import importlib.util
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.errors import UsageError

KERNEL_MODES = ("pallas", "triton")
MODES = ("auto", "rnn", "parallel", *KERNEL_MODES)

_HOPPER_JAX = (0, 11, 2)
_TRITON_CAPABILITY = (8, 0)  # Earlier tensor cores have no bfloat16.
# Below these lengths the scan is about as fast as a padded chunk, and it is exact.
_SHORTEST = {"pallas": 2, "triton": 2, "parallel": 8}
_INTERPRETERS = {"InterpretGPUParams": "cuda", "InterpretParams": "tpu", "bool": "triton"}


class Wkv6Heads(NamedTuple):
    """The heads of RWKV-5 or RWKV-6."""

    size: int


# A plain size is that of RWKV-7's heads. None is for a recurrence that has no kernel.
Heads = int | Wkv6Heads | None

# A device; its `kernel_platform`, or "xla" for the chunked form; the dtype; and the heads.
KernelUse = tuple[Any, str | None, str, Heads]
faults: dict[KernelUse, str] = {}  # What `check_kernel` has found.


def head_size(heads: Heads) -> int | None:
    return heads.size if isinstance(heads, Wkv6Heads) else heads


def choose_mode(
    mode: str, dtype: DTypeLike, heads: Heads, length: int, *, beside: Array | None = None
) -> str:
    """The mode that will run. One asked for by name is returned, or refused with the reason.

    `beside` is one of the arrays involved, whose placement may rule out the kernel.
    """
    if mode not in MODES:
        raise UsageError(f"There is no mode {mode!r}; choose from {', '.join(MODES)}.")
    if mode == "rnn":
        return mode
    chunks_fault = faults.get(kernel_use(dtype, heads, "parallel"))
    obstacle = chunks_fault if mode == "parallel" else kernel_obstacle(dtype, heads, beside=beside, mode=mode)
    if mode != "auto":
        if obstacle:
            raise UsageError(f'Mode "{mode}" cannot run: {obstacle}. Use mode "auto".')
        return mode
    if obstacle and (chunks_fault or devices.on_cpu()):
        return "rnn"
    best = "parallel" if obstacle else "triton" if kernel_platform() == "triton" else "pallas"
    return best if length >= _SHORTEST[best] else "rnn"


def plain_mode(mode: str, length: int) -> str:
    """The mode of a recurrence that has no kernel."""
    return choose_mode(mode, jnp.float32, None, length)


def kernel_obstacle(
    dtype: DTypeLike, heads: Heads, *, beside: Array | None = None, mode: str = "pallas"
) -> str | None:
    """Why the kernel that `kernel_platform(mode)` names cannot run here, or None if it can."""
    if heads is None:
        return "the kernels are for RWKV-5, 6 and 7"
    platform, size = kernel_platform(mode), head_size(heads)
    if obstacle := _wkv6_obstacle(mode) if isinstance(heads, Wkv6Heads) else _wkv7_obstacle(mode):
        return obstacle
    if platform != "tpu" and jnp.dtype(dtype) != jnp.bfloat16:
        return f"the kernel needs bfloat16, and the dtype is {jnp.dtype(dtype)}"
    if size != 64:
        return f"the kernel needs heads of 64, and these are of {size}"
    if beside is not None and devices.is_partitioned(beside):
        return "under a mesh, the kernel must be called inside `shard_map`"
    return faults.get(kernel_use(dtype, heads, mode))


def _wkv7_obstacle(mode: str) -> str | None:
    if (platform := kernel_platform(mode)) is None:
        return _needs("an NVIDIA GPU from Ampere on" + ("" if mode == "triton" else ", or a TPU"))
    return _hopper_obstacle() if platform == "cuda" else _triton_obstacle() if platform == "triton" else None


def _wkv6_obstacle(mode: str) -> str | None:
    if mode == "triton":
        return "the Triton kernel is for RWKV-7"
    if not (interpreting() == "cuda" if interpreting() else devices.is_hopper(devices.default_device())):
        return _needs("a Hopper GPU (H100, H200) for RWKV-5 and 6")
    return _hopper_obstacle()


def _needs(device: str) -> str:
    return f"the kernel needs {device}, and the device is {devices.default_device().device_kind}"


def _hopper_obstacle() -> str | None:
    if jax.__version_info__ < _HOPPER_JAX:
        return (
            f"the kernel needs JAX {'.'.join(map(str, _HOPPER_JAX))} or newer, and this is {jax.__version__}"
        )
    if importlib.util.find_spec("absl") is None:
        return "the kernel needs absl-py, which the `cuda` extra installs"
    return None


def _triton_obstacle() -> str | None:
    if interpreting() or has_triton():
        return None
    return (
        f"the kernel needs Pallas's Triton back end, which JAX {jax.__version__} lacks; "
        "`pip install 'jax[cuda13]==0.11.2'` has it"
    )


def has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def kernel_platform(mode: str = "pallas") -> str | None:
    """Whose kernels apply here: "cuda" for the Hopper ones, "triton", "tpu" or None."""
    if platform := interpreting():
        return platform if mode != "triton" or platform == "triton" else None
    device = devices.default_device()
    suits_triton = devices.cuda_capability(device) >= _TRITON_CAPABILITY
    if mode == "triton":
        return "triton" if suits_triton else None
    if devices.is_hopper(device):
        return "triton" if suits_triton and _hopper_obstacle() and has_triton() else "cuda"
    return "triton" if suits_triton else "tpu" if devices.is_tpu(device) else None


def is_portable() -> bool:
    return os.environ.get("RWKV_JAX_KERNELS") == "portable"


def kernel_use(dtype: DTypeLike, heads: Heads = 64, mode: str = "pallas") -> KernelUse:
    platform = "xla" if mode == "parallel" else kernel_platform(mode)
    # A recurrence with no kernel is float32 in any model.
    return devices.default_device(), platform, jnp.dtype(jnp.float32 if heads is None else dtype).name, heads


def interpreting() -> str | None:
    """The platform of the Pallas `force_..._interpret_mode` that we are inside. It has no public getter.

    Given `True` for its parameters, either one selects the plain interpreter, which runs the Triton kernel.
    """
    setting = getattr(jax._src.config, "pallas_tpu_interpret_mode_context_manager", None)
    return _INTERPRETERS.get(type(getattr(setting, "value", None)).__name__)
