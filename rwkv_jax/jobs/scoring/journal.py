"""An unfinished job on disk. Whenever the process dies, what is there is a state that it really was in.

Rows are appended to one file. Then `progress`, which says how many of its bytes count, is replaced whole.
Until there is work to keep there is no `progress`, and so no job that could stand in another's way.
`replaceable` lists the digests of the files that the output may take the place of.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from rwkv_jax.data.writers import Rows
from rwkv_jax.errors import CheckpointError, JobError
from rwkv_jax.jobs.errors import explaining_writes
from rwkv_jax.jobs.scoring.outputs import Output, file_digest, replace_durably
from rwkv_jax.jobs.scoring.progress import Progress, load_progress, save_progress
from rwkv_jax.jobs.scoring.record import START_AGAIN, Record, parse_record
from rwkv_jax.model.model import Model


class Journal:
    def __init__(self, output: Output) -> None:
        self._output, self._folder = output, output.workspace
        self._record, self._rows, self._progress, self._replaceable, self._lock = (
            self._folder / name for name in ("job.json", "rows", "progress", "replaceable", "lock")
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only job on this output. The system frees the lock when a process dies."""
        lock = filelock.FileLock(self._lock, blocking=False)
        with explaining_writes(self._output.path, "output"):
            self._folder.mkdir(parents=True, exist_ok=True)
            with lock:
                try:
                    yield
                finally:
                    self._tidy()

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
        """Start a job that may replace the output as it is now."""
        self._progress.unlink(missing_ok=True)
        self._save(self._record, json.dumps(record))
        self._allow(map(file_digest, self._output.files()))
        self._rows.write_bytes(self._output.header())
        return Progress()

    def resume(self, model: Model) -> Progress:
        self._check_output()
        try:
            progress = load_progress(self._progress, model)
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            raise self._damaged("its progress is unreadable") from error
        if not self._rows.exists() or self._rows.stat().st_size < progress.size:
            raise self._damaged("rows that it had written are gone")
        os.truncate(self._rows, progress.size)
        return progress

    def commit(self, rows: Rows, progress: Progress) -> None:
        if progress.totals.rows or progress.tallies:
            self._commit(self._output.encode(rows) if rows else b"", progress)

    def finish(self, record: Record) -> None:
        """Put the output in place. If this is cut short it can be run again."""
        if not self._progress.exists():  # The input had no rows.
            self._commit(b"", Progress())
        drafts = self._output.draft(self._rows, record)
        own = list(map(file_digest, drafts.values()))
        self._allow(own + self._check_output())
        for stale in set(self._output.files()) - set(drafts):
            stale.unlink()
        for target, draft in drafts.items():
            replace_durably(draft, target)
        self._progress.unlink()

    def _check_output(self) -> list[str]:
        """The digests of the files in the output's place, none of which may be someone else's."""
        allowed = self._replaceable.read_bytes().split() if self._replaceable.exists() else []
        found = {path: file_digest(path) for path in self._output.files()}
        for path, digest in found.items():
            if digest.encode() not in allowed:
                raise JobError(
                    f"{path} was written by something else after this job began. "
                    f"Move it away and run the job again to keep the work so far. {START_AGAIN}"
                )
        return list(found.values())

    def _allow(self, digests: Iterable[str]) -> None:
        self._save(self._replaceable, "\n".join(digests))

    def _save(self, path: Path, text: str) -> None:
        draft = self._folder / f"draft-{path.name}"
        draft.write_text(text, encoding="utf-8")
        replace_durably(draft, path)

    def _commit(self, data: bytes, progress: Progress) -> None:
        with self._rows.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            progress = dataclasses.replace(progress, size=file.tell())
        save_progress(progress, self._progress)

    def _tidy(self) -> None:
        """Remove what is no longer needed, by name, so that nothing of anyone else's is lost."""
        with contextlib.suppress(OSError):
            for draft in self._folder.glob("draft-*"):
                draft.unlink()
            for folder in self._folder.glob(".partial-*"):
                shutil.rmtree(folder)
            if not self._progress.exists():
                for path in (self._rows, self._record, self._replaceable, self._lock):
                    path.unlink(missing_ok=True)
                self._folder.rmdir()

    def _damaged(self, how: str) -> JobError:
        return JobError(f"The unfinished job in {self._folder} is damaged: {how}. {START_AGAIN}")
