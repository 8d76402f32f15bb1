"""Unfinished scoring jobs of version 1, turned into fragments."""

import csv
import io
import itertools
import json
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data.ranges import RowFollower, Span
from rwkv_jax.data.strays import COMPLETE
from rwkv_jax.data.tables import from_streams
from rwkv_jax.data.urls import without_secrets
from rwkv_jax.jobs import ranges_v1
from rwkv_jax.jobs.journal import Record
from rwkv_jax.jobs.outputs import Block, CsvFile, ParquetFile, table_block
from rwkv_jax.jobs.record import describe, named_as, unchanged
from rwkv_jax.jobs.scoring.summary import totals_of
from rwkv_jax.jobs.table_job import TableJob

_CHECKED = "file", "error", "row", "n_tokens", "n_bytes", "logprob", "perplexity"
_BATCH = 4096


def earlier_record(job: TableJob) -> Record | None:
    """The record of a job of version 1 in this output: one that had saved work, or one in ranges."""
    record = job.journal.read() or {}
    if "stage" in record:
        return None
    if record and "progress" in job.journal.names():
        return record
    return None if job.output.name else ranges_v1.read_plan(job.output.root)


def migrate(job: TableJob, earlier: Record) -> None:
    """Its files stay until the fragments are written, so this may be cut short, or done by many at once."""
    inputs, root = job.fragments.inputs, job.output.root
    digests = None if "ranges" in earlier else inputs.digests()
    unchanged(earlier, job.plan | describe(inputs.sources, digests), job.output)
    inputs.sources = named_as(inputs.sources, earlier)
    job.plan |= describe(inputs.sources, digests)
    if "ranges" in earlier:
        _adopt_parts(job, earlier)
        root.remove(COMPLETE)  # That version could write it for a result that was not whole.
        return job.begin(job.output.files())
    if saved := job.journal.load("progress"):
        if not _adopt_rows(job, saved[0]):
            warnings.warn(f"The rows in {job.journal} are damaged. Doing them again.", stacklevel=1)
            job.fragments.discard(job.span)
        job.journal.save(
            f"{job.fragments.stage}/progress", {"inputs": dict(enumerate(inputs.digests()))}, saved[1]
        )
    allowed = (root.read(f"{job.output.home}/replaceable") or b"").split()
    job.begin([name for name in job.output.files() if root.measure(name)[1].encode() in allowed])


def _adopt_parts(job: TableJob, plan: Record) -> None:
    for name, slices, record in ranges_v1.read_parts(job.output.root, plan):
        with job.output.root.open(name) as file:
            table = _without_secrets(pq.read_table(file).replace_schema_metadata())
        span: Span = (slices[0].file, 0), (slices[-1].file + 1, 0)
        if len(table) and slices[0].of > 1:
            span = (slices[0].file, table["row"][0].as_py()), (slices[0].file, table["row"][-1].as_py() + 1)
        if len(table):
            notes = {"totals": record["totals"], "mode": record["mode"]}
            job.fragments.add(
                span, [table_block(table)], notes, [(e["digest"], []) for e in record["inputs"]]
            )


def _adopt_rows(job: TableJob, progress: Record) -> bool:
    """Whether they were sound. They have no checksum, so they are checked against their own totals."""
    start, sums = job.span[0], dict.fromkeys(progress["totals"], 0.0)
    follower = RowFollower([source.name for source in job.fragments.inputs.sources])
    try:
        for block, rows in _blocks(job, progress["size"]):
            file, last = [follower.position(row["file"], row["row"]) for row in rows][-1]
            if any(row["perplexity"] == 0 for row in rows):
                return False
            span, totals = (start, (file, last + 1)), totals_of(rows)
            job.fragments.add(span, [block], {"totals": totals})
            start, sums = span[1], {name: sums[name] + totals[name] for name in sums}
    except (ValueError, KeyError, TypeError, OSError, csv.Error, pa.ArrowException):
        return False
    return all(math.isclose(sums[name], progress["totals"][name]) for name in sums)


def _blocks(job: TableJob, size: int) -> Iterator[tuple[Block, list[dict[str, Any]]]]:
    """The first `size` bytes of the file `rows`, as blocks, each with its rows' own numbers."""
    with pa.memory_map(os.fsencode(job.journal.path("rows"))) as mapped:
        data = mapped.read_buffer(size)
        if isinstance(job.output, ParquetFile):
            for table in map(_without_secrets, from_streams(data)):
                table.validate(full=True)
                yield table_block(table), table.select(_CHECKED).to_pylist()
            return
        lines = io.TextIOWrapper(pa.BufferReader(data), "utf-8", newline="")
        is_csv = isinstance(job.output, CsvFile)
        csv.field_size_limit(max(csv.field_size_limit(), min(size, 2**31 - 1)))
        parsed = csv.DictReader(lines, strict=True) if is_csv else map(json.loads, lines)
        while rows := [
            row | {"file": without_secrets(row["file"])} for row in itertools.islice(parsed, _BATCH)
        ]:
            block = job.output.encode(rows, {}, guarded=False)
            if is_csv:
                numbers = ({name: json.loads(row[name] or "null") for name in _CHECKED[2:]} for row in rows)
                rows = [
                    row | own | {"error": row["error"] or None}
                    for row, own in zip(rows, numbers, strict=True)
                ]
            yield block, rows


def _without_secrets(table: pa.Table) -> pa.Table:
    return table.set_column(0, "file", pa.array(map(without_secrets, table["file"].to_pylist()), pa.string()))
