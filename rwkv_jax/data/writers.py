"""Rows in forms that can be appended to a file: JSON Lines, CSV, a table for people, and Arrow."""

import csv
import io
import json
import math
import os
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

# Each column's type, or None for a user's own values, whose type is found from them.
Columns = Mapping[str, pa.DataType | None]
Rows = Sequence[Sequence[Any]]
# What Arrow raises for values that do not fit a type.
UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)

_FORMULA = re.compile(r"(?![+-]?[\d.]+\Z)[=+\-@\t\r].", re.DOTALL)
_NUMBER_WIDTH, _LABEL_WIDTH = 12, 40


def json_lines(columns: Columns, rows: Rows) -> str:
    """In ASCII, which any terminal takes and in which no reader finds a stray line break."""
    records = (dict(zip(columns, map(as_json, row), strict=True)) for row in rows)
    return "".join(json.dumps(record) + "\n" for record in records)


def csv_lines(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_csv_cell(value) for value in row] for row in rows)
    return text.getvalue()


def table_row(label: Any, numbers: Sequence[Any], notes: Mapping[str, Any], width: int) -> str:
    """Fixed columns, so that rows can be shown as they come. The label is cut to fit; notes go below."""
    cells = "".join(" " + _shown(number).rjust(_NUMBER_WIDTH - 1) for number in numbers)
    room = min(max(width - len(cells), 2), _LABEL_WIDTH)
    label = _shown(label)[-room - 1 :]
    while _printed_width(label) > room:
        label = "…" + label[2:]
    lines = [label + " " * (room - _printed_width(label)) + cells]
    for name, value in notes.items():
        if value is not None:
            lines += textwrap.wrap(f"  {name}: {_shown(value)}", width, subsequent_indent="    ")
    return "".join(line.rstrip() + "\n" for line in lines)


def arrow_stream(columns: Columns, rows: Rows, stored: Columns) -> bytes:
    """One self-contained Arrow stream, since the users' columns may change type from batch to batch.

    `stored` has the types that such columns are known to have in the input.
    """
    arrays = {}
    for i, (name, kind) in enumerate(columns.items()):
        values = [row[i] for row in rows]
        arrays[name] = _infer(values, stored.get(name)) if kind is None else pa.array(values, kind)
    table, sink = pa.table(arrays), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def read_arrow_streams(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(os.fsencode(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def as_text(value: Any) -> str | None:
    """A string as it is, and anything else as JSON."""
    value = as_json(value, strict=False)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def exact_array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    """ValueError if a value would change: Arrow makes 1.0 of 1 and of True, and adds keys to objects."""
    array = pa.array(values, kind)
    before, after = (json.dumps(each, sort_keys=True, default=repr) for each in (values, array.to_pylist()))
    if before != after:
        raise ValueError(f"{array.type} does not hold these values as they are")
    return array


def _infer(values: list[Any], stored: pa.DataType | None) -> pa.Array:
    if stored is not None:
        # Older pyarrow gives a UUID as an object, and takes it only as bytes.
        plain = [value.bytes if isinstance(value, UUID) else value for value in values]
        with suppress(*UNFIT):
            return pa.array(plain, stored)
    for kind in (None, pa.uint64()):
        with suppress(*UNFIT):
            return exact_array(values, kind)
    return pa.array(map(as_text, values), pa.string())


def as_json(value: Any, strict: bool = True) -> Any:
    """What JSON can hold. Strict JSON has no NaN or infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) or not strict else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(item, strict) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, strict) for item in value]
    if isinstance(value, pa.Scalar):
        return value.cast(pa.string()).as_py()
    return value.hex() if isinstance(value, bytes) else str(value)


def _csv_cell(value: Any) -> str | None:
    # A leading apostrophe keeps a spreadsheet from running text as a formula.
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else as_text(value)


def _shown(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else as_text(value) or ""
    return text if text.isprintable() else repr(text)[1:-1]


def _printed_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
