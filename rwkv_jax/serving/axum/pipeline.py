"""A pipeline, and the job that generates with one."""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rwkv_jax.engine.reading import Prompt, Reader
from rwkv_jax.errors import UsageError
from rwkv_jax.serving.axum.components import Data, Guidance, Sampler, Scores, Terminal, Transformer
from rwkv_jax.serving.engine.chunks import Passage
from rwkv_jax.serving.engine.jobs import Decoding, moved_to, rows_at
from rwkv_jax.serving.engine.lanes import Lanes, Orders, Rows
from rwkv_jax.serving.refusals import NotFinite, Overflowed
from rwkv_jax.snapshots.snapshot import Snapshot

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


class Inference(Decoding):
    """One token is chosen on the host from all the states' logits, and given to every state."""

    def __init__(
        self,
        reader: Reader,
        prompts: Sequence[Prompt],
        pipeline: Pipeline,
        max_tokens: int,
        reset: bool | Choice | None,
    ) -> None:
        super().__init__(reader, list(map(Passage, prompts)), len(prompts))
        self._pipeline, self._max_tokens, self._reset = pipeline, max_tokens, reset
        self._tokens: list[int] = []
        self._bytes = bytearray()

    def start(self, blank: Rows) -> list[Rows]:
        return [rows_at(passage.at, blank) for passage in self.passages]

    def plan(self, lanes: Lanes, rows: list[int], orders: Orders) -> None:
        logits, overflowed = zip(*map(lanes.logits, rows), strict=True)
        if any(overflowed):
            raise Overflowed
        if not all(np.isfinite(row).all() for row in logits):
            raise NotFinite
        self._tokens.append(token := self._pipeline.choose(logits))
        if not (reason := self._end_reason(token)):
            orders.given[rows] = token
            return
        ends = [
            moved_to(passage.at, lanes.take(row)) for passage, row in zip(self.passages, rows, strict=True)
        ]
        snapshots = [self.reader.snapshot(end, self._tokens[:-1], _sampler=None) for end in ends]
        self.result = Inferred(self._bytes.decode(errors="replace"), self._tokens, reason, snapshots)

    def _end_reason(self, token: int) -> str | None:
        pipeline, tokenizer = self._pipeline, self.reader.tokenizer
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
