"""Which implementation runs. This is decided in Python, before anything is traced."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.errors import UsageError

MODES = ("auto", "rnn", "parallel", "pallas")


class Kernels(NamedTuple):
    """A family of kernels. Those for CUDA also serve RWKV-5 and 6, and fuse RWKV-7's blocks."""

    name: str
    backend: str
    devices: str  # In words, those that it `fits`.
    fits: Callable[[jax.Device], bool]
    dtypes: tuple[str, ...]
    oldest_jax: tuple[int, ...]
    # WKV-7's forward kernel, the one that keeps what a gradient needs, and the backward kernel.
    functions: tuple[str, str, str]


_ON_GPUS = ("gpu:wkv7_gpu", "gpu_keeping:wkv7_gpu_keeping", "gpu_backward:wkv7_gpu_backward")
_HOPPER = Kernels(
    "hopper",
    "cuda",
    "an H100 or H200",
    lambda device: devices.is_hopper(device),
    ("bfloat16",),
    (0, 11, 2),
    _ON_GPUS,
)
_PORTABLE = _HOPPER._replace(
    name="portable",
    devices="an NVIDIA GPU from Ampere on",  # Earlier tensor cores have no bfloat16.
    fits=lambda device: devices.cuda_capability(device) >= (8, 0),
)
_ON_TPUS = ("tpu:wkv7_tpu", "tpu:wkv7_tpu_keeping", "tpu:wkv7_tpu_backward")
_TPU = Kernels(
    "tpu", "tpu", "a TPU", lambda device: devices.is_tpu(device), ("bfloat16", "float32"), (), _ON_TPUS
)
KERNELS = {row.name: row for row in (_HOPPER, _PORTABLE, _TPU)}  # The first that fits is used.

_CHOICE = "RWKV_JAX_KERNELS"  # An environment variable that leaves only the row that it names.
# Below these lengths the scan is about as fast as a padded chunk, and it is exact.
_SHORTEST = {"pallas": 2, "parallel": 8}
_INTERPRETERS = {"InterpretGPUParams": "cuda", "InterpretParams": "tpu"}


class Wkv6Heads(NamedTuple):
    """The heads of RWKV-5 or RWKV-6."""

    size: int


# A plain size is that of RWKV-7's heads. None is for a recurrence that has no kernel.
Heads = int | Wkv6Heads | None

# A device; the name of its kernels, or "xla" for the chunked form; the dtype; and the heads.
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
    obstacle = chunks_fault if mode == "parallel" else kernel_obstacle(dtype, heads, beside=beside)
    if mode != "auto":
        if obstacle:
            raise UsageError(f'Mode "{mode}" cannot run: {obstacle}. Use mode "auto".')
        return mode
    if obstacle and (chunks_fault or devices.on_cpu()):
        return "rnn"
    best = "parallel" if obstacle else "pallas"
    return best if length >= _SHORTEST[best] else "rnn"


def plain_mode(mode: str, length: int) -> str:
    """The mode of a recurrence that has no kernel."""
    return choose_mode(mode, jnp.float32, None, length)


def kernel_obstacle(dtype: DTypeLike, heads: Heads, *, beside: Array | None = None) -> str | None:
    """Why no kernel can run here, or None if one can."""
    if heads is None:
        return "the kernels are for RWKV-5, 6 and 7"
    kernels, size = kernels_here(), head_size(heads)
    if kernels is None or (isinstance(heads, Wkv6Heads) and kernels.backend != "cuda"):
        if name := os.environ.get(_CHOICE) if kernels is None else None:
            needed = f"{KERNELS[name].devices}, as {_CHOICE} is {name}"
        else:
            needed = _PORTABLE.devices + (
                " for RWKV-5 and 6" if isinstance(heads, Wkv6Heads) else f", or {_TPU.devices}"
            )
        return f"the kernel needs {needed}, and the device is {devices.default_device().device_kind}"
    if jax.__version_info__ < kernels.oldest_jax:
        oldest = ".".join(map(str, kernels.oldest_jax))
        return f"the kernel needs JAX {oldest} or newer, and this is {jax.__version__}"
    if kernels.backend == "cuda" and importlib.util.find_spec("absl") is None:
        return "the kernel needs absl-py, which the `cuda` extra installs"
    if jnp.dtype(dtype).name not in kernels.dtypes:
        return f"the kernel needs {' or '.join(kernels.dtypes)}, and the dtype is {jnp.dtype(dtype)}"
    if size != 64:
        return f"the kernel needs heads of 64, and these are of {size}"
    if beside is not None and devices.is_partitioned(beside):
        return "under a mesh, the kernel must be called inside `shard_map`"
    return faults.get(kernel_use(dtype, heads))


def kernels_here() -> Kernels | None:
    """The first row that fits the default device, or the interpreter that we are inside."""
    if (name := os.environ.get(_CHOICE)) and name not in KERNELS:
        raise UsageError(f"{_CHOICE} is {name!r}; unset it, or choose from {', '.join(KERNELS)}.")
    backend, device = interpreting(), devices.default_device()
    rows = [KERNELS[name]] if name else KERNELS.values()
    return next((row for row in rows if (row.backend == backend if backend else row.fits(device))), None)


def is_portable() -> bool:
    """Whether the GPU kernels do without Hopper's instructions, and within 99 KiB of shared memory."""
    return kernels_here() is _PORTABLE


def kernel_use(dtype: DTypeLike, heads: Heads = 64, mode: str = "pallas") -> KernelUse:
    name = "xla" if mode == "parallel" else getattr(kernels_here(), "name", None)
    # A recurrence with no kernel is float32 in any model.
    return devices.default_device(), name, jnp.dtype(jnp.float32 if heads is None else dtype).name, heads


def interpreting() -> str | None:
    """The platform of the Pallas `force_..._interpret_mode` that we are inside. It has no public getter."""
    setting = getattr(jax._src.config, "pallas_tpu_interpret_mode_context_manager", None)
    return _INTERPRETERS.get(type(getattr(setting, "value", None)).__name__)
