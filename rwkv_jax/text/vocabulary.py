"""Reads World vocabularies into a table of each id's bytes, which is empty where an id has no token."""

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any

from rwkv_jax.errors import TokenizerError

Table = tuple[bytes, ...]

# The encoder keeps ids in 16 bits with 0 for "no token", and frees its trie by recursion.
_MAX_ID = 65535
_MAX_TOKEN_BYTES = 1024
_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_LINE = re.compile(r"""(\d+) (b?(['"])(?:(?!\3)[^\\]|\\[\\'"abfnrtvxuU0-7])*\3) (\d+)""")


def table_from_text(name: str, text: str) -> Table:
    """Parse lines of `<id> <Python literal> <length in bytes>`."""
    # Tokens can hold the other characters at which `splitlines` cuts.
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return _table(name, "line", ((number, line) for number, line in lines if line), _parse_line)


def table_from_json(name: str, entries: dict[str, Any]) -> Table:
    """Parse web-rwkv's form, which maps each decimal id to a string or a list of byte values."""
    return _table(name, "entry", ((key, (key, value)) for key, value in entries.items()), _parse_entry)


def table_to_json(table: Table) -> dict[str, str | list[int]]:
    return {
        str(id_): token.decode() if token.isascii() else list(token)
        for id_, token in enumerate(table)
        if token
    }


def _parse_line(line: str) -> tuple[int, bytes]:
    # Matching takes hundreds of bytes a character, and no byte needs more than ten to spell.
    if len(line) > 16 * _MAX_TOKEN_BYTES:
        raise ValueError(f"it has {len(line):,} characters, but a token has at most {_MAX_TOKEN_BYTES} bytes")
    if not (match := _LINE.fullmatch(line)):
        raise ValueError(f"found {line[:60]!r}, but expected an id, a quoted token and its length in bytes")
    id_, literal, _, length = match.groups()
    # Most tokens have no escapes, and the parser is slow.
    value = ast.literal_eval(literal) if "\\" in literal or literal[0] == "b" else literal[1:-1]
    token = value.encode() if isinstance(value, str) else value
    if len(token) != int(length):
        raise ValueError(f"the token has {len(token)} bytes, but the line says {length}")
    return int(id_), token


def _parse_entry(entry: tuple[str, Any]) -> tuple[int, bytes]:
    key, value = entry
    if not (key.isdecimal() and isinstance(value, str | list)):
        raise ValueError("expected a decimal id with a string or a list of bytes")
    return int(key), value.encode() if isinstance(value, str) else bytes(value)


def _table(
    name: str, unit: str, entries: Iterable[tuple[object, Any]], parse: Callable[[Any], tuple[int, bytes]]
) -> Table:
    tokens: dict[int, bytes] = {}
    for place, entry in entries:
        try:
            id_, token = parse(entry)
            if not 1 <= id_ <= _MAX_ID:
                raise ValueError(f"the id is {id_}, but ids run from 1 to {_MAX_ID}")
            if not 1 <= len(token) <= _MAX_TOKEN_BYTES:
                raise ValueError(f"the token has {len(token)} bytes, but must have 1 to {_MAX_TOKEN_BYTES}")
            if id_ in tokens:
                raise ValueError(f"the id {id_} is already taken")
        except (ValueError, TypeError, SyntaxError) as error:
            raise TokenizerError(
                f"{name} is not a World vocabulary. At {unit} {place!r}: {error}."
            ) from error
        tokens[id_] = token
    known = set(tokens.values())
    if missing := [byte for byte in _UTF8_BYTES if bytes([byte]) not in known]:
        raise TokenizerError(
            f"{name} has no token for the byte {missing[0]:#04x} ({len(missing)} are missing in all), "
            "so some text could not be encoded. Give every single byte a token."
        )
    return tuple(tokens.get(id_, b"") for id_ in range(max(tokens) + 1))
