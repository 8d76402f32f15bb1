"""Scoring files: finding the inputs, and deciding whether to begin, resume, refuse or do nothing."""

import dataclasses
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rwkv_jax.data.formats.parquet import shared_types
from rwkv_jax.data.ranges import Selection, cut, share_of
from rwkv_jax.data.rows import check_fields, spool_checked
from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.data.sources import Source, find_sources
from rwkv_jax.data.writers import Rows, json_lines, table_row
from rwkv_jax.errors import JobError, UsageError
from rwkv_jax.jobs.scoring.corpus import Corpus, output_columns
from rwkv_jax.jobs.scoring.journal import Journal
from rwkv_jax.jobs.scoring.outputs import Output, PartsFolder, choose_output, output_url
from rwkv_jax.jobs.scoring.parts import PLAN, Parts
from rwkv_jax.jobs.scoring.progress import Progress
from rwkv_jax.jobs.scoring.record import (
    START_AGAIN,
    Options,
    Record,
    finished_record,
    make_record,
    named_as,
    unchanged,
)
from rwkv_jax.jobs.scoring.sharded import ShardedJob
from rwkv_jax.jobs.scoring.summary import Summary, Totals
from rwkv_jax.jobs.scoring.workers import HOSTS, Worker, read_shard
from rwkv_jax.tasks.score.documents import Encoder
from rwkv_jax.tasks.score.scorer import Scorer

SAVE_EVERY_SECONDS = 10.0
# A terminal's columns, and their headings.
_SHOWN = {
    "n_tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "bits_per_byte": "bits/byte",
}

PathLike = str | os.PathLike[str]
Shard = str | tuple[int, int]


def can_be_shared(out: str | None, options: Options) -> bool:
    """Whether many processes can write this output."""
    if out is None:
        return False
    return bool(output_url(out)) or isinstance(choose_output(out, output_columns(options)), PartsFolder)


