"""Greedy longest match over UTF-8 bytes, and where the World vocabulary is installed.

pyrwkv-tokenizer has both, and is the faster matcher, but has no wheels after Python 3.13. Later Pythons match
with daachorse, and read the same vocabulary from the `rwkv` package.
"""

import importlib.metadata
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rwkv_jax.text.vocabulary import Table

Matcher = Callable[[str], list[int]]

_HAS_PYRWKV = sys.version_info < (3, 14)  # As in the markers of pyproject.toml.


def world_vocabulary() -> Path:
    package = "pyrwkv_tokenizer" if _HAS_PYRWKV else "rwkv"
    # Not by importing it, since users' own folders are often named rwkv.
    folder = importlib.metadata.distribution(package).locate_file(package)
    return Path(str(folder), "rwkv_vocab_v20230424.txt")


def make_matcher(table: Table, *, is_world: bool) -> Matcher:
    return _trie(table, is_world) if _HAS_PYRWKV else automaton(table)


def automaton(table: Table) -> Matcher:
    """Every byte is a token, so the leftmost longest matches cover the whole text."""
    import daachorse

    by_token = {token: id_ for id_, token in enumerate(table) if token}
    ids = list(by_token.values())
    tokens = daachorse.DoubleArrayAhoCorasick(list(by_token), daachorse.MATCH_KIND_LEFTMOST_LONGEST)
    return lambda text: [ids[index] for _, _, index in tokens.find(text.encode())]


def _trie(table: Table, is_world: bool) -> Matcher:
    from pyrwkv_tokenizer import RWKVTokenizer

    if is_world:
        return RWKVTokenizer().encode
    # The library reads only files, and panics on some valid literals. Hex escapes are always safe.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocabulary.txt")
        with path.open("w", encoding="ascii") as file:
            for id_, token in enumerate(table):
                if token:
                    escaped = "".join(f"\\x{byte:02x}" for byte in token)
                    file.write(f"{id_} b'{escaped}' {len(token)}\n")
        return RWKVTokenizer(vocab_filepath=str(path)).encode
