"""Rows as text: JSON Lines, CSV cells, and a table for people."""

import json
import math
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

Rows = Sequence[dict[str, Any]]

# Where a formula could begin a cell. A spreadsheet that parts cells at semicolons or tabs pays no heed to
# the quotes around a comma's cell, so it begins one after each of those, and after each line break.
_FORMULA = re.compile(
    r'(?:\A|(?<=[;\t\r\n]))(?=[ "]*(?![+-]?[\d.]+(?:[;\t\r\n]|\Z))[=+\-@].)|\A(?=[\t\r].)', re.DOTALL
)
_BARE = re.compile(r"[\w.+-]*")
_NUMBER_WIDTH, _LABEL_WIDTH = 12, 40


def json_lines(rows: Rows) -> str:
    """In ASCII, which any terminal takes and in which no reader finds a stray line break."""
    return "".join(json.dumps(as_json(row)) + "\n" for row in rows)


def csv_cell(value: Any, *, guarded: bool = True) -> str:
    """Quoted unless it is one word or number. If `guarded`, a `'` keeps text from running as a formula."""
    text = as_text(value) or ""
    if guarded and not isinstance(value, int | float):
        text = _FORMULA.sub("'", text)
    return text if _BARE.fullmatch(text) else '"' + text.replace('"', '""') + '"'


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


def as_text(value: Any) -> str | None:
    """A string as it is, and anything else as JSON."""
    value = as_json(value, strict=False)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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


def _shown(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else as_text(value) or ""
    return text if text.isprintable() else repr(text)[1:-1]


def _printed_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
