"""Megatron's binidx format: token ids back to back in `X.bin`, and where each item lies in `X.idx`."""

import struct
from pathlib import Path

import numpy as np
from jaxtyping import Int

from rwkv_jax.data.sources import reading
from rwkv_jax.errors import DataError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def binidx_files(name: str) -> tuple[Path, Path] | None:
    """The `.bin` and `.idx`, if `name` is either, or their common stem."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".bin", ".idx"):
        path = path.with_suffix("")
    elif path.exists() or not Path(f"{path}.idx").exists():
        return None
    return Path(f"{path}.bin"), Path(f"{path}.idx")


def read_binidx(data: Path, index: Path) -> tuple[np.ndarray, Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """The ids, mapped and not read, and each item's first position and length."""
    with reading(str(index)), index.open("rb") as file:
        magic, version, kind, count, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\xff"))
        if (magic, version) != (_MAGIC, 1):
            raise DataError(f"{index} is not a binidx index of version 1: it starts with {magic!r}.")
        if kind not in _DTYPES:
            raise DataError(f"{index} gives the type code {kind}, but token ids must be integers.")
        if not 0 < count <= (index.stat().st_size - _HEADER.size) // 12:
            raise DataError(f"{index} claims {count:,} items, so it is empty or truncated. Copy it again.")
        lengths, offsets = np.fromfile(file, "<i4", count), np.fromfile(file, "<i8", count)
    with reading(str(data)):
        tokens = np.memmap(data, _DTYPES[kind], "r")
    firsts, misfit = np.divmod(offsets, tokens.itemsize)
    if (
        misfit.any()
        or min(firsts.min(), lengths.min()) < 0
        or (firsts > len(tokens) - lengths.astype("i8")).any()
    ):
        raise DataError(f"{index} points outside {data}, which is truncated or not its own. Copy both again.")
    return tokens, firsts, lengths.astype(np.int64)
