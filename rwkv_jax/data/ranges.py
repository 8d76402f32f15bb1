"""Cutting a corpus into ranges by the sizes of its files alone, and reading some of them.

Stored parts are numbered by this cut, so it is part of their format.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from rwkv_jax.data.rows import Fields, Row, count_rows, read_rows
from rwkv_jax.data.sources import Source
from rwkv_jax.errors import DataError

T = TypeVar("T")


class FileSlice(NamedTuple):
    """Run `number` of the `of` equal runs into which a file's rows divide."""

    file: int
    number: int = 0
    of: int = 1


# Either one piece of a large file, or small files that follow each other.
Range = list[FileSlice]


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


class Selection:
    """Pieces of a corpus, in order; by default all of it. `counts` has the rows of each one read."""

    def __init__(
        self, sources: Sequence[Source], fields: Fields, ranges: Iterable[Range] | None = None
    ) -> None:
        self._sources, self._fields = sources, fields
        self._pieces = list(
            map(FileSlice, range(len(sources))) if ranges is None else itertools.chain(*ranges)
        )
        self.counts: list[int] = []

    def rows(self, first_file: int = 0) -> Iterator[tuple[int, Row, float]]:
        """Each row, with its file's position and the share of the selection that is read."""
        total, before = max(sum(map(self._size, self._pieces)), 1), 0.0
        for file, group in itertools.groupby(self._pieces, lambda piece: piece.file):
            pieces = list(group)
            for place, row, done in self._read(pieces) if file >= first_file else ():
                yield file, row, (before + (place + done) * self._size(pieces[0])) / total
            before += sum(map(self._size, pieces))

    def _read(self, pieces: list[FileSlice]) -> Iterator[tuple[int, Row, float]]:
        """One pass over a file, for all of its pieces."""
        source, of = self._sources[pieces[0].file], pieces[0].of
        if of == 1:
            count = 0
            for row in read_rows(source, self._fields):
                count += 1
                yield 0, row, row.done
            self.counts.append(count)
            return
        total = count_rows(source, self._fields)
        spans = [share_of(range(total), piece.number, of) for piece in pieces]
        first = next((span[0] for span in spans if span), 0)
        with closing(read_rows(source, self._fields, first)) as rows:
            for place, span in enumerate(spans):
                for number in span:
                    if (found := next((row for row in rows if row.row == number), None)) is None:
                        raise DataError(f"{source.name} changed while it was being read.")
                    yield place, found, (number + 1 - span[0]) / len(span)
                self.counts.append(len(span))

    def _size(self, piece: FileSlice) -> float:
        return (self._sources[piece.file].size or 0) / piece.of
