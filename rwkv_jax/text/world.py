"""The World tokenizer: greedy longest match over UTF-8 bytes."""

import functools
import threading
from functools import cache
from typing import Any

import numpy as np

from rwkv_jax.text.matching import Matcher, make_matcher, world_vocabulary
from rwkv_jax.text.tokenizer import Tokenizer, digest
from rwkv_jax.text.vocabulary import Table, table_from_text, table_to_json


class WorldTokenizer(Tokenizer):
    """Encodes with a library, but decodes from the table: pyrwkv-tokenizer panics on partial characters."""

    def __init__(self, name: str, table: Table) -> None:
        self.name = name
        self.vocab_size = len(table)
        self.fingerprint = digest("world", " ".join(token.hex() for token in table).encode())
        self._table = table
        self._matcher: Matcher | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorldTokenizer, (self.name, self._table)

    def count_bytes(self, ids: np.ndarray) -> int:
        return int(self._lengths.take(ids, mode="clip").sum())

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        """Of each token, and then of any id past the last."""
        return np.array([*map(len, self._table), 0])

    def _encode(self, text: str) -> list[int]:
        # A matcher takes up to 250 MB, so it is built once, and only for those who encode.
        with self._lock:
            if self._matcher is None:
                self._matcher = make_matcher(self._table, is_world=isinstance(self, _BuiltIn))
        return self._matcher(text)

    def _decode(self, ids: list[int]) -> str:
        return b"".join(self._table[id_] for id_ in ids).decode(errors="replace")

    def _token_bytes(self, id_: int) -> bytes:
        return self._table[id_]

    def _definition(self) -> dict[str, Any]:
        return {"world": table_to_json(self._table)}


class _BuiltIn(WorldTokenizer):
    def __reduce__(self) -> tuple[Any, ...]:
        return built_in_world, ()

    def _definition(self) -> dict[str, Any]:
        return {}


def usual(tokenizer: Tokenizer) -> Tokenizer:
    """The built-in tokenizer in place of a copy of it, so that models share its matcher and save its name."""
    is_copy = isinstance(tokenizer, WorldTokenizer) and tokenizer.fingerprint == built_in_world().fingerprint
    return built_in_world() if is_copy else tokenizer


@cache
def built_in_world() -> Tokenizer:
    return _BuiltIn("world", table_from_text("world", world_vocabulary().read_text(encoding="utf-8")))
