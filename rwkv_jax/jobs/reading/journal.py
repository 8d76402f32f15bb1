"""A reading job's own files, in a folder inside its store.

States go into the store first, and then `progress` is replaced whole. A job that dies between the two writes
the same keys again.
"""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import jax
import xxhash

from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.engine.prefix_cache import Entry
from rwkv_jax.jobs.journal import RECORD, Journal, Record
from rwkv_jax.model.model import Model
from rwkv_jax.model.stacked import unstacked
from rwkv_jax.model.state import state_from_leaves

FORMAT, VERSION = "rwkv-jax read job", 2
HOME, PROGRESS, ERRORS = "read-job", "progress", "errors.jsonl"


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


class ReadJournal(Journal):
    def __init__(self, store: Path) -> None:
        super().__init__(SharedFolder(store), HOME, FORMAT, VERSION)
        self._errors_digest = xxhash.xxh3_128()

    def record(self) -> Record | None:
        return self.read() if PROGRESS in self.names() else None

    def begin(self, record: Record) -> Progress:
        self.write(RECORD, record)
        self.path(ERRORS).write_bytes(b"")
        self._errors_digest.reset()
        self.save_progress(progress := Progress(), [])
        return progress

    def resume(self, model: Model) -> Progress | None:
        """None if the progress or the list of failed rows is damaged."""
        if (saved := self.load(PROGRESS)) is None:
            return None
        scalars, tensors = saved
        errors = (self.root.read(f"{HOME}/{ERRORS}") or b"")[: scalars["errors_size"]]
        self._errors_digest = xxhash.xxh3_128(errors)
        if scalars.pop("errors_digest", self._errors_digest.hexdigest()) != self._errors_digest.hexdigest():
            return None
        if read := scalars.pop("read"):
            *leaves, logits = jax.device_put([tensors[str(n)] for n in range(len(tensors))])
            scalars["begun"] = Entry(read, state_from_leaves(model, leaves), logits)
        if self.path(ERRORS).exists() and self.path(ERRORS).stat().st_size > len(errors):
            os.truncate(self.path(ERRORS), len(errors))
        return Progress(**scalars)

    def save_progress(self, progress: Progress, errors: list[dict[str, Any]]) -> None:
        with self.path(ERRORS).open("ab") as file:
            file.write(text := "".join(json.dumps(error) + "\n" for error in errors).encode())
            file.flush()
            os.fsync(file.fileno())
            progress.errors_size = file.tell()
        self._errors_digest.update(text)
        scalars = dict(vars(progress))
        scalars["errors_digest"] = self._errors_digest.hexdigest()
        begun = scalars.pop("begun")
        leaves = jax.device_get(jax.tree.leaves((unstacked(begun.state), begun.logits))) if begun else []
        scalars["read"] = begun.length if begun else 0
        self.save(PROGRESS, scalars, {str(n): leaf for n, leaf in enumerate(leaves)})
