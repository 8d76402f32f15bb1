"""The forms that finished scores take on disk. Each appears whole or not at all, with its record."""

import hashlib
import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rwkv_jax.data.parquet_parts import write_parquet
from rwkv_jax.data.writers import Columns, Rows, arrow_stream, csv_lines, json_lines
from rwkv_jax.errors import UsageError
from rwkv_jax.jobs.scoring.record import FORMAT, Record, parse_record

METADATA_KEY = "rwkv_jax"
_ROWS_PER_PART = 2**20
PART = re.compile(r"part-\d{5,}\.parquet")


def output_url(out: object) -> str | None:
    """`out` if it is a URL, which must be a folder's."""
    if not isinstance(out, str) or "://" not in out:
        return None
    if (
        not out.endswith("/")
        and PurePosixPath(out.partition("://")[2].partition("/")[2]).suffix[1:].isalpha()
    ):
        raise UsageError(f"The output is {out!r:.200}; it must be a local file, or a folder. End a URL in /.")
    return out


def choose_output(out: str | os.PathLike[str], columns: Columns) -> "Output":
    spelling = os.fspath(out) if isinstance(out, os.PathLike) else out
    if not isinstance(spelling, str) or not spelling:
        raise UsageError(f"The output is {spelling!r:.200}; it must be a local file, or a folder.")
    path = Path(os.path.expanduser(spelling)).resolve()  # noqa: PTH111 (pathlib raises for "~notes.csv")
    suffix = Path(spelling).suffix.lower()
    is_folder = path.is_dir() or spelling.endswith(("/", os.sep)) or not suffix[1:].isalpha()
    taken = path if path.exists() else Path(spelling)  # /dev/stdout may resolve to nothing.
    if taken.exists() and not (taken.is_dir() if is_folder else taken.is_file()):
        raise UsageError(
            f"The output {spelling} exists, and is neither a folder nor a regular file that ends in "
            f"{', '.join(_FILES)}. Name one of those, or no output to print the rows."
        )
    if is_folder:
        return PartsFolder(path, columns)
    if suffix not in _FILES:
        raise UsageError(
            f"Cannot write {suffix} files. End the output in {', '.join(_FILES)}, "
            "or in / for a folder of Parquet parts."
        )
    return _FILES[suffix](path, columns)


class Output(ABC):
    """Rows are first appended, as `encode` gives them, to a file in `workspace`."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path, self.columns = path, columns
        self.stored_types: Columns = {}  # The input's own, for columns that are copied from it.

    @property
    def workspace(self) -> Path:
        return self.path.with_name(self.path.name + ".partial")

    def files(self) -> list[Path]:
        """The files that finishing would replace."""
        return [self.path] if self.path.exists() else []

    def owns(self, path: Path) -> bool:
        return path == self.path

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, rows: Rows) -> bytes: ...

    @abstractmethod
    def draft(self, rows: Path, record: Record) -> dict[Path, Path]:
        """Make the output in `workspace`, from the appended rows. Gives each file's draft, in order."""

    @abstractmethod
    def record(self) -> Record | None:
        """The record of a finished output that is as it was written."""


class ParquetFile(Output):
    def encode(self, rows: Rows) -> bytes:
        return arrow_stream(self.columns, rows, self.stored_types)

    def draft(self, rows: Path, record: Record) -> dict[Path, Path]:
        targets = self._targets(record["totals"]["rows"])
        drafts = [self.workspace / f"draft-{index}" for index in range(len(targets))]
        metadata = {METADATA_KEY: json.dumps(record | {"columns": list(self.columns)})}
        write_parquet(rows, self.columns, metadata, drafts, _ROWS_PER_PART)
        return dict(zip(targets, drafts, strict=True))

    def record(self) -> Record | None:
        try:
            footers = list(map(_footer, self.files()))
            columns = [footer.schema.to_arrow_schema().names for footer in footers]
        except (pa.ArrowException, OSError):
            return None
        texts = {(footer.metadata or {}).get(METADATA_KEY.encode(), b"") for footer in footers}
        record = parse_record(texts.pop(), self.path) if len(texts) == 1 else None
        if not record or any(names != record.get("columns", names) for names in columns):
            return None
        return record if record["totals"]["rows"] == sum(footer.num_rows for footer in footers) else None

    def _targets(self, rows: int) -> list[Path]:
        return [self.path]


class PartsFolder(ParquetFile):
    @property
    def workspace(self) -> Path:
        return self.path / "_partial"  # Readers of Parquet folders skip names that begin so.

    def files(self) -> list[Path]:
        return sorted(filter(self.owns, self.path.glob("part-*")))

    def owns(self, path: Path) -> bool:
        return path.parent == self.path and bool(PART.fullmatch(path.name))

    def _targets(self, rows: int) -> list[Path]:
        return [self.path / f"part-{i:05}.parquet" for i in range(max(1, -(-rows // _ROWS_PER_PART)))]


class JsonLinesFile(Output):
    """Text has no place for the record, so that goes in a file beside it."""

    @property
    def _beside(self) -> Path:
        return self.path.with_name(self.path.name + ".meta.json")

    def files(self) -> list[Path]:
        # A record is of no use without its output, but another file of that name is someone's.
        if self._beside.exists() and f'"format": "{FORMAT}"'.encode() not in self._beside.read_bytes():
            return [*super().files(), self._beside]
        return super().files()

    def owns(self, path: Path) -> bool:
        return path in (self.path, self._beside)

    def encode(self, rows: Rows) -> bytes:
        return json_lines(self.columns, rows).encode()

    def draft(self, rows: Path, record: Record) -> dict[Path, Path]:
        text, beside = self.workspace / "draft-0", self.workspace / "draft-1"
        shutil.copyfile(rows, text)
        record = record | {"size": text.stat().st_size, "digest": file_digest(text)}
        beside.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        return {self.path: text, self._beside: beside}

    def record(self) -> Record | None:
        if not (self.path.is_file() and self._beside.is_file()):
            return None
        record = parse_record(self._beside.read_bytes(), self._beside)
        if not record or record.get("size") != self.path.stat().st_size:
            return None
        return record if "digest" not in record or record["digest"] == file_digest(self.path) else None


class CsvFile(JsonLinesFile):
    def header(self) -> bytes:
        return csv_lines([list(self.columns)]).encode()

    def encode(self, rows: Rows) -> bytes:
        return csv_lines(rows).encode()


_FILES: dict[str, type[Output]] = {".parquet": ParquetFile, ".jsonl": JsonLinesFile, ".csv": CsvFile}


def _footer(path: Path) -> pq.FileMetaData:
    with path.open("rb") as file:  # Arrow opens only names that are UTF-8.
        return pq.read_metadata(file)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def replace_durably(draft: Path, target: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(target)
