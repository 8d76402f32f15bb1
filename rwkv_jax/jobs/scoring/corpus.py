"""Rows of files through the engine, with reading and writing on threads of their own."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from rwkv_jax.data.fields import apart_from
from rwkv_jax.data.prefetch import prefetch
from rwkv_jax.data.ranges import Position, Span, read_span
from rwkv_jax.data.sources import Source
from rwkv_jax.data.tables import Columns
from rwkv_jax.data.writers import Rows
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import TokenizerError, UsageError
from rwkv_jax.jobs.journal import Record
from rwkv_jax.jobs.scoring.progress import Tallies
from rwkv_jax.jobs.scoring.record import Options, identity
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.texts import NO_IDS
from rwkv_jax.snapshots.factory import Saved
from rwkv_jax.tasks.prompts import Reader
from rwkv_jax.tasks.running import InOrder
from rwkv_jax.tasks.score.documents import Document, Encoder, Origin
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
# Results leave in order, so those behind a long document wait. This many may; then no more are begun.
_WINDOW = 2**16


class _Source(NamedTuple):
    """Where a document came from."""

    position: Position
    name: str
    id: Any
    kept: dict[str, Any]
    share: float  # Of the input, up to its end.
    tokens: int  # Those to read, up to its end.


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
        return encoder.documents([encoder.text(text)], before, encoder.start)[0]
    except (UsageError, TokenizerError) as error:
        if encoder.tokenizer is None and (isinstance(text, str) or isinstance(context, str)):
            raise  # The fault is the job's, not the row's.
        return Document(error=str(error))


class Scorer:
    """A model that is ready to score rows. There is one in each process of a job."""

    def __init__(
        self,
        reader: Reader,
        options: Options,
        after: Saved | None,
        batch_size: int | None,
        step_tokens: int | None,
    ) -> None:
        self.model, self.options, self.mode = reader.model, options, resolve_mode(reader.model, reader.mode)
        self._reader, self._after, self.tokens_read = reader, reader.snapshots.origin(after), 0
        self._tuning, self._named = reader.replicas.tuning_for(batch_size, step_tokens), kept_names(options)
        self._encoder = Encoder(
            reader.tokenizer,
            self.model.config,
            options.start_token,
            options.max_tokens,
            Origin.of(self._after),
            options.token_logprobs,
            options.top_logprobs or 0,
        )

    def identify(self) -> Record:
        """Its part of a job's record."""
        return identity(self._reader.snapshots, self._after)

    def score(
        self,
        sources: Sequence[Source],
        span: Span,
        write: Callable[[Rows, Position, Tallies], None],
        interval: float,
        opening: Callable[[int], object] = lambda file: None,
        saved: Tallies | None = None,
    ) -> None:
        """Every `interval` seconds, pass `write` the new rows and the position after them.

        A job that can resume gives the tallies that it has `saved`, and gets those of unfinished documents.
        `opening` is told of each file before it is read.
        """
        rows: list[dict[str, Any]] = []
        end, weight, due = span[0], 0, time.monotonic() + interval
        writing: Future[None] | None = None

        def documents() -> Iterator[Document]:
            tokens = 0
            for file, row, share in read_span(sources, self.options.fields, span, opening):
                each = (
                    Document(error=row.error)
                    if row.error
                    else encode_row(self._encoder, row.text, row.context)
                )
                if saved and (file, row.row) in saved:
                    each.resume(saved[file, row.row])
                tokens += each.length - each.read
                each.origin = _Source((file, row.row), sources[file].name, row.id, row.kept, share, tokens)
                yield each

        def flush() -> None:
            nonlocal rows, weight, due, writing
            if writing is not None:
                writing.result()
            writing = writer.submit(write, rows, end, {} if saved is None else _tallies(run, end, saved))
            rows, weight, due = [], 0, time.monotonic() + interval

        with (
            ThreadPoolExecutor(1, "rwkv-jax writer") as writer,
            contextlib.closing(prefetch(documents(), _weigh, _READ_BATCH)) as ahead,
            TokenBar("Scoring", done=None if any(each.size is None for each in sources) else 0.0) as bar,
        ):
            run = InOrder(self._reader.replicas, ahead, lambda _: 1 / _WINDOW, self._tuning)
            for ended in run:
                if ended:
                    rows += map(self._row, ended)
                    weight += sum(map(_weigh, ended)) * (self.options.top_logprobs or 1)
                    file, row = ended[-1].origin.position
                    end = file, row + 1
                has_failed = writing and writing.done() and writing.exception()
                if weight >= _WRITE_BATCH or time.monotonic() >= due or has_failed:
                    flush()
                if run.pending:
                    # Of the input taken in so far, the part that the device has read.
                    read, last = run.engine.tokens_read, run.pending[-1].origin
                    bar.show(last.share * read / max(last.tokens, 1), read)
            flush()
        if writing is not None:
            writing.result()
        self.tokens_read += run.engine.tokens_read

    def _row(self, document: Document) -> dict[str, Any]:
        (_, row), name, id, kept, _, _ = document.origin
        if document.error is None:
            n_tokens, n_bytes, logprob = document.n_tokens, document.n_bytes, document.tally.logprob
            rates = perplexity(logprob, n_tokens), bits_per_byte(logprob, n_tokens, n_bytes)
            defined = [None if math.isnan(rate) else rate for rate in rates]
            scores = [n_tokens, n_bytes, logprob, *defined, document.tally.greedy]
        else:
            scores = [0, 0, None, None, None, None]
        found = dict(zip(_COLUMNS, (name, row, id, *scores, document.error), strict=True))
        if self.options.token_logprobs:
            found["token_logprobs"] = None if document.error else document.token_logprobs
        if self.options.top_logprobs:
            logprobs, ids = (None, None) if document.error else map(list, document.alternatives)
            found |= {"top_ids": ids, "top_logprobs": logprobs}
        return found | {self._named(name): value for name, value in kept.items()} if kept else found


def _tallies(run: InOrder[Document], end: Position, saved: Tallies) -> Tallies:
    """Copies of what is worth saving of the rows from `end` on. A large state must spare some work."""
    least = run.engine.tuning.sizes[-1] // max(run.engine.tuning.lanes, 4)
    starts = run.engine.checkpoint([d for d in run.pending if least <= d.sent < d.length])
    worth = (d for d in run.pending if d.read and not d.error and (d.finished or d in starts))
    # After a resume, there may be saved tallies that the engine has yet to reach.
    reached = run.pending[-1].origin.position if run.pending else (end[0], end[1] - 1)
    later = {position: tally for position, tally in saved.items() if position > reached}
    return later | {d.origin.position: d.saved(starts.get(d)) for d in worth}


def _weigh(document: Document) -> int:
    return document.length + _ROW_WEIGHT
