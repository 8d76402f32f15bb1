"""From the files, folders, globs and URLs that a user names to the list of a corpus's files."""

import collections
import glob
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rwkv_jax.data.sources import STANDARD_INPUT, Compression, Source, reading
from rwkv_jax.data.strays import MARKS, find_strays
from rwkv_jax.data.urls import without_secrets
from rwkv_jax.display.words import printable
from rwkv_jax.errors import DataError

FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "txt", "lines")
_SUFFIXES = {f".{name}": name for name in FORMATS if name != "lines"}
_SUFFIXES |= {".ndjson": "jsonl", ".feather": "arrow", ".arrows": "arrow"}
_COMPRESSIONS: dict[str, Compression] = {
    ".gz": "gz",
    ".zst": "zst",
    ".zstd": "zst",
    ".xz": "xz",
    ".bz2": "bz2",
}
_KNOWN = f"{', '.join(_SUFFIXES)} (then, if compressed, {', '.join(_COMPRESSIONS)})"
# These may look like regular files, but name something else on the next run.
_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
_MOST_NAMED = 20

# A file's name, size, location and filesystem, and whether it was found inside a folder.
_Found = tuple[str, int | None, str, Any, bool]


def find_sources(
    inputs: Sequence[str | os.PathLike],
    *,
    format: str | None = None,
    lines: bool = False,
    otherwise: str | None = None,
    skip: Callable[[Source], bool] | None = None,
) -> list[Source]:
    """Expand files, folders, globs, URLs and "-", in order. A warning names the members that are left out.

    `skip` drops a job's own files from among the members of folders and globs.
    `otherwise` is the format of an input whose name does not tell.
    """
    if format is not None and format not in FORMATS:
        raise DataError(f"There is no input format {format!r}; choose from {', '.join(FORMATS)}.")
    spellings = [os.fspath(item) for item in inputs]
    if spellings.count(STANDARD_INPUT) > 1:
        raise DataError("Standard input can be read only once, but '-' is given more often.")
    sources = []
    for spelling in spellings:
        with reading(shown := without_secrets(spelling), spelling):
            found = _members(spelling, skip or (lambda source: False))
        if not found:
            raise DataError(f"No input files match {shown}. In a folder, names must end in {_KNOWN}.")
        for source in found:
            chosen = format or source.format or otherwise or ("jsonl" if source.size is None else None)
            if chosen is None:
                raise DataError(
                    f"Cannot tell the format of {source.name}: expected {_KNOWN}. Rename it or give a format."
                )
            sources.append(replace(source, format="lines" if lines and chosen == "txt" else chosen))
    # URLs that differ only in their queries would have one name.
    locations: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for index, source in enumerate(sources):
        alike = locations[source.name]
        if (number := alike.setdefault(source.location, len(alike) + 1)) > 1:
            sources[index] = replace(source, name=f"{source.name} ({number})")
    return sources


def _members(spelling: str, skip: Callable[[Source], bool]) -> list[Source]:
    found = {_source(*entry[:4]): entry[4] for entry in (_remote if "://" in spelling else _local)(spelling)}
    if len(found) == 1 and not any(found.values()) and not _is_glob(spelling):
        return list(found)
    members = sorted((source for source in found if not skip(source)), key=lambda source: source.name)
    reasons = {}
    for source in filter(found.get, members):
        if _is_hidden(PurePosixPath(source.name).name):
            reasons[source] = "hidden"
        elif not source.format:
            reasons[source] = "unknown suffix"
    reasons |= find_strays(
        [source for source in members if source not in reasons], members, _is_glob(spelling)
    )
    named = [f"{s.name} ({reasons[s]})" for s in members if s in reasons and Path(s.name).name not in MARKS]
    if named:
        more = f", and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
        text = printable(", ".join(named[:_MOST_NAMED]))
        warnings.warn(f"Skipped {text}{more}. To read a file anyway, name it.", stacklevel=1)
    return [source for source in members if source not in reasons]


def _source(name: str, size: int | None, location: str, filesystem: Any) -> Source:
    """With the format and the compression that its name promises."""
    path = PurePosixPath((urlsplit(location).path if "://" in location else location).lower())
    compression = _COMPRESSIONS.get(path.suffix)
    format = _SUFFIXES.get(PurePosixPath(path.stem).suffix if compression else path.suffix, "")
    name = without_secrets(name).encode(errors="backslashreplace").decode()
    return Source(name, size, format, compression, location, filesystem)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _is_glob(spelling: str) -> bool:
    return glob.has_magic(without_secrets(spelling)) and not os.path.lexists(spelling)


def _local(spelling: str) -> Iterator[_Found]:
    if spelling == STANDARD_INPUT:
        yield spelling, None, spelling, None, False
        return
    if not spelling:
        raise DataError("An input's name is empty. Give a file, a folder, a glob, a URL or '-'.")
    if not os.path.lexists(spelling):
        spelling = os.path.expanduser(spelling)  # noqa: PTH111 (pathlib would respell the rest)
    for match in glob.glob(spelling, recursive=True) if _is_glob(spelling) else [spelling]:  # noqa: PTH207
        for name in _walk(match):
            path, is_inside = Path(name).absolute(), name != match
            source = _source(name, None, str(path), None)
            if is_inside and (_is_hidden(path.name) or not source.format):
                yield name, None, str(path), None, True
                continue
            with reading(source.name):
                status = path.stat()
            is_regular = stat.S_ISREG(status.st_mode) and not name.startswith(_DESCRIPTORS)
            yield name, status.st_size if is_regular else None, str(path), None, is_inside


def _walk(name: str, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The file itself, or all in a folder. Links are followed, except round a loop or into a hidden name."""
    path = Path(name)
    if not path.is_dir() or (ancestors and _is_hidden(path.name)):
        yield name
    elif (real := path.resolve()) not in ancestors:
        for entry in list(os.scandir(name)):  # Unlike pathlib, it keeps the folder's spelling.
            yield from _walk(entry.path, (*ancestors, real))


def _remote(url: str) -> Iterator[_Found]:
    filesystem, path = fsspec.url_to_fs(url)
    first, separator, chained = url.partition("::")
    path, first = path.rstrip("/"), first.rstrip("/")
    # Members are named by the URL's own spelling, up to the folder that holds them.
    folder, is_glob = path, _is_glob(path) and not filesystem.exists(path)
    if is_glob:
        folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        first = first.removesuffix(path[len(folder) :])
    if isinstance(filesystem, LocalFileSystem):
        members = list(_local(path))
    else:
        matches = filesystem.glob(path) if is_glob else [path]
        members = [found for match in matches for found in _walk_remote(filesystem, match)]
    for member, *rest in members:
        yield (first + member[len(folder) :] + separator + chained, *rest)  # type: ignore[misc]


def _walk_remote(filesystem: Any, path: str) -> Iterator[_Found]:
    details = filesystem.info(path)
    if details["type"] != "directory":
        yield path, details.get("size"), path, filesystem, False
        return
    for member, details in filesystem.find(path, detail=True).items():
        if hidden := re.search(r"/[._][^/]*(?=/)", member[len(path) :]):
            member, details = member[: len(path) + hidden.end()], {}
        yield member, details.get("size"), member, filesystem, True
