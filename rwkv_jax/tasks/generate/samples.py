"""The request that samples one text."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.prefix_cache import Entry, PrefixCache
from rwkv_jax.engine.request import BurstInputs, Decode, Drawn, Start
from rwkv_jax.engine.sampler import Settings, sampler_after
from rwkv_jax.errors import UsageError
from rwkv_jax.model.capacity import outgrown
from rwkv_jax.tasks.generate.results import Draft, Generation
from rwkv_jax.tasks.generate.seeds import Seed, sampler_state
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.read import Reading


@dataclasses.dataclass(frozen=True)
class StateKeeper:
    """Where the states of finished samples go: to their results' snapshots, and to a cache."""

    reader: Reader
    snapshot: bool
    cache: PrefixCache | None

    @property
    def is_any(self) -> bool:
        return self.snapshot or self.cache is not None

    def result(self, draft: Draft, take: Callable[[], Start]) -> Generation:
        """`take` gives the state that has read the draft's tokens."""
        if not self.is_any:
            return draft.result(None)
        end, prompt, tokens = take(), draft.prompt, draft.tokens
        if self.cache is not None and 0 < len(tokens) <= prompt.room and draft.is_finite:
            ids = np.concatenate([prompt.ids, tokens])
            self.cache._keep(self.reader.prefixes(prompt.after, ids), Entry(len(ids), end.state, end.logits))
        if not self.snapshot:
            return draft.result(None)
        draws = len(tokens) + (draft.end_logprob is not None)
        sampler = sampler_after(draft.sampler, tokens, draws, draft.settings.penalty_decay)
        fields = {"_sampler": sampler, "metadata": dict(draft.reply.rules.metadata) if draft.reply else {}}
        return draft.result(self.reader.snapshot(prompt, len(prompt.ids), end, tokens, **fields))


def check_prompt(prompt: Prompt, name: str) -> None:
    if not len(prompt.ids) and (prompt.after is None or prompt.after.logits is None):
        raise UsageError(f"{name} has nothing to go on from. Give text, or the start token.")


def first_draft(reader: Reader, prompt: Prompt, settings: Settings, seed: Seed | None, index: int) -> Draft:
    """`index` is its place among the samples that share the prompt and the seed."""
    earlier = prompt.after._sampler if prompt.after and not len(prompt.ids) else None
    return Draft(prompt, settings, sampler_state(seed, index, earlier), reader.tokenizer)


class Sample(Decode):
    """It ends with one result. With `top`, it also keeps that many alternatives for each token."""

    def __init__(
        self,
        reading: Reading,
        settings: Settings,
        seed: Seed | None,
        index: int,
        keeping: StateKeeper,
        top: int = 0,
    ) -> None:
        self.draft = first_draft(keeping.reader, reading.prompt, settings, seed, index)
        super().__init__(reading, settings, self.draft.sampler, self.draft.before)
        self.is_watched = self.draft.is_constrained or top > 0
        self.results: list[Generation] = []
        self.alternatives: list[list[tuple[int, float]]] = []
        self._keeping, self._top, self.keeps_states = keeping, top, keeping.is_any
        # A hybrid can draw one more token than its cache can hold, if nothing is to follow that.
        self._most = int(min(settings.max_tokens, reading.prompt.room + 1))
        self._ordered, self._is_halted = 0, False

    def order(self, batch: Batch, rows: list[int], orders: BurstInputs) -> None:
        if self.draft.reason:  # It had nothing to draw.
            self.finished = True
            return
        (row,), first, draft = rows, self.sampler.step + self._ordered, self.draft
        most = int(min(self._most, draft.reply.limit)) if draft.reply else self._most
        if draft.is_constrained or self._top:
            most = min(most, len(draft.tokens) + 1)
        if (count := min(batch.burst, most - self._ordered)) <= 0:
            return
        if draft.is_constrained:
            if (allowed := self._allowed()) is None:
                return
            batch.allowed[row] = allowed
        batch.wants_top |= self._top > 0
        orders.temperature[:count, row] = list(map(self.settings.temperature, range(first, first + count)))
        orders.tokens[row], orders.step[row], orders.resume[row] = count, first, self._is_halted
        self._ordered, self._is_halted = self._ordered + count, False

    def follow(self, batch: Batch, rows: list[int], drawn: Drawn) -> None:
        (row,), draft = rows, self.draft
        count = drawn.counts[row]
        tokens, logprobs = drawn.tokens[row, :count].tolist(), drawn.logprobs[row].tolist()
        for token, logprob in zip(tokens, logprobs, strict=False):
            draft.add(token, logprob)
        if self._top and drawn.top and count:
            logprobs, ids = (part[row, : self._top].tolist() for part in drawn.top)
            self.alternatives.append(list(zip(ids, logprobs, strict=True)))
        if len(draft.tokens) > draft.prompt.room and (self._keeping.snapshot or not draft.reason):
            raise outgrown(self._keeping.reader.model.config)
        self.finished, self.is_finite = bool(draft.reason), draft.is_finite
        self.is_watched = draft.is_constrained or self._top > 0
        if count and drawn.halted[row]:
            # It was no stop string after all, and the next burst has passed it by.
            self._ordered, self._is_halted = len(draft.tokens), True

    def _allowed(self) -> np.ndarray | None:
        """The mask for its next token, or None to rest until that is ready."""
        return self.draft.allowed()

    def on_end(self, states: list[Start]) -> None:
        self.results = [self._keeping.result(self.draft, states.pop)]
