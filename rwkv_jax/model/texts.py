"""Texts as users give them: one or many, each a string or token ids."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from rwkv_jax.errors import RWKVError, UsageError
from rwkv_jax.model.ids import check_ids
from rwkv_jax.text import Tokenizer

Ids = Int[np.ndarray, " T"]
NO_IDS = np.zeros(0, np.int32)


def as_ids(text: Any, tokenizer: Tokenizer | None, vocab_size: int) -> Ids:
    if isinstance(text, str):
        if tokenizer is None:
            raise UsageError(
                f"No tokenizer is known for a vocabulary of {vocab_size}. Name one, or pass token ids."
            )
        return check_ids(np.array(tokenizer.encode(text), np.int64), vocab_size)
    # NumPy would turn a stray True into 1.
    others = text if isinstance(text, list | tuple) and set(map(type, text)) != {int} else ()
    if wrong := [i for i in others if isinstance(i, bool | None) or is_iterable(i)]:
        raise UsageError(f"Token ids must be integers; found {wrong[0]!r:.40}.")
    if (ids := np.asarray(text)).ndim != 1:
        raise UsageError(f"A text must be a string or a flat sequence of ids; found {text!r:.60}.")
    return check_ids(ids, vocab_size)


def one_or_many(name: str, texts: Any) -> tuple[list[Any], bool]:
    """The texts as a list, and whether they were given as one: a string or a flat sequence of ids."""
    if isinstance(texts, str):
        return [texts], True
    if hasattr(texts, "__array__") and not hasattr(texts, "columns"):
        is_column, texts = hasattr(texts, "index"), np.asarray(texts)
        # An empty column of a table has no texts, whatever its dtype.
        if texts.ndim == 1 and texts.dtype.kind in "iuf" and (texts.size or not is_column):
            return [texts], True
    if isinstance(texts, bytes | dict) or hasattr(texts, "columns") or not is_iterable(texts):
        raise UsageError(
            f"`{name}` is a {type(texts).__name__}; pass a string, token ids, or a list of either."
        )
    items = list(texts)
    is_ids = bool(items) and all(type(x) is int or (x is not None and not is_iterable(x)) for x in items)
    return ([items] if is_ids else items), is_ids


def is_iterable(x: Any) -> bool:
    return isinstance(x, str) or (isinstance(x, Iterable) and getattr(x, "ndim", 1) > 0)


def check_count(name: str, value: Any) -> None:
    if value is not None and (
        not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1
    ):
        raise UsageError(f"{name} is {value!r}; it must be a positive integer.")


@contextlib.contextmanager
def naming(what: str, index: int) -> Iterator[None]:
    """Say which of many an error is about."""
    try:
        yield
    except RWKVError as error:
        raise type(error)(f"{what} {index}: {error}") from None
