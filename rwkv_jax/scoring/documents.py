"""A text on its way through the scorer."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Int

from rwkv_jax.errors import UsageError
from rwkv_jax.model.ids import check_ids
from rwkv_jax.model.state import State
from rwkv_jax.text import Tokenizer

Ids = Int[np.ndarray, " T"]
NO_IDS = np.zeros(0, np.int32)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a document's state is: one lane of a batch."""

    batch: State
    lane: int


@dataclasses.dataclass
class Tally:
    """What is known of a document after `read` of its positions."""

    read: int = 0
    logprob: float = 0.0
    greedy: bool = True
    token_logprobs: list[np.ndarray] = dataclasses.field(default_factory=list)
    place: Place | None = None


@dataclasses.dataclass(eq=False)
class Document:
    """Position i reads `ids[i]` and predicts `ids[i + 1]`. The last `n_tokens` positions are scored."""

    ids: Ids = dataclasses.field(default_factory=lambda: NO_IDS)
    length: int = 0
    n_tokens: int = 0
    n_bytes: int = 0
    error: str | None = None
    origin: Any = None  # The caller's own note of where it came from.
    tally: Tally = dataclasses.field(default_factory=Tally)

    @property
    def finished(self) -> bool:
        return self.error is not None or self.tally.read == self.length

    @property
    def token_logprobs(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self.tally.token_logprobs])


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns a text and its context, each a string or ids, into a document."""

    tokenizer: Tokenizer | None
    vocab_size: int
    start_token: bool = True
    max_tokens: int | None = None

    @property
    def start_id(self) -> int:
        return 0 if self.tokenizer is None else self.tokenizer.start_id

    def ids(self, text: Any) -> Ids:
        if isinstance(text, str):
            if self.tokenizer is None:
                raise UsageError(
                    f"No tokenizer is known for a vocabulary of {self.vocab_size}. "
                    "Name one, or pass token ids."
                )
            return check_ids(np.array(self.tokenizer.encode(text), np.int64), self.vocab_size)
        # NumPy would turn a stray True into 1.
        is_list = isinstance(text, list | tuple)
        if is_list and (wrong := [i for i in text if isinstance(i, bool | str | list | tuple | None)]):
            raise UsageError(f"Token ids must be integers; found {wrong[0]!r:.40}.")
        if (ids := np.asarray(text)).ndim != 1:
            raise UsageError(f"A text must be a string or a flat sequence of ids; found {text!r:.60}.")
        return check_ids(ids, self.vocab_size)

    def document(self, text: Any, context: Ids = NO_IDS) -> Document:
        whole = self.ids(text)
        own = whole[: self.max_tokens]
        if isinstance(text, str) and len(own) == len(whole):
            n_bytes = len(text.encode())
        else:
            n_bytes = 0 if self.tokenizer is None else self.tokenizer.count_bytes(own)
        ids = np.concatenate([np.array([self.start_id] * self.start_token, np.int32), context, own])
        n_tokens = min(len(own), max(len(ids) - 1, 0))
        return Document(ids, len(ids) - 1, n_tokens, n_bytes) if n_tokens else Document(n_bytes=n_bytes)
