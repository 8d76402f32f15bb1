"""ggml's tensor types, which GGUF and rwkv.cpp files share."""

import math
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import ml_dtypes
import numpy as np

from rwkv_jax.checkpoints.tensor import Tensor
from rwkv_jax.errors import CheckpointError, how_to_install

_PLAIN = {"F32": np.dtype("float32"), "F16": np.dtype("float16"), "BF16": np.dtype(ml_dtypes.bfloat16)}


def import_gguf(path: Path) -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise CheckpointError(
            f"Reading {path} needs the gguf package, of {how_to_install('gguf')}"
        ) from error
    return gguf


def ggml_tensor(path: Path, name: str, kind: str, shape: tuple[int, ...], start: int) -> tuple[Tensor, int]:
    """The tensor at that byte of the file, and where it ends. A quantised one is read as float32."""
    if kind in _PLAIN:
        block, block_bytes = 1, _PLAIN[kind].itemsize
    else:
        gguf = import_gguf(path)
        if not _can_dequantise(gguf, kind):
            raise CheckpointError(
                f"{path} stores {name} as {kind}, which the gguf package cannot dequantise. "
                "Use a file of another type, such as F16 or Q8_0."
            )
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    if not shape or min(shape) < 1 or shape[-1] % block:
        raise ValueError(f"{name} cannot have shape {shape} in {kind}")
    length = math.prod(shape) // block * block_bytes
    if start + length > path.stat().st_size:
        raise ValueError(f"{name}, of shape {shape}, claims more data than the file holds")
    read = partial(_read, path.absolute(), kind, shape, start, length)
    return Tensor(shape, _PLAIN.get(kind, np.dtype("float32")), read), start + length


@cache
def _can_dequantise(gguf: ModuleType, kind: str) -> bool:
    try:
        code = gguf.GGMLQuantizationType[kind]
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[code][1], np.uint8), code)
    except (KeyError, NotImplementedError):
        return False
    return True


def _read(path: Path, kind: str, shape: tuple[int, ...], start: int, length: int) -> np.ndarray:
    if kind in _PLAIN:
        stored = np.empty(shape, _PLAIN[kind])
    else:
        stored = np.empty((*shape[:-1], length // math.prod(shape[:-1])), np.uint8)
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(stored.view(np.uint8).data) != length:
                raise OSError("it ends too soon")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path} ({error}). Check that it is whole and retry.") from error
    if kind in _PLAIN:
        return stored
    gguf = import_gguf(path)
    return np.require(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]), np.float32, ["C", "OWNDATA"])
