"""What every resumable job keeps on disk: a lock, checksummed records, its progress, and one commit.

A job builds its result in a stage, which is a folder inside the journal, while any older result stays as it
is. A commit notes which files are to go and which to come, and then moves them. Whoever finds the note
completes it.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import xxhash

from rwkv_jax.checkpoints.containers import open_container, write_safetensors
from rwkv_jax.data.durable import checksum
from rwkv_jax.data.shared_folder import Missing, SharedFolder
from rwkv_jax.errors import CheckpointError, JobError

Record = dict[str, Any]
Arrays = Mapping[str, np.ndarray]

RECORD = "job.json"
START_AGAIN = "Pass --overwrite (overwrite=True) to start again, or name another output."
_COMMIT = "commit.json"


class Journal:
    """The folder `home`, inside the folder `root` that the job's result goes to."""

    def __init__(self, root: SharedFolder, home: str, format: str, version: int) -> None:
        self.root, self.home, self._format, self._version = root, home, format, version

    def __str__(self) -> str:
        return f"{self.root}/{self.home}"

    def path(self, name: str) -> Path:
        """Of a file in a journal that is on a disk."""
        assert self.root.local is not None
        return self.root.local / self.home / name

    @contextlib.contextmanager
    def held(self, output: object, lock: str = "lock") -> Iterator[None]:
        """Be the only job on this output. The system frees the lock when a process dies."""
        try:
            self.path("").mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path(lock), blocking=False):
                try:
                    yield
                finally:
                    for draft in (*self.path("").glob("draft-*"), *self.path("").glob(".partial-*")):
                        self.remove(draft.name)
        except filelock.Timeout:
            raise JobError(
                f"Another job is already writing {output}. Wait for it, or name another output."
            ) from None
        except (OSError, CheckpointError) as error:
            raise JobError(
                f"Cannot write {output}: {error.__cause__ or error}. "
                "Earlier work is intact: once there is room and permission, run the same command again."
            ) from error

    def names(self, inside: str = "") -> set[str]:
        return self.root.names(f"{self.home}/{inside}")

    def remove(self, name: str) -> None:
        self.root.remove(f"{self.home}/{name}")

    def remove_if_empty(self) -> None:
        if self.root.local:
            with contextlib.suppress(OSError):
                self.path("").rmdir()

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        record = {"format": self._format, "version": self._version, "checksum": checksum(content)}
        self.root.write(f"{self.home}/{name}", json.dumps(record | {"content": content}, indent=1).encode())

    def read(self, name: str = RECORD) -> Record | None:
        """What `write` was given, or None if there is no such file."""
        if (text := self.root.read(f"{self.home}/{name}")) is None:
            return None
        record = parse_record(text, f"{self}/{name}", self._format, self._version) or {}
        if "content" in record and record.get("checksum") == checksum(record["content"]):
            return record["content"]
        if "inputs" in record:  # Scoring and reading jobs of version 1 kept no checksum.
            return record
        raise self.damaged(f"{name} is truncated or damaged")

    def save(self, name: str, values: Mapping[str, Any], arrays: Arrays) -> None:
        """Keep how far a job on a disk has come, with the states of the documents that it is in."""
        text = json.dumps(values)
        self.path(name).parent.mkdir(exist_ok=True)
        write_safetensors(self.path(name), arrays, {"progress": text, "checksum": _checksum(text, arrays)})

    def load(self, name: str) -> tuple[Record, Arrays] | None:
        """What `save` was given, or None if that is absent or damaged."""
        with contextlib.suppress(CheckpointError, OSError, KeyError, ValueError):
            container = open_container(self.path(name))
            arrays = {key: tensor.read() for key, tensor in container.tensors.items()}
            found = _checksum(text := container.metadata["progress"], arrays)
            if container.metadata.get("checksum", found) == found:
                return json.loads(text), arrays
        return None

    def commit(
        self, stage: str, new: Sequence[str], old: Collection[str], check: Callable[[], None] = lambda: None
    ) -> None:
        """Remove the `old` files from the root, and then move the `new` ones there from `stage`, in order.

        With no lock, `check` must raise if another job has taken over. That job removes this one's stage,
        so from then on nothing can be moved into or out of it.
        """
        self.write(f"{stage}/{_COMMIT}", {"new": list(new), "old": list(old)})
        check()
        self.recover(stage)

    def recover(self, stage: str) -> bool:
        """Complete a commit that was begun, and remove its stage. Returns whether there was one."""
        if (note := self.read(f"{stage}/{_COMMIT}")) is None:
            return False
        inside = f"{self.home}/{stage}"
        for number, name in enumerate(note["old"]):
            is_replaced = name in note["new"] and not self.root.exists(f"{inside}/{name}")
            if not is_replaced:
                with contextlib.suppress(Missing):
                    self.root.move(name, f"{inside}/old-{number}")
        for name in note["new"]:
            with contextlib.suppress(Missing):  # It was moved before a crash, or by another worker.
                self.root.move(f"{inside}/{name}", name)
        self.remove(f"{stage}/{_COMMIT}")
        self.remove(stage)
        return True

    def damaged(self, how: str) -> JobError:
        return JobError(f"The job in {self} is damaged: {how}. {START_AGAIN}")


def parse_record(text: str | bytes, place: object, format: str, version: int) -> Record | None:
    """The record, or None if `text` is not one of that format."""
    try:
        record = json.loads(text)
    except ValueError:
        return None
    if not isinstance(record, dict) or record.get("format") != format:
        return None
    if record.get("version") not in range(1, version + 1):
        raise JobError(
            f"{place} has format version {record.get('version')}, and this release reads {version}. "
            "Upgrade rwkv-jax."
        )
    return record


def _checksum(text: str, arrays: Arrays) -> str:
    hasher = xxhash.xxh3_128(text.encode())
    for name in sorted(arrays):
        hasher.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
