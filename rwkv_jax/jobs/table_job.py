"""A job that turns the rows of a corpus into an output.

One process, shards, hosts and Ray all run it alike: claim the output, fill the gaps between its fragments,
and publish once there are none. The journal's `job.json` names the one stage whose job may publish.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence

import xxhash

from rwkv_jax.data.ranges import Range, Span, files_in, share_of
from rwkv_jax.data.sources import Source
from rwkv_jax.data.strays import COMPLETE
from rwkv_jax.errors import JobError
from rwkv_jax.jobs import outputs
from rwkv_jax.jobs.fragments import Damaged, Fragments
from rwkv_jax.jobs.inputs import Inputs
from rwkv_jax.jobs.journal import RECORD, START_AGAIN, Journal, Record
from rwkv_jax.jobs.outputs import Block, Output, PartsFolder
from rwkv_jax.jobs.record import describe, identity_of, is_listed_whole, named_as, refusal, unchanged

VERSION = 2
_PLAN, _RESULT = "plan.json", "result"
# A stage, or a file of a version 1 journal.
_WORK = re.compile(r"[0-9a-f]{16}|rows|progress|replaceable")
_TAIL_BYTES, _ATTEMPTS = 1 << 16, 5


class TableJob:
    """`format` names the kind of job. It can be pickled, and sent to workers once it is claimed."""

    plan: Record
    fragments: Fragments
    span: Span  # All the rows that the output is to have.

    def __init__(self, output: Output, format: str) -> None:
        self.output, self.format, self._has_begun = output, format, False
        self.journal = Journal(output.root, output.home, format, VERSION)

    def is_own(self, source: Source) -> bool:
        """Whether a file that was found in an input folder is this job's own work, and so no input."""
        name = self.output.root.name_of(source.location)
        is_work = f"{name}/".startswith(f"{self.output.home}/")
        return is_work or (self.output.owns(name) and self._has_run)

    def check_apart(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if source.size is not None and self.output.owns(self.output.root.name_of(source.location)):
                raise JobError(f"The output would replace the input {source.name}. Name another output.")

    @functools.cached_property
    def _has_run(self) -> bool:
        return RECORD in self.journal.names() or self.output.has_record(self.format)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only job on an output that is on a disk. Shards and hosts take no lock."""
        if not self.output.root.local:
            yield
            return
        try:
            with self.journal.held(self.output):
                try:
                    yield
                finally:
                    with contextlib.suppress(JobError):
                        stage = self._has_begun and self._stage()
                        if stage and stage == self.fragments.stage and self.journal.names(stage) <= {_PLAN}:
                            self._tidy()  # It stopped with no work to keep.
                    if RECORD not in self.journal.names():
                        self.journal.remove("lock")
        finally:
            self.journal.remove_if_empty()

    def unfinished(self) -> Record | None:
        """The plan of the job that has claimed the output. One that had begun to publish is completed."""
        if (stage := self._stage()) is None:
            return None
        self.journal.recover(f"{stage}/{_RESULT}")
        return self.journal.read(f"{stage}/{_PLAN}")

    def prepare(self, settings: Record, inputs: Inputs, span: Span) -> None:
        """Say which job this is. Nothing is written. The `settings` may have the inputs' digests."""
        self.plan = {
            "format": self.format,
            "version": outputs.VERSION,
            **describe(inputs.sources),
            **settings,
        }
        self.span = span
        self.fragments = Fragments(self.journal, identity_of(self.plan), inputs)

    def claim(self, overwrite: bool, *, is_alone: bool = True) -> Record | None:
        """Begin or resume the job. If it is finished already, return its record.

        A worker that is not alone keeps what others have done of the same job, even with `overwrite`.
        """
        earlier = None
        with contextlib.suppress(*[JobError] * overwrite):
            earlier = self.unfinished()
        # A job with no work to keep may have been a slip. But a shard cannot know that it has stopped.
        if earlier and is_alone and self.journal.names(identity_of(earlier)) <= {_PLAN}:
            try:
                unchanged(earlier, self.plan, self.output)
            except JobError:
                earlier = None
        if overwrite and is_alone:
            self.journal.remove(self.fragments.stage)
        elif overwrite:
            if earlier and identity_of(earlier) == self.fragments.stage:
                self.fragments.inputs.sources = named_as(self.fragments.inputs.sources, earlier)
                self.plan |= describe(self.fragments.inputs.sources)
        elif earlier:
            self.follow(earlier)
            if is_alone:
                self._replaced()
            return None
        else:
            if record := self.output.record(self.format):
                unchanged(record, self.plan, self.output)
                self._tidy()
                return record
            if files := self.output.files():
                raise JobError(
                    f"{self.output.root}/{files[-1]} exists, and is not the unaltered output of such a job, "
                    f"or not all of it. {START_AGAIN}"
                )
        self.begin(self.output.files())
        return None

    def begin(self, replaceable: Sequence[str]) -> None:
        """Take the output from any other job. The result may replace these files, as they are now."""
        stage, before = self.fragments.stage, None
        with contextlib.suppress(JobError):
            before = self._stage()
        if before != stage:
            self.journal.remove(f"{stage}/{_RESULT}")  # A late worker of this same job may have left one.
        self.plan["replaces"] = {name: self._signature(name) for name in replaceable}
        self.journal.write(f"{stage}/{_PLAN}", self.plan)
        self.journal.write(RECORD, {"stage": stage})
        self._has_begun = True
        if before not in (None, stage):
            with contextlib.suppress(JobError):
                self.journal.recover(f"{before}/{_RESULT}")  # It may have just passed its last check.
        for name in filter(_WORK.fullmatch, self.journal.names() - {stage}):
            self.journal.remove(name)

    def follow(self, plan: Record) -> None:
        """Go on under a plan that was written earlier, or by another worker."""
        self.plan = unchanged(plan, self.plan, self.output)
        self.fragments = Fragments(self.journal, identity_of(plan), inputs := self.fragments.inputs)
        inputs.sources = named_as(inputs.sources, plan)

    def confirm(self) -> None:
        """Join the job that another host has claimed."""
        if (plan := self.unfinished()) is None:
            raise JobError(
                f"{self.output} lacks the plan that process 0 wrote. "
                "The output must be one folder that every host shares, or a URL."
            )
        self.follow(plan)

    def shares(self, ranges: Sequence[Range], count: int) -> list[Sequence[Range]]:
        """At most that many runs of ranges, which divide the files that have rows left to do."""
        files = {file for gap in self.fragments.gaps(self.span) for file in files_in(gap)}
        left = [slices for slices in ranges if any(piece.file in files for piece in slices)]
        return list(filter(None, (share_of(left, index, count) for index in range(count))))

    def check_finished(self, record: Record, span: Span) -> None:
        """Refuse a finished `record` if the files in `span` are no longer those that it was made from."""
        inputs = self.fragments.inputs
        if not is_listed_whole(record):
            unchanged(record, self.plan | describe(inputs.sources, inputs.digests()), self.output)
        for file in files_in(span):
            if file < len(record["inputs"]) and inputs.version(file)[0] != record["inputs"][file]["digest"]:
                raise refusal(self.output, f"the content of the input {inputs.sources[file].name}")
        if isinstance(self.output, PartsFolder) and not self.output.root.exists(COMPLETE):
            self.output.root.write(COMPLETE)

    def rows_done(self, span: Span) -> int:
        """The output's rows for `span` that are written and sound."""
        return sum(header["rows"] for header in self.fragments.headers(span))

    def fill(self, span: Span, work: Callable[[Span], None], *, by_stamp: bool = False) -> None:
        """Have `work` add the fragments that `span` lacks."""
        self.fragments.headers(span, by_stamp=by_stamp)
        while gaps := self._gaps(span):
            for gap in gaps:
                self._check_current()
                work(gap)

    def add(self, span: Span, blocks: Sequence[Block], **notes: object) -> None:
        """Keep the output for the rows of `span`. The last fragment's notes go in the record."""
        self._check_current()
        self.fragments.add(span, blocks, notes)

    def publish(self) -> Record | None:
        """Put the output in place and return its record, unless some rows are still to be done."""
        fragments, inputs, stage = self.fragments, self.fragments.inputs, self.fragments.stage
        self._check_current()
        if self._gaps(self.span):
            return None
        headers = fragments.headers(self.span, by_stamp=True)
        chosen = fragments.chosen(self.span)
        if self._gaps(self.span) or len(chosen) != len(headers):
            return None
        record = {key: value for key, value in self.plan.items() if key != "replaces"}
        record |= describe(inputs.sources, inputs.digests()) | summed(headers)
        inputs.check()
        try:
            new = self.output.draft(
                f"{self.output.home}/{stage}/{_RESULT}", fragments.content(chosen), record
            )
        except Damaged:
            return self.finished_by_another()
        # A file that is about to be replaced stays until then, in case two workers publish at once.
        old = sorted(name for name in self._replaced() if name == COMPLETE or name not in new)
        plan = f"{self.output.home}/{stage}/{_PLAN}"
        self.journal.commit(f"{stage}/{_RESULT}", new, [plan, *old], self._check_current)
        self._tidy()
        return record

    def complete(self, fill: Callable[[], object]) -> Record:
        """Call `fill` and publish, and do so again if a fragment turns out to be damaged."""
        try:
            for _ in range(_ATTEMPTS):
                if record := self.publish():
                    return record
                fill()
            raise JobError(f"What is written in {self.journal} does not read back the same. Check that disk.")
        except JobError:
            if record := self.finished_by_another():
                return record
            raise

    def finished_by_another(self) -> Record | None:
        """After an error: the record, if the cause was that another worker has published this job."""
        with contextlib.suppress(JobError):
            if self.unfinished() is None and (record := self.output.record(self.format)):
                self.check_finished(unchanged(record, self.plan, self.output), self.span)
                self._tidy()
                return record
        return None

    def _gaps(self, span: Span) -> list[Span]:
        """A shard with an output of its own may have no rows. It needs a fragment still, for the columns."""
        is_blank = span == self.span and span[0] == span[1] and not self.fragments.chosen(span)
        return [span] if is_blank else self.fragments.gaps(span)

    def _stage(self) -> str | None:
        return (self.journal.read() or {}).get("stage")

    def _check_current(self) -> None:
        stage = self.fragments.stage
        if self._stage() != stage or not self.output.root.exists(f"{self.output.home}/{stage}/{_PLAN}"):
            raise JobError(f"Another job has taken over {self.output}, so this one has stopped.")

    def _replaced(self) -> list[str]:
        """The files in the output's place, none of which may be someone else's."""
        allowed = (self.journal.read(f"{self.fragments.stage}/{_PLAN}") or self.plan)["replaces"]
        for name in (files := self.output.files()):
            if name != COMPLETE and allowed.get(name) != self._signature(name):
                raise JobError(
                    f"{self.output.root}/{name} was written by something else after this job began. "
                    f"Move it away and run the job again to keep the work so far. {START_AGAIN}"
                )
        return files

    def _signature(self, name: str) -> str:
        """Its size and a digest of its end, which tell another file from it without reading terabytes."""
        with self.output.root.open(name) as file:
            file.seek(max((size := file.seek(0, os.SEEK_END)) - _TAIL_BYTES, 0))
            return f"{size} {xxhash.xxh3_64_hexdigest(file.read())}"

    def _tidy(self) -> None:
        """Remove the journal by its names, so that nothing of anyone else's is lost."""
        stage = self._stage() or self.fragments.stage
        if stage == self.fragments.stage or not self.journal.names(stage) - {_PLAN}:
            for name in (RECORD, *filter(_WORK.fullmatch, self.journal.names())):
                self.journal.remove(name)
            self.journal.remove_if_empty()


def summed(headers: Sequence[Record]) -> Record:
    """The notes of these fragments as one: their totals added up, and the last of any other."""
    notes: Record = {"totals": {}}
    for header in headers:
        totals = {
            name: notes["totals"].get(name, 0) + count for name, count in header["notes"]["totals"].items()
        }
        notes |= header["notes"] | {"totals": totals}
    return notes
