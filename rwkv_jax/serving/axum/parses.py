"""Following a translated grammar, in which a token may be text or the match of `<any!>` or `<except!>`.

Where an id could be either, llguidance drops the text. So each token has a second id, for matching it whole,
and both ways of taking it are followed.
"""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
from jaxtyping import Bool

from rwkv_jax.errors import UsageError
from rwkv_jax.serving.axum.bnf import to_lark
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.grammar import Grammar, compile_grammar

# Only an ambiguous grammar has more, and then most of them are alike.
_MOST_PARSES = 16


@dataclasses.dataclass(frozen=True)
class _Doubled:
    """A tokenizer whose ids from `size` on have no text."""

    tokenizer: Tokenizer
    size: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def token_bytes(self, id_: int) -> bytes:
        return self.tokenizer.token_bytes(id_) if id_ < self.size else b""


class Parses:
    """The places in a grammar that the tokens so far can have led to."""

    def __init__(self, places: list[Grammar], vocab_size: int) -> None:
        self._places, self._vocab_size = places, vocab_size

    @classmethod
    def of(cls, source: str, start: str, tokenizer: Tokenizer, vocab_size: int) -> Self:
        lark = to_lark(source, start, _spellings(tokenizer, vocab_size))
        doubled: Any = _Doubled(tokenizer, vocab_size)
        return cls([compile_grammar(lark, doubled, 2 * vocab_size, within_budget=True)], vocab_size)

    @property
    def complete(self) -> bool:
        return any(place.complete for place in self._places)

    def allowed(self) -> Bool[np.ndarray, " V"]:
        return np.concatenate([place.allowed().reshape(2, -1) for place in self._places]).any(0)

    def push(self, token: int) -> None:
        places, errors = [], []
        for place in self._places:
            for id_ in (token, token + self._vocab_size):
                try:
                    (moved := place.copy()).push(id_)
                except UsageError as error:
                    errors.append(str(error))
                else:
                    places.append(moved)
        if not places:
            raise UsageError(errors[0])
        self._places = places[:_MOST_PARSES]

    def copy(self) -> Self:
        return type(self)([place.copy() for place in self._places], self._vocab_size)


@functools.lru_cache(2)
def _spellings(tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    return [b"" if id_ in tokenizer.end_ids else tokenizer.token_bytes(id_) for id_ in range(vocab_size)]
