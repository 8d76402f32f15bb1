"""Options that come with each of a lazy stream of texts: the positions `at`, and metadata."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import Ids, is_iterable, naming
from rwkv_jax.tasks.prompts import Prompt

_MISSING: Any = object()


def with_positions(prompts: Iterable[Prompt], at: Any, *, in_tokens: bool) -> Iterator[tuple[Prompt, Ids]]:
    """Each prompt with its positions among its ids. `at` is one list for all, or one a text.

    With `in_tokens` they count a text's own tokens from 1, and otherwise the prompt's ids from 0.
    """
    is_one = True
    if is_iterable(at) and not isinstance(at, str):
        first = list(itertools.islice(rest := iter(at), 1))
        is_one = not (first and is_iterable(first[0]))
        at = [*first, *rest] if is_one else itertools.chain(first, rest)
    for row, (prompt, own) in enumerate(paired(prompts, at, "at", is_one)):
        with naming("Text", row):
            positions = _positions(own, len(prompt.ids), 1 - prompt.opening if in_tokens else 0)
        yield prompt, positions


def with_metadata(prompts: Iterable[Prompt], metadata: Any) -> Iterator[tuple[Prompt, Any]]:
    is_one = isinstance(metadata, Mapping | str) or not is_iterable(metadata)
    return paired(prompts, metadata, "metadata", is_one)


def paired(prompts: Iterable[Prompt], values: Any, name: str, is_one: bool) -> Iterator[tuple[Prompt, Any]]:
    if is_one:
        yield from zip(prompts, itertools.repeat(values))
        return
    for prompt, value in itertools.zip_longest(prompts, values, fillvalue=_MISSING):
        if prompt is _MISSING or value is _MISSING:
            amount = "more" if prompt is _MISSING else "fewer"
            raise UsageError(f"`{name}` has {amount} entries than there are texts; give one, or one a text.")
        yield prompt, value


def _positions(at: Any, length: int, first: int) -> Ids:
    """`first` is the number that the first id goes by."""
    if at is None:
        return np.arange(length)
    listed = list(at) if is_iterable(at) else [at]
    if any(isinstance(x, bool) or np.ndim(x) or np.asarray(x).dtype.kind not in "iu" for x in listed):
        raise UsageError(f"`at` must be a position or a list of them; found {at!r:.60}.")
    given = np.array(listed, np.int64)
    positions = np.where(given < 0, given + length, given - first)
    if (outside := given[(positions < 0) | (positions >= length)]).size:
        raise UsageError(f"`at` holds {outside[0]}, and the positions are {first} to {length - 1 + first}.")
    return positions
