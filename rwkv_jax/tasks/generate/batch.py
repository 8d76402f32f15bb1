"""Samples that are decoded together, a token a step."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.reading import Reader
from rwkv_jax.engine.rows import stack_rows, take_logits, take_row
from rwkv_jax.engine.shapes import data_ways
from rwkv_jax.model.capacity import check_overflow
from rwkv_jax.model.placing import off_mesh, place_rows
from rwkv_jax.model.state import State
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.generate.results import Draft, Generation, sampler_after
from rwkv_jax.tasks.generate.sampling import Rules, make_rules, sample
from rwkv_jax.tasks.generate.step import Feeder

_EAGER_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Keeping:
    """Where the states of finished samples go."""

    snapshot: bool
    cache: PrefixCache | None


class Batch:
    """It has a private copy of the states. Each device's rows are a power of two, so few shapes compile."""

    def __init__(self, reader: Reader, drafts: Sequence[Draft], keeping: Keeping) -> None:
        self.reader, self.drafts, self._keeping = reader, list(drafts), keeping
        self.feed = Feeder(reader.model, reader.mode)
        mesh, ways = reader.model.mesh, data_ways(reader.model)
        self.size = ways << ((len(drafts) - 1) // ways).bit_length()
        padded = [*drafts, *[drafts[0]] * (self.size - len(drafts))]
        self.state = stack_rows([draft.start.state for draft in drafts], self.size, mesh)
        self.logits = _stack(off_mesh([draft.start.logits for draft in padded]))
        self.rules, self.counts = make_rules(
            [draft.settings for draft in padded], [draft.sampler for draft in padded], self.logits.shape[1]
        )
        if mesh is not None:
            self.logits, (*rules, self.counts) = place_rows((self.logits, (*self.rules, self.counts)), mesh)
            self.rules = Rules(*rules)

    def advance(self) -> None:
        """Add a token to each unfinished sample. The device is left reading them while the host decodes."""
        live = [(row, draft) for row, draft in enumerate(self.drafts) if not draft.reason]
        temperature, steps = np.zeros(self.size, np.float32), np.zeros(self.size, np.uint32)
        active = np.zeros(self.size, bool)
        for row, draft in live:
            step = draft.step
            temperature[row], steps[row], active[row] = draft.settings.temperature(step), step, True
        allowed = None
        if any(draft.settings.grammar for draft in self.drafts):
            allowed = np.ones(self.logits.shape, bool)
            for row, draft in live:
                if (mask := draft.allowed()) is not None:
                    allowed[row] = mask
        draw, self.counts = sample(self.logits, self.rules, self.counts, temperature, steps, active, allowed)
        for part in draw:
            part.copy_to_host_async()
        self.state, self.logits = self.feed(self.state, self.logits, draw.tokens, draw.fed)
        check_overflow(self.reader.model.config, self.state)
        tokens, logprobs, fed = (part.tolist() for part in draw)
        for row, draft in live:
            draft.add(tokens[row], logprobs[row], fed[row])

    def results(self) -> list[Generation]:
        """A large batch's snapshots are cut from it when they are first used, which few of them are."""
        return [self.result(draft, row, self.size > _EAGER_ROWS) for row, draft in enumerate(self.drafts)]

    def result(self, draft: Draft, row: int, later: bool = False) -> Generation:
        """The result of a finished sample, whose state is in `row`."""
        if not math.isfinite(draft.end_logprob or 0):
            warnings.warn(
                f"The model's result is not finite for prompt {draft.start.row}, which ends there.",
                stacklevel=2,
            )
        state, logits, counts, sampler, step = self.state, self.logits, self.counts, draft.sampler, draft.step

        @functools.cache
        def cut() -> dict[str, Any]:
            return {"state": take_row(state, row), "logits": take_logits(logits, row)}

        if self._keeping.cache is not None:
            self.reader.remember(self._keeping.cache, draft.start._replace(**cut()), draft.tokens)
        if not self._keeping.snapshot:
            return draft.result(None)
        # Signed now, so that the result does not hold the weights, which the user may donate or drop.
        signed = self.reader.snapshot(draft.start._replace(state=State(()), logits=None), draft.tokens)

        def snapshot() -> Snapshot:
            after = sampler_after(sampler, step, np.asarray(counts)[row])
            return dataclasses.replace(signed, **off_mesh(cut()), _sampler=after)

        return draft.result(snapshot if later else snapshot())


_stack = jax.jit(jnp.stack)
