"""Text as it is generated."""

from collections.abc import Iterator

import numpy as np

from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.prefix_cache import Entry
from rwkv_jax.engine.request import Start
from rwkv_jax.memory import explaining_memory
from rwkv_jax.tasks.generate.results import Draft, Generation
from rwkv_jax.tasks.generate.samples import Sample, StateKeeper
from rwkv_jax.tasks.read import Reading, read_all
from rwkv_jax.tasks.running import warn_of_failures


class Stream(Iterator[str]):
    """Yields pieces that join to the whole text. `result` is None until it has ended or is closed."""

    def __init__(self, reading: Reading, sample: Sample, keeping: StateKeeper) -> None:
        self.result: Generation | None = None
        self._reading, self._sample, self._keeping = reading, sample, keeping
        replicas = keeping.reader.replicas
        self._engine: Engine | None = Engine(replicas, iter([sample]), places=replicas.places()[:1])
        self._taken = self._thoughts_taken = 0

    def __next__(self) -> str:
        while (piece := self._peek()) is not None:
            self._taken += 1
            if piece:
                return piece
        raise StopIteration

    def thoughts(self) -> Iterator[str]:
        """In a chat, the pieces of the thought. It ends where the answer begins, so go through it first."""
        reply = self._engine and self._sample.draft.reply
        while reply and (piece := self._peek()) is not None:
            thought = "".join(reply.thoughts[self._thoughts_taken : self._taken + 1])
            self._thoughts_taken, self._taken = self._taken + 1, self._taken + (not piece)
            if thought:
                yield thought
            if piece:
                return

    @explaining_memory("generating")
    def _peek(self) -> str | None:
        """The next token's piece, which may be empty, or None at the end."""
        while self._engine is not None:
            if self._taken < len(pieces := self._sample.draft.pieces):
                return pieces[self._taken]
            if self._sample.finished:
                self.close()
            else:
                # An interrupt during a step leaves the state half made, so the stream ends with no result.
                engine, self._engine = self._engine, None
                engine.step()
                if self._sample.error:
                    raise self._sample.error
                self._engine = engine
        return None

    @explaining_memory("generating")
    def close(self) -> None:
        """Stop early. `result` then holds what was made, with the reason "stop"."""
        if self._engine is None:
            return
        self._engine, sample = None, self._sample
        if sample.finished and self._taken >= len(sample.draft.tokens):
            warn_of_failures([sample.is_finite])
            (result,) = sample.results
        else:
            result = self._cut_short()
        self.result = result
        del self._reading, self._sample, self._keeping

    def _cut_short(self) -> Generation:
        """The device runs ahead, so the tokens that were given out are read again after the prompt."""
        ahead, reader = self._sample.draft, self._keeping.reader
        draft = Draft(ahead.prompt, ahead.settings, ahead.sampler, reader.tokenizer)
        for token, logprob in zip(ahead.tokens[: self._taken], ahead.logprobs, strict=False):
            draft.add(token, logprob)
        if not draft.reason:
            draft.finish("stop")

        def state() -> Start:
            known = (Entry(at.read, at.start.state, at.start.logits) for at in self._reading.reached)
            ids = np.concatenate([draft.prompt.ids, np.array(draft.tokens, np.int32)])
            return read_all(reader, [draft.prompt._replace(ids=ids, begun=next(known, None))])[0].start

        return self._keeping.result(draft, state)
