"""The scores of texts, as arrays."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from rwkv_jax.errors import UsageError
from rwkv_jax.scoring.documents import Document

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


def scores_of(documents: Sequence[Document]) -> Scores:
    if failed := [index for index, document in enumerate(documents) if document.error]:
        warnings.warn(
            f"The model's result is not finite for {len(failed)} texts, first {failed[0]}.", stacklevel=4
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
