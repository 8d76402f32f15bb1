"""Finding a corpus's files, and reaching their stored bytes."""

import glob
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from rwkv_jax.errors import DataError, RWKVError

FORMATS = ("jsonl", "json", "parquet", "csv", "tsv", "txt", "lines")
_SUFFIXES = {f".{name}": name for name in FORMATS if name != "lines"} | {".ndjson": "jsonl"}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_KNOWN = f"{', '.join(_SUFFIXES)} (then, if compressed, {', '.join(_COMPRESSIONS)})"
_STANDARD_INPUT = "-"
# These may look like regular files, but name something else on the next run.
_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")


@dataclass(frozen=True)
class Source:
    """One input. `name` is only for people; `size` is None if it can be read just once."""

    name: str
    size: int | None
    format: str
    compression: str | None
    location: str
    filesystem: Any = field(default=None, compare=False, repr=False)  # fsspec's, or None if local

    @property
    def local_path(self) -> Path | None:
        """The absolute path of a regular local file."""
        return Path(self.location) if self.filesystem is None and self.size is not None else None


def find_sources(
    inputs: Sequence[str | os.PathLike],
    *,
    format: str | None = None,
    lines: bool = False,
    otherwise: str | None = None,
    skip: Callable[[Path], bool] = lambda path: False,
) -> list[Source]:
    """Expand files, folders, globs, URLs and "-", in order. `skip` drops local folder and glob members.

    `otherwise` is the format of an input whose name does not tell.
    """
    if format is not None and format not in FORMATS:
        raise DataError(f"There is no input format {format!r}; choose from {', '.join(FORMATS)}.")
    spellings = [os.fspath(item) for item in inputs]
    if spellings.count(_STANDARD_INPUT) > 1:
        raise DataError("Standard input can be read only once, but '-' is given more often.")
    sources = []
    for spelling in spellings:
        with reading(spelling):
            found = list(_remote(spelling, skip) if "://" in spelling else _local(spelling, skip))
        if not found:
            raise DataError(f"No input files match {spelling}. In a folder, names must end in {_KNOWN}.")
        for name, size, location, filesystem in found:
            by_suffix, compression = _suffixes(location)
            chosen = format or by_suffix or otherwise or ("jsonl" if size is None else None)
            if chosen is None:
                raise DataError(
                    f"Cannot tell the format of {name}: expected {_KNOWN}. Rename it or give a format."
                )
            chosen = "lines" if lines and chosen == "txt" else chosen
            printable = name.encode(errors="backslashreplace").decode()
            sources.append(Source(printable, size, chosen, compression, location, filesystem))
    return sources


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
    with reading(source.name):
        if source.filesystem is not None:
            opened = source.filesystem.open(source.location, "rb")
        elif source.location == _STANDARD_INPUT:
            opened = _open_standard_input()
        else:
            opened = Path(source.location).open("rb")  # noqa: SIM115
        with opened as file:
            yield file


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report failures as DataError. Each fsspec driver has exceptions of its own, so the net is wide."""
    try:
        yield
    except (RWKVError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise DataError(f"There is no file or folder {name}. Check the path.") from error
    except Exception as error:
        raise DataError(f"Cannot read {name}: {error}") from error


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


def _suffixes(location: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name promises."""
    path = PurePosixPath((urlsplit(location).path if "://" in location else location).lower())
    compression = _COMPRESSIONS.get(path.suffix)
    return _SUFFIXES.get(PurePosixPath(path.stem).suffix if compression else path.suffix), compression


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "_"))


_Found = tuple[str, int | None, str, Any]  # name, size, location, filesystem


def _local(spelling: str, skip: Callable[[Path], bool]) -> Iterator[_Found]:
    if spelling == _STANDARD_INPUT:
        yield spelling, None, spelling, None
        return
    if not spelling:
        raise DataError("An input's name is empty. Give a file, a folder, a glob, a URL or '-'.")
    if not os.path.lexists(spelling):
        spelling = os.path.expanduser(spelling)  # noqa: PTH111 (pathlib would respell the rest)
    is_glob = glob.has_magic(spelling) and not os.path.lexists(spelling)
    is_file = not is_glob and not Path(spelling).is_dir()
    matches = glob.glob(spelling, recursive=True) if is_glob else [spelling]  # noqa: PTH207
    for name in sorted({name for match in matches for name in _walk(match)}):
        path = Path(name).absolute()
        if is_file or not skip(path):
            with reading(name):
                status = path.stat()
            is_regular = stat.S_ISREG(status.st_mode) and not name.startswith(_DESCRIPTORS)
            yield name, status.st_size if is_regular else None, str(path), None


def _walk(name: str, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The file itself, or a folder's inputs. Links are followed, except round a loop."""
    path = Path(name)
    if not path.is_dir():
        if not ancestors or _suffixes(name)[0]:
            yield name
    elif (real := path.resolve()) not in ancestors:
        for entry in list(os.scandir(name)):  # Unlike pathlib, it keeps the folder's spelling.
            if _is_visible(entry.name):
                yield from _walk(entry.path, (*ancestors, real))


def _remote(url: str, skip: Callable[[Path], bool]) -> Iterator[_Found]:
    filesystem, path = fsspec.url_to_fs(url)
    first, separator, chained = url.partition("::")
    path, first = path.rstrip("/"), first.rstrip("/")
    # Members are named by the URL's own spelling, up to the folder that holds them.
    folder, members = path, list(_local(path, skip) if isinstance(filesystem, LocalFileSystem) else ())
    is_glob = glob.has_magic(path) and not filesystem.exists(path)
    if is_glob:
        folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        first = first.removesuffix(path[len(folder) :])
    if not isinstance(filesystem, LocalFileSystem):
        for match in filesystem.glob(path) if is_glob else [path]:
            members.extend(_walk_remote(filesystem, match))
    for member, size, location, owner in sorted({found[0]: found for found in members}.values()):
        yield first + member[len(folder) :] + separator + chained, size, location, owner


def _walk_remote(filesystem: Any, path: str) -> Iterator[_Found]:
    details = filesystem.info(path)
    if details["type"] != "directory":
        yield path, details.get("size"), path, filesystem
        return
    for member, details in filesystem.find(path, detail=True).items():
        if _suffixes(member)[0] and all(map(_is_visible, member[len(path) :].split("/"))):
            yield member, details.get("size"), member, filesystem
