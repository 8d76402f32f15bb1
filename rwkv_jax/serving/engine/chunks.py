"""Reading prompts a chunk at a time, through three shapes, with the library's reader and prefix cache."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rwkv_jax import devices
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.reading import Prompt, Reached, Reader
from rwkv_jax.engine.shapes import RowShapes, Shape
from rwkv_jax.model.forward import resolve_mode


class Passage:
    """A prompt on its way through the model. Jobs that share one have it read once."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.reading: Any = None

    @property
    def at(self) -> Reached:
        return self.reading.at


class Chunks(RowShapes):
    """No step holds more than `limit` tokens."""

    def __init__(self, reader: Reader, limit: int, cache: PrefixCache | None) -> None:
        super().__init__(reader.model)
        self._reader, self._cache, self._mode = reader, cache, resolve_mode(reader.model, reader.mode)
        short = min(16 if devices.on_cpu() else 64, limit)
        self.limit, self._steps = limit, 8
        self._shapes = [Shape(min(limit // short, 64), short), Shape(1, limit)]

    def begin(self, passage: Passage, cached: bool) -> None:
        if passage.reading is None:
            passage.reading = self._reader._begin(0, passage.prompt, self._cache if cached else None)

    def advance(self, passages: Sequence[Passage]) -> int:
        """One step, of the first passage and those that fit beside it. Returns its cost in tokens."""
        self._reader._step([passage.reading for passage in passages], self, self._mode, None, self._cache)
        return self._planned.tokens + self._overhead

    def plan(self, lengths: Iterable[int]) -> tuple[Shape, list[int]]:
        self._planned, chosen = super().plan(lengths)
        return self._planned, chosen

    def warm_ups(self) -> list[Callable[[], None]]:
        """A function for each shape, which compiles it."""

        def step(count: int, length: int) -> None:
            passages = [Passage(Prompt(np.zeros(length, np.int32), 0, None)) for _ in range(count)]
            for passage in passages:
                self.begin(passage, cached=False)
            self.advance(passages)

        cases = (1, 1), (1, self.limit * self._steps + 1), (self._shapes[0].lanes, 1)
        return [functools.partial(step, *case) for case in cases]
