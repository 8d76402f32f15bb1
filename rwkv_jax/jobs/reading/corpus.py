"""Rows of files through the reader, into a store."""

import contextlib
import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from rwkv_jax.data.prefetch import prefetch
from rwkv_jax.data.rows import Fields, Row
from rwkv_jax.data.sources import Source
from rwkv_jax.data.writers import as_json, as_text
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.prefix_cache import Entry
from rwkv_jax.errors import TokenizerError, UsageError
from rwkv_jax.jobs.inputs import Inputs
from rwkv_jax.jobs.reading.journal import Progress, ReadJournal
from rwkv_jax.model.texts import NO_IDS
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.read import Reached, read_lazily
from rwkv_jax.tasks.score.documents import NOT_FINITE

SAVE_EVERY_SECONDS = 10.0
_ROW_WEIGHT, _READ_BATCH = 64, 2**14
# The characters that are tokenised to learn how many a token has.
_SAMPLE = 2**20


class Size(NamedTuple):
    """Of a job. Where there is text, the tokens are an estimate, and so are states every N of them."""

    states: int
    tokens: int


@dataclasses.dataclass
class _Document:
    key: str
    metadata: dict[str, Any]
    prompt: Prompt
    error: str | None = None


@dataclasses.dataclass
class Corpus:
    inputs: Inputs
    fields: Fields
    id_keys: bool
    every: int | None
    start_token: bool
    reader: Reader
    after: Snapshot | None

    def size(self) -> Size:
        states = tokens = sampled = sample_tokens = 0
        tokenizer = self.reader.tokenizer
        for _, row in self._rows():
            if row.text is None:
                continue
            length = len(row.text)
            if isinstance(row.text, str):
                if tokenizer is None:
                    self.reader.prompt(row.text)  # It raises: the fault is the job's, not the row's.
                elif sampled < _SAMPLE:
                    with contextlib.suppress(TokenizerError):
                        sample_tokens += len(tokenizer.encode(row.text[:_SAMPLE]))
                        sampled += min(length, _SAMPLE)
                length = round(length * sample_tokens / max(sampled, 1))
            tokens += length
            states += max(-(-length // self.every), 1) if self.every else 1
        return Size(states, tokens)

    def archive(self, store: SnapshotStore, journal: ReadJournal, progress: Progress, size: Size) -> None:
        """Go on from `progress`, which is kept up to date."""
        waiting: deque[_Document] = deque()
        total, before = max(size.tokens, 1), progress.n_tokens

        def prompts() -> Iterator[Prompt]:
            for document in documents:
                waiting.append(document)
                yield document.prompt

        def stretch() -> Iterator[tuple[str, Snapshot]]:
            """The states up to the next time to save."""
            owners: dict[str, dict[str, Any]] = {}
            due = time.monotonic() + SAVE_EVERY_SECONDS
            for at in reached:
                document, own = waiting[0], max(at.read - at.prompt.opening, 0)
                key = document.key if at.finished else f"{document.key}@{own}"
                if at.due and not document.error:
                    document.error = self._fault(at, key, document, owners, store)
                if at.due and not document.error:
                    owners[key] = document.metadata
                    yield key, self.reader.snapshot(at.prompt, at.read, at.start, metadata=document.metadata)
                    progress.states += 1
                bar.show((progress.n_tokens + own) / total, progress.n_tokens + own - before)
                if at.finished:
                    waiting.popleft()
                    progress.rows, progress.n_tokens = progress.rows + 1, progress.n_tokens + own
                    if document.error:
                        progress.failed += 1
                        errors.append(document.metadata | {"error": document.error})
                progress.begun = (
                    None
                    if at.finished or at.start.logits is None
                    else Entry(at.read, at.start.state, at.start.logits)
                )
                # A failure is not saved until its row ends, so no save may come between.
                if time.monotonic() >= due and (at.finished or not document.error):
                    return
            progress.finished = True

        ahead = prefetch(self._documents(progress.rows, progress.begun), _weigh, _READ_BATCH)
        with contextlib.closing(ahead) as documents, TokenBar("Reading", done=min(before / total, 1)) as bar:
            reached = read_lazily(self.reader, prompts(), self.every, each_step=True)
            while not progress.finished:
                errors: list[dict[str, Any]] = []
                store.update(stretch())
                self.inputs.check(self.inputs.reading)
                journal.save_progress(progress, errors)

    def _fault(
        self, at: Reached, key: str, document: _Document, owners: dict[str, Any], store: SnapshotStore
    ) -> str | None:
        """Why this state cannot be stored. `owners` has the metadata of keys that may not be on disk yet."""
        if not at.is_finite:
            return NOT_FINITE
        for name in {key, document.key} if self.id_keys else ():
            owner = owners.get(name) or store._metadata(name)
            if owner and any(owner.get(part) != document.metadata[part] for part in ("file", "row")):
                return (
                    f"the key {name!r:.80} already belongs to row {owner.get('row')} of {owner.get('file')}"
                )
        return None

    def _rows(self) -> Iterator[tuple[Source, Row]]:
        return ((self.inputs.sources[file], row) for file, row in self.inputs.rows(self.fields))

    def _documents(self, done: int, begun: Entry | None) -> Iterator[_Document]:
        for source, row in itertools.islice(self._rows(), done, None):
            metadata = {"file": source.name, "row": row.row, "id": row.id}
            metadata = as_json(metadata | row.kept)
            key = as_text(row.id) if self.id_keys else f"{source.name}:{row.row}"
            # A bad row keeps its place in the queue, with nothing to read.
            document = _Document(key or "", metadata, Prompt(NO_IDS, 0, None), row.error)
            if not row.error and not key:
                document.error = "it has no id to be its key"
            if not document.error:
                try:
                    prompt = self.reader.prompt(row.text, self.after, self.start_token)
                    document.prompt = prompt._replace(begun=begun)
                except (UsageError, TokenizerError) as error:
                    document.error = str(error)
            begun = None
            yield document


def _weigh(document: _Document) -> int:
    return len(document.prompt.ids) + _ROW_WEIGHT
