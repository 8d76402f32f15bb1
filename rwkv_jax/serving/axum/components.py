"""The parts of a pipeline. Each class is both the `params` that a client sends and the part itself."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from rwkv_jax.engine.sampler import Rules, truncate
from rwkv_jax.errors import UsageError
from rwkv_jax.model.ids import check_ids
from rwkv_jax.serving.axum.parses import Parses
from rwkv_jax.serving.refusals import explain
from rwkv_jax.text import Tokenizer

Scores = Float[np.ndarray, " V"]
Number = Annotated[float, Field(ge=-1e20, le=1e20)]
Positive = Annotated[float, Field(ge=1e-20, le=1e20)]
Share = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=0)]

# What a banned token's log-probability counts as in a guiding state, where a weight may be negative.
_FLOOR = math.log(np.finfo(np.float32).tiny)


class Data(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Part(Data):
    def prepare(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Finish what depends on the model."""


class Transformer(Part):
    def transform(self, scores: Scores) -> Scores:
        """It may change `scores` in place."""
        raise NotImplementedError

    def record(self, tokens: Sequence[int]) -> None:
        """Count tokens as read."""

    def reset(self) -> None:
        """Forget what was recorded."""

    def twin(self) -> Self:
        return self

    @property
    def exhausted(self) -> bool:
        return False


