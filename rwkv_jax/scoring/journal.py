"""An unfinished job on disk. Whenever the process dies, what is there is a state that it really was in.

Rows are appended to one file. Then `progress`, which says how many of its bytes count, is replaced whole.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from rwkv_jax.data.writers import Rows
from rwkv_jax.errors import CheckpointError, JobError
from rwkv_jax.model.model import Model
from rwkv_jax.scoring.outputs import Output, replace_durably
from rwkv_jax.scoring.progress import Progress, load_progress, save_progress
from rwkv_jax.scoring.record import Record, parse_record

START_AGAIN = "Pass --overwrite (overwrite=True) to start again, or name another output."


class Journal:
    def __init__(self, output: Output) -> None:
        self._output, self._folder = output, output.workspace
        self._record, self._rows, self._progress, self._lock = (
            self._folder / name for name in ("job.json", "rows", "progress", "lock")
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only job on this output. The system frees the lock when a process dies."""
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with lock:
                try:
                    yield
                finally:
                    self._tidy()
        except filelock.Timeout:
            raise JobError(
                f"Another job is already writing {self._output.path}. Wait for it, or name another output."
            ) from None
        except (OSError, CheckpointError) as error:
            raise JobError(
                f"Cannot write {self._output.path}: {error.__cause__ or error}. "
                "Earlier work is intact: once there is room and permission, run the same command again."
            ) from error

    def stream_copy(self, index: int) -> Path:
        """Where to keep an input that can be read only once."""
        return self._folder / f"draft-input-{index}"

    def record(self) -> Record | None:
        """The record of the unfinished job, if there is one."""
        if not self._progress.exists():
            return None
        if self._record.exists() and (record := parse_record(self._record.read_bytes(), self._record)):
            return record
        raise self._damaged("its record is unreadable")

    def begin(self, record: Record) -> Progress:
        self._progress.unlink(missing_ok=True)
        draft = self._folder / "draft-0"
        draft.write_text(json.dumps(record), encoding="utf-8")
        replace_durably(draft, self._record)
        self._rows.write_bytes(b"")
        return self._commit(self._output.header(), Progress())

    def resume(self, model: Model) -> Progress:
        try:
            progress = load_progress(self._progress, model)
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            raise self._damaged("its progress is unreadable") from error
        if not self._rows.exists() or self._rows.stat().st_size < progress.size:
            raise self._damaged("rows that it had written are gone")
        os.truncate(self._rows, progress.size)
        return progress

    def commit(self, rows: Rows, progress: Progress) -> None:
        self._commit(self._output.encode(rows) if rows else b"", progress)

    def finish(self, record: Record) -> None:
        self._output.publish(self._rows, record)
        self._progress.unlink()

    def _commit(self, data: bytes, progress: Progress) -> Progress:
        with self._rows.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            progress = dataclasses.replace(progress, size=file.tell())
        save_progress(progress, self._progress)
        return progress

    def _tidy(self) -> None:
        """Remove what is no longer needed, by name, so that nothing of anyone else's is lost."""
        with contextlib.suppress(OSError):
            for draft in self._folder.glob("draft-*"):
                draft.unlink()
            for folder in self._folder.glob(".partial-*"):
                shutil.rmtree(folder)
            if not self._progress.exists():
                for path in (self._rows, self._record, self._lock):
                    path.unlink(missing_ok=True)
                self._folder.rmdir()

    def _damaged(self, how: str) -> JobError:
        return JobError(f"The unfinished job in {self._folder} is damaged: {how}. {START_AGAIN}")
