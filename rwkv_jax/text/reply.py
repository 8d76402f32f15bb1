"""A chat's reply as it is drawn: a thought, and then an answer or calls. Each part has its own rules."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

from rwkv_jax.text.calls import FENCED, CallFormat, read_calls
from rwkv_jax.text.grammar import Either, Grammar
from rwkv_jax.text.streaming import TextStream
from rwkv_jax.text.tokenizer import Tokenizer

# The second lacks its ">", which shares a token with what follows.
THOUGHT_START, THOUGHT_END = "<think>", "</think"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyRules:
    """What one reply may be. Each sample copies the grammars."""

    stops: tuple[str, ...]  # Of the answer.
    next_turn: str  # It also ends a thought, or an answer that has not begun.
    is_open: bool  # Whether the prompt ends in a tag that lacks its ">".
    is_thinking: bool  # Whether the prompt ends inside a thought.
    is_begun: bool  # Whether the reply continues a message.
    budget: int | None = None
    bridge: str = ""  # What `closing` makes follow `THOUGHT_END`.
    closing: Grammar | None = None
    answer: Grammar | None = None
    form: CallFormat = FENCED
    opener: Grammar | None = None  # What may take the place of `answer`.
    call: Grammar | None = None
    must_call: bool = False
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the reply's snapshot.

    @property
    def turning_points(self) -> tuple[str, ...]:
        """Texts after which the rules change, so that a device must not draw past them."""
        points = [self.next_turn, self.form.opener if self.call else ""]
        points += [THOUGHT_START, THOUGHT_END] if self.closing else []
        return tuple(filter(None, points))


def _shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (Characters are what is meant.)


class _Trimmer:
    """Drops the white space at the end of a text that comes in pieces, and perhaps at its start."""

    def __init__(self, keep_start: bool = False) -> None:
        self._held, self._is_begun = "", keep_start

    def __call__(self, piece: str) -> str:
        text = self._held + piece if self._is_begun else piece.lstrip()
        shown = text.rstrip()
        self._held, self._is_begun = text[len(shown) :], self._is_begun or bool(shown)
        return shown


class ReplyStream:
    """A `TextStream` that gives out only the answer. `thoughts` has a piece for each `push` and `flush`.

    `grammar` is what the next token must follow, if anything. Whoever draws a token also pushes it there.
    """

    def __init__(self, rules: ReplyRules, tokenizer: Tokenizer) -> None:
        self.rules, self.stopped = rules, False
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.grammar: Grammar | Either | None = None
        self.thought_tokens = 0
        self.limit: float = math.inf  # The number of tokens at which the thought is made to end.
        self._tokenizer, self._characters = tokenizer, TextStream(tokenizer)
        self._part: Callable[[str], str] = self._start
        self._stream = TextStream(tokenizer)
        self._trim: Callable[[str], str] = _Trimmer()
        self._held, self._may_think = "", rules.answer is None
        # Text that belongs to no part, and what begins after it.
        self._skipped = ">" * rules.is_open
        self._then = self._begin_thought if rules.is_thinking else self._begin_answer
        if rules.is_thinking and rules.budget is not None:
            self.limit = rules.budget
        if not self._skipped:
            self._then()

    def push(self, id_: int) -> str:
        return self.push_text(self._characters.push(id_))

    def push_text(self, text: str) -> str:
        self.thoughts.append("")
        self.thought_tokens += self._part == self._think or (
            self.rules.is_thinking and len(self.thoughts) == 1
        )
        shown = self._take(text)
        if len(self.thoughts) >= self.limit:
            assert self.rules.closing
            self.grammar, self.limit = self.rules.closing.copy(), math.inf
        return shown

    def flush(self) -> str:
        self.thoughts.append("")
        if self._part == self._think:
            self.thoughts[-1] = self._trim(self._stream.flush())
        elif self._part == self._call:
            self.calls = read_calls(self._held, self.rules.form)
            return "" if self.calls else self.rules.form.opener + self._held
        elif self._part == self._answer:
            return self._trim(self._stream.flush())
        elif not self.stopped:
            return self._held if self.rules.answer else self._held.strip()
        return ""

    def _take(self, text: str) -> str:
        if self._skipped:
            same = len(_shared_start(self._skipped, text))
            self._skipped, text = self._skipped[same:] if same == len(text) else "", text[same:]
            if self._skipped:
                return ""
            self._then()
        return self._part(text)

    def _begin_thought(self) -> None:
        stops = tuple(filter(None, (THOUGHT_END, self.rules.next_turn)))
        self._part, self._stream, self._may_think = self._think, TextStream(self._tokenizer, stops), False

    def _think(self, text: str) -> str:
        self.thoughts[-1] += self._trim(self._stream.push_text(text))
        if not self._stream.stopped:
            return ""
        if not (rest := self._stream.rest).startswith(THOUGHT_END):
            self.stopped = True
            return ""
        rules, rest = self.rules, rest.removeprefix(THOUGHT_END)
        self._part, self._then, self._skipped, self.limit = self._start, self._begin_answer, ">", math.inf
        if self.grammar:  # Its budget ran out.
            self._skipped = rules.bridge
        elif rules.closing and (rules.answer or rules.must_call):
            self._skipped, rest = rules.bridge, _shared_start(rules.bridge, rest)
            self.grammar = rules.closing.after(THOUGHT_END + rest)
        return self._take(rest)

    def _begin_answer(self) -> None:
        rules, self._held = self.rules, ""
        self.grammar = rules.answer and rules.answer.copy()
        if rules.must_call:
            self._begin_call(rules.form.gap)
        elif rules.answer and rules.opener:
            self.grammar = Either([rules.answer.copy(), rules.opener.copy()])
        elif rules.is_begun and not rules.is_thinking:
            self._begin_text()

    def _start(self, text: str) -> str:
        """Hold the first words until it is plain what they begin."""
        rules, self._held = self.rules, self._held + text
        words = self._held if rules.answer else self._held.lstrip()
        thought = THOUGHT_START if self._may_think else ""
        opener = rules.form.opener if rules.call else ""
        label = rules.next_turn.lstrip()
        is_after_gap = self._held.removesuffix(words).endswith(rules.next_turn.removesuffix(label))
        turn = label if is_after_gap and not rules.answer else ""
        if thought and words.startswith(thought):
            self._held = ""
            self._begin_thought()
            self.limit = math.inf if rules.budget is None else len(self.thoughts) + rules.budget
            return self._think(words.removeprefix(thought))
        if opener and words.startswith(opener) and self._begin_call(words.removeprefix(opener)):
            return ""
        if turn and words.startswith(turn):
            self.stopped = True
            return ""
        if any(start.startswith(words) for start in (thought, opener, turn)):
            return ""
        self._begin_text()
        return self._answer(words)

    def _begin_text(self) -> None:
        rules = self.rules
        may_call = rules.call and not rules.answer and rules.form != FENCED
        self._stream = TextStream(self._tokenizer, rules.stops + (rules.form.opener,) * bool(may_call))
        self._part, self._trim = self._answer, str if rules.answer else _Trimmer(keep_start=True)

    def _answer(self, text: str) -> str:
        shown = self._trim(self._stream.push_text(text))
        if self._stream.stopped:
            rest, opener = self._stream.rest, self.rules.form.opener
            if rest.startswith(self.rules.stops):
                self.stopped = True
            elif not self._begin_call(rest.removeprefix(opener)):
                shown += self._trim(opener)
                self._begin_text()
                shown += self._answer(rest.removeprefix(opener))
        return shown

    def _begin_call(self, text: str) -> bool:
        """`text` came after the opener, and may show that it opens something else."""
        if (grammar := self.rules.call and self.rules.call.after(text)) is not None:
            self._part, self._held, self.grammar = self._call, text, grammar
        return grammar is not None

    def _call(self, text: str) -> str:
        self._held += text
        return ""
