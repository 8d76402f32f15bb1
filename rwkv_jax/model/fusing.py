"""Whether a model's steps run on the fused kernels. Whatever does not, takes the plain blocks."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from rwkv_jax import devices
from rwkv_jax.model.config import kernel_head_size
from rwkv_jax.model.model import Model, outline
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.projections import Dense, LoRA, is_projection
from rwkv_jax.model.quantized import Fp8Rows, Int8Rows, NF4Blocks
from rwkv_jax.ops.wkv7.modes import kernel_obstacle, kernels_here

FUSED = "fused"  # A mode of the engine's steps. Users ask for "auto" or "pallas".


def fusing_obstacle(model: Model) -> str | None:
    """Why the fused kernels cannot run this model here, or None if they can."""
    c = model.config
    if c.architecture != "rwkv7":
        return "they are for RWKV-7"
    if (kernels := kernels_here()) is None or kernels.backend != "cuda":
        return "they need an NVIDIA GPU from Ampere on"
    if obstacle := kernel_obstacle(model.dtype, kernel_head_size(c)):
        return obstacle
    if devices.axis_size(model.mesh, devices.MODEL) > 1:
        return "the mesh splits the model"
    if isinstance(model.embedding, jax.Array) and model.mesh is None:
        kinds = [device.device_kind for device in model.embedding.devices()]
        if kinds != [devices.default_device().device_kind]:
            return "the model is not on one GPU"
    if patched_points(model):
        return "the model has patches"
    parts = jax.tree.leaves(model.replace(start=None), is_leaf=is_projection)
    parts = [part.base if type(part) is LoRA else part for part in parts]
    are_known = all(
        type(p) in (Dense, Int8Rows, Fp8Rows, NF4Blocks) for p in (model.head, *filter(is_projection, parts))
    )
    if not are_known or _classes(model) != _classes(outline(c, model.dtype)):
        return "the model has parts of its own"
    plain = [part for part in parts if not isinstance(part, Int8Rows | NF4Blocks)]
    if any(weight.dtype != jnp.bfloat16 for weight in jax.tree.leaves(plain)):
        return "they need weights that are stored in bfloat16"
    return None


def _classes(model: Model) -> Any:
    """The classes and settings of everything but the matrices.

    The kernels leave the outer norms alone, but fused programs are kept on disk by their classes' names.
    """
    layers = tuple(layer.replace(mesh=None) for layer in model.layers)
    structure = jax.tree.structure(model.replace(layers=layers, mesh=None, start=None), is_leaf=is_projection)
    return structure, hash(structure)  # Equality alone overlooks the classes.


def fused_blocks() -> Any:
    """Imported late: Pallas is slow to import, and the kernels need a newer JAX."""
    return importlib.import_module("rwkv_jax.model.rwkv7_fused")
