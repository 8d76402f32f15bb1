"""One input, and reaching its stored bytes."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal
from urllib.parse import unquote

import xxhash

from rwkv_jax.data.urls import explained, without_secrets
from rwkv_jax.errors import DataError, RWKVError

STANDARD_INPUT = "-"
Compression = Literal["gz", "zst", "xz", "bz2"]
# What fsspec's drivers call the facts that change when a file is written.
_VERSIONS = (
    "size",
    "mtime",
    "created",
    "ETag",
    "etag",
    "generation",
    "LastModified",
    "Last-Modified",
    "blob_id",
)


@dataclass(frozen=True)
class Source:
    """One input. `name` is only for people; `size` is None if it can be read just once."""

    name: str
    size: int | None
    format: str
    compression: Compression | None
    location: str = field(repr=False)  # It may hold a password.
    filesystem: Any = field(default=None, compare=False, repr=False)  # fsspec's, or None if local

    @property
    def local_path(self) -> Path | None:
        """The absolute path of a regular local file."""
        return Path(self.location) if self.filesystem is None and self.size is not None else None

    @functools.cached_property
    def partitions(self) -> dict[str, str | None]:
        return partitions_of(self.name)


def partitions_of(name: str) -> dict[str, str | None]:
    """The columns that Hive's layout keeps in the names of folders, as in `lang=en/0.parquet`."""
    pairs = (part.partition("=") for part in name.replace(os.sep, "/").split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def stamp(source: Source) -> list[str]:
    """The size first, then whatever else shows without reading it that the file has been written."""
    with reading(source.name, source.location):
        if source.filesystem is None:
            status = Path(source.location).stat()
            return list(map(str, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
        source.filesystem.invalidate_cache()
        details = source.filesystem.info(source.location)
    return [str(details[key]) for key in _VERSIONS if key in details]


def digest(source: Source) -> str:
    """The xxh3_128 of the stored bytes, in hex."""
    hasher = xxhash.xxh3_128()
    for chunk in _chunks(source):
        hasher.update(chunk)
    return hasher.hexdigest()


def spool(source: Source, path: Path, check: Callable[[Source], None] | None = None) -> Source:
    """Copy a stream to `path`, so that it can be read again. A failure to write is an OSError.

    First `check` may read the stream's beginning, and raise.
    """
    with path.open("wb") as copy:
        size = sum(map(copy.write, _chunks(source, check)))
    return replace(source, size=size, location=str(path.absolute()), filesystem=None)


@contextmanager
def open_stored(source: Source) -> Iterator[BinaryIO]:
    """Open the bytes as stored. Any failure inside the block is a DataError that names the source."""
    with reading(source.name, source.location):
        if source.filesystem is not None:
            opened = source.filesystem.open(source.location, "rb")
        elif source.location == STANDARD_INPUT:
            opened = _open_standard_input()
        else:
            opened = Path(source.location).open("rb")  # noqa: SIM115
        with opened as file:
            yield file


@contextmanager
def reading(name: str, location: str = "") -> Iterator[None]:
    """Report failures as DataError. Each fsspec driver has exceptions of its own, so the net is wide."""
    try:
        yield
    except (RWKVError, MemoryError):
        raise
    except Exception as error:
        cause = error if without_secrets(location) == location else None  # A traceback would show them.
        if isinstance(error, FileNotFoundError):
            raise DataError(f"There is no file or folder {name}. Check the path.") from cause
        raise DataError(f"Cannot read {name}: {explained(error, location)}") from cause


def _open_standard_input() -> AbstractContextManager[BinaryIO]:
    """With a buffer of its own: Python aborts at exit if a waiting thread holds the lock of sys.stdin's."""
    try:
        return open(sys.stdin.fileno(), "rb", closefd=False)
    except io.UnsupportedOperation:  # It has been replaced by something in memory.
        return nullcontext(sys.stdin.buffer)


class _Tap:
    """Stands in for the filesystem of a stream that is already open, and keeps what is read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.taken: list[bytes] = []

    def open(self, *_: str) -> AbstractContextManager["_Tap"]:
        return nullcontext(self)

    def read(self, size: int) -> bytes:
        self.taken.append(self._file.read(size))
        return self.taken[-1]


def _chunks(source: Source, check: Callable[[Source], None] | None = None) -> Iterator[bytes]:
    with open_stored(source) as file:
        if check is not None:
            check(replace(source, filesystem=(tap := _Tap(file))))
            yield from tap.taken
        while chunk := file.read(1 << 20):
            yield chunk
