"""A text to score, as a request that adds up its own results."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rwkv_jax.engine.request import MOST_ALTERNATIVES, Alternatives, Read, Start
from rwkv_jax.errors import UsageError
from rwkv_jax.model.capacity import check_room
from rwkv_jax.model.config import Config, special_ids
from rwkv_jax.model.stacked import unstacked
from rwkv_jax.model.state import State
from rwkv_jax.model.texts import NO_IDS, Ids, as_ids
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.text import Tokenizer

NOT_FINITE = "the model's result is not finite"
_LONGEST_TOKEN = 1024


def check_top(count: Any, vocab_size: int) -> int:
    """The number of alternatives to keep, for the option `top_logprobs`."""
    most = min(MOST_ALTERNATIVES, vocab_size)
    if count is not None and (
        not isinstance(count, int | np.integer) or isinstance(count, bool) or not 0 <= count <= most
    ):
        raise UsageError(f"top_logprobs is {count!r:.40}; it must be a whole number from 0 to {most}.")
    return int(count or 0)


class Text(NamedTuple):
    ids: Ids
    n_bytes: int


class Origin(Start):
    """A state that documents follow. Its logits, if it has any, score their first tokens."""

    @staticmethod
    def of(snapshot: Snapshot | None) -> "Origin | None":
        return Origin(snapshot._held, snapshot.logits) if snapshot else None

    def score(self, token: int) -> tuple[float, bool]:
        """Its log-probability, and whether none is likelier."""
        logits, top, total = self._softmax
        return float(logits[token]) - top - total, bool(logits[token] == top) and math.isfinite(total)

    @functools.cached_property
    def ranking(self) -> Alternatives:
        logits, top, total = self._softmax
        ids = np.argsort(-logits, kind="stable")[None, :MOST_ALTERNATIVES].astype(np.int32)
        with np.errstate(invalid="ignore"):
            return Alternatives((logits[ids].astype(np.float64) - top - total).astype(np.float32), ids)

    @functools.cached_property
    def _softmax(self) -> tuple[Float[np.ndarray, " V"], float, float]:
        """The logits, the largest, and the log of the sum of their exponentials relative to it."""
        logits = np.asarray(self.logits, np.float32)
        with np.errstate(invalid="ignore"):
            shifted = logits - (top := logits.max())
        return logits, float(top), math.log(np.exp(shifted, out=shifted).sum(dtype=np.float64))


@dataclasses.dataclass
class Tally:
    """A document's sums. One that is saved also has how far it had been `read`, and the state there."""

    read: int = 0
    logprob: float = 0.0
    greedy: bool = True
    token_logprobs: list[np.ndarray] = dataclasses.field(default_factory=list)
    alternatives: list[Alternatives] = dataclasses.field(default_factory=list)
    state: State | None = None


