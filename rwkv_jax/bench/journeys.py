"""The calls that users make, each timed whole through the public interface."""

import collections
import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rwkv_jax import devices
from rwkv_jax.bench.timing import compilations, fastest, machine
from rwkv_jax.errors import UsageError
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.lora import add_lora
from rwkv_jax.snapshots.store import SnapshotStore

_SMALLER_ON_CPU = 16  # Both the number of texts and their length are divided by this.


class Journey(NamedTuple):
    call: Callable[[], Any]
    tokens: int


class Journeys:
    """Each public method prepares the journey of its name."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._random = lm, np.random.default_rng(0)
        self._divisor = _SMALLER_ON_CPU if devices.on_cpu() else 1

    def score(self) -> Journey:
        return self._over(self._lm.score, self._texts(32, 4096))

    def score_after(self) -> Journey:
        context = self._lm.read(self._texts(1, 500)[0])
        return self._over(functools.partial(self._lm.score, after=context), self._texts(4096, 32))

    def score_after_each(self) -> Journey:
        contexts = self._lm.read(self._texts(256, 32))
        return self._over(functools.partial(self._lm.score, after=contexts), self._texts(256, 32))

    def score_choices(self) -> Journey:
        contexts = self._texts(256, 200)
        choices = self._ids(len(contexts), 4, 4)
        return Journey(
            lambda: self._lm.score_choices(contexts, choices), np.size(contexts) + np.size(choices)
        )

    def score_one(self) -> Journey:
        return self._over(self._lm.score, self._ids(1, 12))

    def read(self) -> Journey:
        return self._over(self._read, self._texts(128, 512))

    def read_uneven(self) -> Journey:
        return self._over(self._read, self._uneven())

    def embed(self) -> Journey:
        return self._over(self._lm.embed, self._uneven())

    def collect(self) -> Journey:
        """The last layer's output for every token, brought to the host."""
        name = f"layers.{len(self._lm.model.layers) - 1}.output"

        def collect(texts: list[Any]) -> None:
            collections.deque(self._lm.trace_iter(texts, name), maxlen=0)

        return self._over(collect, self._texts(256, 1024))

    def store(self) -> Journey:
        def store(texts: list[Any]) -> None:
            with tempfile.TemporaryDirectory() as folder:
                SnapshotStore(folder).update((str(row), each) for row, each in self._lm.read_iter(texts))

        return self._over(store, self._texts(128, 512))

    def plain_write(self) -> Journey:
        """As many bytes as `store` writes, to one file."""
        state = self._random.bytes(self._lm._reader.replicas.state_bytes)

        def write(texts: list[Any]) -> None:
            with tempfile.TemporaryDirectory() as folder, Path(folder, "states").open("wb", 0) as file:
                file.writelines(state for _ in texts)
                os.fsync(file.fileno())

        return self._over(write, self._texts(128, 512))

    def first_token(self) -> Journey:
        return self._over(functools.partial(self._lm.generate, max_tokens=1), self._texts(1, 1024))

    def decode(self, **options: Any) -> Journey:
        prompts, count = self._texts(64, 16), 512 // self._divisor
        options |= {"max_tokens": count, "top_p": 0.9, "seed": 0, "end_ids": []}
        return Journey(lambda: self._lm.generate(prompts, **options), len(prompts) * count)

    def decode_with_stop(self) -> Journey:
        return self.decode(stop="\n\nUser:")

    def score_with_adapter(self) -> Journey:
        return self._adapted.score()

    def decode_with_adapter(self) -> Journey:
        return self._adapted.decode()

    @functools.cached_property
    def _adapted(self) -> "Journeys":
        model = add_lora(self._lm.model, jax.random.key(0), rank=16, alpha=32)
        return Journeys(LanguageModel(model, self._lm.tokenizer, mode=self._lm._mode))

    def _read(self, texts: list[Any]) -> None:
        for _, snapshot in self._lm.read_iter(texts):
            jax.block_until_ready(snapshot.logits)

    def _ids(self, *shape: int) -> list[Any]:
        return self._random.integers(self._lm.model.config.vocab_size, size=shape).tolist()

    def _texts(self, count: int, length: int) -> list[Any]:
        return self._ids(-(-count // self._divisor), -(-length // self._divisor))

    def _uneven(self) -> list[Any]:
        return [
            text[: self._random.integers(len(text) // 8, len(text)) + 1] for text in self._texts(128, 1024)
        ]

    def _over(self, call: Callable[[list[Any]], Any], texts: list[Any]) -> Journey:
        return Journey(functools.partial(call, texts), sum(map(len, texts)))


NAMES = [name for name in vars(Journeys) if not name.startswith("_")]


def bench_journeys(lm: LanguageModel, names: Sequence[str]) -> dict[str, Any]:
    """A journey's first call includes compiling whatever earlier ones have not."""
    if unknown := set(names) - set(NAMES):
        raise UsageError(f"There is no journey {min(unknown)!r}; choose from {', '.join(NAMES)}.")
    journeys, figures = Journeys(lm), {}
    for name in names or NAMES:
        call, tokens = getattr(journeys, name)()
        with compilations() as compiled:
            began = time.perf_counter()
            call()
            first = time.perf_counter() - began
        seconds = fastest(call, 2)
        figures[name] = {
            "tokens_per_second": round(tokens / seconds),
            "seconds": round(seconds, 4),
            "first_seconds": round(first, 1),
            "programs": len(compiled),
        }
    return machine() | {"dtype": lm.model.dtype.name, "journeys": figures}