class Job:
    """Making one checks all that needs no model, so that a slip is reported before a long load."""

    def __init__(
        self,
        inputs: PathLike | Iterable[PathLike],
        out: PathLike | None,
        options: Options,
        *,
        format: str | None = None,
        lines: bool = False,
        overwrite: bool = False,
        shard: Shard | None = None,
    ) -> None:
        self.options, self._overwrite = options, overwrite
        self._columns = output_columns(options)
        self._shard = None if shard is None else read_shard(shard)
        self._output, self._parts = self._choose(out)
        if self._shard and shard == HOSTS and not self._parts:
            raise UsageError("Many hosts need the output to be a folder that they share, or a URL.")
        names = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else list(inputs)
        if not names or not all(isinstance(name, str | os.PathLike) for name in names):
            raise UsageError(f"Expected input files, folders, globs or URLs, and found {inputs!r:.80}.")
        self._sources = find_sources(names, format=format, lines=lines, skip=self._is_own)
        if self._parts:
            self._sources = self._apart_from(self._parts)
        self._ranges = cut(self._sources) if self._parts or self._shard else []
        for source in self._sources:
            if self._output and source.local_path and self._output.owns(source.local_path.resolve()):
                raise JobError(f"The output would replace the input {source.name}. Name another output.")
        # Of a corpus that is shared out, each worker checks its own files later.
        for source in self._sources[:1] if self._parts else self._sources:
            check_fields(source, options.fields)

    def _choose(self, out: PathLike | None) -> tuple[Output | None, Parts | None]:
        if url := output_url(out):
            return None, Parts(SharedFolder(url))
        output = None if out is None else choose_output(out, self._columns)
        if isinstance(output, PartsFolder) and (self._shard or (output.path / PLAN).exists()):
            return None, Parts(SharedFolder(output.path))
        return output, None

    def _apart_from(self, parts: Parts) -> list[Source]:
        """The inputs, without any of the job's own parts that a folder or a glob took in."""
        others = [source for source in self._sources if not parts.owns(source.location)]
        if len(others) < len(self._sources) and not (others and parts.plan()):
            raise JobError(f"The output would replace inputs in {parts.folder}. Name another output.")
        return others

    def earlier_dtype(self) -> str | None:
        """The dtype that this job began with, if it is to be taken up again."""
        record = None
        if self._parts and not self._overwrite:
            record = self._parts.plan()
        elif self._output and not self._overwrite:
            record = Journal(self._output).record() or self._output.record()
        return record["dtype"] if record else None

    def run(self, scorer: Scorer, encoder: Encoder, identify: Callable[[], Record]) -> Summary:
        began, read = time.perf_counter(), None
        if self._parts:
            sharded = ShardedJob(
                self._parts, self._shard or Worker(0, 1), self._sources, self.options, identify()
            )
            (before, after, read), mode = sharded.run(scorer, encoder, self._overwrite), scorer.mode
        elif self._output is None:
            corpus = self._corpus(self._sources, encoder, scorer)
            before, after, mode = Totals(), self._print(corpus), scorer.mode
        else:
            before, after, mode = self._write(self._output, scorer, encoder, identify)
        return Summary(
            **dataclasses.asdict(after),
            mode=mode,
            dtype=scorer.model.dtype.name,
            resumed_rows=before.rows,
            tokens_read=scorer.read if read is None else read,
            seconds=time.perf_counter() - began,
        )

    def _corpus(self, sources: list[Source], encoder: Encoder, scorer: Scorer) -> Corpus:
        ranges = share_of(self._ranges, self._shard.number, self._shard.of) if self._shard else None
        return Corpus(sources, self.options, encoder, scorer, Selection(sources, self.options.fields, ranges))

    def _print(self, corpus: Corpus) -> Totals:
        for_people, width = sys.stdout.isatty(), shutil.get_terminal_size().columns
        if for_people:
            print(table_row("id or row", list(_SHOWN.values()), {}, width), end="")

        def shown(row: dict[str, Any]) -> str:
            place = f"{row['file']}:{row['row']}" if len(self._sources) > 1 else row["row"]
            notes = {name: row.get(name) for name in ("error", *self.options.fields.keep, "token_logprobs")}
            label = place if row["id"] is None else row["id"]
            return table_row(label, [row[name] for name in _SHOWN], notes, width)

        def write(rows: Rows, _: Progress) -> None:
            if rows:
                table = (shown(dict(zip(self._columns, row, strict=True))) for row in rows)
                tqdm.write("".join(table) if for_people else json_lines(self._columns, rows), end="")
                sys.stdout.flush()

        return corpus.score(Progress(), write, interval=0).totals

    def _write(
        self, output: Output, scorer: Scorer, encoder: Encoder, identify: Callable[[], Record]
    ) -> tuple[Totals, Totals, str]:
        """The totals before and after this run, and the mode of the last run that did any work."""
        journal, fields = Journal(output), self.options.fields
        with journal.held():
            sources = [
                spool_checked(source, journal.stream_copy(index), fields) if source.size is None else source
                for index, source in enumerate(self._sources)
            ]
            record = make_record(identify(), self.options, sources)
            if self._shard:
                record["shard"] = f"{self._shard.number}/{self._shard.of}"
            if self._overwrite:
                progress = journal.begin(record)
            elif earlier := journal.record():
                record = unchanged(earlier, record, output.path)
                progress = journal.resume(scorer.model)
            elif earlier := output.record():
                totals = Totals(**unchanged(earlier, record, output.path)["totals"])
                return totals, totals, earlier["mode"]
            elif files := output.files():
                raise JobError(
                    f"{files[0]} exists, and is not the unaltered output of a scoring job. {START_AGAIN}"
                )
            else:
                progress = journal.begin(record)
            output.stored_types = dict(zip(("id", *fields.keep), shared_types(sources, fields), strict=True))
            corpus = self._corpus(named_as(sources, record), encoder, scorer)
            corpus.is_resumable = True
            totals = corpus.score(progress, journal.commit, SAVE_EVERY_SECONDS).totals
            journal.finish(finished_record(record, dataclasses.asdict(totals), scorer.mode))
            return progress.totals, totals, scorer.mode

    def _is_own(self, path: Path) -> bool:
        """Whether a file found in an input folder is this job's own work, and so no input."""
        if (output := self._output) is None:
            return False
        path = path.resolve()
        if path.is_relative_to(output.workspace):
            return True
        if not output.owns(path):
            return False
        return not output.files() or bool(output.record() or Journal(output).record())
