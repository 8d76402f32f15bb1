"""Reading any source as a stream of rows."""

import json
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rwkv_jax.data.fields import Fields
from rwkv_jax.data.formats import delimited, json_values, parquet, plain
from rwkv_jax.data.sources import Source, spool

__all__ = ["Fields", "Row", "check_fields", "count_rows", "read_rows", "spool_checked"]

_READERS = {
    "jsonl": json_values.read,
    "json": json_values.read,
    "parquet": parquet.read,
    "csv": delimited.read,
    "tsv": delimited.read,
    "txt": plain.read,
    "lines": plain.read,
}


class Row(NamedTuple):
    """One document. With an `error` it has no text or context, but keeps the id and kept fields if known."""

    row: int  # from 0, not counting blank rows
    id: Any
    text: str | list | None  # A list is token ids, which the caller validates.
    context: str | list | None
    kept: tuple[Any, ...]
    error: str | None
    done: float  # roughly how much of the source is read, from 0 to 1; always 0 for a stream


def read_rows(source: Source, fields: Fields, first: int = 0) -> Generator[Row, None, None]:
    """Yield rows from `first` on. A bad one has an `error`; a wrong field or broken file is a DataError."""
    nothing = (None,) * (3 + len(fields.keep))
    done = 0.0
    can_seek = source.format == "parquet"
    records = parquet.read(source, fields, first) if can_seek else _READERS[source.format](source, fields)
    with closing(records):
        wanted = records if can_seek else islice(records, first, None)
        for index, (values, error, line, estimate) in enumerate(wanted, first):
            text, id, context, *kept = values or nothing
            error = error or _text_error(text, fields.text)
            if fields.context is not None:
                error = error or _text_error(context, fields.context)
            if not (_is_writable(id) and all(map(_is_writable, kept))):
                error = error or "the id or a kept field is not valid Unicode, or is nested too deep"
                id, *kept = (value if _is_writable(value) else None for value in (id, *kept))
            if error:
                text = context = None
                error = f"line {line}: {error}" if line else error
            done = max(done, estimate)
            yield Row(index, id, text, context, tuple(kept), error, done)


def count_rows(source: Source, fields: Fields) -> int:
    if source.format == "parquet":
        return parquet.count(source)
    return sum(1 for _ in _READERS[source.format](source, fields))


def check_fields(source: Source, fields: Fields) -> None:
    """Raise the DataError that `read_rows` would before its first row. A stream is left unread."""
    if source.size is not None:
        _read_first(source, fields)


def spool_checked(source: Source, path: Path, fields: Fields) -> Source:
    """Like `spool`, but a wrong field stops it before the stream's end, which may be far off."""
    if source.format != "parquet":
        return spool(source, path, lambda start: _read_first(start, fields))
    copy = spool(source, path)  # Parquet names its columns at the end.
    check_fields(copy, fields)
    return copy


def _read_first(source: Source, fields: Fields) -> None:
    with closing(_READERS[source.format](source, fields)) as records:
        next(records, None)


def _text_error(value: Any, name: str) -> str | None:
    if isinstance(value, str):
        return None if _is_writable(value) else f"field {name!r} holds a lone surrogate, which is not text"
    if value is None:
        return f"field {name!r} is missing or null"
    if not isinstance(value, list):
        return f"field {name!r} is of type {type(value).__name__}, not text or a list of ids"
    return None


def _is_writable(value: Any) -> bool:
    """Whether it can be encoded as UTF-8, as the tokenizer and every output format need."""
    try:
        if isinstance(value, str):
            if not value.isascii():
                value.encode()
        elif isinstance(value, (list, dict)):
            json.dumps(value, ensure_ascii=False, default=str).encode()
    except (UnicodeEncodeError, RecursionError):
        return False
    return True
