"""The fields to read, and how their names are matched with a file's."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rwkv_jax.errors import DataError

# Where the default text field is absent, this one stands in for it.
MESSAGES = "messages"
TOOLS = "tools"
_MOVED = "input_"


@dataclass(frozen=True)
class Fields:
    """Names of the fields to read. Each must exist; `id=None` takes the field "id" if there is one."""

    text: str = "text"
    id: str | None = None
    context: str | None = None
    keep: tuple[str, ...] = ()
    keep_all: bool = False
    chats: bool = False  # Whether a conversation stays a list of messages, and its row's tools are kept.

    @property
    def required(self) -> list[str]:
        return [name for name in (self.text, self.id, self.context, *self.keep) if name is not None]

    @property
    def texts(self) -> tuple[str, ...]:
        """The names that the text may have, the preferred one first."""
        return (self.text, MESSAGES) if self.text == "text" else (self.text,)

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those of a file's columns that hold the fields."""
        if self.keep_all:
            return list(names)
        text = next((text for text in self.texts if _route(tuple(names), text)), self.text)
        routes = (_route(tuple(names), wanted) for wanted in (text, self.id or "id", *self.required))
        return list(dict.fromkeys(route[0] for route in routes if route))

    def text_columns(self, names: Sequence[str]) -> list[str]:
        return Fields(self.text, self.text, self.context).columns(names)

    def moved_to_id(self, names: Sequence[str]) -> list[str]:
        """The column that `keep_all` leaves out, since the output's `id` is that very column."""
        return [names[place] for place in matches("id", names)] if self.id in (None, "id") else []

    def absent(self, names: Sequence[str]) -> list[str]:
        return [
            wanted
            for wanted in self.required
            if not any(matches(each, names) for each in (self.texts if wanted == self.text else [wanted]))
        ]

    def require(self, names: Sequence[str], file: str, partitions: Iterable[str] = ()) -> None:
        """Raise a DataError if a field is absent or ambiguous. Nested fields are among `names`, dotted."""
        names = [*names, *(name for name in partitions if name not in names)]
        if absent := self.absent(names):
            raise DataError(
                f"{file} has no field {absent[0]!r}. Name one of the fields found: {listed(names)}."
            )
        try:
            for wanted in (self.id or "id", *self.required):
                _route(tuple(names), wanted)
        except ValueError as error:
            raise DataError(f"In {file}, {error}. Give its exact name, or rename the others.") from None


def pick(record: Mapping[str, Any], wanted: str) -> Any:
    """The value of a field, which may be dotted, or None. ValueError if its name is ambiguous."""
    if wanted in record:
        return record[wanted]
    if (route := _route(tuple(record), wanted)) is None:
        return None
    value, rest = record[route[0]], route[1]
    if rest is None:
        return value
    return pick(value, rest) if isinstance(value, dict) else None


def dotted_names(record: Mapping[str, Any], depth: int = 16) -> Iterator[str]:
    for name, value in record.items():
        yield name
        if isinstance(value, dict) and depth:
            yield from (f"{name}.{inner}" for inner in dotted_names(value, depth - 1))


def apart_from(ours: Iterable[str], name: str) -> str:
    """A name for the user's column beside `ours`: `error` becomes `input_error`, and no two meet."""
    return _MOVED + name if re.sub(f"^({_MOVED})+", "", name) in ours else name


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:50]) + (", ..." if len(names) > 50 else "") or "none"


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Positions of the exact name, or failing that, of those that differ in case or outer spaces."""
    folded = wanted.strip().casefold()
    alike = [i for i, name in enumerate(names) if name.strip().casefold() == folded]
    return [i for i in alike if names[i] == wanted] or alike


@lru_cache(maxsize=256)  # Most files repeat a few sets of keys.
def _route(names: tuple[str, ...], wanted: str) -> tuple[str, str | None] | None:
    """The column that holds a field, and what is left of a dotted name. The longest match wins."""
    for end in [len(wanted), *(i for i in reversed(range(len(wanted))) if wanted[i] == ".")]:
        if len(found := matches(wanted[:end], names)) > 1:
            raise ValueError(f"the field {wanted!r} could be {' or '.join(repr(names[i]) for i in found)}")
        if found:
            return names[found[0]], wanted[end + 1 :] if end < len(wanted) else None
    return None
