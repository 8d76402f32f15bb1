"""A scorer to hand to `datasets.map`, Ray Data, Beam or Spark."""

import contextlib
import inspect
import math
import os
import pickle
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rwkv_jax.checkpoints.sources import list_models, locate
from rwkv_jax.data.fields import Fields, apart_from, dotted_names, pick
from rwkv_jax.data.rows import chat_as_texts, is_chat, with_tools
from rwkv_jax.engine.engine import Engine
from rwkv_jax.errors import RWKVError, UsageError
from rwkv_jax.jobs.scoring.corpus import encode_row
from rwkv_jax.lm import LanguageModel, load
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.texts import check_count, is_iterable
from rwkv_jax.tasks.score.documents import Document, Encoder, Origin
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity
from rwkv_jax.version import __version__

# Frameworks unpickle a scorer again for each task, so models belong to the process, with their versions.
_models: dict[str, tuple[Any, LanguageModel]] = {}
_loading = threading.Lock()
_forked_while_running = False
_CHECKED_ROWS = 1000


class BatchScorer:
    """Scores batches for a data framework. Each process loads the model once, with `rj.load`'s `options`.

    It pickles as its arguments and the dates of its files, so a framework's cache notices new weights.
    """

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
        self._version: Any = None  # Only a pickled copy has one, and so keeps to one model for its whole job.
        self._fetched: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": self._version or self._current_version(), "_fetched": None}

    @explaining_memory("scoring")
    def __call__(self, batch: Any) -> dict[str, Any]:
        """A dict of columns, a pandas DataFrame or a list of texts, as a dict with the scores' columns added.

        A bad row has NaN scores and a reason in `error`, which is otherwise empty. A column that
        has the name of one of ours is kept as `input_NAME`.
        """
        columns = self._columns(batch)
        rows = [
            dict(zip(map(str, columns), row, strict=False)) for row in zip(*columns.values(), strict=False)
        ]
        nested = (name for row in rows[:_CHECKED_ROWS] for name in dotted_names(row))
        self._fields.require(list(dict.fromkeys([*map(str, columns), *nested])), "The batch")
        reader = self._model()._reader
        start = Origin.of(reader.snapshots.origin(None))
        encoder = Encoder(
            reader.tokenizer, reader.model.config, self._start_token, self._max_tokens, start, False
        )
        documents = [self._document(encoder, row) for row in rows]
        engine = Engine(reader.replicas, iter(documents))
        while engine.step():
            pass
        scores = _scores(documents)
        if any(name in scores for name in columns):
            columns = {apart_from(scores, n) if isinstance(n, str) else n: x for n, x in columns.items()}
        return columns | scores

    def _document(self, encoder: Encoder, row: dict[str, Any]) -> Document:
        fields = self._fields
        text = next((found for name in fields.texts if (found := pick(row, name)) is not None), None)
        context = None if fields.context is None else pick(row, fields.context)
        if not (is_iterable(text) and (fields.context is None or is_iterable(context))):
            return Document(error="the text or its context is missing")
        if is_chat(text) or is_chat(context):
            try:
                text, context = chat_as_texts(*with_tools(text, context, row, from_arrow=True))
            except ValueError as error:
                return Document(error=str(error))
        return encode_row(encoder, text, context)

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
            version = self._version or self._current_version()
            if key not in _models or _models[key][0] != version:
                _models.pop(key, None)  # There may be no room for both.
                _models[key] = version, load(self._source, **self._options)
            return _models[key][1]

    def _current_version(self) -> list[Any]:
        """The sizes and dates of the files that the arguments name."""
        is_local = Path(self._source).expanduser().exists()
        if not (is_local or self._fetched or self._source in list_models()):  # An alias never changes.
            with contextlib.suppress(RWKVError):  # The workers may have what this machine lacks.
                self._fetched = locate(self._source)
        files = sorted(_files([self._source, self._options]))
        stamps = [
            (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, files)
        ]
        # The hub's cache has the commit in its paths.
        return [__version__, str(self._fetched), stamps]


def _files(value: Any) -> Iterator[Path]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _files(item)
    elif isinstance(value, str | os.PathLike) and os.path.exists(path := os.path.expanduser(value)):  # noqa: PTH110, PTH111
        is_folder, is_index = Path(path).is_dir(), path.endswith(".index.json")
        found = (
            Path(path).iterdir() if is_folder else Path(path).parent.iterdir() if is_index else [Path(path)]
        )
        yield from filter(Path.is_file, found)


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
