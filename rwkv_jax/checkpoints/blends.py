"""What `lora=` takes: each adapter's file, and how strongly each of its tensors applies."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rwkv_jax.errors import UsageError

Source = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Choice:
    """One adapter, as the user asked for it."""

    path: Source
    alpha: float | None = None
    blends: tuple[tuple[re.Pattern[str], float], ...] | None = None
    pissa: Source | None = None
    merge: bool = False

    def blend(self, *names: str) -> float | None:
        """The alpha of the last pattern that is found in any of a tensor's names."""
        found = [alpha for pattern, alpha in self.blends or () if any(map(pattern.search, names))]
        return found[-1] if found else None


One = Source | Mapping[str, Any] | Choice
Lora = One | Sequence[One]


def read_choices(lora: Lora | None) -> list[Choice]:
    if lora is None:
        return []
    return [_choice(one) for one in (lora if isinstance(lora, list | tuple) else [lora])]


def _choice(one: Any) -> Choice:
    if isinstance(one, Choice):
        return one
    if isinstance(one, str | os.PathLike):
        return Choice(one)
    keys = [field.name for field in dataclasses.fields(Choice)]
    if not isinstance(one, Mapping) or "path" not in one:
        raise UsageError(
            f'lora has {one!r:.80}; give a path, a dict such as {{"path": ..., "alpha": 32}}, or a list.'
        )
    if unknown := [key for key in one if key not in keys]:
        raise UsageError(f"An adapter has no option {unknown[0]!r}. The options are {', '.join(keys)}.")
    alpha, blends, pissa, merge = (one.get(key) for key in keys[1:])
    if pissa is not None and (alpha is not None or blends is not None):
        raise UsageError("A PiSSA adapter has no alpha. Leave out alpha and blends.")
    if not isinstance(merge, bool | None):
        raise UsageError(f"An adapter's merge is {merge!r:.40}; it must be true or false.")
    return Choice(
        one["path"],
        None if alpha is None else _number(alpha),
        None if blends is None else _blends(blends),
        pissa,
        bool(merge),
    )


def _blends(blends: Any) -> tuple[tuple[re.Pattern[str], float], ...]:
    def is_blend(x: Any) -> bool:
        return isinstance(x, Mapping) and x.keys() == {"pattern", "alpha"} and isinstance(x["pattern"], str)

    if not isinstance(blends, list | tuple) or not all(map(is_blend, blends)):
        raise UsageError(
            f'blends is {blends!r:.80}; give a list such as [{{"pattern": "att", "alpha": 32}}].'
        )
    try:
        return tuple((re.compile(blend["pattern"]), _number(blend["alpha"])) for blend in blends)
    except re.error as error:
        raise UsageError(
            f"The blend's pattern {error.pattern!r} is no regular expression: {error}."
        ) from None


def _number(alpha: Any) -> float:
    if not isinstance(alpha, numbers.Real) or isinstance(alpha, bool) or not math.isfinite(alpha):
        raise UsageError(f"An adapter's alpha is {alpha!r:.40}; it must be a finite number.")
    return float(alpha)
