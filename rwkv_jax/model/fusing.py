"""Whether a model's steps run on the fused kernels. Whatever does not, takes the plain blocks."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rwkv_jax import devices
from rwkv_jax.model.config import kernel_head_size
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.projections import LoRA
from rwkv_jax.model.quantized import is_quantized
from rwkv_jax.ops.wkv7.inputs import CHUNK
from rwkv_jax.ops.wkv7.modes import kernel_obstacle, kernel_platform

FUSED = "fused"  # A mode of the compiled steps. Users ask for "auto" or "pallas".

_faults: dict[Any, str] = {}


def fusing_obstacle(model: Model) -> str | None:
    """Why the fused kernels cannot run this model here, or None if they can."""
    c = model.config
    if c.architecture != "rwkv7":
        return "they are for RWKV-7"
    if kernel_platform() != "cuda":
        return "they need a Hopper GPU (H100, H200)"
    if obstacle := kernel_obstacle(model.dtype, kernel_head_size(c), beside=model.embedding):
        return obstacle
    placed = model.embedding.devices() if isinstance(model.embedding, jax.Array) else None
    if model.mesh is not None or placed != {devices.default_device()}:
        return "the model is on a mesh, or not on the default device"
    ranks = c.decay_rank, c.rate_rank, c.value_rank, c.gate_rank
    if c.width % 256 or c.ffn_width % 256 or any(rank % 32 for rank in ranks):
        return "they need widths that are multiples of 256, and ranks that are multiples of 32"
    parts = jax.tree.leaves(model, is_leaf=lambda node: is_quantized(node) or isinstance(node, LoRA))
    if patched_points(model) or any(isinstance(part, LoRA) for part in parts):
        return "the model has patches or an unmerged adapter"
    if any(part.dtype != jnp.bfloat16 for part in parts if not is_quantized(part)):
        return "they need weights that are stored in bfloat16"
    return _faults.get(c)


def step_mode(model: Model, mode: str, length: int, compile_in: Callable[[str], object]) -> str | None:
    """`FUSED`, if `mode` allows it, and a step of `length` tokens a row compiles so."""
    if mode not in ("auto", "pallas") or (length > 1 and length % CHUNK) or fusing_obstacle(model):
        return None
    try:
        compile_in(FUSED)
    except Exception as error:  # A compiler may raise anything.
        _faults[model.config] = f"they failed to compile: {type(error).__name__}: {str(error).strip():.300}"
        warnings.warn(f"Not using the fused kernels, because {_faults[model.config]}.", stacklevel=2)
        return None
    return FUSED


def fused_blocks() -> Any:
    """Imported late: Pallas is slow to import, and the kernels need a newer JAX."""
    return importlib.import_module("rwkv_jax.model.rwkv7_fused")
