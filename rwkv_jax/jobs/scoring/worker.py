"""One process's part in a scoring job: scoring the gaps in a span, and keeping what comes out."""

import functools
import itertools

from rwkv_jax.data.fields import matches
from rwkv_jax.data.formats import columnar
from rwkv_jax.data.ranges import Position, Span
from rwkv_jax.data.sources import Source
from rwkv_jax.data.tables import Columns
from rwkv_jax.data.writers import Rows
from rwkv_jax.jobs.scoring.corpus import Scorer, kept_names, output_columns
from rwkv_jax.jobs.scoring.progress import Tallies, load_tallies, tally_arrays
from rwkv_jax.jobs.scoring.record import Options
from rwkv_jax.jobs.scoring.summary import totals_of
from rwkv_jax.jobs.table_job import TableJob

SAVE_EVERY_SECONDS = 10.0


def score_gap(scorer: Scorer, job: TableJob, gap: Span, *, saves_states: bool = False) -> None:
    """States are large, so only a job that runs alone on a disk saves those of unfinished documents."""
    inputs, start, name = job.fragments.inputs, gap[0], f"{job.fragments.stage}/progress"
    by_name = {source.name: source for source in inputs.sources}
    columns = functools.lru_cache(16)(lambda file: _columns(scorer.options, by_name[file]))

    def write(rows: Rows, end: Position, tallies: Tallies) -> None:
        nonlocal start
        if rows:
            groups = itertools.groupby(rows, lambda row: columns(row["file"]))
            blocks = [job.output.encode(list(group), known) for known, group in groups]
            job.add((start, end), blocks, totals=totals_of(rows), mode=scorer.mode)
            start = end
        if tallies:
            inputs.check(files := {file for file, _ in tallies})
            digests = {file: inputs.version(file)[0] for file in files}
            job.journal.save(name, {"inputs": digests}, tally_arrays(tallies))

    saved: Tallies | None = {} if saves_states else None
    found = job.journal.load(name) if saves_states else None
    if found and all(inputs.version(int(file))[0] == digest for file, digest in found[0]["inputs"].items()):
        saved = load_tallies(found[1], scorer.model)
    scorer.score(inputs.sources, gap, write, SAVE_EVERY_SECONDS, inputs.version, saved)
    if start < gap[1] or start == gap[0]:
        # Only now is it known that no rows are left. If there were none, this gives the columns.
        kept = map(kept_names(scorer.options), scorer.options.fields.keep)
        empty = job.output.encode([], {**output_columns(scorer.options), **dict.fromkeys(kept)})
        job.add((start, gap[1]), [empty], totals=totals_of([]), mode=scorer.mode)


def _columns(options: Options, source: Source) -> Columns:
    """Ours, and the copied ones, with the types that they have in the input if it has types."""
    fields, named = options.fields, kept_names(options)
    schema = columnar.read_schema(source) if source.format in columnar.FORMATS else None
    types = dict(columnar.field_types(schema or ()))
    names, kept = list(types), fields.keep
    if schema and fields.keep_all:
        kept = (*(name for name in schema.names if name not in fields.moved_to_id(schema.names)), *kept)
    copied = {"id": fields.id or "id"} | {named(name): name for name in kept}
    found = {
        column: next((types[names[place]] for place in matches(name, names)), None)
        for column, name in copied.items()
    }
    return {**output_columns(options), **found}
