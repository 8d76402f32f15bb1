"""JSON Lines, a JSON array, or indented objects in a row. The content says which."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from rwkv_jax.data import formats
from rwkv_jax.data.fields import Fields, dotted_names
from rwkv_jax.data.formats import Records, too_large
from rwkv_jax.data.formats.stream import HEAD_BYTES, TextStream, open_text
from rwkv_jax.data.sources import Source
from rwkv_jax.errors import DataError

CHECKED_ROWS = 1000
CHECKED_BYTES = 64 << 20
_PIECE, _LINES_AT_ONCE = 1 << 16, 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_INDENTED_OBJECT = re.compile(r'\{[ \t]*[\r\n]\s*"')
_DECODER = json.JSONDecoder()

_Item = tuple[Any, str | None, int, float]  # value, error, line, share read


def read(source: Source, fields: Fields, first: int = 0) -> Records:
    with open_text(source) as stream:
        items = _items(stream, source, first)
        checked = () if first else _check(items, stream, fields, source)
        for value, error, line, done in chain(checked, items):
            if isinstance(value, str):
                value = {fields.text: value}
            elif not isinstance(value, dict):
                value, error = (
                    None,
                    error or f"expected a JSON object or string, found {type(value).__name__}",
                )
            yield value, error, line, done


def read_lines(source: Source) -> Iterator[list[bytes]]:
    """The rows of JSON Lines in batches, unparsed and without their endings. Bad ones are not exact."""
    with open_text(source) as stream:
        rest = stream.lines()
        while text := stream.text.read(_LINES_AT_ONCE):
            lines = (text + next(rest, "")).encode(errors="replace").splitlines()
            yield list(filter(None, [line if line[:1] == b"{" else _trimmed(line) for line in lines]))


def _trimmed(line: bytes) -> bytes:
    return line.decode().lstrip("\ufeff").rstrip().encode()


def is_lines(source: Source) -> bool:
    """Whether the source is JSON with one row a line."""
    if source.format not in ("json", "jsonl"):
        return False
    with open_text(source) as stream:
        return _document(stream, source) is None


def _check(items: Iterator[_Item], stream: TextStream, fields: Fields, source: Source) -> Iterator[_Item]:
    """Read ahead until every field has been seen, and give back what was read."""
    held = []
    seen: dict[str, None] = {}
    absent, any_row = set(fields.absent(list(source.partitions))), False
    for item in items:
        held.append(item)
        if isinstance(item[0], (dict, str)):
            names = list(dict.fromkeys(dotted_names(item[0]))) if isinstance(item[0], dict) else [fields.text]
            seen.update(dict.fromkeys(names))
            absent &= set(fields.absent(names))
            any_row = True
            if not fields.absent(names):
                fields.require(names, source.name)  # Refuses an ambiguous name.
        if not absent or len(held) == CHECKED_ROWS or stream.consumed > CHECKED_BYTES:
            break
    if absent and any_row:
        fields.require(list(seen), source.name, source.partitions)
    return iter(held)


def _items(stream: TextStream, source: Source, first: int) -> Iterator[_Item]:
    items = _document(stream, source)
    return _lines(stream, first) if items is None else islice(items, first, None)


def _document(stream: TextStream, source: Source) -> Iterator[_Item] | None:
    """The items of JSON that is not one to a line."""
    head = stream.head.strip()
    first, _, rest = head.partition("\n")
    # A whole array with more after it is a bad first row of JSON Lines.
    may_be_array = head.startswith("[") and not (rest and _parse(first)[1] is None)
    if may_be_array and (source.format == "json" or _begins_as_one_value(stream)):
        return _Document(stream, source.name).array()
    if _INDENTED_OBJECT.match(head):
        return _Document(stream, source.name).sequence()
    return None


def _begins_as_one_value(stream: TextStream) -> bool:
    """Three lines tell: whatever the first leaves open, the next two rows have no comma between them."""
    lines = re.split(r"[\r\n]", stream.head)
    if stream.held >= HEAD_BYTES:
        lines.pop()  # The head's end cut it short.
    start = "\n".join([line for line in lines if line.strip()][:3]) + "\n"
    try:
        _DECODER.decode(start)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and error.pos == len(start)
    return True


def _lines(stream: TextStream, skipped: int) -> Iterator[_Item]:
    for number, line in enumerate(stream.lines(), 1):
        unusable = stream.consume(line)
        if not (line := line.lstrip("\ufeff").rstrip()):  # Files joined end to end keep their marks.
            continue
        if (skipped := skipped - 1) < 0:
            value, error = (None, None) if unusable == too_large() else _parse(line)
            yield value, unusable or error, number, stream.done


def _parse(line: str) -> tuple[Any, str | None]:
    try:
        return _DECODER.decode(line), None
    except json.JSONDecodeError as error:
        return None, f"bad JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
    except RecursionError:
        return None, "JSON nested too deep"
    except ValueError:
        return None, "a JSON number has too many digits"


class _Document:
    """JSON that is not cut into lines, read a value at a time through a sliding window.

    Streaming parsers built on YAJL turn a lone surrogate into "?", and so would change the text.
    """

    def __init__(self, stream: TextStream, file: str) -> None:
        self._stream, self._file = stream, file
        self._window, self._at, self._line = "", 0, 1

    def array(self) -> Iterator[_Item]:
        self._take("[")
        if self._peek() == "]":
            self._take("]")
        else:
            yield self._value()
            while self._take(",]") == ",":
                yield self._value()
        if self._peek():
            raise self._broken("more follows the array's end")

    def sequence(self) -> Iterator[_Item]:
        while self._peek():
            yield self._value()

    def _value(self) -> _Item:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or self._near_edge(error.pos)
                if not (cut_off and self._extend()):
                    self._line += self._window.count("\n", self._at, error.pos)
                    raise self._broken(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self._broken("nested too deep") from None
            else:
                if not (self._near_edge(end) and self._extend()):  # A number may go on.
                    line = self._line
                    return value, self._advance(end), line, self._stream.done

    def _near_edge(self, position: int) -> bool:
        return len(self._window) - position < 16  # longer than any literal or escape

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._window, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def _take(self, allowed: str) -> str:
        if not (found := self._peek()) or found not in allowed:
            expected = " or ".join(map(repr, allowed))
            raise self._broken(
                f"expected {expected}, found {repr(found) if found else 'the end of the file'}"
            )
        self._advance(self._at + 1)
        return found

    def _advance(self, end: int) -> str | None:
        piece, self._at = self._window[self._at : end], end
        self._line += piece.count("\n")
        return self._stream.consume(piece)

    def _extend(self) -> bool:
        """Double what is unread, so that parsing a long value again and again takes linear time."""
        if self._stream.held > formats.ROW_LIMIT + 2 * HEAD_BYTES:  # Buffers account for the margin.
            raise DataError(f"The row at line {self._line} of {self._file} is {too_large()}.")
        pieces = [self._window[self._at :]]
        while piece := self._stream.text.read(_PIECE):
            pieces.append(piece)
            if len(pieces) * _PIECE > len(pieces[0]) or self._stream.held > formats.ROW_LIMIT:
                break
        if len(pieces) > 1:
            self._window, self._at = "".join(pieces), 0
        return len(pieces) > 1

    def _broken(self, cause: str) -> DataError:
        return DataError(
            f"{self._file} is truncated or is not valid JSON: line {self._line}: {cause}. Repair it."
        )
