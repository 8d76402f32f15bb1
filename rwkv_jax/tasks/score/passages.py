"""What scores need to show themselves: the start of their first few texts, and the model's other guesses."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rwkv_jax.display.markup import ScoredText
from rwkv_jax.display.words import shortened
from rwkv_jax.engine.engine import Engine, Replicas
from rwkv_jax.model.state import init_state
from rwkv_jax.model.texts import Ids
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.borrowed import Borrowed
from rwkv_jax.tasks.running import finish
from rwkv_jax.tasks.score.documents import Encoder, Origin, Text
from rwkv_jax.text.labels import token_labels, whole_characters

MOST_TEXTS, MOST_TOKENS = 8, 256
_ALTERNATIVES, _CONTEXT_SHOWN = 5, 24


class Passage(NamedTuple):
    """A text to score, and all that comes before it."""

    text: Text
    context: Ids
    after: Snapshot | None


class _Kept(NamedTuple):
    ids: Ids
    length: int
    context: Ids
    start: Borrowed


class Passages:
    def __init__(self, model: Borrowed, encoder: Encoder, passages: Sequence[Passage]) -> None:
        self._model, self._encoder = model, encoder
        self._kept = []
        for (ids, _), context, after in passages[:MOST_TEXTS]:
            self._kept.append(_Kept(ids[:MOST_TOKENS].copy(), len(ids), context, Borrowed(after or ())))

    def pieces(self, index: int, logprobs: np.ndarray) -> list[ScoredText]:
        """The end of the context, and then the text."""
        kept, tokenizer = self._kept[index], self._encoder.tokenizer
        unscored, guesses = kept.length - len(logprobs), self._alternatives(kept)
        context = "".join(text for text, _ in whole_characters(tokenizer, kept.context[-_CONTEXT_SHOWN:]))
        pieces = [ScoredText("…" * (len(kept.context) > _CONTEXT_SHOWN) + shortened(context, 400), None)]
        for text, places in whole_characters(tokenizer, kept.ids):
            if places.start < unscored:
                pieces.append(ScoredText(text, None))
                continue
            logprob = float(logprobs[places.start - unscored : places.stop - unscored].sum())
            pieces.append(ScoredText(text, logprob, guesses[places.start - len(kept.ids)] if guesses else ()))
        return [*pieces, ScoredText("…" * (kept.length > len(kept.ids)), None)]

    def _alternatives(self, kept: _Kept) -> list[list[tuple[str, float]]]:
        """The likeliest tokens at each place up to the last that is shown. Scoring does not keep them."""
        model, start = self._model.get(), kept.start.get()
        start = start and Borrowed((start.state, start.logits)).get()  # Its arrays may have been donated.
        if model is None or start is None or not len(kept.ids):
            return []
        if not start and model.start is not None:
            start = init_state(model, 1), None
        encoder = dataclasses.replace(self._encoder, alternatives=_ALTERNATIVES)
        (document,) = encoder.documents([Text(kept.ids, 0)], kept.context, Origin(*start) if start else None)
        engine = Engine(Replicas(model, "auto", encoder.tokenizer), iter([document]))
        finish(engine, "Finding alternatives", document.length)
        rows = zip(*document.alternatives, strict=True) if not document.error else ()
        return [list(zip(token_labels(encoder.tokenizer, top), p.tolist(), strict=True)) for p, top in rows]
