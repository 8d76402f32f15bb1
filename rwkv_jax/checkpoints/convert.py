"""Writing a checkpoint again, without building its model."""

import warnings
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from rwkv_jax.checkpoints.adapters import merged_tensor, open_adapter
from rwkv_jax.checkpoints.files import (
    Source,
    is_pth,
    open_checkpoint,
    saved_tokenizer,
    target_file,
    write_model,
)
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.errors import UsageError
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.text import default_tokenizer_name, open_tokenizer


def convert(
    source: Source,
    path: Source,
    *,
    dtype: DTypeLike | None = None,
    tokenizer: Source | None = None,
    lora: Source | None = None,
) -> Path:
    """Check a checkpoint and write it again. Only `dtype` and `lora`, which is folded in, change it."""
    container = open_checkpoint(source)
    config = read_config(container)
    stored = None if dtype is None else resolve_dtypes(dtype, None)[0]
    chosen = saved_tokenizer(container) if tokenizer is None else open_tokenizer(tokenizer)
    if is_pth(target_file(path)) and chosen and chosen.name != default_tokenizer_name(config.vocab_size):
        warnings.warn(
            f"A .pth file cannot hold the tokenizer {chosen.name}; name it when loading.", stacklevel=1
        )
    adapter = None if lora is None else open_adapter(lora, config)
    if adapter and target_file(path).resolve() == container.path.resolve():
        raise UsageError(f"Merging into {container.path} would lose the adapter's base. Name another file.")

    def read(name: str) -> np.ndarray:
        values = container.tensors[name].read()
        return np.asarray(merged_tensor(name, values, adapter) if adapter else values, stored or values.dtype)

    return write_model(path, {name: read(name) for name in container.tensors}, chosen)
