"""Generation's options, checked and spread over the rows before any work is done."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rwkv_jax.engine.sampler import Settings
from rwkv_jax.errors import UsageError
from rwkv_jax.model.ids import check_ids
from rwkv_jax.model.texts import is_iterable
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.grammar import Grammar, compile_grammar

# Far beyond any use, and far enough inside float32 that sums of them stay finite.
_LARGEST = 1e20
# A schedule is checked this far before any work, and after that as it goes.
STEPS_CHECKED = 1024
_RANGES = {
    "top_p": (0, 1),
    "typical_p": (0, 1),
    "penalty_decay": (0, 1),
    "presence_penalty": (-_LARGEST, _LARGEST),
    "frequency_penalty": (-_LARGEST, _LARGEST),
}


def row_settings(
    options: Mapping[str, Any], count: int, vocab_size: int, tokenizer: Tokenizer | None
) -> list[Settings]:
    """Each option is one for all, or a list with one a prompt."""

    def spread(name: str, check: Callable[[str, Any], Any]) -> list[Any]:
        value = options[name]
        if isinstance(value, Mapping) or not _is_list(value):
            return [check(name, value)] * count
        return each_row(name, check, list(value))

    def each_row(name: str, check: Callable[[str, Any], Any], values: list[Any]) -> list[Any]:
        if len(values) != count:
            raise UsageError(
                f"`{name}` has {len(values)} values for {count} prompts; give one, or one a prompt."
            )
        return [check(name, each) for each in values]

    def spread_lists(name: str, check: Callable[[str, list[Any]], Any]) -> list[Any]:
        items = _listed(options[name])  # Only once, since it may be an iterator.
        if any(map(_is_list, items)):
            return each_row(name, check, list(map(_listed, items)))
        return [check(name, items)] * count

    def ids(name: str, values: list[Any]) -> list[int]:
        if wrong := [value for value in values if not _is_whole(value)]:
            raise UsageError(f"`{name}` holds {wrong[0]!r:.40}, which is not a token id.")
        try:
            return check_ids(np.array([int(value) for value in values]), vocab_size).tolist()
        except UsageError as error:
            raise UsageError(f"`{name}`: {error}") from None

    def stops(name: str, values: list[Any]) -> tuple[frozenset[int], tuple[str, ...]]:
        strings = tuple(value for value in values if isinstance(value, str))
        if "" in strings:
            raise UsageError("`stop` holds an empty string, which would stop at once. Remove it.")
        if strings and tokenizer is None:
            raise UsageError("Stop strings need a tokenizer. Name one, or stop at token ids.")
        return frozenset(ids(name, [value for value in values if not isinstance(value, str)])), strings

    def biases(name: str, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping | None):
            raise UsageError(f"`{name}` must map token ids to numbers; found {value!r:.40}.")
        amounts = (
            -math.inf if isinstance(x, float) and x == -math.inf else _number(name, x, -_LARGEST, _LARGEST)
            for x in map(_plain, (value or {}).values())
        )
        return dict(zip(ids(name, list(value or {})), amounts, strict=True))

    def grammar(name: str, value: Any) -> Grammar | None:
        return None if value is None else compile_grammar(value, tokenizer, vocab_size)

    columns = {name: spread(name, _whole) for name in ("max_tokens", "top_k")}
    for name, (low, high) in _RANGES.items():
        columns[name] = spread(name, functools.partial(_number, low=low, high=high))
    steps = min(max(columns["max_tokens"], default=0), STEPS_CHECKED)
    columns["temperature"] = spread("temperature", functools.partial(_schedule, steps=steps))
    columns["grammar"] = spread("grammar", grammar) if "grammar" in options else [None] * count
    usual_ends = (0,) if tokenizer is None else tokenizer.end_ids
    ends = [usual_ends] * count if options["end_ids"] is None else spread_lists("end_ids", ids)
    lists = (
        spread("logit_bias", biases),
        spread_lists("banned_tokens", ids),
        ends,
        spread_lists("stop", stops),
    )

    settings = []
    for row, (bias, banned, end_ids, stop) in enumerate(zip(*lists, strict=True)):
        bias = bias | dict.fromkeys(banned, -math.inf)
        if sum(amount == -math.inf for amount in bias.values()) == vocab_size:
            raise UsageError("Every token is banned, so nothing can be generated. Allow at least one.")
        numeric = {name: column[row] for name, column in columns.items()}
        settings.append(
            Settings(**numeric, bias=bias, end_ids=tuple(end_ids), stop_ids=stop[0], stop_strings=stop[1])
        )
    return settings


def check_numbers(options: Mapping[str, Any]) -> None:
    """What can be checked of one row's options before there is a model."""
    _schedule("temperature", options["temperature"], 0)
    for name in _RANGES.keys() & options.keys():
        _number(name, options[name], *_RANGES[name])


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if _is_list(value) else [value]


def _is_list(value: Any) -> bool:
    return is_iterable(value) and not isinstance(value, str | bytes)


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_whole(value: Any) -> bool:
    return isinstance(value := _plain(value), numbers.Integral) and not isinstance(value, bool)


def _whole(name: str, value: Any) -> int:
    if not _is_whole(value) or value < 0:
        raise UsageError(f"`{name}` is {value!r:.40}; it must be a whole number, 0 or more.")
    return int(value)


def _number(name: str, value: Any, low: float, high: float) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise UsageError(f"`{name}` is {value!r:.40}; it must be a number from {low:g} to {high:g}.")
    return float(value)


def _schedule(name: str, value: Any, steps: int) -> Callable[[int], float]:
    if not callable(value):
        constant = _number(name, value, 0, _LARGEST)
        return lambda step: constant

    @functools.lru_cache(STEPS_CHECKED)
    def checked(step: int) -> float:
        try:
            found = value(step)
        except TypeError as error:
            raise UsageError(f"`{name}` must be a number, or a function of the step: {error}") from error
        return _number(f"{name}({step})", found, 0, _LARGEST)

    for step in range(steps):
        checked(step)
    return checked
