"""What was generated, while it grows and when it is done."""

import copy
import dataclasses
import math
import reprlib
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from rwkv_jax.display import markup
from rwkv_jax.display.words import counted
from rwkv_jax.engine.sampler import Settings
from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import NO_IDS, Ids
from rwkv_jax.snapshots.snapshot import SamplerState, Snapshot
from rwkv_jax.tasks.prompts import Prompt
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.labels import whole_characters
from rwkv_jax.text.reply import ReplyStream
from rwkv_jax.text.streaming import TextStream

Reason = Literal["length", "stop", "end"]


@dataclasses.dataclass(frozen=True, eq=False)
class Generation:
    """An end token is in neither `tokens` nor `text`. A stop string or token is in `tokens` only.

    `logprobs` and `end_logprob` are the model's own, before any setting. `snapshot` has read `tokens`.
    In a chat, `text` is the answer alone, and `tokens` also has those of any thought and calls.
    `top_ids`, `top_logprobs` and `values` are there on request, with a row for each of `tokens`.
    """

    text: str | None
    tokens: list[int]
    logprobs: Float[np.ndarray, " T"]
    _prompt_ids: Ids = dataclasses.field(default_factory=NO_IDS.copy, kw_only=True)
    top_ids: Int[np.ndarray, "T K"] | None = dataclasses.field(default=None, kw_only=True)
    top_logprobs: Float[np.ndarray, "T K"] | None = dataclasses.field(default=None, kw_only=True)
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, kw_only=True)
    finish_reason: Reason
    end_logprob: float | None
    snapshot: Snapshot | None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """It as the assistant's message, to add to a conversation."""
        more = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: x for key, x in more.items() if x}

    @property
    def prompt_ids(self) -> list[int]:
        """The ids that were read before `tokens`, with any start token. It lacks those of `after`."""
        return self._prompt_ids.tolist()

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


class Draft:
    """One sample's text, on the host. It has a piece of text for each token, and one more at its end."""

    def __init__(
        self, prompt: Prompt, settings: Settings, sampler: SamplerState, tokenizer: Tokenizer | None
    ) -> None:
        self.prompt, self.settings, self.sampler = prompt, settings, sampler
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.pieces: list[str] = []
        self.end_token = -1
        self.end_logprob: float | None = None
        self.reason: Reason | None = None if settings.max_tokens else "length"
        after = prompt.after
        # Only a generation that goes straight on has a character or a stop string to finish.
        self.before = after._tail if after and after._sampler and not len(prompt.ids) else b""
        self.reply = settings.reply and tokenizer and ReplyStream(settings.reply, tokenizer)
        self._text = self.reply or (tokenizer and TextStream(tokenizer, settings.stop_strings, self.before))
        self._grammar = self.reply.grammar if self.reply else settings.grammar and settings.grammar.copy()
        if self._grammar and self._grammar.is_empty:
            self.reason = "stop"

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.end_logprob or 0)

    @property
    def is_constrained(self) -> bool:
        return self._grammar is not None

    def allowed(self) -> Bool[np.ndarray, " V"] | None:
        """The tokens that its grammar lets come next, if it has one."""
        if self._grammar is None:
            return None
        allowed = self._grammar.allowed(self.settings.end_ids)
        allowed[[token for token, amount in self.settings.bias.items() if amount == -np.inf]] = False
        if not allowed.any():
            raise UsageError("Every token that the grammar allows next is banned, or ends the text too soon.")
        return allowed

    def add(self, token: int, logprob: float) -> None:
        if token in self.settings.end_ids or not math.isfinite(logprob):
            self.end_token, self.end_logprob = token, logprob
            return self.finish("end")
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.settings.stop_ids:
            self.pieces.append("")
            return self.finish("stop")
        self.pieces.append(self._text.push(token) if self._text else "")
        if self._grammar:
            self._grammar.push(token)
        if self.reply:
            self._grammar = self.reply.grammar
        if (self._text and self._text.stopped) or (self._grammar and self._grammar.finished):
            self.finish("stop")
        elif len(self.tokens) == self.settings.max_tokens:
            self.finish("length")

    def finish(self, reason: Reason) -> None:
        self.reason = reason
        self.pieces.append(self._text.flush() if self._text else "")

    def copy(self) -> "Draft":
        twin = copy.copy(self)
        twin.tokens, twin.logprobs, twin.pieces = list(self.tokens), list(self.logprobs), list(self.pieces)
        twin._text = copy.copy(self._text)
        return twin

    def result(self, snapshot: Snapshot | None) -> Generation:
        assert self.reason is not None
        text = None if self._text is None else "".join(self.pieces)
        logprobs = np.array(self.logprobs, np.float32)
        parts = ("".join(self.reply.thoughts) or None, self.reply.calls) if self.reply else (None, [])
        ending = self.reason, self.end_logprob, snapshot
        return Generation(text, self.tokens, logprobs, *ending, *parts, _prompt_ids=self.prompt.ids)
