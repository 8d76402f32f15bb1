"""Samples that are decoded together, a token a step."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rwkv_jax.generation.results import Draft, Generation
from rwkv_jax.generation.sampling import Rules, make_rules, sample
from rwkv_jax.generation.step import feed
from rwkv_jax.model.placing import off_mesh, place_rows
from rwkv_jax.runtime.capacity import check_overflow
from rwkv_jax.runtime.prefix_cache import PrefixCache
from rwkv_jax.runtime.reading import Reader
from rwkv_jax.runtime.rows import stack_rows, take_logits, take_row
from rwkv_jax.runtime.shapes import data_ways


@dataclasses.dataclass(frozen=True)
class Keeping:
    """Where the states of finished samples go."""

    snapshot: bool
    cache: PrefixCache | None


class Batch:
    """It has a private copy of the states. Each device's rows are a power of two, so few shapes compile."""

    def __init__(self, reader: Reader, drafts: Sequence[Draft], keeping: Keeping) -> None:
        self.reader, self.drafts, self._keeping = reader, list(drafts), keeping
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
        self.state, self.logits = feed(self.reader.model, self.state, self.logits, draw.tokens, draw.fed)
        check_overflow(self.reader.model.config, self.state)
        tokens, logprobs, fed = (part.tolist() for part in draw)
        for row, draft in live:
            draft.add(tokens[row], logprobs[row], fed[row])

    def results(self) -> list[Generation]:
        return [self.result(draft, row) for row, draft in enumerate(self.drafts)]

    def result(self, draft: Draft, row: int) -> Generation:
        """The result of a finished sample, whose state is in `row`."""
        if not math.isfinite(draft.end_logprob or 0):
            warnings.warn(
                f"The model's result is not finite for prompt {draft.start.row}, which ends there.",
                stacklevel=2,
            )
        keeping, snapshot = self._keeping, None
        if keeping.snapshot or keeping.cache is not None:
            end = draft.start._replace(state=take_row(self.state, row), logits=take_logits(self.logits, row))
            if keeping.cache is not None:
                self.reader.remember(keeping.cache, end, draft.tokens)
            if keeping.snapshot:
                sampler = draft.sampler_now(np.asarray(self.counts)[row])
                snapshot = self.reader.snapshot(end, draft.tokens, _sampler=sampler)
        return draft.result(snapshot)


_stack = jax.jit(jnp.stack)
