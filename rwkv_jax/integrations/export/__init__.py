"""A model as a graph for other runtimes."""

import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.containers import write_safetensors
from rwkv_jax.errors import UsageError
from rwkv_jax.integrations.export.function import check_exportable, start_arrays
from rwkv_jax.integrations.export.staging import staged
from rwkv_jax.integrations.extras import needing
from rwkv_jax.model.lora import merge_lora
from rwkv_jax.model.model import Model, check_model
from rwkv_jax.model.placing import shard_model
from rwkv_jax.model.projections import Dense
from rwkv_jax.model.quantized import is_quantized
from rwkv_jax.model.quantizing import quantization

# Protocol buffers and flatbuffers both end at 2 GiB. The rest is room for the graph.
_MOST_INLINE_BYTES = 2_000_000_000


def export_model(model: Model, path: str | os.PathLike[str], *, step: bool = False) -> list[Path]:
    """Write `forward` as a `.onnx` or `.stablehlo` file, for any batch size and any length.

    With `step` the length is 1, and the graph has no loop. It returns the files that it wrote: the graph,
    the state to start from, and the weights if they are over 2 GB.
    """
    target = Path(path).expanduser()
    write = writer_for(target)
    check_model(model)
    check_exportable(model.config)
    model = shard_model(model, None)  # A graph is for one device.
    model = _in_float32(model) if is_onnx(target) else _expanded(model, model.embedding.dtype)
    apart = sum(weight.nbytes for weight in jax.tree.leaves(model)) > _MOST_INLINE_BYTES
    with staged(target, ".data" if is_onnx(target) else ".weights.safetensors") as (draft, written):
        write(model, draft, step=bool(step), apart=apart)
        write_safetensors(Path(f"{draft}.start.safetensors"), start_arrays(model), {})
    return written


def is_onnx(target: Path) -> bool:
    return target.suffix.lower() == ".onnx"


def writer_for(target: Path) -> Any:
    """It also refuses what it can before there is a model."""
    if not is_onnx(target) and target.suffix.lower() != ".stablehlo":
        raise UsageError(f"Cannot tell a format from {target}. Name a .onnx or a .stablehlo file.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name a file.")
    with needing("export", "Exporting"):
        if is_onnx(target):
            from rwkv_jax.integrations.export.onnx_file import write_onnx

            return write_onnx
        import flatbuffers  # noqa: F401  # JAX would look for it only after all the work.

        from rwkv_jax.integrations.export.stablehlo import write_stablehlo

        return write_stablehlo


def _in_float32(model: Model) -> Model:
    if model.dtype != jnp.float32:
        warnings.warn(
            "The ONNX graph is float32: onnxruntime has no bfloat16 products on a CPU.", stacklevel=3
        )
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), _expanded(model, jnp.float32))
    return merge_lora(wide.replace(dtype=np.dtype(np.float32)))


def _expanded(model: Model, dtype: Any) -> Model:
    """Quantised products choose their tiles by the number of tokens, which a graph does not know."""

    def plain(node: Any) -> Any:
        if getattr(node, "activations", False):
            raise UsageError(
                f"Cannot export {node.kind}: the graph would not round the activations, and so would give "
                "other results. Export the original model, and quantise that with the runtime's own tools."
            )
        return Dense(node.matrix().astype(dtype)) if is_quantized(node) else node

    expanded = jax.tree.map(plain, model, is_leaf=is_quantized)
    if quantization(model):
        warnings.warn(
            "Quantised matrices are exported at full size, with their rounded values.", stacklevel=3
        )
    return expanded