class Document(Read):
    """It reads `length` ids, and has the scores of `n_tokens`."""

    def __init__(
        self,
        ids: Ids = NO_IDS,
        after: Start | Read | None = None,
        *,
        n_tokens: int = 0,
        n_bytes: int = 0,
        error: str | None = None,
        keeps_tokens: bool = True,
        alternatives: int = 0,
    ) -> None:
        """Each of `ids` but the last is read, and predicts the next."""
        targets = ids[max(len(ids) - n_tokens, 1) :]
        super().__init__(ids[:-1], after if len(ids) > 1 else None, targets=targets, top=alternatives > 0)
        self.length, self.n_tokens, self.n_bytes, self.error = len(self.ids), n_tokens, n_bytes, error
        self.tally, self._keeps_tokens, self._alternatives = Tally(), keeps_tokens, alternatives
        self.origin: Any = None  # The caller's own note of where it came from.

    @property
    def finished(self) -> bool:
        return self.error is not None or self.read == self.length

    @property
    def token_logprobs(self) -> Float[np.ndarray, " T"]:
        if self.error or not self.n_tokens:
            return np.full(self.n_tokens, np.nan, np.float32)
        return np.concatenate(self.tally.token_logprobs)

    @property
    def alternatives(self) -> Alternatives:
        if self.error or not self.n_tokens:
            shape = self.n_tokens, self._alternatives
            return Alternatives(np.full(shape, np.nan, np.float32), np.full(shape, -1, np.int32))
        return Alternatives(*map(np.concatenate, zip(*self.tally.alternatives, strict=True)))

    def on_scores(
        self, logprobs: np.ndarray, total: float, is_greedy: bool, top: Alternatives | None
    ) -> None:
        if not self.is_finite:
            self.error, self.cancelled = NOT_FINITE, True
            return
        tally = self.tally
        tally.logprob += total
        tally.greedy &= is_greedy
        if self._keeps_tokens:
            tally.token_logprobs.append(logprobs.astype(np.float32))
        if top is not None:
            tally.alternatives.append(Alternatives(*(part[:, : self._alternatives].copy() for part in top)))
        if self.finished:  # It may wait long behind an earlier one.
            self.ids = self.targets = NO_IDS

    def saved(self, start: Start | None) -> Tally:
        """A copy of its tally, with the state that it has reached."""
        lists: Any = {name: list(getattr(self.tally, name)) for name in ("token_logprobs", "alternatives")}
        return dataclasses.replace(
            self.tally, read=self.read, state=unstacked(start.state) if start else None, **lists
        )

    def resume(self, saved: Tally) -> None:
        self.tally, self.sent, self.read = dataclasses.replace(saved, state=None), saved.read, saved.read
        self.after = None if saved.state is None else Start(saved.state)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns a text and its context, each a string or ids, into a document."""

    tokenizer: Tokenizer | None
    config: Config
    start_token: bool = True
    max_tokens: int | None = None
    start: Origin | None = None  # What all the documents of a job follow.
    token_logprobs: bool = True
    alternatives: int = 0  # The likeliest tokens to keep at each position.

    def ids(self, text: Any) -> Ids:
        return as_ids(text, self.tokenizer, self.config.vocab_size)

    def text(self, text: Any) -> Text:
        whole = self._first_ids(text)
        own = whole[: self.max_tokens]
        if isinstance(text, str) and len(own) == len(whole):
            return Text(own, len(text.encode()))
        return Text(own, 0 if self.tokenizer is None else self.tokenizer.count_bytes(own))

    def documents(self, texts: Sequence[Text], context: Ids, start: Origin | None) -> list[Document]:
        """Texts after one context, which is read once."""
        is_predicted = start is not None and start.logits is not None
        if self.start_token and not is_predicted:
            context = np.concatenate([self._opening, context]) if len(context) else self._opening
        if self.config.hybrid and (longest := max((len(text.ids) for text in texts), default=0)):
            check_room(self.config, unstacked(start.state) if start else None, len(context) + longest - 1)
        after: Start | Read | None = start
        if len(texts) > 1 and len(context) > 1:
            # Each text reads the context's last token itself, and so needs no logits from it.
            after, context = Read(context[:-1], start), context[-1:]
        first = start if is_predicted and not len(context) else None
        return [self._document(text, context, after, first) for text in texts]

    def _first_ids(self, text: Any) -> Ids:
        """The text's ids, or of a long one at least one more than `max_tokens`."""
        if not (isinstance(text, str) and (count := self.max_tokens)):
            return self.ids(text)
        # A cut can change the tokens near it, so the first ones must be the same with twice the text.
        size, before = _LONGEST_TOKEN + 4 * count, NO_IDS
        while 2 * size < len(text):
            ids = self.ids(text[:size])
            if len(before) > count and np.array_equal(ids[: count + 1], before[: count + 1]):
                return ids
            size, before = 2 * size, ids
        return self.ids(text)

    def _document(
        self, text: Text, context: Ids, after: Start | Read | None, first: Origin | None
    ) -> Document:
        # With nothing before it, the first token is scored by the snapshot's logits, or else not at all.
        n_tokens = len(text.ids) - (not len(context) and first is None)
        if n_tokens <= 0:
            return Document(n_bytes=text.n_bytes, alternatives=self.alternatives)
        document = Document(
            np.concatenate([context, text.ids]) if len(context) else text.ids,
            after,
            n_tokens=n_tokens,
            n_bytes=text.n_bytes,
            keeps_tokens=self.token_logprobs,
            alternatives=self.alternatives,
        )
        if first is not None:
            logprob, is_greedy = first.score(text.ids[0])
            document.is_finite, top = math.isfinite(logprob), first.ranking if self.alternatives else None
            document.on_scores(np.array([logprob]), logprob, is_greedy, top)
        return document

    @functools.cached_property
    def _opening(self) -> Ids:
        return np.array([special_ids(self.config, self.tokenizer)[0]], np.int32)
