"""Files of named tensors, whatever model they describe."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rwkv_jax.checkpoints.gguf_file import open_gguf
from rwkv_jax.checkpoints.pth import open_pth
from rwkv_jax.checkpoints.rwkv_cpp_file import open_rwkv_cpp
from rwkv_jax.checkpoints.tensor import Tensor
from rwkv_jax.data.durable import replacing
from rwkv_jax.errors import CheckpointError

__all__ = ["Container", "Tensor", "open_container", "write_safetensors"]

_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype("bool"),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_TORCH_LEGACY_MAGIC = b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


@dataclass(frozen=True)
class Container:
    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)  # The config.json beside it, if any.
    kind: str = "safetensors"  # Or "pth", "gguf" or "rwkv.cpp".
    header: dict[str, Any] = field(default_factory=dict)  # What the last two say of their model.
    shards: tuple[Path, ...] = ()  # Where the tensors are, if `path` is their index.
    layout: str = "official"  # The one that the tensors were translated from.


def open_container(path: Path) -> Container:
    """Read the headers of one file. The content decides what kind it is, not the suffix."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Name a readable file.") from error
    if head.startswith(b"GGUF"):
        tensors, header = open_gguf(path)
        return Container(path, tensors, {}, kind="gguf", header=header)
    if head.startswith(b"fmgg"):
        tensors, header = open_rwkv_cpp(path)
        return Container(path, tensors, {}, kind="rwkv.cpp", header=header)
    # Safetensors has no signature, only the brace that opens its header.
    if head[8:9] == b"{":
        return _open_safetensors(path)
    if head.startswith(b"PK\x03\x04"):
        return Container(path, open_pth(path), {}, kind="pth")
    raise CheckpointError(f"{path} {_diagnose(head)}")


def _diagnose(head: bytes) -> str:
    if not head:
        return "is empty. Download it again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself."
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is an HTML page, not the weights. Download the file itself, from its /resolve/ address."
    if _TORCH_LEGACY_MAGIC in head[:32]:
        return (
            "is in PyTorch's legacy format, which is not supported. Save it again with PyTorch 1.6 or later."
        )
    if len(head) <= 8:
        return f"is truncated: it has only {len(head)} bytes. Download it again."
    return (
        f"starts with {head[:16]!r}, so it is neither a .pth nor a safetensors file, nor GGUF or rwkv.cpp's. "
        "Name one of those."
    )


def _open_safetensors(path: Path) -> Container:
    try:
        # Unlike a mapping, pread leaves no pages resident, so one handle can serve every tensor.
        file = safe_open(path, framework="np", backend="pread")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    tensors = {}
    for name in file.offset_keys():
        entry = file.get_slice(name)
        if entry.get_dtype() not in _DTYPES:
            raise CheckpointError(
                f"{path} stores {name} as {entry.get_dtype()}, which is not supported. "
                "Use weights in bfloat16, float16 or float32."
            )
        read = partial(_read_safetensor, path, file, name)
        tensors[name] = Tensor(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()], read)
    return Container(path, tensors, file.metadata() or {})


def _read_safetensor(path: Path, file: safe_open, name: str) -> np.ndarray:
    try:
        return np.require(file.get_tensor(name), requirements=["C_CONTIGUOUS", "OWNDATA"])
    except (SafetensorError, OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path} ({error}). Check that it is whole and retry.") from error


def write_safetensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace `path` in one step, so that a failure leaves any older file as it was."""
    # The library writes an array's buffer as it lies, whatever its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        with replacing(path) as draft:
            save_file(arrays, draft, metadata)
            # The library's file is private to its owner; a plain new file shows what the umask allows.
            (ordinary := draft.with_name("ordinary")).touch()
            shutil.copymode(ordinary, draft)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            "Check that its folder exists, is writable and has room."
        ) from error
