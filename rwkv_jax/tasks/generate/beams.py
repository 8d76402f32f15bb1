"""Beam search. A sequence's score is the sum of its log-probabilities, with any bias and penalties."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.programs import rules_of
from rwkv_jax.engine.request import BurstInputs, Decode, Start
from rwkv_jax.engine.sampler import Draw, PerRow, Rules, Scores, Settings, count, holds, steer
from rwkv_jax.model.capacity import outgrown
from rwkv_jax.tasks.generate.results import Draft, Generation
from rwkv_jax.tasks.generate.samples import StateKeeper, first_draft
from rwkv_jax.tasks.generate.seeds import Seed
from rwkv_jax.tasks.read import Reading


class Search(Decode):
    """Its results are the `n` best sequences found, best first. It has all `size` rows of its batch."""

    is_watched = True

    def __init__(
        self,
        reading: Reading,
        settings: Settings,
        seed: Seed | None,
        keeping: StateKeeper,
        beams: int,
        n: int,
        size: int,
    ) -> None:
        self.draft = first_draft(keeping.reader, reading.prompt, settings, seed, 0)
        super().__init__(reading, settings, self.draft.sampler)
        self.width, self._keeping, self._beams, self._n = size, keeping, beams, n
        self._live, self._totals = {0: self.draft}, np.where(np.arange(size), -np.inf, 0).astype(np.float32)
        self._ended: list[tuple[float, Draft, int]] = []  # Their rows have yet to read their last tokens.
        self._best: list[tuple[float, Generation]] = []
        self._origin: list[Start] = []  # The state before any token, in case no sequence is found.
        # Otherwise scores only fall, and a beam that is behind the finished sequences stays behind.
        self._may_rise = (
            max(0, *settings.bias.values(), -settings.presence_penalty, -settings.frequency_penalty) > 0
        )

    @property
    def results(self) -> list[Generation]:
        return [result for _, result in self._best]

    def order(self, batch: Batch, rows: list[int], orders: BurstInputs) -> None:
        if self._keeping.is_any:
            self._origin = self._origin or batch.take([0])
        while self._ended:
            total, draft, row = self._ended.pop(0)
            if len(self._best) < self._n or total > self._best[-1][0]:
                found = total, self._keeping.result(draft, batch.take([row]).pop)
                self._best = sorted([*self._best, found], key=lambda pair: -pair[0])[: self._n]
        is_open = self._may_rise or len(self._best) < self._n or self._totals.max() > self._best[-1][0]
        if self._live and is_open and not self.draft.reason:
            return self._extend(batch, orders)
        self.finished = True
        if not self._best:
            if not self.draft.reason:  # No beam's logits were finite.
                self.draft.add(0, np.nan)
            self.is_finite, self._best = (
                self.draft.is_finite,
                [(0, self._keeping.result(self.draft, self._origin.pop))],
            )

    def on_end(self, states: list[Start]) -> None:
        self._origin, self._live = [], {}

    def _extend(self, batch: Batch, orders: BurstInputs) -> None:
        tables = batch.rows.tables
        rules = rules_of(tables, orders)
        totals, parents, draw, counts = _expand(batch.rows.logits, rules, tables.counts, self._totals)
        batch.reorder(parents, counts)
        earlier, self._live, self._totals = self._live, {}, np.full(self.width, -np.inf, np.float32)
        columns = (part.tolist()[: self._beams] for part in (totals, parents, *draw))
        for row, (total, parent, token, logprob, fed) in enumerate(zip(*columns, strict=True)):
            if total == -np.inf:
                break
            draft = earlier[parent].copy()
            draft.add(token, logprob)
            if len(draft.tokens) > draft.prompt.room:
                raise outgrown(self._keeping.reader.model.config)
            orders.given[row], orders.tokens[row] = token, fed
            if draft.reason:
                self._ended.append((total, draft, row))
            else:
                self._live[row], self._totals[row] = draft, total


@jax.jit
def _expand(
    logits: Scores, rules: Rules, counts: Scores, totals: PerRow
) -> tuple[PerRow, Int[Array, " B"], Draw, Scores]:
    """The best ways to add a token to any beam: their totals, their beams, their tokens and their counts."""
    logprobs = jax.nn.log_softmax(logits)
    scores = totals[:, None] + steer(logprobs, rules, counts)
    totals, places = lax.top_k(jnp.where(jnp.isnan(scores), -jnp.inf, scores).ravel(), len(logits))
    parents, tokens = jnp.divmod(places, logits.shape[1])
    fed: Bool[Array, " B"] = ~holds(rules.ends[parents], tokens)
    return (
        totals,
        parents,
        Draw(tokens, logprobs[parents, tokens], fed),
        count(counts[parents], rules, tokens, fed),
    )
