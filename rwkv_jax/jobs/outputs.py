"""The forms that a job's rows take on disk: how a fragment holds them, and the finished files."""

import base64
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

from rwkv_jax.data.shared_folder import Missing, SharedFolder
from rwkv_jax.data.strays import BESIDE, COMPLETE, MANIFEST, METADATA_KEY
from rwkv_jax.data.tables import (
    Columns,
    as_table,
    column_names,
    common_schema,
    conform,
    from_streams,
    to_stream,
)
from rwkv_jax.data.urls import without_secrets
from rwkv_jax.data.writers import Rows, csv_cell, json_lines
from rwkv_jax.errors import UsageError
from rwkv_jax.jobs.journal import Record, parse_record
from rwkv_jax.jobs.record import LISTED_INPUTS

SCORES, VERSION = "rwkv-jax scores", 1
PART = re.compile(r"part-\d{5,}\.parquet")
_ROWS_PER_PART, _GROUP_BYTES = 2**20, 32 << 20


class Block(NamedTuple):
    """Rows in an output's own encoding. Blocks are joined by joining their `data`."""

    data: bytes
    rows: int
    schema: str | None = None  # Arrow's, in base64


class Content(NamedTuple):
    """All of a job's rows. `data` gives those of the fragments from the one with that number on."""

    counts: list[int]
    schemas: list[str]
    data: Callable[[int], Iterable[Any]]


def choose_output(out: Any) -> "Output":
    spelling = os.fspath(out) if isinstance(out, os.PathLike) else out
    if not isinstance(spelling, str) or not spelling:
        raise UsageError(f"The output is {spelling!r:.200}; it must be a local file, or a folder.")
    if "://" in spelling:
        shown = without_secrets(spelling)
        inside = PurePosixPath(shown.partition("://")[2].partition("/")[2])
        if not shown.endswith("/") and inside.suffix[1:].isalpha():
            raise UsageError(
                f"The output is {shown!r:.200}; it must be a local file, or a folder. End a URL in /."
            )
        return PartsFolder(SharedFolder(spelling), "")
    path = Path(os.path.expanduser(spelling)).resolve()  # noqa: PTH111 (pathlib raises for "~notes.csv")
    suffix = Path(spelling).suffix.lower()
    is_folder = path.is_dir() or spelling.endswith(("/", os.sep)) or not suffix[1:].isalpha()
    taken = path if path.exists() else Path(spelling)  # /dev/stdout may resolve to nothing.
    if taken.exists() and not (taken.is_dir() if is_folder else taken.is_file()):
        raise UsageError(
            f"The output {spelling} exists, and is neither a folder nor a regular file that ends in "
            f"{', '.join(_FILES)}. Name one of those."
        )
    if is_folder:
        return PartsFolder(SharedFolder(path), "")
    for ending, kind in _FILES.items():
        if spelling.lower().endswith(ending):
            return kind(SharedFolder(path.parent), path.name, ending)
    raise UsageError(
        f"Cannot write {suffix} files. End the output in {', '.join(_FILES)}, "
        "or in / for a folder of Parquet parts."
    )


class Output(ABC):
    """The file `name` in the folder `root`, or with no name that whole folder."""

    def __init__(self, root: SharedFolder, name: str, ending: str = "") -> None:
        self.root, self.name, self._ending = root, name, ending

    def __str__(self) -> str:
        return f"{self.root}/{self.name}" if self.name else str(self.root)

    @property
    def home(self) -> str:
        """The folder of its journal. Readers of Parquet folders skip names that begin with `_`."""
        return f"{self.name}.partial" if self.name else "_partial"

    def owns(self, name: str | None) -> bool:
        return name == self.name

    def files(self) -> list[str]:
        """The files that a new result would replace."""
        return [self.name] if self.root.exists(self.name) else []

    def data_files(self) -> list[str]:
        return [self.name]

    def has_record(self, format: str) -> bool:
        """Whether a job of this kind has written here."""
        return self.record(format) is not None

    def encode(self, rows: Rows, known: Columns, *, guarded: bool = True) -> Block:
        """`known` are the first columns. In CSV, `guarded` keeps text from being a formula."""
        return table_block(as_table(rows, known))

    @abstractmethod
    def draft(self, stage: str, content: Content, record: Record) -> list[str]:
        """Write the output inside the folder `stage`. Returns its files, in the order to publish them."""

    @abstractmethod
    def record(self, format: str) -> Record | None:
        """The record of a finished output that is as it was written."""


