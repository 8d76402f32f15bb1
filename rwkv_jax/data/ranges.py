"""Cutting a corpus into ranges by the sizes of its files alone, and reading spans of its rows.

Format 1 of a job in ranges numbers its parts by this cut, so it must not change.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from rwkv_jax.data.rows import Fields, Row, count_rows, read_rows
from rwkv_jax.data.sources import Source
from rwkv_jax.data.urls import without_secrets
from rwkv_jax.errors import DataError

T = TypeVar("T")


class FileSlice(NamedTuple):
    """Run `number` of the `of` equal runs into which a file's rows divide."""

    file: int
    number: int = 0
    of: int = 1


# Either one piece of a large file, or small files that follow each other.
Range = list[FileSlice]
# An input's position in the job, and a row's in that input.
Position = tuple[int, int]
# The rows from one position up to another. (file + 1, 0) is the end of a file.
Span = tuple[Position, Position]


def cut(sources: Sequence[Source]) -> list[Range]:
    if streams := [source.name for source in sources if source.size is None]:
        raise DataError(f"{streams[0]} can be read only once, so it cannot be shared out. Save it as a file.")
    total = sum(source.size or 0 for source in sources)
    # Ranges grow in size as fast as in number: 1 GB makes a thousand of 1 MB, and 1 TB 31,000 of 32 MB.
    usual = min(math.isqrt(total * 1024), total // 16)
    usual, room = max(usual, 256), -1
    ranges: list[Range] = []
    for file, source in enumerate(sources):
        size = source.size or 0
        if size > usual and source.format != "txt":
            count, room = -(-size // usual), -1
            ranges += [[FileSlice(file, number, count)] for number in range(count)]
            continue
        if size > room:
            ranges.append([])
            room = usual
        ranges[-1].append(FileSlice(file))
        room -= size
    return ranges


def share_of(items: Sequence[T], index: int, count: int) -> Sequence[T]:
    """Neighbours stay together, so that each worker opens few files."""
    return items[-(-index * len(items) // count) : -(-(index + 1) * len(items) // count)]


def span_of(ranges: Sequence[Range], sources: Sequence[Source], fields: Fields) -> Span:
    """The rows from the first of these ranges to the last. It counts those of a file that it ends in."""
    count = functools.cache(lambda file: count_rows(sources[file], fields))

    def start(file: int, number: int, of: int) -> Position:
        if number == of:
            return file + 1, 0
        return file, number and -(-number * count(file) // of)

    if not ranges:
        return (0, 0), (0, 0)
    file, number, of = ranges[-1][-1]
    return start(*ranges[0][0]), start(file, number + 1, of)


class RowFollower:
    """Finds the positions of an output's rows, in order, from their `file` and `row`. Names may repeat."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._file, self._row = list(map(self._plain, names)), 0, -1

    def position(self, name: str, row: int, count: int = 1) -> Position:
        """That of the first of `count` rows that follow each other. ValueError if it can be no input's."""
        self._file = self._names.index(self._plain(name), self._file + (row <= self._row))
        self._row = row + count - 1
        return self._file, row

    @staticmethod
    def _plain(name: str) -> str:
        return without_secrets(name).replace("'", "")  # CSV may have put some in.


def files_in(span: Span) -> range:
    start, end = span
    return range(start[0], end[0] + bool(end[1])) if start < end else range(0)


def read_span(
    sources: Sequence[Source],
    fields: Fields,
    span: Span,
    opening: Callable[[int], object] = lambda file: None,
) -> Iterator[tuple[int, Row, float]]:
    """Each row, with its file's position and the share of the span that is read.

    `opening` is told of each file before it is read.
    """
    start, end = span
    total, before = max(sum(sources[file].size or 0 for file in files_in(span)), 1), 0
    for file in files_in(span):
        opening(file)
        first, size, passed = start[1] if file == start[0] else 0, sources[file].size or 0, 0.0
        with closing(read_rows(sources[file], fields, first)) as rows:
            for row in itertools.islice(rows, end[1] - first if file == end[0] else None):
                passed = row.done if first and row.row == first else passed
                done = (row.done - passed) / ((1 - passed) or 1)
                done = (row.row + 1 - first) / (end[1] - first) if file == end[0] else done
                yield file, row, (before + done * size) / total
        before += size
