"""Writing a checkpoint again, quantised."""

import dataclasses
from pathlib import Path

from jax.typing import DTypeLike

from rwkv_jax.checkpoints.blends import Lora, read_choices
from rwkv_jax.checkpoints.files import (
    Source,
    is_pth,
    open_checkpoint,
    read_model,
    save_model,
    saved_tokenizer,
    target_file,
)
from rwkv_jax.checkpoints.official import official_name
from rwkv_jax.errors import UsageError
from rwkv_jax.model.dtypes import resolve_dtypes


def convert_quantized(
    source: Source,
    path: Source,
    *,
    quantize: str | None,
    dtype: DTypeLike | None = None,
    tokenizer: Source | None = None,
    lora: Lora | None = None,
) -> Path:
    """Adapters are merged first. `dtype` is that of what stays plain: by default one that loses nothing."""
    if is_pth(target := target_file(path)):
        raise UsageError(f"A .pth file cannot hold a quantised model. Name a .safetensors file for {path}.")
    container = open_checkpoint(source)
    if target.resolve() == container.path.resolve():
        raise UsageError(f"Quantising {container.path} in place would lose the original. Name another file.")
    if dtype is None:
        embedding = container.tensors.get(official_name("embedding"))
        dtype = "bfloat16" if embedding and embedding.dtype == "bfloat16" else "float32"
    merged = [dataclasses.replace(choice, merge=True) for choice in read_choices(lora)]
    model, _ = read_model(container, *resolve_dtypes(dtype, None), merged, quantize)
    save_model(model, path, tokenizer=tokenizer or saved_tokenizer(container))
    return target
