"""Loading and saving models."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax.checkpoints.adapters import attach_adapter, is_adapter, open_adapter
from rwkv_jax.checkpoints.containers import Container, write_safetensors
from rwkv_jax.checkpoints.names import official_name, official_tensors
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.checkpoints.pth_writer import write_pth
from rwkv_jax.checkpoints.sources import open_source
from rwkv_jax.display.progress import bytes_bar
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.fingerprint import weight_digest
from rwkv_jax.model.lora import lora_projections
from rwkv_jax.model.model import Model, count_weights, map_weights, outline
from rwkv_jax.text import Tokenizer, default_tokenizer_name, deserialize_tokenizer, open_tokenizer

Source = str | os.PathLike[str]

_VERSION_KEY, _VERSION = "rwkv_jax.version", "1"
_TOKENIZER_KEY = "rwkv_jax.tokenizer"
_OTHER_SUFFIXES = (".pt", ".st", ".bin", ".gguf", ".onnx", ".npz")


def load_model(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    lora: Source | None = None,
) -> Model:
    """Load a file, a folder, a Hugging Face `repo[:filename][@revision]` or an alias from `list_models`.

    `dtype` is that of the arithmetic: by default bfloat16 on an accelerator and float32 on a CPU.
    `param_dtype` is that of the weights, and by default the same. `lora` is an adapter, which stays apart.
    """
    dtypes = resolve_dtypes(dtype, param_dtype)
    return read_model(open_checkpoint(source), *dtypes, lora)[0]


def save_model(model: Model, path: Source, *, tokenizer: Tokenizer | Source | None = None) -> None:
    """Write a `.safetensors` or `.pth` file in the official layout. Any other path is a folder for it."""
    if lora_projections(model):
        raise UsageError(
            "The model has an adapter. Save that with `save_lora`, or fold it in with `merge_lora`."
        )
    if tokenizer is not None and is_pth(target_file(path)):
        raise UsageError(
            f"A .pth file cannot hold a tokenizer. Leave it out, or name a .safetensors file for {path}."
        )
    write_model(path, official_tensors(model), None if tokenizer is None else as_tokenizer(tokenizer))


def open_checkpoint(source: Source) -> Container:
    container = open_source(source)
    if (version := container.metadata.get(_VERSION_KEY, _VERSION)) != _VERSION:
        raise CheckpointError(
            f"{container.path} has format version {version}, and this release reads {_VERSION}. "
            "Upgrade rwkv-jax."
        )
    return container


def read_model(
    container: Container, dtype: np.dtype, param_dtype: np.dtype, lora: Source | None = None
) -> tuple[Model, dict[str, str]]:
    """The model, and each weight's digest, which costs little while the weight is on the host."""
    digests = {}
    empty = outline(read_config(container), dtype)
    adapter = None if lora is None else open_adapter(lora, empty.config)
    with bytes_bar("Loading", count_weights(empty) * param_dtype.itemsize) as bar:

        def read(name: str, like: Array) -> Array:
            values = container.tensors[official_name(name)].read()
            digests[name] = weight_digest(values)
            values = values.astype(param_dtype, copy=False)
            bar.update(values.nbytes)
            # Waiting keeps one tensor on the host at a time.
            return jax.device_put(values.reshape(like.shape)).block_until_ready()

        model = map_weights(read, empty)
    return attach_adapter(model, adapter) if adapter else model, digests


def saved_tokenizer(container: Container) -> Tokenizer | None:
    text = container.metadata.get(_TOKENIZER_KEY)
    return None if text is None else deserialize_tokenizer(text)


def as_tokenizer(tokenizer: Tokenizer | Source) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else open_tokenizer(tokenizer)


def fitting_tokenizer(tokenizer: Tokenizer | Source | None, vocab_size: int) -> Tokenizer | None:
    if tokenizer is None and (tokenizer := default_tokenizer_name(vocab_size)) is None:
        return None
    opened = as_tokenizer(tokenizer)
    if opened.vocab_size > vocab_size:
        raise UsageError(
            f"The tokenizer {opened.name} has {opened.vocab_size} ids, but the model has {vocab_size}. "
            "Name the tokenizer that the model was trained with."
        )
    return opened


def target_file(path: Source) -> Path:
    target = Path(path).expanduser()
    if target.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(
            f"Cannot write a {target.suffix} file. Name a .safetensors file, a .pth file or a folder."
        )
    return target if target.suffix.lower() in (".safetensors", ".pth") else target / "model.safetensors"


def is_pth(target: Path) -> bool:
    return target.suffix.lower() == ".pth"


def write_model(path: Source, tensors: Mapping[str, np.ndarray], tokenizer: Tokenizer | None) -> Path:
    if not is_pth(target := target_file(path)) and is_adapter(target):
        raise CheckpointError(f"{target} is an adapter, so it is left alone. Name another file.")
    metadata = {"format": "pt", _VERSION_KEY: _VERSION}
    if tokenizer is not None:
        metadata[_TOKENIZER_KEY] = tokenizer.serialize()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"Cannot make the folder {target.parent}: {error.strerror}.") from error
    if is_pth(target):
        write_pth(target, tensors)
    else:
        write_safetensors(target, tensors, metadata)
    return target
