"""Copying the chosen rows of the inputs, whole, into fragments."""

import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rwkv_jax.data.formats import columnar, json_values
from rwkv_jax.data.ranges import Span, files_in
from rwkv_jax.data.rows import read_records
from rwkv_jax.data.sources import Source
from rwkv_jax.data.tables import Columns, as_table
from rwkv_jax.errors import DataError
from rwkv_jax.jobs.filtering.choice import Choice
from rwkv_jax.jobs.filtering.scored import Scored
from rwkv_jax.jobs.outputs import Block, CsvFile, ParquetFile, table_block
from rwkv_jax.jobs.table_job import TableJob

SAVE_EVERY_SECONDS = 10.0
_FRAGMENT_BYTES, _BATCH_BYTES, _BATCH_ROWS = 16 << 20, 4 << 20, 2**13


@dataclasses.dataclass
class Copier:
    job: TableJob
    scored: Scored
    choice: Choice
    rows_read: int = 0

    def copy(self, gap: Span, show: Callable[[int], None] = lambda rows: None) -> None:
        """`show` is told the number of rows read so far."""
        start, held, size, due = gap[0], list[Block](), 0, time.monotonic() + SAVE_EVERY_SECONDS
        for file in files_in(gap):
            self.scored.check(self.job.fragments.inputs, file)
            source, row = self.job.fragments.inputs.sources[file], gap[0][1] if file == gap[0][0] else 0
            for batch in self._batches(source, row):
                batch = batch[: gap[1][1] - row] if file == gap[1][0] else batch
                held.append(self._block(source, batch, self.choice.mask(file, row, len(batch))))
                row, size = row + len(batch), size + len(held[-1].data)
                self.rows_read += len(batch)
                show(self.rows_read)
                if (file, row) == gap[1]:
                    break
                if size >= _FRAGMENT_BYTES or time.monotonic() >= due:
                    self._add((start, (file, row)), held)
                    start, held, size, due = (file, row), [], 0, time.monotonic() + SAVE_EVERY_SECONDS
            else:
                self._check_count(source, file, row)
        self._add((start, gap[1]), held)

    def _add(self, span: Span, blocks: list[Block]) -> None:
        self.job.add(span, blocks, totals={"rows": sum(block.rows for block in blocks)})

    def _check_count(self, source: Source, file: int, rows: int) -> None:
        scored = sum(self.choice.runs.get(file, (0, 0))[:2])
        if rows < scored or (rows > scored and "shard" not in self.scored.record):
            self.job.fragments.inputs.check([file])
            raise DataError(f"{source.name} has {rows:,} rows, and {self.scored} has scores for {scored:,}.")

    def _batches(self, source: Source, first: int) -> Iterator[Any]:
        """Arrow's batches, lists of unparsed lines of JSON, or lists of records."""
        fields = dataclasses.replace(self.scored.fields, keep_all=True)
        if source.format in columnar.FORMATS:
            with closing(columnar.read_batches(source, fields, first)) as batches:
                yield from (batch for batch, _ in batches)
            return
        if json_values.is_lines(source):
            for lines in json_values.read_lines(source):
                yield from filter(None, [lines[first:]])
                first = max(first - len(lines), 0)
            return
        batch, size = list[Any](), 0
        for record, *_ in read_records(source, fields, first):
            batch.append(record or {})
            size += sum(len(value) for value in batch[-1].values() if isinstance(value, str))
            if size >= _BATCH_BYTES or len(batch) == _BATCH_ROWS:
                yield batch
                batch, size = [], 0
        yield from filter(None, [batch])

    def _block(self, source: Source, batch: Any, mask: np.ndarray) -> Block:
        if isinstance(batch, pa.RecordBatch):
            return self._from_table(source, pa.table(batch.filter(mask)))
        output, kept = self.job.output, list(itertools.compress(batch, mask.tolist()))
        if isinstance(batch[0], bytes):
            if not (source.partitions or isinstance(output, ParquetFile | CsvFile)):
                return Block(b"\n".join([*kept, b""]), len(kept))
            kept = [self._parsed(source, line) for line in kept]
        if source.format in ("csv", "tsv"):
            # From one spreadsheet's file to another, cells stay as they are.
            return output.encode(kept, dict.fromkeys(batch[0]), guarded=False)
        try:
            return output.encode(kept, self._columns_if_empty(source, batch))
        except (UnicodeEncodeError, RecursionError) as error:
            raise DataError(
                f"A row of {source.name} has a field that is not valid Unicode, or is nested too deep. "
                "Write JSON Lines, which keeps each line as it is."
            ) from error

    def _parsed(self, source: Source, line: bytes) -> dict[str, Any]:
        value = json.loads(line.decode().rstrip())
        record = value if isinstance(value, dict) else {self.scored.fields.text: value}
        return record | source.partitions | record

    def _columns_if_empty(self, source: Source, batch: list[Any]) -> Columns:
        """Readers take a folder's columns from its first file, so one that keeps no row needs them too."""
        for row in batch if self.choice.cutoff is None else ():
            with suppress(ValueError, RecursionError):  # A bad row.
                table = as_table([self._parsed(source, row) if isinstance(row, bytes) else row], {})
                return dict(zip(table.column_names, table.schema.types, strict=True))
        return {}

    def _from_table(self, source: Source, table: pa.Table) -> Block:
        for name, value in source.partitions.items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
        if isinstance(self.job.output, ParquetFile):
            return table_block(columnar.without_unused_categories(table))
        names, errors = table.column_names, list[str | None]([None] * len(table))
        texts = self.scored.fields.text_columns(names)
        columns = [columnar.to_python(table[n].combine_chunks(), errors, is_text=n in texts) for n in names]
        if error := next(filter(None, errors), None):
            raise DataError(f"A row of {source.name} cannot be written as text ({error}). Write Parquet.")
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        return self.job.output.encode(rows, dict.fromkeys(names))
