"""Reads World vocabularies into a table of each id's bytes, which is empty where an id has no token."""

import ast
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rwkv_jax.errors import TokenizerError

Table = tuple[bytes, ...]

# The encoder keeps ids in 16 bits with 0 for "no token", and frees its trie by recursion.
_MAX_ID = 65535
_MAX_TOKEN_BYTES = 1024
_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_LINE = re.compile(r"""(\d+) (b?(['"])(?:(?!\3)[^\\]|\\[\\'"abfnrtvxuU0-7])*\3) (\d+)""")
# A byte-level vocabulary spells printable bytes as themselves, and the others in order from U+0100.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
BYTE_LEVEL = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_BYTE_LEVEL_SIGNS = frozenset(map(chr, {*range(256), *BYTE_LEVEL} - {*_UNPRINTABLE}))
_GGUF_TEXT = (1, 4, 6)  # Normal, user-defined and byte tokens. The rest are unknown, control and unused.


def table_from_text(name: str, text: str) -> Table:
    """Parse lines of `<id> <Python literal> <length in bytes>`."""
    # Tokens can hold the other characters at which `splitlines` cuts.
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return _table(name, "line", ((number, line) for number, line in lines if line), _parse_line)


def table_from_json(name: str, entries: dict[str, Any]) -> Table:
    """Parse web-rwkv's form, which maps each decimal id to a string or a list of byte values."""
    return _table(name, "entry", ((key, (key, value)) for key, value in entries.items()), _parse_entry)


def table_from_gguf(name: str, tokens: Sequence[bytes], kinds: Sequence[int]) -> Table:
    """Parse llama.cpp's form, which spells each id's bytes with Python's escapes."""
    entries = [(id_, token) for id_, token in enumerate(tokens) if id_ and token]
    if len(kinds) == len(tokens):
        entries = [entry for entry in entries if kinds[entry[0]] in _GGUF_TEXT]
    return _table(name, "token", ((entry[0], entry) for entry in entries), _parse_escaped)


def table_from_tokenizers(name: str, config: dict[str, Any]) -> Table | None:
    """Parse a `tokenizer.json`, if all that it does is greedy longest match over bytes."""
    match config["model"], config.get("pre_tokenizer"):
        case {"type": "RwkvTrie", "vocab": dict(vocabulary)}, None:
            pass
        case (
            {"type": "WordPiece", "continuing_subword_prefix": "", "vocab": dict(vocabulary)},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ):
            pass
        case _:
            return None
    added = config.get("added_tokens") or []
    # The library would cut a text at any other added token before it matched the rest.
    if config.get("normalizer") or not all(isinstance(x, dict) and x.get("special") for x in added):
        return None
    special = [0, *(token.get("id") for token in added)]
    # Fillers for unused ids are spelt with signs that stand for no byte.
    entries = (
        (spelling, (id_, spelling))
        for spelling, id_ in vocabulary.items()
        if id_ not in special and _BYTE_LEVEL_SIGNS.issuperset(spelling)
    )
    return _table(name, "token", entries, lambda x: (x[0], x[1].translate(BYTE_LEVEL).encode("latin-1")))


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


def _parse_escaped(entry: tuple[int, bytes]) -> tuple[int, bytes]:
    return entry[0], entry[1].decode("unicode_escape").encode("latin-1")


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
