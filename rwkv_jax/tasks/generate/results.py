"""What was generated, while it grows and when it is done."""

import copy
import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float

from rwkv_jax.display import markup
from rwkv_jax.display.words import counted
from rwkv_jax.engine.reading import Reached
from rwkv_jax.errors import UsageError
from rwkv_jax.snapshots.snapshot import SamplerState, Snapshot
from rwkv_jax.tasks.generate.settings import Settings
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.labels import whole_characters
from rwkv_jax.text.streaming import TextStream

Reason = Literal["length", "stop", "end"]


class _MadeOnUse:
    """A field that may be given a function, which is called when the field is first read."""

    def __get__(self, owner: Any, kind: Any = None) -> Snapshot | None:
        if owner is None:
            raise AttributeError("snapshot")  # So a dataclass takes it to have no default.
        if callable(value := vars(owner)["snapshot"]):
            value = vars(owner)["snapshot"] = value()
        return value

    def __set__(self, owner: Any, value: Snapshot | Callable[[], Snapshot] | None) -> None:
        vars(owner)["snapshot"] = value


@dataclasses.dataclass(frozen=True, eq=False)
class Generation:
    """An end token is in neither `tokens` nor `text`. A stop string or token is in `tokens` only.

    `logprobs` and `end_logprob` are the model's own, before any setting. `snapshot` has read `tokens`.
    """

    text: str | None
    tokens: list[int]
    logprobs: Float[np.ndarray, " T"]
    finish_reason: Reason
    end_logprob: float | None
    snapshot: _MadeOnUse = _MadeOnUse()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": self.snapshot}

    def __repr__(self) -> str:
        shown = reprlib.repr(self.tokens) if self.text is None else repr(self.text)
        return f"Generation({shown}, {self._summary()})"

    def _repr_html_(self) -> str:
        tokenizer = self.snapshot.tokenizer if self.snapshot else None
        if tokenizer is None and self.text is not None:  # There is no telling where its tokens begin.
            return markup.card(
                "Generation", self._summary(), markup.coloured([markup.ScoredText(self.text, None)])
            )
        pieces = [
            markup.ScoredText(text, float(self.logprobs[places].sum()))
            for text, places in whole_characters(tokenizer, self.tokens)
        ]
        key = markup.surprise_key("Hover for probabilities.")
        return markup.card("Generation", self._summary(), markup.coloured(pieces), key)

    def _summary(self) -> str:
        return f"{counted(len(self.tokens), 'token')}, finish_reason {self.finish_reason!r}"


def sampler_after(sampler: SamplerState, step: int, counts: Float[np.ndarray, " V"]) -> SamplerState:
    seen = np.flatnonzero(counts).astype(np.int32)
    return sampler._replace(step=step, seen=seen, counts=counts[seen])


class Draft:
    """One sample, on the host. `start` is where its prompt ended."""

    def __init__(
        self, start: Reached, settings: Settings, sampler: SamplerState, tokenizer: Tokenizer | None
    ) -> None:
        self.start, self.settings, self.sampler = start, settings, sampler
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.pieces: list[str] = []
        self.end_logprob: float | None = None
        self.reason: Reason | None = None if settings.max_tokens else "length"
        after = start.prompt.after
        # Only a generation that goes straight on has a character or a stop string to finish.
        before = after._tail if after and after._sampler and not start.read else b""
        self._text = tokenizer and TextStream(tokenizer, settings.stop_strings, before)
        self._grammar = settings.grammar and settings.grammar.copy()
        if self._grammar and self._grammar.complete and not self._grammar.allowed().any():
            self.reason = "stop"

    @property
    def step(self) -> int:
        """The draws made from its random stream."""
        return self.sampler.step + len(self.tokens) + (self.end_logprob is not None)

    def sampler_now(self, counts: Float[np.ndarray, " V"]) -> SamplerState:
        return sampler_after(self.sampler, self.step, counts)

    def allowed(self) -> Bool[np.ndarray, " V"] | None:
        """The tokens that its grammar lets come next, if it has one."""
        if self._grammar is None:
            return None
        allowed = self._grammar.allowed(self.settings.end_ids)
        allowed[[token for token, amount in self.settings.bias.items() if amount == -np.inf]] = False
        if not allowed.any():
            raise UsageError("Every token that the grammar allows next is banned, or ends the text too soon.")
        return allowed

    def add(self, token: int, logprob: float, fed: bool) -> None:
        if not fed:
            self.end_logprob = logprob
            return self.finish("end")
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.settings.stop_ids:
            return self.finish("stop")
        if self._text and (piece := self._text.push(token)):
            self.pieces.append(piece)
        if self._grammar:
            self._grammar.push(token)
        if (self._text and self._text.stopped) or (self._grammar and self._grammar.finished):
            self.finish("stop")
        elif len(self.tokens) == self.settings.max_tokens:
            self.finish("length")

    def finish(self, reason: Reason) -> None:
        self.reason = reason
        if self._text and (piece := self._text.flush()):
            self.pieces.append(piece)

    def copy(self) -> "Draft":
        twin = copy.copy(self)
        twin.tokens, twin.logprobs, twin.pieces = list(self.tokens), list(self.logprobs), list(self.pieces)
        twin._text = self._text and self._text.copy()
        return twin

    def result(self, snapshot: Snapshot | Callable[[], Snapshot] | None) -> Generation:
        assert self.reason is not None
        text = None if self._text is None else "".join(self.pieces)
        logprobs = np.array(self.logprobs, np.float32)
        return Generation(text, self.tokens, logprobs, self.reason, self.end_logprob, snapshot)
