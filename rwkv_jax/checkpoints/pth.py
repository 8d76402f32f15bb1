"""Reads `torch.save` files without torch, and without running the code that a pickle can carry.

Such a file is a zip of `<root>/data.pkl`, which describes the tensors, and a `<root>/data/<key>` a storage.
"""

import contextlib
import dataclasses
import io
import math
import mmap
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from rwkv_jax.checkpoints.tensor import Tensor
from rwkv_jax.errors import CheckpointError

_STORAGE_DTYPES = {
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.HalfStorage": np.dtype("float16"),
    "torch.FloatStorage": np.dtype("float32"),
    "torch.DoubleStorage": np.dtype("float64"),
    "torch.LongStorage": np.dtype("int64"),
    "torch.IntStorage": np.dtype("int32"),
    "torch.ShortStorage": np.dtype("int16"),
    "torch.CharStorage": np.dtype("int8"),
    "torch.ByteStorage": np.dtype("uint8"),
    "torch.BoolStorage": np.dtype("bool"),
}
# A zip member's own header: its signature, then the lengths of the two fields that precede the data.
_MEMBER_HEADER = struct.Struct("<4s22xHH")
_LARGEST_PICKLE = 16 << 20  # A tensor takes about 150 bytes of it.
_WINDOW = 32 << 20  # Bytes that are mapped at a time to be checked.


@dataclasses.dataclass
class _Member:
    """Where a storage's bytes are. `crc` is None if the file has none, or once it has been checked."""

    path: Path
    start: int
    size: int
    crc: int | None


class _View(NamedTuple):
    """A tensor as the pickle describes it, not yet checked. The offset and strides count elements."""

    storage: tuple[str, str, str, str, int]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(data))
        self.path = path

    def persistent_load(self, storage: Any) -> Any:
        return storage

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can alter what it is handed, so each answer is immutable or made afresh.
        match found := f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch.Size":
                return tuple
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        if found in _STORAGE_DTYPES:
            return found
        raise CheckpointError(
            f"{self.path} refers to {found}; only plain tensors are loaded, since anything else could run "
            "code. If you trust the file, load it in PyTorch and save its state_dict alone."
        )


