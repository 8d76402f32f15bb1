"""A job in ranges: which ranges are finished, which of the rest are this process's, and scoring those."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rwkv_jax import hosts
from rwkv_jax.data.ranges import Selection, cut, share_of
from rwkv_jax.data.rows import check_fields
from rwkv_jax.data.sources import Source, digest
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.errors import explaining_writes
from rwkv_jax.jobs.scoring.corpus import Corpus, output_columns
from rwkv_jax.jobs.scoring.part_writer import PartWriter, Wanted
from rwkv_jax.jobs.scoring.parts import FORMAT, VERSION, Parts, part_name
from rwkv_jax.jobs.scoring.progress import Progress
from rwkv_jax.jobs.scoring.record import Options, Record, make_record, named_as, unchanged
from rwkv_jax.jobs.scoring.summary import Totals
from rwkv_jax.jobs.scoring.workers import Worker
from rwkv_jax.tasks.score.documents import Encoder
from rwkv_jax.tasks.score.scorer import Scorer

WRITE_EVERY_SECONDS = 1.0

T = TypeVar("T")


class ShardedJob:
    """A worker reads only the files that its ranges lie in. So the plan knows each input by its size, and
    each part has the digests of its own inputs."""

    def __init__(
        self, parts: Parts, worker: Worker, sources: list[Source], options: Options, identity: Record
    ) -> None:
        self._parts, self._worker, self._options, self._identity = parts, worker, options, identity
        self._sources, self._ranges = sources, cut(sources)
        self._digest = functools.cache(digest)
        self._plan = self._record(sources, lambda source: f"{source.size} bytes")

    def run(self, scorer: Scorer, encoder: Encoder, overwrite: bool) -> tuple[Totals, Totals, int]:
        """The totals before and after, and the tokens read, over this worker and any that it has joined."""
        worker, count = self._worker, len(self._ranges)
        own = share_of(range(count), worker.number, worker.of)
        self._together(lambda: self._claim(own, overwrite))
        surveys = self._together(lambda: self._survey(own, overwrite))
        before = _sum(survey["totals"] for survey in surveys)
        left = [number for survey in surveys for number in survey["left"]]
        if worker.joined:  # They agree on what is left, so they can share it evenly.
            left = list(share_of(left, worker.number, worker.of))
        results = self._together(lambda: self._score(left, scorer, encoder))
        if worker.leads:
            self._parts.confirm(self._plan)  # With no lock, another job may have begun at the same moment.
            self._parts.mark_if_complete(count, self._is_current)
        after = before + _sum(result["totals"] for result in results)
        return before, after, sum(result["read"] for result in results)

    def _claim(self, own: Sequence[int], overwrite: bool) -> None:
        if self._worker.leads:
            self._plan = self._parts.claim(self._plan, overwrite)
        if overwrite:
            if not self._worker.joined:
                self._parts.doubt_the_rest()
            self._parts.discard(map(self._name, own))

    def _survey(self, own: Sequence[int], overwrite: bool) -> Record:
        """Check the finished parts among `own` against their inputs."""
        if not self._worker.leads:
            self._plan = self._parts.confirm(self._plan)
        self._sources = named_as(self._sources, self._plan)
        present = self._parts.folder.names()
        records = {number: self._finished(number) for number in own if self._name(number) in present}
        left = [number for number in own if not records.get(number)]
        if left:
            self._parts.discard(self._name(number) for number in left if number in records)
        if not (self._worker.joined or overwrite):
            # Nobody else need be running, and a file must not change between one shard and the next.
            files = {piece.file for number in own for piece in self._ranges[number]}
            others = {
                pieces[0].file: number
                for number, pieces in enumerate(self._ranges)
                if pieces[0].file in files and number not in own and self._name(number) in present
            }
            for number in others.values():
                self._finished(number)
        totals = _sum(record["totals"] for record in records.values() if record)
        return {"left": left, "totals": dataclasses.asdict(totals)}

    def _finished(self, number: int) -> Record | None:
        wanted = self._wanted(number)
        record = self._parts.record(wanted.name)
        return record and unchanged(
            record, wanted.record, f"{self._parts.folder}/{wanted.name}", "range plan"
        )

    def _is_current(self, number: int) -> bool:
        try:
            return self._finished(number) is not None
        except JobError:  # Its own shard replaces it, or says what has changed.
            return False

    def _score(self, numbers: list[int], scorer: Scorer, encoder: Encoder) -> Record:
        totals, fields = Totals(), self._options.fields
        if numbers:
            wanted = [self._wanted(number, mode=scorer.mode) for number in numbers]
            for source in dict.fromkeys(source for part in wanted for source in part.sources):
                check_fields(source, fields)
            selection = Selection(self._sources, fields, (self._ranges[number] for number in numbers))
            corpus = Corpus(self._sources, self._options, encoder, scorer, selection)
            columns, folder = output_columns(self._options), self._parts.folder
            with (
                explaining_writes(Path(tempfile.gettempdir()), "TMPDIR"),
                tempfile.TemporaryDirectory() as scratch,
            ):
                writer = PartWriter(
                    folder, wanted, selection.counts, columns, fields, self._sources, Path(scratch)
                )
                totals = corpus.score(
                    Progress(), lambda rows, _: writer.add(rows), WRITE_EVERY_SECONDS
                ).totals
        return {"totals": dataclasses.asdict(totals), "read": scorer.read}

    def _wanted(self, number: int, **notes: Any) -> Wanted:
        sources = [self._sources[piece.file] for piece in self._ranges[number]]
        place = {"range": number, "plan": self._plan["inputs_digest"], **notes}
        return Wanted(self._name(number), sources, self._record(sources, self._digest) | place)

    def _record(self, sources: list[Source], describe: Callable[[Source], str]) -> Record:
        record = make_record(self._identity, self._options, sources, describe)
        return record | {"format": FORMAT, "version": VERSION, "ranges": len(self._ranges)}

    def _name(self, number: int) -> str:
        return part_name(number, len(self._ranges))

    def _together(self, work: Callable[[], T]) -> list[T]:
        return hosts.together(work) if self._worker.joined else [work()]


def _sum(totals: Iterable[Record]) -> Totals:
    return sum((Totals(**each) for each in totals), Totals())
