"""The scores of texts, as arrays."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from rwkv_jax.display import markup, plots
from rwkv_jax.display.words import counted
from rwkv_jax.errors import UsageError
from rwkv_jax.tasks.score.documents import Document
from rwkv_jax.tasks.score.passages import MOST_TEXTS, MOST_TOKENS, Passages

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
    """One entry a text. Logs are natural. `greedy` says that every scored token was the most likely one.

    If they were asked for, `top_ids` and `top_logprobs` have the likeliest tokens in the place of each.
    """

    logprob: Float[np.ndarray, " N"]
    n_tokens: Int[np.ndarray, " N"]
    n_bytes: Int[np.ndarray, " N"]
    greedy: Bool[np.ndarray, " N"]
    token_logprobs: list[Float[np.ndarray, " T"]]
    top_ids: list[Int[np.ndarray, "T K"]] | None = None
    top_logprobs: list[Float[np.ndarray, "T K"]] | None = None
    _passages: ClassVar[Passages | None] = None  # Not a field: only the display needs it.

    @property
    def perplexity(self) -> Float[np.ndarray, " N"]:
        return np.fromiter(map(perplexity, self.logprob.tolist(), self.n_tokens.tolist()), float)

    @property
    def bits_per_byte(self) -> Float[np.ndarray, " N"]:
        return np.fromiter(map(bits_per_byte, self.logprob, self.n_tokens, self.n_bytes), float)

    def __len__(self) -> int:
        return len(self.logprob)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"Scores({self._summary()})"

    def _repr_html_(self) -> str:
        parts, pieces = [], []
        for index, value in enumerate(self.perplexity[:MOST_TEXTS]):
            if len(self) > 1:
                size = counted(self.n_tokens[index], "token")
                parts.append(markup.note(f"Text {index}: {size}, perplexity {value:.4g}"))
            if self._passages is not None:
                pieces += (own := self._passages.pieces(index, self.token_logprobs[index]))
                parts.append(markup.coloured(own))
        if pieces:
            detail = "the likeliest tokens" if any(p.alternatives for p in pieces) else "probabilities"
            parts.append(markup.surprise_key(f"Hover for {detail}."))
            if self.n_tokens[:MOST_TEXTS].max() > MOST_TOKENS:
                parts.append(markup.note(f"Each text is shown up to its first {MOST_TOKENS} tokens."))
        if len(self) > MOST_TEXTS:
            parts.append(markup.note(f"And {len(self) - MOST_TEXTS:,} more; to_pandas() has them all."))
        return markup.card("Scores", self._summary(), *parts)

    def _summary(self) -> str:
        tokens = int(self.n_tokens.sum())
        overall = perplexity(self.logprob.sum(), tokens)
        return f"{counted(len(self), 'text')}, {counted(tokens, 'token')}, perplexity {overall:.4g}"

    def plot(self, *, label: str | None = None, ax: Any = None) -> Any:
        """Loss by position, as the mean over the texts. Returns the matplotlib axes."""
        return plots.loss_by_position(self.token_logprobs, ax, label)

    def to_pandas(self) -> "pandas.DataFrame":
        try:
            import pandas
        except ImportError as error:
            raise UsageError(
                "`to_pandas` needs pandas: install the `pandas` extra, or pandas itself."
            ) from error
        columns = "n_tokens", "n_bytes", "logprob", "perplexity", "bits_per_byte", "greedy"
        return pandas.DataFrame({name: getattr(self, name) for name in columns})


def with_passages(scores: Scores, passages: Passages) -> Scores:
    object.__setattr__(scores, "_passages", passages)
    return scores


def scores_of(documents: Sequence[Document], top: int, passages: Passages) -> Scores:
    found = [d.alternatives for d in documents] if top else []
    scores = Scores(
        logprob=np.array([np.nan if d.error else d.tally.logprob for d in documents], float),
        n_tokens=np.array([d.n_tokens for d in documents], int),
        n_bytes=np.array([d.n_bytes for d in documents], int),
        greedy=np.array([d.tally.greedy and not d.error for d in documents], bool),
        token_logprobs=[d.token_logprobs for d in documents],
        top_ids=[each.ids for each in found] if top else None,
        top_logprobs=[each.logprobs for each in found] if top else None,
    )
    return with_passages(scores, passages)
