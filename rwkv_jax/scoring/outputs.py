"""The forms that finished scores take on disk. Each appears whole or not at all, with its record."""

import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data.parquet_parts import write_parquet
from rwkv_jax.data.writers import Columns, Rows, arrow_stream, csv_lines, json_lines
from rwkv_jax.errors import UsageError
from rwkv_jax.scoring.record import Record, parse_record

_METADATA_KEY = "rwkv_jax"
_ROWS_PER_PART = 2**20
_PART = re.compile(r"part-\d{5,}\.parquet")


def choose_output(out: str | os.PathLike[str], columns: Columns) -> "Output":
    spelling = os.fspath(out)
    if not spelling or "://" in spelling:
        raise UsageError(f"The output is {spelling!r}; it must be a local file or folder.")
    path = Path(spelling).expanduser().resolve()
    suffix = Path(spelling).suffix.lower()
    if path.is_dir() or spelling.endswith(("/", os.sep)) or not suffix[1:].isalpha():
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

    @property
    def workspace(self) -> Path:
        return self.path.with_name(self.path.name + ".partial")

    def files(self) -> list[Path]:
        """The files that `publish` would replace."""
        return [self.path] if self.path.exists() else []

    def owns(self, path: Path) -> bool:
        return path == self.path

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, rows: Rows) -> bytes: ...

    @abstractmethod
    def publish(self, rows: Path, record: Record) -> None:
        """Make the output from the appended rows. If this is cut short it can be run again."""

    @abstractmethod
    def record(self) -> Record | None:
        """The record of a finished output that is as it was written."""


class ParquetFile(Output):
    def encode(self, rows: Rows) -> bytes:
        return arrow_stream(self.columns, rows)

    def publish(self, rows: Path, record: Record) -> None:
        targets = self._targets(record["totals"]["rows"])
        drafts = [self.workspace / f"draft-{index}" for index in range(len(targets))]
        write_parquet(rows, self.columns, {_METADATA_KEY: json.dumps(record)}, drafts, _ROWS_PER_PART)
        for stale in set(self.files()) - set(targets):
            stale.unlink()
        for draft, target in zip(drafts, targets, strict=True):
            replace_durably(draft, target)

    def record(self) -> Record | None:
        try:
            footers = [pq.read_metadata(file) for file in self.files()]
        except (pa.ArrowException, OSError):
            return None
        texts = {(footer.metadata or {}).get(_METADATA_KEY.encode(), b"") for footer in footers}
        record = parse_record(texts.pop(), self.path) if len(texts) == 1 else None
        return record if record and record["totals"]["rows"] == sum(f.num_rows for f in footers) else None

    def _targets(self, rows: int) -> list[Path]:
        return [self.path]


class PartsFolder(ParquetFile):
    @property
    def workspace(self) -> Path:
        return self.path / "_partial"  # Readers of Parquet folders skip names that begin so.

    def files(self) -> list[Path]:
        return sorted(filter(self.owns, self.path.glob("part-*")))

    def owns(self, path: Path) -> bool:
        return path.parent == self.path and bool(_PART.fullmatch(path.name))

    def _targets(self, rows: int) -> list[Path]:
        return [self.path / f"part-{i:05}.parquet" for i in range(max(1, -(-rows // _ROWS_PER_PART)))]


class JsonLinesFile(Output):
    """Text has no place for the record, so that goes in a file beside it."""

    @property
    def _beside(self) -> Path:
        return self.path.with_name(self.path.name + ".meta.json")

    def owns(self, path: Path) -> bool:
        return path in (self.path, self._beside)

    def encode(self, rows: Rows) -> bytes:
        return json_lines(self.columns, rows).encode()

    def publish(self, rows: Path, record: Record) -> None:
        draft = self.workspace / "draft-0"
        shutil.copyfile(rows, draft)
        replace_durably(draft, self.path)
        draft.write_text(
            json.dumps(record | {"size": rows.stat().st_size}, indent=1) + "\n", encoding="utf-8"
        )
        replace_durably(draft, self._beside)

    def record(self) -> Record | None:
        if not (self.path.is_file() and self._beside.is_file()):
            return None
        record = parse_record(self._beside.read_bytes(), self._beside)
        return record if record and record.get("size") == self.path.stat().st_size else None


class CsvFile(JsonLinesFile):
    def header(self) -> bytes:
        return csv_lines([list(self.columns)]).encode()

    def encode(self, rows: Rows) -> bytes:
        return csv_lines(rows).encode()


_FILES: dict[str, type[Output]] = {".parquet": ParquetFile, ".jsonl": JsonLinesFile, ".csv": CsvFile}


def replace_durably(draft: Path, target: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(target)
