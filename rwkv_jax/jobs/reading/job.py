"""Reading files into a store: deciding whether to begin, resume, refuse or do nothing."""

import dataclasses
import shutil
import time
import warnings
from collections.abc import Callable, Sequence

import jax
from tqdm import tqdm

from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.rows import Fields, check_fields
from rwkv_jax.errors import JobError, SnapshotError, UsageError
from rwkv_jax.jobs.inputs import Inputs, spooled
from rwkv_jax.jobs.journal import RECORD, START_AGAIN, Record
from rwkv_jax.jobs.reading.corpus import Corpus, Size
from rwkv_jax.jobs.reading.journal import ERRORS, HOME, PROGRESS, Progress, ReadJournal
from rwkv_jax.jobs.record import describe, named_as, unchanged
from rwkv_jax.jobs.scoring.record import Options, identity
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import init_state
from rwkv_jax.snapshots import batches
from rwkv_jax.snapshots.arrays import array_folders, names_in
from rwkv_jax.snapshots.index import INDEX, open_index
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore
from rwkv_jax.tasks.prompts import Reader

_STAGE = "next"


@dataclasses.dataclass(frozen=True)
class Choices:
    """The options that change what is stored."""

    fields: Fields
    id_keys: bool = False
    every: int | None = None
    layers: Sequence[int] | None = None
    start_token: bool = True


class Job:
    """Making one checks all that needs no model, so that a slip is reported before a long load."""

    def __init__(
        self,
        inputs: Sequence[str],
        store: str,
        choices: Choices,
        *,
        format: str | None = None,
        lines: bool = False,
        overwrite: bool = False,
    ) -> None:
        if taken := {"file", "row", "id", "error"}.intersection(choices.fields.keep):
            raise UsageError(f"Cannot keep the field {min(taken)!r}: the job uses that name itself.")
        self._choices, self._overwrite, self._store = choices, overwrite, SnapshotStore(store)
        self._journal = journal = ReadJournal(self._store.path)
        self._sources = find_sources(
            inputs,
            format=format,
            lines=lines,
            skip=lambda source: bool(journal.root.name_of(source.location)),
        )
        for source in self._sources:
            check_fields(source, choices.fields)

    def earlier_dtype(self) -> str | None:
        staged = ReadJournal(self._journal.path(_STAGE))
        record = None if self._overwrite else staged.record() or self._journal.record()
        return record["dtype"] if record else None

    @explaining_memory("reading")
    def run(self, reader: Reader, after: Snapshot | None, say: Callable[[str], None]) -> Progress:
        began, choices = time.perf_counter(), self._choices
        layers = _counted(choices.layers, len(reader.model.layers))
        self._store._create()
        with self._journal.held(self._store.path):
            self._publish(self._journal.recover)
            inputs = Inputs(spooled(self._sources, self._journal, choices.fields))
            record = (
                identity(reader.snapshots, after) | Options(choices.fields, choices.start_token).settings()
            )
            record |= {"id_keys": choices.id_keys, "every": choices.every, "layers": layers and list(layers)}
            record |= describe(inputs.sources, inputs.digests())
            # A store that has states stays as it is until the one that replaces it is whole.
            stage = self._journal.path(_STAGE)
            is_staged = len(self._store) > 0 if self._overwrite else ReadJournal(stage).record() is not None
            if self._overwrite or not is_staged:
                self._journal.remove(_STAGE)
            store = SnapshotStore(stage, dtype=self._store.dtype) if is_staged else self._store
            journal = ReadJournal(store.path)
            record, progress = self._earlier(record, store, journal, reader.model)
            rows, tokens = (progress.rows, progress.n_tokens) if progress else (0, 0)
            if not (was_finished := progress and progress.finished):
                inputs.sources = named_as(inputs.sources, record)
                corpus = Corpus(
                    inputs, choices.fields, choices.id_keys, choices.every, choices.start_token, reader, after
                )
                # This reads every row, so a broken input is found before anything is written.
                size = corpus.size()
                say(self._forecast(size, progress or Progress(), _state_bytes(reader.model, layers)))
                if progress is None:
                    journal.remove(PROGRESS)
                    store._reset(layers)
                    progress = journal.begin(record)
                corpus.archive(store, journal, progress, size)
            if is_staged:
                new = [*array_folders(names_in(stage), batches.PREFIX), INDEX]
                new += [f"{HOME}/{name}" for name in (ERRORS, RECORD, PROGRESS)]
                self._publish(lambda name: self._journal.commit(name, new, ()))
        assert progress is not None
        seconds, resumed = time.perf_counter() - began, f", after resuming at row {rows:,}" if rows else ""
        how = f"{seconds:.1f} s at {(progress.n_tokens - tokens) / seconds:,.0f} tokens/s{resumed}"
        say(f"{self._totals(progress)}\n{'already finished, so nothing was done' if was_finished else how}")
        return progress

    def _publish(self, commit: Callable[[str], object]) -> None:
        """The new index takes the old one's place in one step, and then the old batches belong to no key."""
        if self._journal.path(_STAGE).exists():
            with self._store._writing():
                commit(_STAGE)
                batches.tidy(self._store.path, sweep=True)
            self._store = SnapshotStore(self._store.path)

    def _earlier(
        self, record: Record, store: SnapshotStore, journal: ReadJournal, model: Model
    ) -> tuple[Record, Progress | None]:
        """The record to go on under, and how far it got if that is to be kept."""
        if self._overwrite:
            return record, None
        if (earlier := journal.record()) is None:
            if len(store):
                raise JobError(f"{store.path} holds states that no reading job wrote. {START_AGAIN}")
            return record, None
        if (progress := journal.resume(model)) is None:
            # The same keys are written again, so nothing that was added to the store since is lost.
            warnings.warn(f"The progress in {journal} is damaged. Reading every row again.", stacklevel=1)
            return unchanged(earlier, record, store.path), journal.begin(earlier)
        # A job with no work to keep gives way, unless it has leave to replace a store.
        if store is self._store and not (progress.rows or progress.begun or progress.finished or len(store)):
            return record, None
        unchanged(earlier, record, store.path)
        # An input that is given twice writes the same keys twice.
        names = [entry["name"] for entry in earlier["inputs"]]
        _check_whole(store, progress.states if len(set(names)) == len(names) else min(progress.states, 1))
        return earlier, progress

    def _forecast(self, size: Size, progress: Progress, each: int) -> str:
        left, free = max(size.states - progress.states, 0), shutil.disk_usage(self._store.path).free
        text = (
            f"Expecting {left:,}{' more' * bool(progress.states)} states of {_size(each)}: "
            f"about {_size(left * each)} of disk, with {_size(free)} free."
        )
        if left * each > free:
            raise JobError(f"{text} That will not fit. Make room, or store less with --layers or --every.")
        return text

    def _totals(self, progress: Progress) -> str:
        text = (
            f"{progress.rows:,} rows ({progress.failed:,} failed), {progress.n_tokens:,} tokens, "
            f"{progress.states:,} states in {self._store.path}"
        )
        return text + f"\nthe failed rows are listed in {self._journal.path(ERRORS)}" * bool(progress.failed)


