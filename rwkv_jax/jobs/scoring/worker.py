"""One process's part in a scoring job: scoring the gaps in a span, and keeping what comes out."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from rwkv_jax.data.fields import matches
from rwkv_jax.data.formats import columnar
from rwkv_jax.data.ranges import Span
from rwkv_jax.data.sources import Source
from rwkv_jax.data.tables import Columns
from rwkv_jax.data.writers import Rows
from rwkv_jax.jobs.journal import Record
from rwkv_jax.jobs.scoring.corpus import Corpus, kept_names, output_columns
from rwkv_jax.jobs.scoring.progress import Progress, load_tallies, progress_arrays
from rwkv_jax.jobs.scoring.record import Options
from rwkv_jax.jobs.scoring.summary import totals_of
from rwkv_jax.jobs.table_job import TableJob
from rwkv_jax.tasks.score.documents import Encoder
from rwkv_jax.tasks.score.scorer import Scorer

SAVE_EVERY_SECONDS = 10.0


@dataclasses.dataclass
class ScoreWorker:
    """A model that is ready to score. `identify` gives its part of a job's record."""

    options: Options
    encoder: Encoder
    make_scorer: Callable[[], Scorer]
    identify: Callable[[], Record]
    tokens_read: int = 0

    def score(self, job: TableJob, gap: Span, *, saves_states: bool = False) -> None:
        """States are large, so only a job that runs alone on a disk saves those of unfinished documents."""
        inputs, scorer, start = job.fragments.inputs, self.make_scorer(), gap[0]
        by_name, saved = {source.name: source for source in inputs.sources}, f"{job.fragments.stage}/progress"
        columns = functools.lru_cache(16)(lambda name: self._columns(by_name[name]))

        def write(rows: Rows, progress: Progress) -> None:
            nonlocal start
            if rows:
                end = progress.last[0], progress.last[1] + 1
                groups = itertools.groupby(rows, lambda row: columns(row["file"]))
                blocks = [job.output.encode(list(group), known) for known, group in groups]
                job.add((start, end), blocks, totals=totals_of(rows), mode=scorer.mode)
                start = end
            if progress.tallies:
                inputs.check(files := {file for file, _ in progress.tallies})
                digests = {file: inputs.version(file)[0] for file in files}
                job.journal.save(saved, {"inputs": digests}, progress_arrays(progress))

        values, arrays = (saves_states and job.journal.load(saved)) or ({"inputs": {}}, None)
        is_sound = all(inputs.version(int(file))[0] == digest for file, digest in values["inputs"].items())
        tallies = load_tallies(arrays, scorer.model) if arrays and is_sound else {}
        corpus = Corpus(
            list(inputs.sources), self.options, self.encoder, scorer, gap, inputs.version, saves_states
        )
        corpus.score(Progress(tallies=tallies), write, SAVE_EVERY_SECONDS)
        self.tokens_read += scorer.read
        if start < gap[1] or start == gap[0]:
            # Only now is it known that no rows are left. If there were none, this gives the columns.
            empty = job.output.encode([], {**output_columns(self.options), **dict.fromkeys(self._kept())})
            job.add((start, gap[1]), [empty], totals=totals_of([]), mode=scorer.mode)

    def _kept(self) -> dict[str, str]:
        named = kept_names(self.options)
        return {named(name): name for name in self.options.fields.keep}

    def _columns(self, source: Source) -> Columns:
        """Ours, and the copied ones, with the types that they have in the input if it has types."""
        fields, named = self.options.fields, kept_names(self.options)
        schema = columnar.read_schema(source) if source.format in columnar.FORMATS else None
        types = dict(columnar.field_types(schema or ()))
        names, copied = list(types), {"id": fields.id or "id"}
        if schema and fields.keep_all:
            copied |= {
                named(name): name for name in schema.names if name not in fields.moved_to_id(schema.names)
            }
        found = {
            column: next((types[names[place]] for place in matches(name, names)), None)
            for column, name in (copied | self._kept()).items()
        }
        return {**output_columns(self.options), **found}
