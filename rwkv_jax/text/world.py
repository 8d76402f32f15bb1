"""The World tokenizer: greedy longest match over UTF-8 bytes."""

import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyrwkv_tokenizer

from rwkv_jax.text.tokenizer import Tokenizer, digest
from rwkv_jax.text.vocabulary import Table, table_from_text, table_to_json

_BUNDLED = Path(pyrwkv_tokenizer.__file__).with_name("rwkv_vocab_v20230424.txt")


class WorldTokenizer(Tokenizer):
    """Encodes with the library, but decodes from the table: the library panics on partial characters."""

    def __init__(self, name: str, table: Table) -> None:
        self.name = name
        self.vocab_size = len(table)
        self.fingerprint = digest("world", " ".join(token.hex() for token in table).encode())
        self._table = table
        self._trie: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorldTokenizer, (self.name, self._table)

    def count_bytes(self, ids: np.ndarray) -> int:
        return sum(len(self._table[id_]) for id_ in ids[ids < self.vocab_size].tolist())

    def _encode(self, text: str) -> list[int]:
        # The trie takes about 250 MB, so it is built once, and only for those who encode.
        with self._lock:
            if self._trie is None:
                self._trie = self._build_trie()
        return self._trie.encode(text)

    def _build_trie(self) -> Any:
        # The library reads only files, and panics on some valid literals. Hex escapes are always safe.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "vocabulary.txt")
            with path.open("w", encoding="ascii") as file:
                for id_, token in enumerate(self._table):
                    if token:
                        escaped = "".join(f"\\x{byte:02x}" for byte in token)
                        file.write(f"{id_} b'{escaped}' {len(token)}\n")
            return pyrwkv_tokenizer.RWKVTokenizer(vocab_filepath=str(path))

    def _decode(self, ids: list[int]) -> str:
        return b"".join(self._table[id_] for id_ in ids).decode(errors="replace")

    def _token_bytes(self, id_: int) -> bytes:
        return self._table[id_]

    def _definition(self) -> dict[str, Any]:
        return {"world": table_to_json(self._table)}


class _BuiltIn(WorldTokenizer):
    def __reduce__(self) -> tuple[Any, ...]:
        return built_in_world, ()

    def _build_trie(self) -> Any:
        return pyrwkv_tokenizer.RWKVTokenizer()

    def _definition(self) -> dict[str, Any]:
        return {}


@cache
def built_in_world() -> Tokenizer:
    return _BuiltIn("world", table_from_text("world", _BUNDLED.read_text(encoding="utf-8")))
