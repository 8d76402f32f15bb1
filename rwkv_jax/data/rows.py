"""Reading any source as a stream of rows."""

import json
import os
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rwkv_jax.data.fields import TOOLS, Fields, pick
from rwkv_jax.data.formats import Records, columnar, delimited, json_values, plain, too_large
from rwkv_jax.data.sources import Source, spool
from rwkv_jax.errors import UsageError
from rwkv_jax.text.chat import choose_template

__all__ = [
    "Fields",
    "Row",
    "check_fields",
    "count_rows",
    "is_chat",
    "read_records",
    "read_rows",
    "spool_checked",
]

# These can pass over a file's first rows without parsing them.
_SEEKING = dict.fromkeys(columnar.FORMATS, columnar.read) | dict.fromkeys(("jsonl", "json"), json_values.read)
_READERS = {"csv": delimited.read, "tsv": delimited.read, "txt": plain.read, "lines": plain.read}


class Row(NamedTuple):
    """One document. With an `error` it has no text or context, but keeps the id and kept fields if known."""

    row: int  # from 0, not counting blank rows
    id: Any
    text: str | list | None  # A list is token ids, which the caller validates.
    context: str | list | None
    kept: dict[str, Any]
    error: str | None
    done: float  # roughly how much of the source is read, from 0 to 1; always 0 for a stream


def read_records(source: Source, fields: Fields, first: int = 0) -> Records:
    """Yield rows from `first` on, as they are stored, with the columns that the source's path gives."""
    read, partitions = _SEEKING.get(source.format), source.partitions
    with closing(read(source, fields, first) if read else _READERS[source.format](source, fields)) as records:
        for record in records if read else islice(records, first, None):
            for name, value in partitions.items() if record[0] is not None else ():
                record[0].setdefault(name, value)  # type: ignore[union-attr]
            yield record


def read_rows(source: Source, fields: Fields, first: int = 0) -> Generator[Row, None, None]:
    """Yield rows from `first` on. A bad one has an `error`; a wrong field or broken file is a DataError."""
    done = 0.0
    with closing(read_records(source, fields, first)) as records:
        for index, (record, error, line, estimate) in enumerate(records, first):
            record = {} if record is None or error == too_large() else record
            id, text, context, kept = None, None, None, dict.fromkeys(fields.keep)
            try:
                id, kept = pick(record, fields.id or "id"), _kept(record, fields)
                text = _text(record, fields.texts)
                if fields.context is not None:
                    context = _text(record, (fields.context,))
                if is_chat(text) or is_chat(context):
                    chat = with_tools(text, context, record, from_arrow=source.format in columnar.FORMATS)
                    if fields.chats:
                        text, context, kept[TOOLS] = chat
                    elif not _is_writable(texts := list(chat_as_texts(*chat))):
                        raise ValueError("the conversation holds a lone surrogate, which is not text")
                    else:
                        text, context = texts
            except ValueError as fault:
                error = error or str(fault)
            if not (_is_writable(id) and (not kept or all(map(_is_writable, (*kept, *kept.values()))))):
                error = error or "the id or a kept field is not valid Unicode, or is nested too deep"
                id = id if _is_writable(id) else None
                kept = {
                    name: x if _is_writable(x) else None for name, x in kept.items() if _is_writable(name)
                }
            if error:
                text = context = None
                error = f"line {line}: {error}" if line else error
            done = max(done, estimate)
            yield Row(index, id, text, context, kept, error, done)


def count_rows(source: Source, fields: Fields) -> int:
    if source.format in columnar.FORMATS:
        return columnar.count(source)
    if json_values.is_lines(source):
        return sum(map(len, json_values.read_lines(source)))
    return sum(1 for _ in read_records(source, fields))


def check_fields(source: Source, fields: Fields) -> None:
    """Raise the DataError that `read_rows` would before its first row. A stream is left unread."""
    if source.size is not None:
        _read_first(source, fields)


def spool_checked(source: Source, path: Path, fields: Fields) -> Source:
    """Like `spool`, but a wrong field stops it before the stream's end, which may be far off."""
    if source.format not in columnar.FORMATS:
        return spool(source, path, lambda start: _read_first(start, fields))
    copy = spool(source, path)  # Parquet names its columns at the end.
    check_fields(copy, fields)
    return copy


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and isinstance(value[0], dict)


def with_tools(text: Any, context: Any, record: dict[str, Any], *, from_arrow: bool) -> list[Any]:
    """The text, context and tools of a row that holds a conversation. ValueError if the tools are bad."""
    chat = [text, context, _tools(record)]
    return _as_written(chat) if from_arrow else chat


def chat_as_texts(text: Any, context: Any, tools: Any) -> tuple[Any, Any]:
    """A row's text and context, with its messages written out. ValueError if they are no conversation.

    Every model gets the same text, so that their scores can be compared. A context ends where a reply begins.
    """
    template, earlier = choose_template("world"), context if is_chat(context) else []
    try:
        prompt = template.render(earlier, tools=tools) if earlier else context
        if not is_chat(text):
            return text, prompt
        whole = template.render([*earlier, *text], tools=tools)
    except UsageError as error:
        raise ValueError(f"the row is not a conversation. {error}") from None
    if text[-1]["role"] != "assistant" or text[-1].get("tool_calls"):
        whole = whole.removesuffix(template.assistant).rstrip()
    if not earlier:
        return whole, context
    prompt = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    return whole.removeprefix(prompt), prompt


def _read_first(source: Source, fields: Fields) -> None:
    with closing(read_records(source, fields)) as records:
        next(records, None)


def _kept(record: dict[str, Any], fields: Fields) -> dict[str, Any]:
    kept = {name: pick(record, name) for name in fields.keep}
    if not fields.keep_all:
        return kept
    copied = fields.moved_to_id(list(record))
    return {name: value for name, value in record.items() if name not in copied} | kept


def _tools(record: dict[str, Any]) -> Any:
    """Data sets often hold them as JSON text, since schemas have no one type."""
    if not isinstance(tools := pick(record, TOOLS), str):
        return None if isinstance(tools, float) else tools  # pandas has NaN for a missing value.
    try:
        return json.loads(tools.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"field {TOOLS!r} is not JSON: {error}") from None


def _as_written(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _as_written(x) for key, x in value.items() if x is not None}
    return list(map(_as_written, value)) if isinstance(value, list | tuple | np.ndarray) else value


def _text(record: dict[str, Any], names: tuple[str, ...]) -> str | list:
    """The value of the first of these fields that has one. ValueError if it is no text."""
    for name in names:
        if (value := pick(record, name)) is None:
            continue
        if not isinstance(value, str | list):
            raise ValueError(f"field {name!r} is of type {type(value).__name__}, not text or a list of ids")
        if isinstance(value, str) and not _is_writable(value):
            raise ValueError(f"field {name!r} holds a lone surrogate, which is not text")
        return value
    raise ValueError(f"field {names[0]!r} is missing or null")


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
