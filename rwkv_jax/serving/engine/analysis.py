"""Jobs that look at every position of a text: scoring it, and embedding it."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rwkv_jax.engine.reading import Prompt, Reader
from rwkv_jax.engine.shapes import Shape
from rwkv_jax.serving.engine.jobs import Job
from rwkv_jax.serving.engine.lanes import likeliest
from rwkv_jax.serving.engine.sampling import Token
from rwkv_jax.serving.refusals import NotFinite, Overflowed
from rwkv_jax.tasks.embed import Piece, pooled, walk


class Analysis(Job):
    def __init__(self, reader: Reader, prompt: Prompt, length: int, depth: int) -> None:
        super().__init__(reader, [])
        self._prompt, self._length, self._depth = prompt, length, depth
        self._steps = self._run()
        self.prompt_tokens = len(prompt.ids) - prompt.opening

    def work(self) -> int:
        next(self._steps, None)
        return self._length

    def release(self) -> None:
        super().release()
        self._steps = iter(())

    def _pieces(self) -> Iterator[Piece]:
        for piece in walk(self.reader, [self._prompt], Shape(1, self._length), self._depth):
            if np.asarray(_overflowed(piece.state))[0]:
                raise Overflowed
            yield piece

    def _run(self) -> Iterator[None]:
        raise NotImplementedError


class Embedding(Analysis):
    """Its result is what `lm.embed` gives."""

    def __init__(self, reader: Reader, prompt: Prompt, length: int, depth: int, pool: str) -> None:
        super().__init__(reader, prompt, length, depth)
        self._pool = pool

    def _run(self) -> Iterator[None]:
        vector = np.zeros(self.reader.model.config.width, np.float32)
        for piece in self._pieces():
            vector += pooled([self._prompt], piece, self._pool)[0]
            yield
        if not np.isfinite(vector).all():
            raise NotFinite
        self.result = vector


class Scoring(Analysis):
    """Its result is a `Token` for each id that has something before it, with `top` alternatives."""

    def __init__(self, reader: Reader, prompt: Prompt, length: int, top: int) -> None:
        super().__init__(reader, prompt, length, len(reader.model.layers))
        self._top = top

    def _run(self) -> Iterator[None]:
        ids, after, tokens = self._prompt.ids, self._prompt.after, []
        if len(ids) and after is not None and after.logits is not None:
            tokens += self._tokens(ids[:1], _judge_one(after.logits, ids[:1]))
        for piece in self._pieces():
            targets = ids[piece.at + 1 : piece.at + 1 + self._length]
            padded = np.pad(targets, (0, self._length - len(targets)))
            tokens += self._tokens(targets, _judge_hidden(self.reader.model.head, piece.hidden, padded))
            yield
        self.result = tokens

    def _tokens(self, targets: np.ndarray, judged: Any) -> list[Token]:
        logprobs, best, best_ids = (part[: len(targets)] for part in jax.device_get(judged))
        if not np.isfinite(logprobs).all():
            raise NotFinite
        parts = targets, logprobs, best_ids[:, : self._top], best[:, : self._top]
        rows = zip(*(part.tolist() for part in parts), strict=True)
        return [Token(id_, logprob, list(zip(*top, strict=True))) for id_, logprob, *top in rows]


def _judge(logits: Float[Array, "T V"], targets: Int[Array, " T"]) -> tuple[Array, ...]:
    chosen = logits[jnp.arange(len(logits)), targets]
    return chosen - jax.nn.logsumexp(logits, -1), *likeliest(logits)


_judge_one = jax.jit(lambda logits, targets: _judge(logits[None], targets))
_judge_hidden = jax.jit(lambda head, hidden, targets: _judge(head(hidden[0], jnp.float32), targets))
_overflowed = jax.jit(lambda state: state.overflowed)
