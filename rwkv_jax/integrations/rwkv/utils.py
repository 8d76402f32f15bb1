"""`rwkv.utils`: sampling on the host, from NumPy's global random stream."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rwkv_jax.errors import UsageError
from rwkv_jax.integrations.rwkv.tensor import as_numpy
from rwkv_jax.integrations.rwkv.tokenizers import named_tokenizer, text_so_far

# A token whose text lies within this pays no frequency penalty, so that numbers and indents can repeat.
_MAY_REPEAT = " \t0123456789"


@dataclass
class PIPELINE_ARGS:
    """The settings of `PIPELINE.generate`. `chunk_len` has no effect: the model cuts a long prompt itself."""

    temperature: float = 1.0
    top_p: float = 0.85
    top_k: int = 0
    alpha_frequency: float = 0.2
    alpha_presence: float = 0.2
    alpha_decay: float = 0.996
    token_ban: Sequence[int] = field(default_factory=list)
    token_stop: Sequence[int] = field(default_factory=list)
    chunk_len: int = 256


class PIPELINE:
    """A model and a tokenizer: "rwkv_vocab_v20230424", or the path of a `tokenizer.json`."""

    def __init__(self, model: Any, WORD_NAME: str | os.PathLike[str]) -> None:
        self.model = model
        self.tokenizer = named_tokenizer(WORD_NAME)

    def refine_context(self, context: str) -> str:
        """Each line that is not blank, stripped and after a newline."""
        return "\n" + "\n".join(filter(None, map(str.strip, context.split("\n"))))

    def encode(self, x: str) -> list[int]:
        """The ids of the text, with no start token."""
        encoded = self.tokenizer.encode(x)
        return list(getattr(encoded, "ids", encoded))

    def decode(self, x: Sequence[int]) -> str:
        """The text of the ids. With the World vocabulary, any invalid UTF-8 makes it one U+FFFD."""
        return self.tokenizer.decode([int(token) for token in x])

    def sample_logits(
        self, logits: Any, temperature: float = 1.0, top_p: float = 0.85, top_k: int = 0
    ) -> int:
        """Draw a token. Top-p and top-k are applied first, and the temperature only to what they leave."""
        chances = _distribution(as_numpy(logits).astype(np.float64), temperature, top_p, int(top_k))
        return int(np.random.choice(len(chances), p=chances))

    def generate(
        self,
        ctx: str,
        token_count: int = 100,
        args: PIPELINE_ARGS | None = None,
        callback: Callable[[str], Any] | None = None,
        state: list[Any] | None = None,
    ) -> str:
        """The text that follows `ctx`. `callback` is given each piece of it, in whole characters."""
        args = args or PIPELINE_ARGS()
        _check_temperature(args.temperature)
        unread, unshown, pieces = self.encode(ctx), [], []
        counts: dict[int, float] = {}
        for _ in range(token_count):
            logits, state = self.model.forward(unread, state)
            logits[list(args.token_ban)] = -np.inf
            for seen, count in counts.items():
                logits[seen] -= args.alpha_presence + count * args.alpha_frequency
            token = self.sample_logits(
                logits, temperature=args.temperature, top_p=args.top_p, top_k=args.top_k
            )
            if token in args.token_stop:
                break
            unread = [token]
            counts = {seen: count * args.alpha_decay for seen, count in counts.items()}
            counts[token] = counts.get(token, 0) + (self.decode(unread) not in _MAY_REPEAT)
            unshown.append(token)
            if not (piece := text_so_far(self.tokenizer, unshown)).endswith("\ufffd"):
                unshown.clear()
                pieces.append(piece)
                if callback:
                    callback(piece)
        return "".join(pieces)


def _distribution(logits: np.ndarray, temperature: float, top_p: float, top_k: int) -> np.ndarray:
    _check_temperature(temperature)
    if logits.ndim != 1:
        raise UsageError(f"Expected the logits of one position, but found the shape {logits.shape}.")
    if not np.isfinite(best := logits.max()):
        raise UsageError(
            f"The largest logit is {best}. Leave some token unbanned, and check the state for NaN."
        )
    if temperature == 0:
        temperature, top_p = 1, 0
    logits = logits - best
    ranking = np.argsort(logits)[::-1]
    if top_p < 1:
        mass = np.cumsum(np.exp(logits[ranking]))
        # The token that reaches top_p stays, with any that tie with it.
        logits[logits < logits[ranking[np.searchsorted(mass, top_p * mass[-1])]]] = -np.inf
    if top_k > 0:
        logits[ranking[top_k:]] = -np.inf
    weights = np.exp(logits / temperature)
    return weights / weights.sum()


def _check_temperature(temperature: float) -> None:
    if not 0 <= temperature < np.inf:
        raise UsageError(f"The temperature is {temperature}; it must be positive, or 0 for greedy text.")
