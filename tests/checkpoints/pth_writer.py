"""Writes `torch.save` files without torch, well formed or not."""

import pickle
import zipfile
from dataclasses import dataclass

import numpy as np

STORAGES = {
    "bfloat16": "BFloat16Storage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
}


@dataclass
class Raw:
    """Pickle opcodes that leave one value on the stack."""

    opcodes: bytes


def dump(value):
    if isinstance(value, Raw):
        return value.opcodes
    if isinstance(value, dict):
        items = b"".join(dump(key) + dump(item) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(dump, value)) + pickle.TUPLE
    return pickle.dumps(value, protocol=2)[2:-1]


def reference(module, name):
    return Raw(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def call(module, name, *arguments):
    return Raw(dump(reference(module, name)) + dump(arguments) + pickle.REDUCE)


def view(key, storage, offset, shape, strides):
    """A tensor over the array `storage`, which is saved under `key`."""
    identity = ("storage", reference("torch", STORAGES[storage.dtype.name]), key, "cpu", storage.size)
    stored = Raw(dump(identity) + pickle.BINPERSID)
    hooks = call("collections", "OrderedDict")
    return call("torch._utils", "_rebuild_tensor_v2", stored, offset, shape, strides, False, hooks)


def write_member(archive, name, array):
    with archive.open(name, "w", force_zip64=True) as member:
        member.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def write_description(archive, saved):
    archive.writestr("archive/data.pkl", pickle.PROTO + b"\x02" + dump(saved) + pickle.STOP)
    archive.writestr("archive/version", "3\n")


def write_archive(path, saved, storages, compression=zipfile.ZIP_STORED):
    """Write any value, whose views refer to `storages` by key."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        write_description(archive, saved)
        for key, storage in storages.items():
            write_member(archive, f"archive/data/{key}", storage)


def write_pth(path, tensors):
    """Write a flat state dict. `tensors` is a mapping, or (name, array) pairs that may be made one by one."""
    saved = {}
    with zipfile.ZipFile(path, "w") as archive:
        for index, (name, tensor) in enumerate(tensors.items() if hasattr(tensors, "items") else tensors):
            array = np.asarray(tensor, order="C")
            write_member(archive, f"archive/data/{index}", array)
            strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
            saved[name] = view(str(index), array, 0, array.shape, strides)
        write_description(archive, saved)
