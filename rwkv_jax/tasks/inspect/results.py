"""What a trace of one text found."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from rwkv_jax.display import markup, plots
from rwkv_jax.display.words import byte_size, counted
from rwkv_jax.errors import UsageError
from rwkv_jax.model.hooks import EMBEDDING
from rwkv_jax.model.model import split_name
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.score.scores import Scores


class _NotTraced(UsageError, KeyError):
    __str__ = Exception.__str__  # A KeyError would quote its message.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Trace(Mapping[str, np.ndarray]):
    """Float32 arrays by name. Row t of each is for `tokens[t]`; row p of a "state" follows position `at[p]`.

    `scores` and `snapshot` are what `score` and `read` would give, with this trace's patches.
    """

    ids: Int[np.ndarray, " T"]
    tokens: list[str]
    at: Int[np.ndarray, " P"]
    scores: Scores
    snapshot: Snapshot
    _values: dict[str, np.ndarray]
    _heads: int

    __eq__, __hash__ = object.__eq__, object.__hash__  # A Mapping's would compare arrays.

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._values:
            raise _NotTraced(f"This trace did not keep {name!r:.80}. Name it in the call to `trace`.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def half_lives(self) -> dict[int, Float[np.ndarray, "H N"]]:
        """By layer: the tokens in which each channel's mean decay over this text halves what it holds."""
        decays = {int(name.split(".")[1]): x for name, x in self.items() if name.endswith(".log_decay")}
        if not decays:
            raise UsageError('Memory lengths come from the decay. Trace "layers.*.log_decay".')
        with np.errstate(divide="ignore"):
            return {i: math.log(2) / np.abs(x.mean(0)).reshape(self._heads, -1) for i, x in decays.items()}

    def plot_memory(self, *, ax: Any = None) -> Any:
        """Memory length by layer and head: the median of `half_lives`. Returns the matplotlib axes."""
        lives = self.half_lives()
        medians = np.median(list(lives.values()), axis=-1)
        return plots.by_head(medians, list(lives), "Memory length", "half-life in tokens", ax, log=True)

    def plot_attention(self, layer: int, head: int, *, ax: Any = None) -> Any:
        """One head's implied attention, which must have been traced. Returns the matplotlib axes."""
        weights = self[f"layers.{layer}.attention"]
        if not isinstance(head, numbers.Integral) or not 0 <= int(head) < len(weights):
            raise UsageError(f"head is {head!r:.40}; this layer's are 0 to {len(weights) - 1}.")
        return plots.attention(weights[head], self.tokens, f"Layer {layer}, head {head}", ax)

    def __repr__(self) -> str:
        return f"Trace({self._summary()})"

    def _repr_html_(self) -> str:
        layers: dict[tuple[str, tuple[int, ...]], list[str]] = {}
        for name, value in self.items():
            index, point = split_name(name)
            if index is not None:
                layers.setdefault((point, value.shape), []).append(str(index))
        rows = [(name, str(list(self[name].shape))) for name in self if name == EMBEDDING]
        rows += [
            (
                f"layers.{indices[0] if len(indices) == 1 else '*'}.{point}",
                f"{list(shape)}, {_layers(indices)}",
            )
            for (point, shape), indices in layers.items()
        ]
        return markup.card("Trace", self._summary(), markup.facts(rows))

    def _summary(self) -> str:
        size = byte_size(sum(value.nbytes for value in self.values()))
        return f"{counted(len(self.ids), 'token')}, {counted(len(self), 'value')}, {size}"


def _layers(indices: list[str]) -> str:
    if len(indices) > 2 and int(indices[-1]) - int(indices[0]) == len(indices) - 1:
        return f"layers {indices[0]} to {indices[-1]}"
    return f"layer{'s' * (len(indices) > 1)} {', '.join(indices)}"