class GlobalPenalty(Transformer):
    alpha_occurrence: Number
    alpha_presence: Number
    mode: Literal["Subtract", "Divide"] | None = None
    _counts: collections.Counter[int] = PrivateAttr(default_factory=collections.Counter)

    def prepare(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        if self.mode == "Divide" and min(self.alpha_occurrence, self.alpha_presence) <= 0:
            raise UsageError("To divide, `alpha_occurrence` and `alpha_presence` must be above 0.")

    def transform(self, scores: Scores) -> Scores:
        seen, counts = np.fromiter(self._counts, int), np.fromiter(self._counts.values(), float)
        if self.mode == "Divide":
            factor = np.clip(self.alpha_occurrence**counts * self.alpha_presence, 1e-30, 1e30)
            factor = np.where(scores[seen] >= 0, 1 / factor, factor)
            scores[seen] *= factor
        else:
            scores[seen] -= counts * self.alpha_occurrence + self.alpha_presence
        return scores

    def record(self, tokens: Sequence[int]) -> None:
        self._counts.update(tokens)

    def reset(self) -> None:
        self._counts.clear()

    def twin(self) -> Self:
        twin = self.model_copy()
        twin._counts = self._counts.copy()
        return twin


class SlidingPenalty(GlobalPenalty):
    window_size: Annotated[int, Field(ge=0, le=2**20)]
    _window: collections.deque[int] = PrivateAttr(default_factory=collections.deque)

    def record(self, tokens: Sequence[int]) -> None:
        window, counts = self._window, self._counts
        window.extend(tokens)
        counts.update(tokens)
        while len(window) > self.window_size:
            counts[oldest := window.popleft()] -= 1
            if not counts[oldest]:
                del counts[oldest]

    def reset(self) -> None:
        super().reset()
        self._window.clear()

    def twin(self) -> Self:
        twin = super().twin()
        twin._window = self._window.copy()
        return twin


class DisableToken(Transformer):
    tokens: list[int]

    def prepare(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokens = np.unique(check_ids(np.array(self.tokens), vocab_size)).tolist()

    def transform(self, scores: Scores) -> Scores:
        scores[self.tokens] = -np.inf
        return scores


class LogitsCompressor(Transformer):
    factor: Positive

    def transform(self, scores: Scores) -> Scores:
        return scores / self.factor


class BnfGrammar(Transformer):
    """bnf_sampler's settings for its arenas and its cache are ignored, like any key that is not known."""

    grammar: str
    start_nonterminal: str = "start"
    _first: Parses
    _now: Parses

    def prepare(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._first = Parses.of(self.grammar, self.start_nonterminal, tokenizer, vocab_size)
        self.reset()

    def transform(self, scores: Scores) -> Scores:
        return np.where(self._now.allowed(), scores, -np.inf)

    def record(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self.exhausted:
                self._now.push(token)

    def reset(self) -> None:
        self._now = self._first.copy()

    def twin(self) -> Self:
        twin = self.model_copy()
        twin._first, twin._now = self._first.copy(), self._now.copy()
        return twin

    @property
    def exhausted(self) -> bool:
        # bnf_sampler ends at the first whole sentence, even where it could go on.
        return self._now.complete


class Sampler(Part):
    temp: Positive

    def prepare(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.draw(np.zeros(vocab_size), 0)  # Or compiling would count against the first token's budget.

    def cuts(self) -> tuple[float, float]:
        """The library's `top_p` and `typical_p`."""
        raise NotImplementedError

    def draw(self, scores: Scores, seed: int) -> int:
        best = scores.max()
        if not np.isfinite(best):
            raise UsageError("The pipeline leaves no token to choose. Allow more, or use smaller penalties.")
        settings = np.array([*self.cuts(), self.temp], np.float32)
        return int(_draw((scores - best).astype(np.float32), settings, np.uint32(seed)))


class Nucleus(Sampler):
    top_p: Share

    def cuts(self) -> tuple[float, float]:
        return min(self.top_p, 1), 1


class Typical(Sampler):
    tau: Share

    def cuts(self) -> tuple[float, float]:
        return 1, min(self.tau, 1)


class Terminal(Part):
    def fires(self, text: str, count: int) -> bool:
        raise NotImplementedError


class Lengthed(Terminal):
    length: Count

    def fires(self, text: str, count: int) -> bool:
        return count >= self.length


class Until(Terminal):
    until: str
    cap: Count | None = None

    def fires(self, text: str, count: int) -> bool:
        return self.until in text or (self.cap is not None and count >= self.cap)


class DynamicGamma(Data):
    min: Number
    max: Number
    threshold: Number


class Guidance(Part):
    static_gammas: list[Number]
    dynamic_gamma: DynamicGamma | None = None

    @property
    def states(self) -> int:
        return 1 + len(self.static_gammas) + (self.dynamic_gamma is not None)

    def combine(self, scores: Sequence[Scores]) -> Scores:
        main, *guides = map(_log_softmax, scores[: self.states])
        gammas = list(self.static_gammas)
        if dynamic := self.dynamic_gamma:
            entropy = _entropy(guides[0])
            gamma = dynamic.min + (dynamic.max - dynamic.min) * (1 - entropy / math.log(len(main)))
            gammas.insert(0, gamma if _entropy(main) - entropy > dynamic.threshold else 0)
        mixed = (1 - sum(gammas)) * main
        for gamma, guide in zip(gammas, guides, strict=True):
            mixed += gamma * np.where(guide == -np.inf, _FLOOR, guide)
        return np.where(main == -np.inf, -np.inf, mixed)


TRANSFORMERS: dict[str, type[Transformer]] = {
    "global_penalty": GlobalPenalty,
    "sliding_penalty": SlidingPenalty,
    "disable_token": DisableToken,
    "logits_compressor": LogitsCompressor,
    "bnf_grammar": BnfGrammar,
}
SAMPLERS: dict[str, type[Sampler]] = {"nucleus": Nucleus, "typical": Typical}
TERMINALS: dict[str, type[Terminal]] = {"lengthed": Lengthed, "until": Until}
NORMALIZERS: dict[str, type[Guidance]] = {"classifier_free_guidance": Guidance}

P = TypeVar("P", bound=Part)


class Component(Data):
    type_id: str
    params: dict[str, Any] | None = None

    def build(self, kinds: Mapping[str, type[P]], tokenizer: Tokenizer, vocab_size: int) -> P:
        if self.type_id not in kinds:
            raise UsageError(
                f"There is no `type_id` {self.type_id!r:.60} here; choose from {', '.join(kinds)}."
            )
        try:
            part = kinds[self.type_id].model_validate(self.params or {})
        except ValidationError as error:
            raise UsageError(f"In the params of {self.type_id}, {explain(error.errors())}") from None
        part.prepare(tokenizer, vocab_size)
        return part


def _log_softmax(scores: Scores) -> Scores:
    shifted = scores - scores.max()
    return shifted - np.log(np.exp(shifted).sum())


def _entropy(logprobs: Scores) -> float:
    possible = logprobs[logprobs > -np.inf]
    return float(-(np.exp(possible) * possible).sum())


@jax.jit
def _draw(scores: Float[Array, " V"], settings: Float[Array, " 3"], seed: Array) -> Array:
    """Unlike `lm.generate`, axum cuts first and applies the temperature to what is left."""
    unused: Any = None
    rules = Rules(np.zeros(1, np.int32), settings[:1], settings[1:2], *[unused] * 6)  # type: ignore[arg-type]
    kept = truncate(scores[None], rules)[0]
    return jax.random.categorical(jax.random.key(seed), (kept - kept.max()) / settings[2])
