"""The job that samples a text exactly as `lm.generate` does."""

import math
from typing import NamedTuple

import numpy as np

from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.reading import Reached, Reader
from rwkv_jax.errors import UsageError
from rwkv_jax.serving.engine.chunks import Passage
from rwkv_jax.serving.engine.jobs import Decoding, checked, moved_to, rows_at
from rwkv_jax.serving.engine.lanes import Lanes, Orders, Outcome, Rows
from rwkv_jax.serving.refusals import NotFinite, Overflowed
from rwkv_jax.tasks.generate.results import Draft
from rwkv_jax.tasks.generate.sampling import Scores, host_rules
from rwkv_jax.tasks.generate.seeds import Seed, sampler_state
from rwkv_jax.tasks.generate.settings import Settings


class Token(NamedTuple):
    """`top` is the likeliest ids in its place, with their log-probabilities."""

    id: int
    logprob: float | None  # None for a first token, with nothing before it.
    top: list[tuple[int, float]]


class Progress(NamedTuple):
    """The event of one step: the text that became safe to show, and the token, unless it was an end token."""

    text: str
    token: Token | None


class Sampling(Decoding):
    """Its result is a `Generation`. `sample` is its index among those that share the passage and the seed."""

    def __init__(
        self,
        reader: Reader,
        passage: Passage,
        settings: Settings,
        seed: Seed | None,
        *,
        sample: int = 0,
        top: int = 0,
        keep_state: bool = False,
        cache: PrefixCache | None = None,
    ) -> None:
        super().__init__(reader, [passage])
        ids, after = passage.prompt.ids, passage.prompt.after
        if not len(ids) and (after is None or after.logits is None):
            raise UsageError("The prompt has nothing to go on from. Give text, or the start token.")
        self._settings, self._top, self._keep_state, self._cache = settings, top, keep_state, cache
        self._sampler = sampler_state(seed, sample, after._sampler if after and not len(ids) else None)
        self._shown = 0

    def start(self, blank: Rows) -> list[Rows]:
        at = self.passages[0].at
        self._draft = Draft(at, self._settings, self._sampler, self.reader.tokenizer)
        rules, counts = host_rules([self._settings], [self._sampler], blank.logits.shape[1])
        if self._draft.reason:
            self._finish(at, counts)
        return [rows_at(at, blank)._replace(rules=rules, counts=counts)]

    def plan(self, lanes: Lanes, rows: list[int], orders: Orders) -> None:
        (row,), step = rows, self._draft.step
        if (allowed := self._draft.allowed()) is not None:
            orders.allowed[row] = allowed
        orders.sampled[row], orders.steps[row] = True, step
        orders.temperature[row] = self._settings.temperature(step)
        orders.wants_top |= self._top > 0

    def follow(self, lanes: Lanes, rows: list[int], outcome: Outcome) -> None:
        (row,), draft = rows, self._draft
        token, logprob, fed = outcome.tokens[row], outcome.logprobs[row], outcome.fed[row]
        if outcome.overflowed[row]:
            raise Overflowed
        if not math.isfinite(logprob):
            raise NotFinite
        draft.add(token, logprob, fed)
        top = []
        if self._top and outcome.top:
            logprobs, ids = (part[row, : self._top].tolist() for part in outcome.top)
            top = list(zip(ids, logprobs, strict=True))
        text, self._shown = "".join(draft.pieces[self._shown :]), len(draft.pieces)
        self.events.append(Progress(text, Token(token, logprob, top) if fed else None))
        if not draft.reason:
            return
        if self._cache is not None or self._keep_state:
            end = moved_to(draft.start, kept := lanes.take(row))
            if self._cache is not None:
                self.reader.remember(self._cache, end, draft.tokens)
            return self._finish(end, kept.counts)
        self.result = draft.result(None)

    def release(self) -> None:
        super().release()
        vars(self).pop("_draft", None)

    def _finish(self, end: Reached, counts: Scores) -> None:
        draft, snapshot = self._draft, None
        if self._keep_state:
            sampler = draft.sampler_now(np.asarray(counts)[0])
            snapshot = self.reader.snapshot(checked(end), draft.tokens, _sampler=sampler)
        self.result = draft.result(snapshot)
