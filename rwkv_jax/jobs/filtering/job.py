"""`filter_files`: from scores to a corpus of the rows that they favour."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

import xxhash

from rwkv_jax.data.ranges import Range, cut, span_of
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.filtering.choice import Rule, choose, is_highest_best
from rwkv_jax.jobs.filtering.copying import Copier
from rwkv_jax.jobs.filtering.scored import Scored
from rwkv_jax.jobs.outputs import choose_output
from rwkv_jax.jobs.ray_pool import RayPool
from rwkv_jax.jobs.table_job import TableJob

FORMAT = "rwkv-jax chosen rows"
PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Filtered:
    """What `filter_files` returns. It `kept` some of the `rows`; the `unscored` failed or had no value.

    `cutoff` is the worst value that was kept. This run found `resumed_rows` of the kept rows written.
    """

    rows: int
    kept: int
    unscored: int
    cutoff: float | None
    resumed_rows: int

    def __str__(self) -> str:
        text = f"Kept {self.kept:,} of {self.rows:,} rows ({self.unscored:,} had no score)"
        text += "" if self.cutoff is None else f"; the worst value kept is {self.cutoff:.6g}"
        return text + f"; {self.resumed_rows:,} were written already" * bool(self.resumed_rows)


def filter_files(
    scores: PathLike,
    out: PathLike,
    *,
    best: float | None = None,
    min: float | None = None,
    max: float | None = None,
    by: str = "bits_per_byte",
    highest: bool | None = None,
    against: PathLike | None = None,
    inputs: PathLike | Iterable[PathLike] | None = None,
    overwrite: bool = False,
    ray: str | None = None,
) -> Filtered:
    """Write the input rows that `scores` favour, whole and in order, as `rwkv-jax filter` does.

    It keeps the rows whose column `by` is from `min` to `max`, and of those the `best` share. The lowest are
    best, except of `logprob` or with `highest`. With `against`, a row's value is its own minus that in those
    scores. `inputs` names the scored files if they have moved. Call it again to resume.
    """
    rule = Rule(by, best, min, max, is_highest_best(by, highest))
    job, scored = TableJob(choose_output(out), FORMAT), Scored(scores)
    other = None if against is None else Scored(against)
    if str(job.output) in (str(scored), str(other)):
        raise JobError(f"The output would replace the scores {job.output}. Name another output.")
    found = scored.inputs(inputs)
    job.check_apart(found.sources)
    choice = choose(scored, other, rule, [source.name for source in found.sources])
    copier, rows = Copier(job, scored, choice), scored.record["totals"]["rows"]
    with job.held():
        choice_id = xxhash.xxh3_64_hexdigest(choice.bits)
        job.prepare(vars(rule) | {"choice": choice_id}, found, ((0, 0), (len(found.sources), 0)))
        if record := job.claim(overwrite):
            job.check_finished(record, job.span)
            before = record["totals"]["rows"]
        else:
            before = job.rows_done(job.span)
            record = job.complete(lambda: _copy(copier, rows) if ray is None else _copy_on_ray(copier, ray))
    return Filtered(rows, record["totals"]["rows"], choice.unscored, choice.cutoff, before)


def _copy(copier: Copier, rows: int) -> None:
    with TokenBar("Filtering", unit="rows") as bar:
        copier.job.fill(copier.job.span, lambda gap: copier.copy(gap, lambda n: bar.show(n / (rows or 1), n)))


def _copy_on_ray(copier: Copier, address: str) -> None:
    job = copier.job
    with RayPool(address, lambda: copier, accelerators=False) as pool:
        pool.map(_copy_share, job.shares(cut(job.fragments.inputs.sources), pool.tasks), "Filtering", "rows")


def _copy_share(copier: Copier, ranges: Sequence[Range]) -> int:
    before, job = copier.rows_read, copier.job
    job.fill(span_of(ranges, job.fragments.inputs.sources, copier.scored.fields), copier.copy, by_stamp=True)
    return copier.rows_read - before
