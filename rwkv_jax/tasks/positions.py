"""Options that come with each of a lazy stream of texts: the positions `at`, and metadata."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import Ids, is_iterable
from rwkv_jax.tasks.prompts import Prompt, each_named, paired


def with_positions(prompts: Iterable[Prompt], at: Any, *, in_tokens: bool) -> Iterator[tuple[Prompt, Ids]]:
    """Each prompt with its positions among its ids. `at` is one list for all, or one a text.

    With `in_tokens` they count a text's own tokens from 1, and otherwise the prompt's ids from 0.
    """
    each: Iterable[Any] | None = None
    if is_iterable(at) and not isinstance(at, str):
        first = list(itertools.islice(rest := iter(at), 1))
        if first and is_iterable(first[0]):
            each = itertools.chain(first, rest)
        else:
            at = [*first, *rest]

    def placed(pair: tuple[Prompt, Any]) -> tuple[Prompt, Ids]:
        prompt, own = pair
        return prompt, _positions(own, len(prompt.ids), 1 - prompt.opening if in_tokens else 0)

    return each_named("Text", placed, paired(prompts, each, "at") if each else ((p, at) for p in prompts))


def with_metadata(prompts: Iterable[Prompt], metadata: Any) -> Iterator[tuple[Prompt, Any]]:
    if isinstance(metadata, Mapping | str) or not is_iterable(metadata):
        return zip(prompts, itertools.repeat(metadata))
    return paired(prompts, metadata, "metadata")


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