class ParquetFile(Output):
    def draft(self, stage: str, content: Content, record: Record) -> list[str]:
        schema = _schema(content)
        record = record | {"inputs": record["inputs"][:LISTED_INPUTS], "columns": schema.names}
        schema = schema.with_metadata((schema.metadata or {}) | {METADATA_KEY.encode(): json.dumps(record)})
        done, first, parts = self.root.names(stage), 0, self._parts(sum(content.counts))
        for name, rows in parts.items():
            # One that an earlier attempt drafted is kept, since a large output takes long.
            drafted = self._footer(f"{stage}/{name}") if name in done else None
            if drafted is None or drafted.metadata[METADATA_KEY.encode()].decode() != json.dumps(record):
                with (
                    self.root.writing(f"{stage}/{name}") as file,
                    pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
                ):
                    for group in _row_groups(content, schema, first, rows):
                        writer.write_table(group)
            first += rows
        return list(parts)

    def record(self, format: str) -> Record | None:
        footers = list(map(self._footer, self.data_files()))
        if not footers or None in footers:
            return None
        texts = {(footer.metadata or {}).get(METADATA_KEY.encode(), b"") for footer in footers}
        record = parse_record(texts.pop(), self, format, VERSION) if len(texts) == 1 else None
        columns = [footer.schema.to_arrow_schema().names for footer in footers]
        if not record or any(names != record.get("columns", names) for names in columns):
            return None
        return record if record["totals"]["rows"] == sum(footer.num_rows for footer in footers) else None

    def _parts(self, rows: int) -> dict[str, int]:
        return {self.name: rows}

    def _footer(self, name: str) -> Any:
        return read_footer(self.root, name)


class PartsFolder(ParquetFile):
    """`_SUCCESS` is the first file to go and the last to come."""

    def owns(self, name: str | None) -> bool:
        return name in (COMPLETE, MANIFEST) or bool(PART.fullmatch(name or ""))

    def files(self) -> list[str]:
        return sorted(filter(self.owns, self.root.names()))

    def has_record(self, format: str) -> bool:
        return self.root.exists(MANIFEST) or super().has_record(format)

    def data_files(self) -> list[str]:
        return sorted(filter(PART.fullmatch, self.root.names()))

    def draft(self, stage: str, content: Content, record: Record) -> list[str]:
        parts = super().draft(stage, content, record)
        self.root.write(f"{stage}/{MANIFEST}", _as_file(record))
        self.root.write(f"{stage}/{COMPLETE}")
        return [*parts, MANIFEST, COMPLETE]

    def record(self, format: str) -> Record | None:
        if (record := super().record(format)) is None:
            return None
        # It lists every input, where the parts list only the first.
        manifest = parse_record(self.root.read(MANIFEST) or b"", self, format, VERSION) or {}
        return record | manifest if manifest.get("inputs_digest") == record["inputs_digest"] else record

    def _parts(self, rows: int) -> dict[str, int]:
        starts = range(0, max(rows, 1), _ROWS_PER_PART)
        return {
            part_name(n, len(starts)): min(rows - start, _ROWS_PER_PART) for n, start in enumerate(starts)
        }


