"""The one document that a file holds."""

import contextlib
from typing import Any

from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.rows import Fields, read_rows
from rwkv_jax.errors import DataError

_USE_A_STORE = "A snapshot is of one document; for many, use --store in place of -o."


def only_document(inputs: list[str], text_field: str, format: str | None, lines: bool) -> tuple[str, Any]:
    """Its file's name, and its text or ids. A file whose name gives no format is plain text."""
    source, *others = find_sources(inputs, format=format, lines=lines, otherwise="txt")
    if others:
        raise DataError(f"There are {len(others) + 1} input files. {_USE_A_STORE}")
    with contextlib.closing(read_rows(source, Fields(text_field))) as rows:
        first, second = next(rows, None), next(rows, None)
    if first is None or second is not None:
        raise DataError(f"{source.name} has {'several' if second else 'no'} rows. {_USE_A_STORE}")
    if first.error:
        raise DataError(f"Cannot read {source.name}: {first.error}.")
    return source.name, first.text
