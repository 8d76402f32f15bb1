"""A text on its way through the scorer."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rwkv_jax.model.capacity import check_room
from rwkv_jax.model.config import Config, special_ids
from rwkv_jax.model.state import State
from rwkv_jax.model.texts import NO_IDS, Ids, as_ids
from rwkv_jax.text import Tokenizer

NOT_FINITE = "the model's result is not finite"


class Text(NamedTuple):
    ids: Ids
    n_bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """A state that documents follow, and the logits of their first token if it has any."""

    state: State
    logits: Any

    @functools.cached_property
    def logprobs(self) -> Float[np.ndarray, " V"] | None:
        if self.logits is None:
            return None
        logits = np.array(self.logits, np.float64)
        with np.errstate(invalid="ignore"):
            logits -= logits.max()
        return logits - np.log(np.exp(logits).sum())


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

    def copy(self) -> "Tally":
        return dataclasses.replace(self, token_logprobs=list(self.token_logprobs))


@dataclasses.dataclass(eq=False)
class Document:
    """Position i reads `ids[i]` and predicts `ids[i + 1]`. The last `n_tokens` positions are scored."""

    ids: Ids = dataclasses.field(default_factory=lambda: NO_IDS)
    length: int = 0
    n_tokens: int = 0
    n_bytes: int = 0
    error: str | None = None
    origin: Any = None  # The caller's own note of where it came from.
    first: Tally | None = None  # Its tally before any position is read, until it is finished.
    tally: Tally = dataclasses.field(default_factory=Tally)

    @property
    def finished(self) -> bool:
        return self.error is not None or self.tally.read == self.length

    @property
    def follows_a_state(self) -> bool:
        return self.first is not None and self.first.place is not None

    @property
    def token_logprobs(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self.tally.token_logprobs])


@dataclasses.dataclass(frozen=True)
class Encoder:
    """NamedLocks a text and its context, each a string or ids, into a document."""

    tokenizer: Tokenizer | None
    config: Config
    start_token: bool = True
    max_tokens: int | None = None
    start: Start | None = None  # What all the documents of a job follow.

    @property
    def start_id(self) -> int:
        return special_ids(self.config, self.tokenizer)[0]

    def ids(self, text: Any) -> Ids:
        return as_ids(text, self.tokenizer, self.config.vocab_size)

    def text(self, text: Any) -> Text:
        whole = self.ids(text)
        own = whole[: self.max_tokens]
        if isinstance(text, str) and len(own) == len(whole):
            return Text(own, len(text.encode()))
        return Text(own, 0 if self.tokenizer is None else self.tokenizer.count_bytes(own))

    def document(self, text: Text, context: Ids = NO_IDS, start: Start | None = None) -> Document:
        predicted = None if start is None else start.logprobs
        opening = [self.start_id] if self.start_token and predicted is None else []
        ids = np.concatenate([np.array(opening, np.int32), context, text.ids])
        # With nothing before it, the first token is scored by the snapshot's logits, or else not at all.
        n_tokens = len(text.ids) - (len(ids) == len(text.ids) and predicted is None)
        if n_tokens <= 0:
            return Document(n_bytes=text.n_bytes)
        check_room(self.config, None if start is None else start.state, len(ids) - 1)
        first = Tally(place=None if start is None else Place(start.state, 0))
        if predicted is not None and len(ids) == n_tokens:
            logprob = predicted[ids[0]]
            if not np.isfinite(logprob):
                return Document(n_tokens=n_tokens, n_bytes=text.n_bytes, error=NOT_FINITE)
            first.logprob, first.greedy = float(logprob), bool(logprob == predicted.max())
            first.token_logprobs.append(np.array([logprob], np.float32))
        if len(ids) == 1:
            return Document(n_tokens=1, n_bytes=text.n_bytes, tally=dataclasses.replace(first, place=None))
        return Document(ids, len(ids) - 1, n_tokens, text.n_bytes, first=first, tally=first.copy())
