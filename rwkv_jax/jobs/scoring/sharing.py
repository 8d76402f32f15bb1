"""Scoring into a folder that other processes write too: as one shard, as one of many hosts, or on Ray."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from rwkv_jax import hosts
from rwkv_jax.data.ranges import FileSlice, Range, Span, span_of
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.fragments import Stale
from rwkv_jax.jobs.journal import Record
from rwkv_jax.jobs.scoring.corpus import Scorer
from rwkv_jax.jobs.scoring.worker import score_gap
from rwkv_jax.jobs.shards import Share
from rwkv_jax.jobs.table_job import TableJob, summed
from rwkv_jax.memory import explaining_memory


@explaining_memory("scoring")
def score_ranges(job: TableJob, scorer: Scorer, ranges: Sequence[Range]) -> int:
    """Score what these ranges lack, and return the number of tokens read."""
    before, span = scorer.tokens_read, span_of(ranges, job.fragments.inputs.sources, scorer.options.fields)
    job.fill(span, functools.partial(score_gap, scorer, job), by_stamp=True)
    return scorer.tokens_read - before


def run_shard(job: TableJob, scorer: Scorer, own: Span, overwrite: bool) -> tuple[int, Record]:
    """The rows of `own` that were found done, and a record with its totals. The last shard publishes."""
    if overwrite:
        job.fragments.discard(own)
    else:
        job.fragments.check_neighbours(own)
    before = job.rows_done(own)
    try:
        job.fill(own, functools.partial(score_gap, scorer, job))
        record = job.plan | summed(job.fragments.headers(own))
        job.publish()
    except JobError as error:
        if overwrite and isinstance(error, Stale):
            warnings.warn("The output waits for shards whose inputs have changed since.", stacklevel=1)
            return before, job.plan | summed(job.fragments.headers(own))
        if not (finished := job.finished_by_another()):
            raise
        return before, finished
    return before, record


def run_host(
    job: TableJob, scorer: Scorer, host: Share, own: Span, ranges: Sequence[Range]
) -> tuple[int, Record]:
    """The rows that were found done, and the whole job's totals. Every host makes the same calls."""

    def survey() -> int:
        if host.number:
            job.confirm()
        return job.rows_done(own)

    def publish() -> Record:
        record = job.complete(lambda: job.fill(job.span, functools.partial(score_gap, scorer, job)))
        return {key: record[key] for key in ("totals", "mode", "dtype")}

    before = sum(hosts.together(survey))
    # They agree on what is left, so they can share it evenly.
    shares = on_first_host(host, lambda: job.shares(ranges, host.of)) + [[]] * host.of
    mine = [[FileSlice(*piece) for piece in slices] for slices in shares[host.number]]
    scorer.tokens_read = sum(hosts.together(lambda: score_ranges(job, scorer, mine)))
    return before, on_first_host(host, publish)


def on_first_host(host: Share, work: Callable[[], Any]) -> Any:
    """Every host gets the result."""
    return hosts.together(lambda: None if host.number else work())[0]
