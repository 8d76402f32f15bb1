"""The work of an unfinished job: files that each hold the output for one span of the input's rows.

Workers only ever add fragments, in a folder that is named after their job. So any number of them, of any
kind, can share a job or take it over, and what is left to do is the spans that no fragment covers.
"""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import xxhash

from rwkv_jax.data.ranges import Position, Span, files_in
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.inputs import Inputs, Version
from rwkv_jax.jobs.journal import Journal, Record
from rwkv_jax.jobs.outputs import Block, Content
from rwkv_jax.jobs.record import refusal

_NAME = re.compile(r"rows-(\d+)\.(\d+)-(\d+)\.(\d+)-([0-9a-f]{32})")
_READERS = 8


class Damaged(JobError):
    """A fragment was damaged or gone when it was needed. Its rows are to be done again."""


class Stale(JobError):
    """A fragment was made from an input that has changed since."""


class Fragment(NamedTuple):
    """Its file is a line of JSON, the header, and then the rows. Its name has its span and its checksum."""

    start: Position
    end: Position
    name: str


class Fragments:
    """Those in one `stage` of a journal."""

    def __init__(self, journal: Journal, stage: str, inputs: Inputs) -> None:
        self.journal, self.stage, self.inputs = journal, stage, inputs
        self._folder = f"{journal.home}/{stage}"
        self._headers: dict[str, Record] = {}

    def listed(self) -> list[Fragment]:
        names = filter(None, map(_NAME.fullmatch, self.journal.names(self.stage)))
        return sorted(Fragment((int(n[1]), int(n[2])), (int(n[3]), int(n[4])), n[0]) for n in names)

    def chosen(self, span: Span) -> list[Fragment]:
        """Those that reach into `span`, in order. Where two workers did the same rows, one's are taken."""
        reach: dict[Position, Any] = {}  # How far a chain of them leads from there, and its first.
        for fragment in reversed(self.listed()):
            farthest = reach.get(fragment.end, (fragment.end,))[0]
            reach[fragment.start] = max(reach.get(fragment.start, ()), (farthest, fragment))
        chosen: list[Fragment] = []
        for start in sorted(reach):
            if not chosen or start >= chosen[-1].end:
                chosen.append(reach[start][1])
        return [f for f in chosen if (f.start < span[1] and span[0] < f.end) or (f.start, f.end) == span]

    def gaps(self, span: Span) -> list[Span]:
        chosen = self.chosen(span)
        starts, ends = [span[0], *(f.end for f in chosen)], [*(f.start for f in chosen), span[1]]
        return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]

    def headers(self, span: Span, *, by_stamp: bool = False) -> list[Record]:
        """Those of the fragments that begin in `span`. Damaged ones are removed, and stale ones refused."""
        chosen = self.chosen(span)
        with ThreadPoolExecutor(_READERS) as pool:
            unread = [fragment for fragment in chosen if fragment.name not in self._headers]
            if not all(list(pool.map(lambda fragment: self._read(fragment) is not None, unread))):
                return self.headers(span, by_stamp=by_stamp)
        for fragment in chosen:
            self._check_inputs(fragment, files_in(span), by_stamp)
        return [self._headers[fragment.name] for fragment in chosen if fragment.start >= span[0]]

    def check_neighbours(self, span: Span) -> None:
        """A file must not change between one worker and the next, though they share no fragment."""
        if files := files_in(span):
            others = self.chosen(((files[0], 0), (files[-1] + 1, 0)))
            for fragment in others[:1] + others[-1:]:
                if fragment.name in self._headers or self._read(fragment) is not None:
                    self._check_inputs(fragment, files, by_stamp=False)

    def add(
        self, span: Span, blocks: Sequence[Block], notes: Record, versions: Sequence[Version] | None = None
    ) -> None:
        """`notes` go in the header. The inputs' `versions` are by default those that this worker has read."""
        if versions is None:
            self.inputs.check(files_in(span))
            versions = [self.inputs.version(file) for file in files_in(span)]
        schemas = list(dict.fromkeys(block.schema for block in blocks if block.schema))
        header = {"notes": notes, "rows": sum(b.rows for b in blocks), "schemas": schemas, "inputs": versions}
        data, hasher = [json.dumps(header).encode() + b"\n", *(b.data for b in blocks)], xxhash.xxh3_128()
        for part in data:
            hasher.update(part)
        name = "rows-{}.{}-{}.{}-{}".format(*span[0], *span[1], hasher.hexdigest())
        self.journal.root.write(f"{self._folder}/{name}", *data)
        self._headers[name] = header

    def discard(self, span: Span) -> None:
        for fragment in self.listed():
            if fragment.start < span[1] and span[0] < fragment.end:
                self.journal.remove(f"{self.stage}/{fragment.name}")

    def content(self, chosen: Sequence[Fragment]) -> Content:
        def data(first: int) -> Iterator[memoryview]:
            for fragment in chosen[first:]:
                if (rows := self._read(fragment)) is None:
                    raise Damaged(f"{self.journal}/{self.stage}/{fragment.name} was damaged, or is gone.")
                yield rows

        headers = [self._headers[fragment.name] for fragment in chosen]
        schemas = dict.fromkeys(schema for header in headers for schema in header["schemas"])
        return Content([header["rows"] for header in headers], list(schemas), data)

    def _read(self, fragment: Fragment) -> memoryview | None:
        """Its rows. A damaged one is removed."""
        data = self.journal.root.read(f"{self._folder}/{fragment.name}")
        if data is None or not fragment.name.endswith(xxhash.xxh3_128_hexdigest(data)):
            if data is not None:
                warnings.warn(f"{fragment.name} in {self.journal} is damaged. Doing it again.", stacklevel=1)
            self.journal.remove(f"{self.stage}/{fragment.name}")
            return None
        end = data.index(b"\n") + 1
        self._headers[fragment.name] = json.loads(data[:end])
        return memoryview(data)[end:]

    def _check_inputs(self, fragment: Fragment, among: range, by_stamp: bool) -> None:
        for file, version in zip(files_in(fragment[:2]), self._headers[fragment.name]["inputs"], strict=True):
            if file in among and not self.inputs.is_still(file, version, by_stamp=by_stamp):
                raise Stale(
                    *refusal(self.journal, f"the content of the input {self.inputs.sources[file].name}").args
                )
