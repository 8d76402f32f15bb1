"""What scores need to show themselves: the start of their first few texts, and the model's other guesses."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rwkv_jax.display.markup import ScoredText
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.display.words import shortened
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.forward import embed, head, run_layers
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import init_state
from rwkv_jax.model.texts import Ids
from rwkv_jax.ops.span import Span
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.labels import token_labels, whole_characters

MOST_TEXTS, MOST_TOKENS = 8, 256
_ALTERNATIVES, _STEP, _CONTEXT_SHOWN = 5, 64, 24


class Passage(NamedTuple):
    ids: Ids
    context: Ids
    after: Snapshot | None


class _Borrowed:
    """A tree that does not keep its arrays alive. Scores are small, and must not pin a model in memory."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._leaves = [weakref.ref(leaf) for leaf in leaves]

    def get(self) -> Any:
        """The tree, or None once any of it has gone."""
        leaves = [leaf() for leaf in self._leaves]
        if any(x is None or (isinstance(x, jax.Array) and x.is_deleted()) for x in leaves):
            return None
        return jax.tree.unflatten(self._structure, leaves)


class _Kept(NamedTuple):
    ids: Ids
    length: int
    context: Ids
    start: _Borrowed | None


@dataclasses.dataclass(frozen=True)
class Passages:
    model: _Borrowed
    tokenizer: Tokenizer | None
    start_token: bool
    kept: Sequence[_Kept] = ()

    @staticmethod
    def of(model: Model | None, tokenizer: Tokenizer | None, start_token: bool) -> "Passages":
        return Passages(_Borrowed(model), tokenizer, start_token)

    def holding(self, passages: Iterable[Passage]) -> "Passages":
        kept = [
            _Kept(
                ids[:MOST_TOKENS].copy(),
                len(ids),
                context,
                _Borrowed((after.state, after.logits)) if after else None,
            )
            for ids, context, after in islice(passages, MOST_TEXTS)
        ]
        return dataclasses.replace(self, kept=kept)

    def pieces(self, index: int, logprobs: np.ndarray) -> list[ScoredText]:
        """The end of the context, and then the text."""
        kept = self.kept[index]
        unscored, guesses = kept.length - len(logprobs), self._alternatives(kept)
        context = "".join(
            text for text, _ in whole_characters(self.tokenizer, kept.context[-_CONTEXT_SHOWN:])
        )
        pieces = [ScoredText("…" * (len(kept.context) > _CONTEXT_SHOWN) + shortened(context, 400), None)]
        for text, places in whole_characters(self.tokenizer, kept.ids):
            if places.start < unscored:
                pieces.append(ScoredText(text, None))
                continue
            logprob = float(logprobs[places.start - unscored : places.stop - unscored].sum())
            pieces.append(ScoredText(text, logprob, guesses[places.start - len(kept.ids)] if guesses else ()))
        return [*pieces, ScoredText("…" * (kept.length > len(kept.ids)), None)]

    def _alternatives(self, kept: _Kept) -> list[list[tuple[str, float]]]:
        """The likeliest tokens at each place up to the last that is shown. Scoring does not keep them."""
        if (model := self.model.get()) is None or not len(kept.ids):
            return []
        if (start := kept.start.get() if kept.start else (init_state(model, 1), None)) is None:
            return []
        (state, logits), ends = start, model.replace(layers=())
        opening = [special_ids(model.config, self.tokenizer)[0]] * (self.start_token and logits is None)
        ids = np.concatenate([np.array(opening, np.int32), kept.context, kept.ids])[:-1]
        found, layers = [] if logits is None else [_likeliest(logits[None])], state.layers
        with TokenBar("Finding alternatives") as bar:
            for at in range(0, len(ids), _STEP):
                count = min(_STEP, len(ids) - at)
                x = _embed(ends, np.pad(ids[at : at + count], (0, _STEP - count), "edge")[None])
                span = Span(jnp.asarray(np.arange(_STEP)[None] < count), None)
                x, _, layers = run_layers(model.layers, x, None, layers, span, "auto")
                if at + count > len(ids) - len(kept.ids):
                    found.append(tuple(np.asarray(part)[:count] for part in _predict(ends, x)))
                bar.show((at + count) / len(ids), at + count)
        rows = [row for part in jax.device_get(found) for row in zip(*part, strict=True)][-len(kept.ids) :]
        return [list(zip(token_labels(self.tokenizer, top), p.tolist(), strict=True)) for p, top in rows]


_embed = jax.jit(embed)


@jax.jit
def _likeliest(logits: Float[Array, "T V"]) -> tuple[Array, ...]:
    return tuple(jax.lax.top_k(jax.nn.log_softmax(logits), min(_ALTERNATIVES, logits.shape[-1])))


@jax.jit
def _predict(ends: Model, x: Float[Array, "1 T D"]) -> tuple[Array, ...]:
    return _likeliest(head(ends, ends.last_norm(x[0])))
