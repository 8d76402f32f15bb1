"""Rows in forms that can be appended to a file: JSON Lines, CSV, a table for people, and Arrow."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

# Each column's type, or None for a user's own values, whose type is found from them.
Columns = Mapping[str, pa.DataType | None]
Rows = Sequence[Sequence[Any]]

_FORMULA = re.compile(r"(?![+-]?[\d.]+\Z)[=+\-@\t\r].", re.DOTALL)
_CELL_WIDTH = 13


def json_lines(columns: Columns, rows: Rows) -> str:
    """In ASCII, which any terminal takes and in which no reader finds a stray line break."""
    records = (dict(zip(columns, map(_plain, row), strict=True)) for row in rows)
    return "".join(json.dumps(record) + "\n" for record in records)


def csv_lines(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_csv_cell(value) for value in row] for row in rows)
    return text.getvalue()


def table_lines(rows: Rows) -> str:
    """Columns of a fixed width, so that rows can be shown as they come. The last is never cut."""
    lines = []
    for row in rows:
        *cells, last = map(_shown, row)
        cut = (cell if len(cell) <= _CELL_WIDTH else "…" + cell[1 - _CELL_WIDTH :] for cell in cells)
        lines.append(" ".join([*(cell.rjust(_CELL_WIDTH) for cell in cut), last]).rstrip() + "\n")
    return "".join(lines)


def arrow_stream(columns: Columns, rows: Rows) -> bytes:
    """One self-contained Arrow stream, since the users' columns may change type from batch to batch."""
    arrays = {
        name: _infer([row[i] for row in rows]) if kind is None else pa.array([row[i] for row in rows], kind)
        for i, (name, kind) in enumerate(columns.items())
    }
    table, sink = pa.table(arrays), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def read_arrow_streams(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def as_text(value: Any) -> str | None:
    """A string as it is, and anything else as JSON."""
    value = _plain(value)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _infer(values: list[Any]) -> pa.Array:
    kinds = {type(value) for value in values} - {type(None)}
    # Arrow would make 1 of True, and bytes of a string.
    if len(kinds) <= 1 or kinds == {int, float}:
        for kind in (None, pa.uint64()) if kinds == {int} else (None,):
            try:
                return pa.array(values, kind)
            except (pa.ArrowException, OverflowError, TypeError):
                continue
    return pa.array(map(as_text, values), pa.string())


def _plain(value: Any) -> Any:
    """What strict JSON can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.hex() if isinstance(value, bytes) else str(value)


def _csv_cell(value: Any) -> str | None:
    # A leading apostrophe keeps a spreadsheet from running text as a formula.
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else as_text(value)


def _shown(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else as_text(value) or ""
    return text if text.isprintable() else repr(text)[1:-1]
