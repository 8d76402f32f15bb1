"""Named values of many texts, read in batches by the engine."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rwkv_jax.engine.request import Read, Taps
from rwkv_jax.errors import UsageError
from rwkv_jax.model.hooks import STATE
from rwkv_jax.model.model import split_name
from rwkv_jax.model.texts import Ids
from rwkv_jax.tasks.inspect.attention import DERIVED
from rwkv_jax.tasks.inspect.memory_budget import check_room
from rwkv_jax.tasks.inspect.tracing import find_names, token_outline
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.running import InOrder, warn_of_failures

Values = dict[str, np.ndarray]

# Texts are begun ahead of the oldest so as to fill steps, up to this much of their values, and so many.
_BYTES_AHEAD, _TOKENS_AHEAD, _TEXTS_AHEAD = 2**30, 2**22, 2**14


class _Tapped(Read):
    """`wanted` are its positions in the caller's order, which may repeat."""

    def __init__(
        self, reader: Reader, prompt: Prompt, wanted: Ids, points: Any, shapes: Mapping[str, Any]
    ) -> None:
        positions, self._order = np.unique(wanted, return_inverse=True)
        ids = prompt.ids[: positions[-1] + 1 if len(positions) else 0]
        super().__init__(ids, reader.start(prompt.after), taps=Taps(points, positions))
        self._is_in_order, self._filled = np.array_equal(positions, wanted), 0
        self._values = {name: np.empty((len(positions), *x.shape), np.float32) for name, x in shapes.items()}
        self.owner, size = prompt.owner, sum(value.nbytes for value in self._values.values())
        self.share = max(size / _BYTES_AHEAD, len(ids) / _TOKENS_AHEAD, 1 / _TEXTS_AHEAD)

    def on_values(self, values: list[np.ndarray]) -> None:
        for kept, new in zip(self._values.values(), values, strict=True):
            kept[self._filled : self._filled + len(new)] = new
        self._filled += len(values[0])

    def result(self) -> Values:
        # Whatever is not finite stays in the state, and so shows at the last position.
        self.is_finite = all(np.isfinite(value[-1:]).all() for value in self._values.values())
        return self._values if self._is_in_order else {n: x[self._order] for n, x in self._values.items()}


class Collector:
    def __init__(self, reader: Reader, names: Any) -> None:
        patterns = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        found = find_names(reader.model, patterns)
        if any(pattern.endswith((STATE, *DERIVED)) for pattern in patterns):
            raise UsageError(
                "States and implied attention are not collected in batches. For states use "
                "`lm.read_iter(texts, at=…)`, and for either `lm.trace`."
            )
        if not (found := tuple(name for name in found if not name.endswith(f".{STATE}"))):
            raise UsageError('No value is named. Give at least one, such as "layers.0.output".')
        self._reader, self._points = reader, tuple(map(split_name, found))
        shapes = token_outline(reader.model, found)
        self._shapes = {name: shapes[name] for name in found}

    def run(self, texts: Iterable[tuple[Prompt, Ids]]) -> Iterator[Values]:
        """The values of each prompt at its positions, in order. Each prompt's `owner` is kept."""
        run = InOrder(self._reader.replicas, itertools.starmap(self._request, texts), lambda each: each.share)
        for row, request in enumerate(itertools.chain.from_iterable(run)):
            values = request.result()
            warn_of_failures([request.is_finite], row)
            yield values

    def _request(self, prompt: Prompt, positions: Ids) -> _Tapped:
        sizes = {name: 4 * len(positions) * x.size for name, x in self._shapes.items()}
        if sum(sizes.values()) > _BYTES_AHEAD:
            check_room(sizes, 0, None)
        return _Tapped(self._reader, prompt, positions, self._points, self._shapes)
