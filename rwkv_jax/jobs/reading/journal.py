"""A reading job's own files, in a folder inside its store.

States go into the store first, and then `progress` is replaced whole. A job that dies between the two writes
the same keys again.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from rwkv_jax.checkpoints.containers import open_container, write_safetensors
from rwkv_jax.engine.prefix_cache import Entry
from rwkv_jax.errors import CheckpointError, JobError
from rwkv_jax.jobs.errors import explaining_writes
from rwkv_jax.jobs.scoring.outputs import replace_durably
from rwkv_jax.jobs.scoring.record import START_AGAIN, Record, parse_record
from rwkv_jax.model.model import Model
from rwkv_jax.model.stacked import unstacked
from rwkv_jax.model.state import state_from_leaves

FORMAT, VERSION = "rwkv-jax read job", 1


@dataclasses.dataclass
class Progress:
    """The first `rows` rows are done, failed ones included. The next had got as far as `begun`."""

    rows: int = 0
    failed: int = 0
    states: int = 0
    n_tokens: int = 0
    errors_size: int = 0
    finished: bool = False
    begun: Entry | None = None


class Journal:
    def __init__(self, store: Path) -> None:
        self._store, self.folder = store, store / "read-job"
        self._record, self._progress = self.folder / "job.json", self.folder / "progress"
        self.errors = self.folder / "errors.jsonl"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only job on this store. The system frees the lock when a process dies."""
        with explaining_writes(self._store, "store"):
            self.folder.mkdir(exist_ok=True)
            with filelock.FileLock(self.folder / "lock", blocking=False):
                try:
                    yield
                finally:
                    for draft in self.folder.glob("draft-*"):
                        draft.unlink()
                    for draft in self.folder.glob(".partial-*"):
                        shutil.rmtree(draft)

    def stream_copy(self, index: int) -> Path:
        return self.folder / f"draft-input-{index}"

    def record(self) -> Record | None:
        if not self._progress.exists():
            return None
        text = self._record.read_bytes() if self._record.exists() else b""
        if record := parse_record(text, self._record, FORMAT, VERSION):
            return record
        raise self._damaged("its record is unreadable")

    def forget(self) -> None:
        self._progress.unlink(missing_ok=True)

    def begin(self, record: Record) -> Progress:
        draft = self.folder / "draft-job"
        draft.write_text(json.dumps(record), encoding="utf-8")
        replace_durably(draft, self._record)
        self.errors.write_bytes(b"")
        self.commit(progress := Progress(), [])
        return progress

    def resume(self, model: Model) -> Progress:
        try:
            container = open_container(self._progress)
            scalars = json.loads(container.metadata["progress"])
            if read := scalars.pop("read"):
                *leaves, logits = jax.device_put(
                    [container.tensors[str(n)].read() for n in range(len(container.tensors))]
                )
                scalars["begun"] = Entry(read, state_from_leaves(model, leaves), logits)
            progress = Progress(**scalars)
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            raise self._damaged("its progress is unreadable") from error
        if self.errors.exists() and self.errors.stat().st_size > progress.errors_size:
            os.truncate(self.errors, progress.errors_size)
        return progress

    def commit(self, progress: Progress, errors: list[dict[str, Any]]) -> None:
        with self.errors.open("ab") as file:
            file.write("".join(json.dumps(error) + "\n" for error in errors).encode())
            file.flush()
            os.fsync(file.fileno())
            progress.errors_size = file.tell()
        scalars = dict(vars(progress))
        begun = scalars.pop("begun")
        leaves = jax.device_get(jax.tree.leaves((unstacked(begun.state), begun.logits))) if begun else []
        metadata = {"progress": json.dumps(scalars | {"read": begun.length if begun else 0})}
        write_safetensors(self._progress, {str(n): leaf for n, leaf in enumerate(leaves)}, metadata)

    def _damaged(self, how: str) -> JobError:
        return JobError(f"The job in {self.folder} is damaged: {how}. {START_AGAIN}")
