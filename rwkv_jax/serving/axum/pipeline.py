"""A pipeline, and the job that generates with one."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.request import BurstInputs, Decode, Start
from rwkv_jax.engine.sampler import PLAIN
from rwkv_jax.errors import UsageError
from rwkv_jax.model.capacity import outgrown
from rwkv_jax.serving.axum.components import Data, Guidance, Sampler, Scores, Terminal, Transformer
from rwkv_jax.serving.jobs import Job, check_requests, own_tokens
from rwkv_jax.serving.pacing import Pacer
from rwkv_jax.serving.refusals import NotFinite
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.generate.seeds import sampler_state
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.read import Reading

MOST_TRANSFORMERS = 64


class Choice(Data):
    """Samplers and normalizers remember nothing, so their flags change nothing."""

    transformers: list[list[bool]] | None = None
    sampler: bool | None = None
    normalizer: bool | None = None


@dataclasses.dataclass
class Pipeline:
    """Requests work on a twin, and keep it only if they succeed."""

    transformers: list[list[Transformer]]  # A chain for each state.
    sampler: Sampler
    terminal: Terminal
    normalizer: Guidance | None

    def check(self) -> None:
        if self.normalizer and self.normalizer.states > len(self.transformers):
            raise UsageError(
                f"The gammas are for {self.normalizer.states} states, the main one included, "
                f"and `transformers` is for {len(self.transformers)}."
            )
        if max(map(len, self.transformers)) > MOST_TRANSFORMERS:
            raise UsageError(f"A state may have at most {MOST_TRANSFORMERS} transformers.")

    def twin(self) -> "Pipeline":
        chains = [[transformer.twin() for transformer in chain] for chain in self.transformers]
        return dataclasses.replace(self, transformers=chains)

    def chosen(self, choice: bool | Choice | None) -> list[tuple[int, Transformer]]:
        """The transformers that `choice` says yes to, each with the index of its state."""
        flags = choice.transformers if isinstance(choice, Choice) else None
        shape = list(map(len, self.transformers))
        if flags is None:
            flags = [[choice is not False] * length for length in shape]
        if list(map(len, flags)) != shape:
            raise UsageError(f"Give a flag for each transformer: the pipeline's chains have lengths {shape}.")
        return [(state, part) for state, index, part in self._parts() if flags[state][index]]

    def record(self, tokens: Sequence[Sequence[int]], choice: bool | Choice | None = True) -> None:
        for state, transformer in self.chosen(choice):
            transformer.record(tokens[state])

    def reset(self, choice: bool | Choice | None = True) -> None:
        for _, transformer in self.chosen(choice):
            transformer.reset()

    @property
    def exhausted(self) -> bool:
        return any(part.exhausted for _, _, part in self._parts())

    def choose(self, logits: Sequence[Scores]) -> int:
        scores = [row.astype(np.float64) for row in logits]
        with np.errstate(all="ignore"):
            for state, _, transformer in self._parts():
                scores[state] = transformer.transform(scores[state])
            mixed = self.normalizer.combine(scores) if self.normalizer else scores[0]
            return self.sampler.draw(mixed, secrets.randbits(32))

    def _parts(self) -> Iterator[tuple[int, int, Transformer]]:
        for state, chain in enumerate(self.transformers):
            yield from ((state, index, part) for index, part in enumerate(chain))


class Inferred(NamedTuple):
    text: str
    tokens: list[int]
    end_reason: str
    snapshots: list[Snapshot]  # They have not read the last token.


class _Guided(Decode):
    """A row for each state. `choose` takes all their logits, and gives the token that all read, or None."""

    is_watched = keeps_states = True

    def __init__(
        self, starts: Sequence[Start], choose: Callable[[list[Scores]], int | None], pacer: Pacer
    ) -> None:
        super().__init__(starts[0], PLAIN, sampler_state((0,), 0, None))
        self.width, self.others, self._choose = len(starts), starts[1:], choose
        self._pacer = pacer
        self.ends: list[Start] = []

    def order(self, batch: Batch, rows: list[int], orders: BurstInputs) -> None:
        is_ready, token = self._pacer.poll(
            lambda: functools.partial(self._choose, [*map(batch.logits, rows)])
        )
        self.finished = is_ready and token is None
        if token is not None:
            orders.given[rows], orders.tokens[rows] = token, 1

    def on_end(self, states: list[Start]) -> None:
        self.ends = states


class Inference(Job):
    """One token is chosen on the host from all the states' logits, and given to every state."""

    def __init__(
        self,
        reader: Reader,
        prompts: Sequence[Prompt],
        pipeline: Pipeline,
        max_tokens: int,
        reset: bool | Choice | None,
    ) -> None:
        super().__init__(own_tokens(prompts), len(prompts))
        self._reader, self._prompts, self._reason = reader, prompts, ""
        self._pipeline, self._max_tokens, self._reset = pipeline, max_tokens, reset
        self._tokens: list[int] = []
        self._bytes = bytearray()

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        self.requests = [Reading(self._reader, prompt, keep=True, cache=cache) for prompt in self._prompts]
        for reading in self.requests:
            engine.submit(reading)

    def advance(self, engine: Engine) -> None:
        check_requests(self.requests)
        requests: Any = self.requests
        if isinstance(requests[0], _Guided):
            requests[0].is_watched = not self.is_resting
        if not all(request.finished for request in requests):
            return
        if not isinstance(requests[0], _Guided):
            starts = [reading.reached[-1].start for reading in requests]
            self.requests = [_Guided(starts, self._choose, self.pacer)]
            return engine.submit(self.requests[0])
        snapshots = [
            self._reader.snapshot(prompt, len(prompt.ids), end, self._tokens[:-1], _sampler=None)
            for prompt, end in zip(self._prompts, requests[0].ends, strict=True)
        ]
        self.result = Inferred(self._bytes.decode(errors="replace"), self._tokens, self._reason, snapshots)

    def _choose(self, logits: list[Scores]) -> int | None:
        if len(self._tokens) > min(prompt.room for prompt in self._prompts):
            raise outgrown(self._reader.model.config)
        if not all(np.isfinite(row).all() for row in logits):
            raise NotFinite
        self._tokens.append(token := self._pipeline.choose(logits))
        self._reason = self._end_reason(token) or ""
        return None if self._reason else token

    def _end_reason(self, token: int) -> str | None:
        pipeline, tokenizer = self._pipeline, self._reader.tokenizer
        assert tokenizer is not None
        if token not in tokenizer.end_ids:
            self._bytes += tokenizer.token_bytes(token)
        if pipeline.terminal.fires(self._bytes.decode(errors="replace"), len(self._tokens)):
            return "by_terminal"
        if token in tokenizer.end_ids:
            return "by_eos"
        if len(self._tokens) >= self._max_tokens:
            return "by_max_tokens"
        pipeline.record([[token]] * self.slots)
        if pipeline.exhausted:
            pipeline.reset(self._reset)
            return "by_exhaustion"
        return None
