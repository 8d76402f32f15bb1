"""Writes tensors as `torch.save` does, without torch."""

import math
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rwkv_jax.data.durable import replacing
from rwkv_jax.errors import CheckpointError

_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}


def write_pth(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Replace `path` in one step, so that a failure leaves any older file as it was."""
    described = (_value(name) + _tensor(key, x) for key, (name, x) in enumerate(tensors.items()))
    items = pickle.EMPTY_DICT + pickle.MARK + b"".join(described) + pickle.SETITEMS
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.PROTO + b"\x02" + items + pickle.STOP)
            archive.writestr("archive/byteorder", "little")
            for key, tensor in enumerate(tensors.values()):
                archive.writestr(f"archive/data/{key}", tensor.tobytes())
            archive.writestr("archive/version", "3\n")
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror}. Check that its folder is writable and has room."
        ) from error


# Python's pickler names only what it can import, so torch's globals are spelled out in opcodes.
def _tensor(key: int, tensor: np.ndarray) -> bytes:
    kind, shape = _global("torch", _STORAGES[tensor.dtype.name]), tensor.shape
    storage = _tuple(_value("storage"), kind, _value(str(key)), _value("cpu"), _value(math.prod(shape)))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    layout = _value(0), _tuple(*map(_value, shape)), _tuple(*map(_value, strides))
    arguments = _tuple(storage + pickle.BINPERSID, *layout, pickle.NEWFALSE, no_hooks)
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _value(value: str | int) -> bytes:
    if isinstance(value, int):
        return pickle.BININT + value.to_bytes(4, "little", signed=True)
    return pickle.BINUNICODE + len(text := value.encode()).to_bytes(4, "little") + text


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
