"""Scores of texts held in memory."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import RWKVError, UsageError
from rwkv_jax.scoring.documents import NO_IDS, Document, Encoder
from rwkv_jax.scoring.scorer import Scorer

if TYPE_CHECKING:
    import pandas


def perplexity(logprob: float, n_tokens: int) -> float:
    try:
        return math.exp(-logprob / n_tokens) if n_tokens else math.nan
    except OverflowError:
        return math.inf


def bits_per_byte(logprob: float, n_tokens: int, n_bytes: int) -> float:
    return -logprob / math.log(2) / n_bytes if n_tokens and n_bytes else math.nan


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """One entry a text. Logs are natural. `greedy` says that every scored token was the most likely one."""

    logprob: Float[np.ndarray, " N"]
    n_tokens: Int[np.ndarray, " N"]
    n_bytes: Int[np.ndarray, " N"]
    greedy: Bool[np.ndarray, " N"]
    token_logprobs: list[Float[np.ndarray, " T"]]

    @property
    def perplexity(self) -> Float[np.ndarray, " N"]:
        return np.fromiter(map(perplexity, self.logprob.tolist(), self.n_tokens.tolist()), float)

    @property
    def bits_per_byte(self) -> Float[np.ndarray, " N"]:
        return np.fromiter(map(bits_per_byte, self.logprob, self.n_tokens, self.n_bytes), float)

    def __len__(self) -> int:
        return len(self.logprob)

    def __repr__(self) -> str:
        tokens = int(self.n_tokens.sum())
        overall = perplexity(self.logprob.sum(), tokens)
        return f"Scores({len(self)} texts, {tokens} tokens, perplexity {overall:.4g})"

    def to_pandas(self) -> "pandas.DataFrame":
        try:
            import pandas
        except ImportError as error:
            raise UsageError(
                "`to_pandas` needs pandas: install the `pandas` extra, or pandas itself."
            ) from error
        columns = "n_tokens", "n_bytes", "logprob", "perplexity", "bits_per_byte", "greedy"
        return pandas.DataFrame({name: getattr(self, name) for name in columns})


def score_texts(scorer: Scorer, encoder: Encoder, texts: Any, contexts: Any) -> Scores:
    # Everything is checked before anything reaches the device.
    documents = list(_documents(encoder, texts, contexts))
    total = sum(document.length for document in documents)
    with TokenBar("Scoring") as bar:
        for _ in scorer.run(documents):
            bar.show(scorer.read / max(total, 1), scorer.read)
    if failed := [index for index, document in enumerate(documents) if document.error]:
        warnings.warn(
            f"The model's result is not finite for {len(failed)} texts, first {failed[0]}.", stacklevel=3
        )
    return Scores(
        logprob=np.array([np.nan if d.error else d.tally.logprob for d in documents], float),
        n_tokens=np.array([d.n_tokens for d in documents], int),
        n_bytes=np.array([d.n_bytes for d in documents], int),
        greedy=np.array([d.tally.greedy and not d.error for d in documents], bool),
        token_logprobs=[
            np.full(d.n_tokens, np.nan, np.float32) if d.error else d.token_logprobs for d in documents
        ],
    )


def _documents(encoder: Encoder, texts: Any, contexts: Any) -> Iterator[Document]:
    texts, _ = one_or_many("texts", texts)
    contexts, is_one = ([NO_IDS], True) if contexts is None else one_or_many("contexts", contexts)
    is_one = is_one or (not contexts and bool(texts))  # An empty list is also a context of no ids.
    if not is_one and len(contexts) != len(texts):
        raise UsageError(
            f"There are {len(contexts)} contexts for {len(texts)} texts; give one, or one a text."
        )
    common = encoder.ids(contexts[0]) if is_one and contexts else NO_IDS
    for index, text in enumerate(texts):
        try:
            context = common if is_one or contexts[index] is None else encoder.ids(contexts[index])
            yield encoder.document(text, context)
        except RWKVError as error:
            raise type(error)(f"Text {index}: {error}") from None


def one_or_many(name: str, texts: Any) -> tuple[list[Any], bool]:
    """The texts as a list, and whether they were given as one: a string or a flat sequence of ids."""
    if isinstance(texts, str):
        return [texts], True
    if hasattr(texts, "__array__") and not hasattr(texts, "columns"):
        texts = np.asarray(texts)
        if texts.ndim == 1 and texts.dtype.kind in "iuf":
            return [texts], True
    if isinstance(texts, bytes | dict) or hasattr(texts, "columns") or not _is_iterable(texts):
        raise UsageError(
            f"`{name}` is a {type(texts).__name__}; pass a string, token ids, or a list of either."
        )
    items = list(texts)
    is_ids = bool(items) and all(item is not None and not _is_iterable(item) for item in items)
    return ([items] if is_ids else items), is_ids


def _is_iterable(x: Any) -> bool:
    return isinstance(x, str) or (isinstance(x, Iterable) and getattr(x, "ndim", 1) > 0)
