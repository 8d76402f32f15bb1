"""A scorer to hand to `datasets.map`, Ray Data, Beam or Spark."""

import inspect
import math
import os
import pickle
import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rwkv_jax.data.fields import Fields
from rwkv_jax.errors import UsageError
from rwkv_jax.jobs.scoring.corpus import encode_row
from rwkv_jax.lm import LanguageModel, load
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.texts import check_count, is_iterable
from rwkv_jax.tasks.score.documents import Document
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity

# Frameworks unpickle a scorer again for each task, so models belong to the process.
_models: dict[str, LanguageModel] = {}
_loading = threading.Lock()
_forked_while_running = False


class BatchScorer:
    """Pickles as its arguments alone. Each process loads the model once, with `rj.load`'s `options`."""

    def __init__(
        self,
        source: str | os.PathLike[str] = "demo",
        *,
        text_field: str = "text",
        context_field: str | None = None,
        max_tokens: int | None = None,
        start_token: bool = True,
        **options: Any,
    ) -> None:
        check_count("max_tokens", max_tokens)
        try:
            inspect.signature(load).bind(source, **options)
            pickle.dumps(options)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UsageError(f"The options must be `rj.load`'s, as plain values: {error}.") from None
        self._source, self._options = source, options
        self._fields = Fields(text_field, context=context_field)
        self._max_tokens, self._start_token = max_tokens, bool(start_token)

    @explaining_memory("scoring")
    def __call__(self, batch: Any) -> dict[str, Any]:
        """A dict of columns, a pandas DataFrame or a list of texts, as a dict with the scores' columns added.

        A bad row has NaN scores and a reason in `error`, which is otherwise empty.
        """
        columns = self._columns(batch)
        names = list(columns)
        text, _, context = self._fields.require(list(map(str, names)), "The batch")
        texts = columns[names[text or 0]]
        contexts = [""] * len(texts) if context is None else columns[names[context]]
        lm = self._model()
        encoder = lm._encoder(self._start_token, self._max_tokens, lm._snapshots.origin(None), False)
        documents = [
            Document(error="the text or its context is missing")
            if not (is_iterable(own) and is_iterable(before))
            else encode_row(encoder, own, None if context is None else before)
            for own, before in zip(texts, contexts, strict=True)
        ]
        for _ in lm._scorer().run(documents):
            pass
        return columns | _scores(documents)

    def _columns(self, batch: Any) -> dict[str, Any]:
        if isinstance(batch, list | tuple):
            return {self._fields.text: batch}
        if isinstance(batch, Mapping) or hasattr(batch, "iloc"):
            columns = dict(batch.items())
            if all(is_iterable(column) and not isinstance(column, str) for column in columns.values()):
                return columns
        raise UsageError(
            f"Expected a dict of columns, a DataFrame or a list of texts, and found {batch!r:.60}. "
            "With `datasets.map`, pass batched=True."
        )

    def _model(self) -> LanguageModel:
        if _forked_while_running:
            raise UsageError(
                "This worker was forked from a process that had used JAX, and would hang. "
                'Start workers afresh: for `datasets`, call multiprocess.set_start_method("spawn") first.'
            )
        key = repr((self._source, sorted(self._options.items())))
        with _loading:
            if key not in _models:
                _models[key] = load(self._source, **self._options)
            return _models[key]


def _scores(documents: list[Document]) -> dict[str, Any]:
    """No column has nulls, so its type is the same in every batch."""
    good = np.array([document.error is None for document in documents], bool)
    n_tokens = np.array([document.n_tokens for document in documents], np.int64) * good
    n_bytes = np.array([document.n_bytes for document in documents], np.int64) * good
    logprob = np.where(good, [document.tally.logprob for document in documents], math.nan)
    return {
        "n_tokens": n_tokens,
        "n_bytes": n_bytes,
        "logprob": logprob,
        "perplexity": np.fromiter(map(perplexity, logprob.tolist(), n_tokens.tolist()), float),
        "bits_per_byte": np.fromiter(map(bits_per_byte, logprob, n_tokens, n_bytes), float),
        "greedy": np.array([document.tally.greedy for document in documents], bool) & good,
        "error": [document.error or "" for document in documents],
    }


def _note_fork() -> None:
    global _forked_while_running
    # The public ways to ask would start JAX, and its own test takes a lock that a fork may have copied held.
    _forked_while_running = bool(jax._src.xla_bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
