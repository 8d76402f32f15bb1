"""A job's inputs: noting how they were found, and making sure that they do not change under it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rwkv_jax.data.rows import Fields, Row, read_rows, spool_checked
from rwkv_jax.data.sources import Source, digest, stamp
from rwkv_jax.data.urls import without_secrets
from rwkv_jax.errors import DataError, UsageError
from rwkv_jax.jobs.journal import Journal, Record
from rwkv_jax.jobs.outputs import Output
from rwkv_jax.jobs.record import LISTED_INPUTS

# A file's digest, and its stamp from before the digest was taken.
Version = tuple[str, list[str]]


class Inputs:
    """Each file is read once for its digest. From then on, its stamp shows whether it has been written."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.reading: list[int] = []  # The file that `rows` is in.
        self._versions: dict[int, Version] = {}

    def version(self, file: int) -> Version:
        if file not in self._versions:
            source = self.sources[file]
            if (found := stamp(source))[:1] != [str(source.size)]:
                raise changed(source)
            self._versions[file] = digest(source), found
        return self._versions[file]

    def digests(self) -> list[str]:
        return [self.version(file)[0] for file in range(len(self.sources))]

    def rows(self, fields: Fields) -> Iterator[tuple[int, Row]]:
        """Every row, with its file's position. Each file is checked at its end."""
        for file, source in enumerate(self.sources):
            self.version(file)
            self.reading = [file]
            yield from ((file, row) for row in read_rows(source, fields))
            self.check([file])

    def is_still(self, file: int, version: Version, *, by_stamp: bool) -> bool:
        """Whether the file is the one that `version` was taken of. `by_stamp` may spare reading it."""
        may_trust = by_stamp and file not in self._versions and len(version[1]) > 1
        if may_trust and stamp(self.sources[file]) == list(version[1]):
            self._versions[file] = version
        return self.version(file)[0] == version[0]

    def check(self, files: Iterable[int] | None = None) -> None:
        """Raise if one of these files was written after its digest was taken. Call it before each save."""
        for file in list(self._versions) if files is None else files:
            if stamp(self.sources[file]) != list(self.version(file)[1]):
                raise changed(self.sources[file])


def path_list(inputs: Any) -> list[str]:
    names = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else list(inputs)
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise UsageError(f"Expected input files, folders, globs or URLs, and found {inputs!r:.80}.")
    return list(map(os.fspath, names))


def how_found(names: Sequence[str], format: str | None, lines: bool, output: Output) -> Record:
    """How to find the same files again. `from` leads from the output's folder to the working one."""
    try:
        folder = os.path.relpath(os.curdir, output.root.local) if output.root.local else None
    except ValueError:  # They are on two of Windows's drives.
        folder = None
    arguments = list(map(without_secrets, names[:LISTED_INPUTS]))
    return {"arguments": arguments, "format": format, "lines": bool(lines), "from": folder}


def spooled(sources: Sequence[Source], journal: Journal, fields: Fields) -> list[Source]:
    """The sources, with a copy in the held `journal` for each that can be read only once."""
    return [
        spool_checked(source, journal.path(f"draft-input-{index}"), fields) if source.size is None else source
        for index, source in enumerate(sources)
    ]


def changed(source: Source) -> DataError:
    return DataError(
        f"The input {source.name} changed while the job was running, so nothing read since was kept. "
        "Once it has stopped changing, run the same command again."
    )