def open_pth(path: Path) -> dict[str, Tensor]:
    """Describe the tensors in a zip-format `torch.save` file, reading none of their data."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                # With `set_crc32_options(False)`, torch writes zeros. zipfile skips a CRC of None.
                info.CRC = info.CRC or None  # type: ignore[assignment]
            root = _root(path, archive)
            views = _named_views(path, _unpickle(path, _small_member(path, archive, f"{root}/data.pkl")))
            keys = {view.storage[2] for view in views.values()}
            members = {key: _member(path, file, archive, f"{root}/data/{key}") for key in keys}
            return {name: _tensor(name, view, members[view.storage[2]]) for name, view in views.items()}
    except CheckpointError:
        raise
    except Exception as error:  # The zip and pickle modules raise almost any type on bad bytes.
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _root(path: Path, archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/data.pkl" not in names:
        raise CheckpointError(f"{path} is a zip archive with no data.pkl, so not a .pth. Unpack it first.")
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist() if _is_data(member)):
        raise CheckpointError(f"{path} has compressed tensors. Load it in PyTorch and save it again.")
    if f"{root}/byteorder" in names and _small_member(path, archive, f"{root}/byteorder") != b"little":
        raise CheckpointError(f"{path} is big-endian. Save it again on a little-endian machine.")
    return root


def _small_member(path: Path, archive: zipfile.ZipFile, name: str) -> bytes:
    """It may be compressed, and so be of any size."""
    with archive.open(name) as member:
        if len(content := member.read(_LARGEST_PICKLE + 1)) > _LARGEST_PICKLE:
            raise CheckpointError(
                f"{path} describes its tensors in more than {_LARGEST_PICKLE >> 20} MiB, which is the limit. "
                "Save the model's state_dict alone."
            )
    return content


def _is_data(member: zipfile.ZipInfo) -> bool:
    return "/data/" in member.filename and not member.is_dir()


def _unpickle(path: Path, data: bytes) -> object:
    # The unpickler allocates whatever a length or a memo index asks for. Listing the opcodes does not.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError(f"memo index {argument} is out of range")
    return _Unpickler(data, path).load()


def _named_views(path: Path, saved: object) -> dict[str, _View]:
    if isinstance(saved, dict) and isinstance(saved.get("state_dict"), dict):
        saved = saved["state_dict"]
    if not isinstance(saved, dict):
        found = "tensor" if isinstance(saved, _View) else type(saved).__name__
        raise CheckpointError(f"{path} holds a {found}, not named tensors. Save the model's state_dict.")
    others = [name for name, view in saved.items() if not (isinstance(name, str) and isinstance(view, _View))]
    if others:
        raise CheckpointError(
            f"{path} has entries that are not named tensors: {', '.join(map(repr, others[:8]))}. "
            "Use the original weights, or save the model's state_dict alone."
        )
    return saved


def _member(path: Path, file: BinaryIO, archive: zipfile.ZipFile, name: str) -> _Member:
    member = archive.getinfo(name)
    file.seek(member.header_offset)
    signature, name_length, extra_length = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))
    start = file.tell() + name_length + extra_length
    if signature != b"PK\x03\x04" or start + member.file_size > file.seek(0, io.SEEK_END):
        raise ValueError(f"{name} is not where the zip's directory says")
    return _Member(path.absolute(), start, member.file_size, member.CRC)


def _tensor(name: str, view: _View, member: _Member) -> Tensor:
    dtype = _STORAGE_DTYPES[view.storage[1]]
    shape, strides = tuple(view.shape), tuple(view.strides)
    if not all(type(number) is int and number >= 0 for number in (view.offset, *shape, *strides)):
        raise ValueError(f"{name} has a negative or fractional size")
    if 0 in shape:
        return Tensor(shape, dtype, np.empty(shape, dtype).copy)
    start, size = member.start + view.offset * dtype.itemsize, member.size - view.offset * dtype.itemsize
    strides = tuple(stride * dtype.itemsize for stride in strides)
    span = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    # With strides of zero, a few stored bytes could otherwise claim any amount of memory.
    if span > size or math.prod(shape) * dtype.itemsize > member.path.stat().st_size:
        raise ValueError(f"{name}, of shape {shape}, claims more data than the file holds")
    return Tensor(shape, dtype, partial(_read, name, member, start, span, shape, strides, dtype))


def _read(
    name: str,
    member: _Member,
    start: int,
    span: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    try:
        _check(member, name)
        with _mapped(member.path, start, span) as data:
            return np.ndarray(shape, dtype, data, 0, strides).copy(order="C")
    except (OSError, ValueError, OverflowError) as error:
        raise CheckpointError(
            f"Cannot read {member.path} ({error}). Check that it is whole and retry."
        ) from error


def _check(member: _Member, name: str) -> None:
    """A storage is checked once, since DeepSpeed puts many tensors in one."""
    from zlib_ng.zlib_ng import crc32  # The standard library's would nearly double the loading time.

    if member.crc is None:
        return
    crc = 0
    for offset in range(0, member.size, _WINDOW):
        with _mapped(member.path, member.start + offset, min(_WINDOW, member.size - offset)) as data:
            crc = crc32(data, crc)
    if crc != member.crc:
        raise CheckpointError(
            f"{member.path} is damaged: the data of {name} fails the file's own checksum. Download it again."
        )
    member.crc = None


@contextlib.contextmanager
def _mapped(path: Path, start: int, size: int) -> Iterator[memoryview]:
    lead = start % mmap.ALLOCATIONGRANULARITY
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), lead + size, offset=start - lead, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped)[lead:] as data,
    ):
        yield data