class JsonLinesFile(Output):
    """Text has no place for the record, so that goes in a file beside it."""

    def owns(self, name: str | None) -> bool:
        return name in (self.name, self.name + BESIDE)

    def files(self) -> list[str]:
        # A record is of no use without its output, but another file of that name is someone's.
        beside = self.root.read(self.name + BESIDE)
        is_foreign = beside is not None and b'"format": "rwkv-jax ' not in beside
        return super().files() + [self.name + BESIDE] * is_foreign

    def encode(self, rows: Rows, known: Columns, *, guarded: bool = True) -> Block:
        return Block(json_lines(rows).encode(), len(rows))

    def draft(self, stage: str, content: Content, record: Record) -> list[str]:
        codec = {".jsonl.gz": "gz", ".jsonl.zst": "zst"}.get(self._ending)
        with (
            self.root.writing(f"{stage}/{self.name}") as file,
            xopen(file, "wb", threads=0, format=codec) as text,
        ):
            text.writelines(self._text(content))
        self.root.write(f"{stage}/{self.name}{BESIDE}", _as_file(record | self._seal(f"{stage}/{self.name}")))
        return [self.name, self.name + BESIDE]

    def record(self, format: str) -> Record | None:
        record = parse_record(self.root.read(self.name + BESIDE) or b"", f"{self}{BESIDE}", format, VERSION)
        if not record or not self.root.exists(self.name):
            return None
        return record if all(record.get(k, v) == v for k, v in self._seal(self.name).items()) else None

    def _text(self, content: Content) -> Iterable[Any]:
        return content.data(0)

    def _seal(self, name: str) -> Record:
        return dict(zip(("size", "digest"), self.root.measure(name), strict=True))


class CsvFile(JsonLinesFile):
    """Its header is known only at the end, so until then its cells wait in Arrow tables."""

    def encode(self, rows: Rows, known: Columns, *, guarded: bool = True) -> Block:
        cells = {
            name: pa.array([csv_cell(row.get(name), guarded=guarded) for row in rows], pa.large_string())
            for name in column_names(rows, known)
        }
        return table_block(pa.table(cells))

    def _text(self, content: Content) -> Iterator[bytes]:
        schema = _schema(content)
        yield (",".join(map(csv_cell, schema.names)) + "\r\n").encode()
        for table in _tables(content):
            columns = (column.fill_null("").to_pylist() for column in conform(table, schema).columns)
            yield "".join((",".join(row) or '""') + "\r\n" for row in zip(*columns, strict=True)).encode()


_FILES: dict[str, type[Output]] = {".parquet": ParquetFile, ".csv": CsvFile}
_FILES |= dict.fromkeys((".jsonl", ".jsonl.gz", ".jsonl.zst"), JsonLinesFile)


def table_block(table: pa.Table) -> Block:
    return Block(to_stream(table), len(table), base64.b64encode(table.schema.serialize()).decode())


def part_name(number: int, count: int) -> str:
    """Wide enough that names sort as numbers do."""
    return f"part-{number:0{max(5, len(str(count - 1)))}}.parquet"


def read_footer(folder: SharedFolder, name: str) -> pq.FileMetaData | None:
    """None if the file is absent, or is not whole."""
    try:
        with folder.open(name) as file:
            try:
                return pq.read_metadata(file)
            except (pa.ArrowException, OSError):
                return None
    except Missing:
        return None


def _as_file(record: Record) -> bytes:
    return json.dumps(record, indent=1).encode() + b"\n"


def _tables(content: Content, first: int = 0) -> Iterator[pa.Table]:
    return (table for data in content.data(first) for table in from_streams(data))


def _schema(content: Content) -> pa.Schema:
    schemas: Sequence[pa.Schema] = [
        pa.ipc.read_schema(pa.py_buffer(base64.b64decode(s))) for s in content.schemas
    ]
    return common_schema(schemas, lambda: _tables(content))


def _row_groups(content: Content, schema: pa.Schema, first: int, rows: int) -> Iterator[pa.Table]:
    """That many rows from `first` on, in tables of a good size."""
    fragment, size, held = 0, 0, []
    while rows and first >= content.counts[fragment]:
        fragment, first = fragment + 1, first - content.counts[fragment]
    for table in _tables(content, fragment) if rows else ():
        table, first = table.slice(min(first, len(table)), rows), max(first - len(table), 0)
        held.append(conform(table, schema))
        size, rows = size + table.nbytes, rows - len(table)
        if size >= _GROUP_BYTES or not rows:
            yield pa.concat_tables(held)
            size, held = 0, []
        if not rows:
            return
