"""Reading files into a store: deciding whether to begin, resume, refuse or do nothing."""

import dataclasses
import shutil
import time
from collections.abc import Callable, Sequence

import jax
from tqdm import tqdm

from rwkv_jax.data.rows import Fields, check_fields, spool_checked
from rwkv_jax.data.sources import find_sources
from rwkv_jax.errors import JobError, UsageError
from rwkv_jax.jobs.reading.corpus import Corpus, Size
from rwkv_jax.jobs.reading.journal import FORMAT, VERSION, Journal, Progress
from rwkv_jax.jobs.scoring.record import (
    START_AGAIN,
    Options,
    Record,
    identity,
    make_record,
    named_as,
    unchanged,
)
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import init_state
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore
from rwkv_jax.tasks.prompts import Reader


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
        folder = self._store.path
        self._journal = Journal(folder)
        self._sources = find_sources(
            inputs, format=format, lines=lines, skip=lambda path: path.resolve().is_relative_to(folder)
        )
        for source in self._sources:
            check_fields(source, choices.fields)

    def earlier_dtype(self) -> str | None:
        record = None if self._overwrite else self._journal.record()
        return record["dtype"] if record else None

    @explaining_memory("reading")
    def run(self, reader: Reader, after: Snapshot | None, say: Callable[[str], None]) -> Progress:
        began, choices, journal, store = time.perf_counter(), self._choices, self._journal, self._store
        layers = _counted(choices.layers, len(reader.model.layers))
        store._create()
        with journal.held():
            sources = [
                spool_checked(source, journal.stream_copy(index), choices.fields)
                if source.size is None
                else source
                for index, source in enumerate(self._sources)
            ]
            record = make_record(
                identity(reader.snapshots, after), Options(choices.fields, choices.start_token), sources
            )
            record |= {"format": FORMAT, "version": VERSION, "id_keys": choices.id_keys}
            record |= {"every": choices.every, "layers": layers and list(layers)}
            record, progress = self._earlier(record, reader.model)
            if progress and progress.finished:
                say(f"{self._totals(progress)}\nalready finished, so nothing was done")
                return progress
            corpus = Corpus(
                named_as(sources, record),
                choices.fields,
                choices.id_keys,
                choices.every,
                choices.start_token,
                reader,
                after,
            )
            # This reads every row, so a broken input is found before anything is emptied.
            size = corpus.size()
            if progress is None:
                journal.forget()
                store._reset(layers)
                progress = journal.begin(record)
            say(self._forecast(size, progress, _state_bytes(reader.model, layers)))
            rows, tokens = progress.rows, progress.n_tokens
            corpus.archive(store, journal, progress, size)
        seconds, resumed = time.perf_counter() - began, f", after resuming at row {rows:,}" if rows else ""
        rate = (progress.n_tokens - tokens) / seconds
        say(f"{self._totals(progress)}\n{seconds:.1f} s at {rate:,.0f} tokens/s{resumed}")
        return progress

    def _earlier(self, record: Record, model: Model) -> tuple[Record, Progress | None]:
        """The record to go on under, and how far it got if that is to be kept."""
        store = self._store
        if self._overwrite:
            return record, None
        earlier = self._journal.record()
        progress = self._journal.resume(model) if earlier else None
        if earlier and progress and (progress.rows or progress.begun or progress.finished or len(store)):
            record = unchanged(earlier, record, store.path, "id_keys every layers")
            if progress.states and not len(store):
                raise JobError(f"{store.path} was emptied after this job wrote to it. {START_AGAIN}")
            return record, progress
        if len(store):
            raise JobError(f"{store.path} holds states that no reading job wrote. {START_AGAIN}")
        return record, None

    def _forecast(self, size: Size, progress: Progress, each: int) -> str:
        left, free = max(size.states - progress.states, 0), shutil.disk_usage(self._store.path).free
        text = (
            f"Expecting {left:,}{' more' * bool(progress.states)} states of {_size(each)}: "
            f"about {_size(left * each)} of disk, with {_size(free)} free."
        )
        return text + " That will not fit: see --layers and --every." * (left * each > free)

    def _totals(self, progress: Progress) -> str:
        text = (
            f"{progress.rows:,} rows ({progress.failed:,} failed), {progress.n_tokens:,} tokens, "
            f"{progress.states:,} states in {self._store.path}"
        )
        return text + f"\nthe failed rows are listed in {self._journal.errors}" * bool(progress.failed)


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
