"""Rows of files through the scorer, with reading and writing on threads of their own."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from rwkv_jax.data.fields import apart_from
from rwkv_jax.data.prefetch import prefetch
from rwkv_jax.data.ranges import Span, read_span
from rwkv_jax.data.sources import Source
from rwkv_jax.data.tables import Columns
from rwkv_jax.data.writers import Rows
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import TokenizerError, UsageError
from rwkv_jax.jobs.scoring.progress import Progress, RowKey
from rwkv_jax.jobs.scoring.record import Options
from rwkv_jax.model.texts import NO_IDS
from rwkv_jax.tasks.score.documents import Document, Encoder
from rwkv_jax.tasks.score.scorer import Scorer
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity

_COLUMNS: Columns = {
    "file": pa.string(),
    "row": pa.int64(),
    "id": None,
    "n_tokens": pa.int64(),
    "n_bytes": pa.int64(),
    "logprob": pa.float64(),
    "perplexity": pa.float64(),
    "bits_per_byte": pa.float64(),
    "greedy": pa.bool_(),
    "error": pa.string(),
}
# Reading ahead and holding rows for the writer are bounded in tokens; a row itself counts as this many.
_ROW_WEIGHT = 64
_READ_BATCH, _WRITE_BATCH = 2**14, 2**21


class _Origin(NamedTuple):
    key: RowKey
    id: Any
    kept: dict[str, Any]
    share: float


def output_columns(options: Options) -> Columns:
    columns = dict(_COLUMNS)
    if options.token_logprobs:
        columns["token_logprobs"] = pa.list_(pa.float32())
    if options.top_logprobs:
        columns |= {
            "top_ids": pa.list_(pa.list_(pa.int32())),
            "top_logprobs": pa.list_(pa.list_(pa.float32())),
        }
    return columns


def kept_names(options: Options) -> Callable[[str], str]:
    """From a kept field's name to its column's. They differ only if one could clash with ours."""
    ours, fields = output_columns(options), options.fields
    if fields.keep_all or any(name in ours for name in fields.keep):
        return functools.lru_cache(1024)(functools.partial(apart_from, ours))
    return str


def encode_row(encoder: Encoder, text: Any, context: Any) -> Document:
    try:
        text = text[: encoder.max_tokens] if isinstance(text, list) else text
        before = NO_IDS if context is None else encoder.ids(context)
        return encoder.document(encoder.text(text), before, encoder.start)
    except (UsageError, TokenizerError) as error:
        if encoder.tokenizer is None and (isinstance(text, str) or isinstance(context, str)):
            raise  # The fault is the job's, not the row's.
        return Document(error=str(error))


@dataclasses.dataclass
class Corpus:
    sources: list[Source]
    options: Options
    encoder: Encoder
    scorer: Scorer
    span: Span
    opening: Callable[[int], object] = lambda file: None  # Told of each file before it is read.
    is_resumable: bool = False  # Whether the progress has the documents that are under way.

    def score(self, progress: Progress, write: Callable[[Rows, Progress], None], interval: float) -> None:
        """Score the span, passing new rows and the progress to `write` every `interval` seconds."""
        held: list[Document] = []
        weight, due = 0, time.monotonic() + interval
        writing: Future[None] | None = None
        named = kept_names(self.options)

        def flush() -> None:
            nonlocal progress, held, weight, due, writing
            if writing is not None:
                writing.result()
            documents, held, weight, due = held, [], 0, time.monotonic() + interval
            progress = self._advance(progress, documents)
            writing = writer.submit(
                lambda now: write([self._row(d, named) for d in documents], now), progress
            )

        known = all(source.size is not None for source in self.sources)
        with (
            ThreadPoolExecutor(1, "rwkv-jax writer") as writer,
            contextlib.closing(prefetch(self._documents(progress), _weigh, _READ_BATCH)) as documents,
            TokenBar("Scoring", done=0.0 if known else None) as bar,
        ):
            for complete in self.scorer.run(documents):
                held += complete
                weight += sum(map(_weigh, complete))
                if (
                    weight * (self.options.top_logprobs or 1) >= _WRITE_BATCH
                    or time.monotonic() >= due
                    or (writing and writing.done() and writing.exception())
                ):
                    flush()
                if self.scorer.pending:
                    # Of the input taken in so far, the part that the device has read.
                    reached = self.scorer.pending[-1].origin.share
                    bar.show(reached * self.scorer.read / max(self.scorer.taken, 1), self.scorer.read)
            flush()
        if writing is not None:
            writing.result()

    def _documents(self, progress: Progress) -> Iterator[Document]:
        for file, row, share in read_span(self.sources, self.options.fields, self.span, self.opening):
            key = file, row.row
            document = (
                Document(error=row.error) if row.error else encode_row(self.encoder, row.text, row.context)
            )
            document.origin = _Origin(key, row.id, row.kept, share)
            if key in progress.tallies:
                document.resume(progress.tallies[key])
            yield document

    def _advance(self, progress: Progress, written: list[Document]) -> Progress:
        """A copy that the scorer will not change while it is being saved."""
        if written:
            progress = Progress(written[-1].origin.key, progress.tallies)
        # After a resume, there may be saved tallies that the scorer has yet to reach.
        reached = self.scorer.pending[-1].origin.key if self.scorer.pending else progress.last
        tallies = {key: tally for key, tally in progress.tallies.items() if key > reached}
        if self.is_resumable:
            tallies |= {document.origin.key: tally for document, tally in self.scorer.checkpoint().items()}
        return dataclasses.replace(progress, tallies=tallies)

    def _row(self, document: Document, named: Callable[[str], str]) -> dict[str, Any]:
        (file, row), id, kept, _ = document.origin
        if document.error is None:
            n_tokens, n_bytes, logprob = document.n_tokens, document.n_bytes, document.tally.logprob
            rates = perplexity(logprob, n_tokens), bits_per_byte(logprob, n_tokens, n_bytes)
            scores = [
                n_tokens,
                n_bytes,
                logprob,
                *(None if math.isnan(x) else x for x in rates),
                document.tally.greedy,
            ]
        else:
            scores = [0, 0, None, None, None, None]
        found = dict(zip(_COLUMNS, (self.sources[file].name, row, id, *scores, document.error), strict=True))
        if self.options.token_logprobs:
            found["token_logprobs"] = None if document.error else document.token_logprobs
        if self.options.top_logprobs:
            logprobs, ids = (None, None) if document.error else map(list, document.alternatives)
            found |= {"top_ids": ids, "top_logprobs": logprobs}
        return found | {named(name): value for name, value in kept.items()}


def _weigh(document: Document) -> int:
    return document.length + _ROW_WEIGHT