def _check_whole(store: SnapshotStore, states: int) -> None:
    """Count the states, and read one from each batch. Reading them all could take hours."""
    if (count := len(store)) < states:
        lost = f"has lost {states - count:,} of its {states:,} states" if count else "was emptied"
        raise JobError(f"{store.path} {lost} since this job wrote to it. {START_AGAIN}")
    with open_index(store.path) as index:
        names = sorted(filter(None, index.batches()))
    for batch in names:
        with open_index(store.path) as index:
            own = [entry.key for entry in index.in_batch(batch)]
        try:
            for key in own[-1:]:
                store[key]
        except SnapshotError as error:
            raise JobError(
                f"{store.path / batch} is missing or damaged. It held {len(own):,} states, from "
                f"{own[0]!r:.80} on. Put it back. {START_AGAIN}"
            ) from error


def _counted(layers: Sequence[int] | None, count: int) -> tuple[int, ...] | None:
    """From the first, so that two spellings of the same layers are the same job."""
    if layers is None:
        return None
    if absent := [layer for layer in layers if not -count <= layer < count]:
        raise UsageError(
            f"The model has no layer {absent[0]}; choose from 0 to {count - 1}, or -1 for the last."
        )
    return tuple(sorted({layer % count for layer in layers}))


def _state_bytes(model: Model, layers: tuple[int, ...] | None) -> int:
    state = init_state(model, 1)
    kept = [layer for index, layer in enumerate(state.layers) if layers is None or index in layers]
    return sum(leaf.nbytes for leaf in jax.tree.leaves(kept)) + 4 * model.config.vocab_size


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
