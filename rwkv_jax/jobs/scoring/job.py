"""Scoring files: finding the inputs, and running the job alone, as a shard, on many hosts or on Ray."""

import functools
import os
import time
from collections.abc import Callable, Iterable

from rwkv_jax import hosts
from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.ranges import Span, cut, files_in, share_of, span_of
from rwkv_jax.data.rows import check_fields
from rwkv_jax.data.sources import stamp
from rwkv_jax.errors import UsageError
from rwkv_jax.jobs import ranges_v1
from rwkv_jax.jobs.inputs import Inputs, changed, how_found, path_list, spooled
from rwkv_jax.jobs.journal import Record
from rwkv_jax.jobs.outputs import SCORES, PartsFolder, choose_output
from rwkv_jax.jobs.ray_pool import RayPool
from rwkv_jax.jobs.record import describe, unchanged
from rwkv_jax.jobs.scoring import migration
from rwkv_jax.jobs.scoring.corpus import Scorer
from rwkv_jax.jobs.scoring.printing import print_scores
from rwkv_jax.jobs.scoring.record import Options
from rwkv_jax.jobs.scoring.sharing import on_first_host, run_host, run_shard, score_ranges
from rwkv_jax.jobs.scoring.summary import Summary
from rwkv_jax.jobs.scoring.worker import score_gap
from rwkv_jax.jobs.shards import HOSTS, Share, read_shard
from rwkv_jax.jobs.table_job import TableJob
from rwkv_jax.memory import explaining_memory

PathLike = str | os.PathLike[str]
Shard = str | tuple[int, int]


def can_be_shared(out: str | None) -> bool:
    """Whether many processes can write this output."""
    return out is not None and isinstance(choose_output(out), PartsFolder)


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
        self._shard = None if shard is None else read_shard(shard)
        self._table = table = None if out is None else TableJob(choose_output(out), SCORES)
        # A shard with a file of its own is a job of its own.
        self._is_shared = bool(self._shard and table and isinstance(table.output, PartsFolder))
        if self._shard and shard == HOSTS and not self._is_shared:
            raise UsageError("Many hosts need the output to be a folder that they share, or a URL.")
        names = path_list(inputs)
        self._sources = find_sources(names, format=format, lines=lines, skip=table.is_own if table else None)
        if table:
            table.check_apart(self._sources)
            self._found_by = how_found(names, format, lines, table.output)
        # This refuses a stream, which a job can copy only into a journal that is on a disk.
        self._ranges = cut(self._sources) if self._shard or (table and not table.output.root.local) else []
        # Of a corpus that is shared out, each worker checks its own files as it comes to them.
        for source in self._sources[:1] if self._is_shared else self._sources:
            check_fields(source, options.fields)

    def earlier_dtype(self) -> str | None:
        """The dtype that this job began with, if it is to be taken up again."""
        if (table := self._table) is None or self._overwrite:
            return None
        record = table.unfinished() or migration.earlier_record(table) or table.output.record(SCORES)
        return record["dtype"] if record else None

    @explaining_memory("scoring")
    def run(self, scorer: Scorer) -> Summary:
        began, table = time.perf_counter(), self._table
        if table is None:
            before, record = 0, self._print(scorer)
        elif self._shard and self._is_shared:
            before, record = self._run_shared(table, scorer, self._shard)
        else:
            work = functools.partial(score_gap, scorer, table, saves_states=bool(table.output.root.local))
            before, record = self._run_alone(table, scorer.identify, lambda: table.fill(table.span, work))
        return _summary(record, before, scorer.tokens_read, began)

    def run_on_ray(self, address: str, make_scorer: Callable[[], Scorer]) -> Summary:
        """`make_scorer` is called once in each of Ray's processes, and never in this one."""
        table = self._table
        assert table is not None
        began, ranges, read = time.perf_counter(), cut(self._sources), []
        with RayPool(address, make_scorer, accelerators=True) as pool:

            def fill() -> None:
                shares = table.shares(ranges, pool.tasks)
                read.append(pool.map(functools.partial(score_ranges, table), shares, "Scoring"))

            before, record = self._run_alone(table, lambda: pool.call(Scorer.identify), fill, True)
        return _summary(record, before, sum(read), began)

    def _own_span(self) -> Span:
        if self._shard is None:
            return (0, 0), (len(self._sources), 0)
        own = share_of(self._ranges, self._shard.number, self._shard.of)
        return span_of(own, self._sources, self.options.fields)

    def _print(self, scorer: Scorer) -> Record:
        span = self._own_span()
        stamps = {s: stamp(s) for s in map(self._sources.__getitem__, files_in(span)) if s.size is not None}
        totals = print_scores(scorer, self._sources, span)
        for source, before in stamps.items():
            if stamp(source) != before:
                raise changed(source)
        return {"totals": totals, "mode": scorer.mode, "dtype": scorer.model.dtype.name}

    def _claim(self, table: TableJob, is_alone: bool = True) -> Record | None:
        """The record, if the job is finished already."""
        if not self._overwrite and (earlier := migration.earlier_record(table)):
            if "ranges" in earlier and (record := ranges_v1.finished_scores(table.output)):
                return unchanged(record, table.plan, table.output)
            migration.migrate(table, earlier)
        return table.claim(self._overwrite, is_alone=is_alone)

    def _settings(self, identity: Record) -> Record:
        settings = identity | self.options.settings() | {"found_by": self._found_by}
        if self._shard and not self._is_shared:
            settings["shard"] = f"{self._shard.number}/{self._shard.of}"
        return settings

    def _run_alone(
        self, table: TableJob, identify: Callable[[], Record], fill: Callable[[], None], on_ray: bool = False
    ) -> tuple[int, Record]:
        """The number of rows that were found done, and the finished record."""
        with table.held():
            inputs = Inputs(spooled(self._sources, table.journal, self.options.fields))
            # On Ray, as among shards, each worker reads only its own files.
            known = describe(inputs.sources, None if on_ray else inputs.digests())
            table.prepare(self._settings(identify()) | known, inputs, self._own_span())
            if record := self._claim(table):
                table.check_finished(record, table.span)
                return record["totals"]["rows"], record
            return table.rows_done(table.span), table.complete(fill)

    def _run_shared(self, table: TableJob, scorer: Scorer, share: Share) -> tuple[int, Record]:
        everything = (0, 0), (len(self._sources), 0)
        table.prepare(self._settings(scorer.identify()), Inputs(self._sources), everything)
        own, claim = self._own_span(), functools.partial(self._claim, table, is_alone=share.joined)
        if record := on_first_host(share, claim) if share.joined else claim():
            check = functools.partial(table.check_finished, record, own)
            hosts.together(check) if share.joined else check()
            return record["totals"]["rows"], record
        if share.joined:
            return run_host(table, scorer, share, own, self._ranges)
        return run_shard(table, scorer, own, self._overwrite)


def _summary(record: Record, resumed: int, read: int, began: float) -> Summary:
    seconds = time.perf_counter() - began
    how = {"mode": record.get("mode", "none"), "dtype": record["dtype"]}
    return Summary(**record["totals"], **how, resumed_rows=resumed, tokens_read=read, seconds=seconds)
