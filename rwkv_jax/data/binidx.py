"""Megatron's binidx format: token ids back to back in `X.bin`, and where each item lies in `X.idx`."""

import glob
import struct
from pathlib import Path

import numpy as np
from jaxtyping import Int

from rwkv_jax.data.sources import reading
from rwkv_jax.errors import DataError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def binidx_files(name: str) -> list[tuple[Path, Path]]:
    """Each `.bin` and its `.idx`, if `name` is either, a glob of either, or their common stem."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".bin", ".idx"):
        matches = [] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        return [_pair(Path(match).with_suffix("")) for match in matches or [str(path)]]
    return [] if path.exists() or not _pair(path)[1].exists() else [_pair(path)]


def _pair(stem: Path) -> tuple[Path, Path]:
    def file(suffix: str) -> Path:
        return upper if (upper := Path(f"{stem}{suffix.upper()}")).exists() else Path(f"{stem}{suffix}")

    return file(".bin"), file(".idx")


def read_binidx(data: Path, index: Path) -> tuple[np.ndarray, Int[np.ndarray, " N"]]:
    """The ids, mapped and not read, and the positions where documents meet, with 0 and the last."""
    with reading(str(index)), index.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
        magic, version, kind, count, bounds = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1):
            raise DataError(f"{index} is not a binidx index of version 1: it starts with {magic!r}.")
        if kind not in _DTYPES:
            raise DataError(f"{index} gives the type code {kind}, but token ids must be integers.")
        if not count or _HEADER.size + 12 * count + 8 * bounds > index.stat().st_size:
            raise DataError(f"{index} claims {count:,} items, so it is empty or truncated. Copy it again.")
        lengths, offsets = np.fromfile(file, "<i4", count), np.fromfile(file, "<i8", count)
        documents = np.fromfile(file, "<i8", bounds)
    with reading(str(data)):
        tokens = np.memmap(data, _DTYPES[kind], "r")
    edges = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    if edges[-1] > len(tokens):
        raise DataError(f"{index} points outside {data}, which is truncated or not its own. Copy both again.")
    is_ordered = lengths.min() >= 0 and np.array_equal(offsets, edges[:-1] * tokens.itemsize)
    if not is_ordered or ((documents < 0) | (documents > count)).any():
        raise DataError(f"{index} is damaged: its items do not lie back to back in documents. Copy it again.")
    # An item may be one sentence. Those after the last listed document count as one each.
    listed = np.concatenate([[0], documents, np.arange(documents.max(initial=0), count + 1)])
    return tokens[: edges[-1]], edges[np.unique(listed)]
