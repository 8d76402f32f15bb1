"""Rows as they leave the scorer, gathered into one part for each range."""

import dataclasses
import itertools
import json
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rwkv_jax.data.formats.parquet import shared_types
from rwkv_jax.data.parquet_parts import common_type, write_parquet
from rwkv_jax.data.rows import Fields, read_rows
from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.data.sources import Source
from rwkv_jax.data.writers import UNFIT, Columns, Rows, arrow_stream
from rwkv_jax.jobs.scoring.outputs import METADATA_KEY
from rwkv_jax.jobs.scoring.record import Record
from rwkv_jax.jobs.scoring.summary import Totals

_SAMPLED_FILES, _SAMPLED_ROWS = 16, 1000


class Wanted(NamedTuple):
    """A part to be written. `sources` has an entry for each of its range's pieces."""

    name: str
    sources: list[Source]
    record: Record


class PartWriter:
    """`counts` is the reader's list of the rows in each piece, which grows as pieces are read."""

    def __init__(
        self,
        folder: SharedFolder,
        wanted: Sequence[Wanted],
        counts: list[int],
        columns: Columns,
        fields: Fields,
        sources: Sequence[Source],
        scratch: Path,
    ) -> None:
        self._folder, self._wanted, self._counts = folder, deque(wanted), counts
        self._columns, self._fields = columns, fields
        self._rows, self._draft = scratch / "rows", scratch / "draft"
        self._types = self._sampled_types(sources)
        self._pieces_written, self._totals = 0, Totals()
        self._stored: Columns | None = None

    def add(self, rows: Rows) -> None:
        """Take rows in order, and write each part that they complete."""
        while self._wanted:
            part = self._wanted[0]
            counts = self._counts[self._pieces_written : self._pieces_written + len(part.sources)]
            # If the reader has not reached this range's end, then no row is from beyond it.
            left = sum(counts) - self._totals.rows if len(counts) == len(part.sources) else len(rows) + 1
            self._append(part, rows[:left])
            if left > len(rows):
                return
            self._write(self._wanted.popleft())
            rows = rows[left:]

    def _append(self, part: Wanted, rows: Rows) -> None:
        if not rows:
            return
        if self._stored is None:
            self._stored = self._stored_types(part.sources)
        with self._rows.open("ab") as file:
            file.write(arrow_stream(self._columns, rows, self._stored))
        column = dict(zip(self._columns, zip(*rows, strict=True), strict=True))
        sums = (sum(filter(None, column[name])) for name in ("n_tokens", "n_bytes", "logprob"))
        self._totals += Totals(len(rows), sum(error is not None for error in column["error"]), *sums)

    def _write(self, part: Wanted) -> None:
        record = part.record | {"totals": dataclasses.asdict(self._totals), "columns": list(self._columns)}
        metadata = {METADATA_KEY: json.dumps(record)}
        try:
            write_parquet(self._rows, {**self._columns, **self._types}, metadata, [self._draft], 0)
        except UNFIT:
            warnings.warn(
                f"The ids or kept fields in {part.name} are unlike the first rows', so they have other types "
                "than in the other parts.",
                stacklevel=1,
            )
            write_parquet(self._rows, self._columns, metadata, [self._draft], 0)
        self._folder.write(part.name, self._draft.read_bytes())
        self._rows.write_bytes(b"")
        self._pieces_written += len(part.sources)
        self._totals, self._stored = Totals(), None

    def _sampled_types(self, sources: Sequence[Source]) -> Columns:
        """Types for the copied columns. Every worker finds the same ones, so the parts read as one table."""
        copied = dict.fromkeys(("id", *self._fields.keep))
        with self._rows.open("wb") as file:
            for source in sources[:: -(-len(sources) // _SAMPLED_FILES)]:
                with closing(read_rows(source, self._fields)) as rows:
                    sample = [(row.id, *row.kept) for row in itertools.islice(rows, _SAMPLED_ROWS)]
                file.write(arrow_stream(copied, sample, self._stored_types([source])))
        types = {name: common_type(self._rows, name) for name in copied}
        self._rows.write_bytes(b"")
        return types

    def _stored_types(self, sources: Sequence[Source]) -> Columns:
        return dict(zip(("id", *self._fields.keep), shared_types(sources, self._fields), strict=True))
