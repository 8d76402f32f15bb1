"""Writing a checkpoint again, quantised. Unlike a plain copy, this builds the model."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.blends import Lora, read_choices
from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.files import read_model, store_model
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.errors import UsageError
from rwkv_jax.text import Tokenizer


def convert_quantized(
    container: Container,
    target: Path,
    quantize: str | None,
    dtype: np.dtype | None,
    tokenizer: Tokenizer | None,
    template: str | None,
    lora: Lora | None,
) -> Path:
    """Adapters are merged first. `dtype` is that of what stays plain: by default the embedding's."""
    if quantize and target.resolve() == container.path.resolve():
        raise UsageError(f"Quantising {container.path} in place would lose the original. Name another file.")
    if dtype is None:
        is_narrow = container.tensors[official_name("embedding")].dtype == jnp.bfloat16
        dtype = jnp.dtype(jnp.bfloat16 if is_narrow else jnp.float32)
    merged = [dataclasses.replace(choice, merge=True) for choice in read_choices(lora)]
    store_model(read_model(container, dtype, dtype, merged, quantize), target, tokenizer, template)
    return target
