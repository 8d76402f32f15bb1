"""A run's folder: what the run is, and its one checkpoint. Replacing `checkpoint.json` commits a save."""

import contextlib
import json
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from rwkv_jax.errors import JobError
from rwkv_jax.jobs.errors import explaining_writes
from rwkv_jax.snapshots.arrays import names_in, read_arrays, remove_arrays, replace_synced, write_arrays
from rwkv_jax.snapshots.packing import check_arrays, checksum, describe
from rwkv_jax.training.placing import Learning, place_like
from rwkv_jax.training.settings import LEARN

FORMAT, VERSION = "rwkv-jax training run", 1
RESULTS = {
    "full": "model.safetensors",
    "lora": "adapter.safetensors",
    "state": "state.pth",
    "attention": "model.safetensors",
}
METRICS, PLOT, TOKENIZER = "metrics.csv", "loss.png", "tokenizer.model"

_WORK, _ARRAYS = "training", "arrays"
_AGAIN = "Name another output, or start again with --overwrite."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / _WORK
        self._record, self._checkpoint = self.work / "run.json", self.work / "checkpoint.json"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only run in this folder. The system frees the lock when a process dies."""
        lock = self.work / "run.lock"
        with explaining_writes(self.path, "output"):
            if not (lock.exists() or self._record.exists()) and (
                names := names_in(self.path) - {_WORK} | names_in(self.work)
            ):
                raise JobError(
                    f"{self.path} is not a training run (it has {min(names)!r}), so it is left alone. "
                    "Name a new folder."
                )
            self.work.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(lock, blocking=False):
                yield

    def claim(self, identity: Mapping[str, Any], overwrite: bool, needed: Sequence[Path]) -> None:
        """Go on with the run that is here if `identity` is its own. One that never saved is replaced.

        `needed` are files that the run reads.
        """
        made, to_make = self._made(identity), _products(identity, finished=True)
        for name in made | to_make:
            if (self.path / name).resolve() in {file.resolve() for file in needed}:
                raise JobError(
                    f"This run begins from {self.path / name}, and would delete it. Name another output."
                )
        if not overwrite and (earlier := self._read(self._record)) is not None:
            changed = [key for key, value in identity.items() if earlier.get(key, value) != value]
            if not changed:
                return
            changes = ", ".join(
                f"{key} (was {earlier[key]!r:.40}, now {identity[key]!r:.40})" if "." in key else f"the {key}"
                for key in changed
            )
            if progress := self.progress():
                # Only the optimiser may change, which is how a run that diverged is rescued.
                if progress["finished"] or not all(key.startswith("optimizer.") for key in changed):
                    raise JobError(f"{self.path} holds a run that differs in {changes}. {_AGAIN}")
                warnings.warn(f"Going on from step {progress['steps']} with another {changes}.", stacklevel=1)
                return self._write(self._record, identity)
        if others := (to_make - made) & names_in(self.path):
            raise JobError(
                f"No run here wrote {self.path / min(others)}, so it is left alone. "
                "Move it, or name another output."
            )
        for name in made:
            (self.path / name).unlink(missing_ok=True)
        self._checkpoint.unlink(missing_ok=True)
        for name in (METRICS, PLOT):
            (self.path / name).unlink(missing_ok=True)
        self._record.unlink(missing_ok=True)
        remove_arrays(self.work, _ARRAYS, keep=())
        shutil.rmtree(self.work / "data", ignore_errors=True)
        self._write(self._record, identity)

    def check_shared(self, identity: Mapping[str, Any], progress: Mapping[str, Any] | None) -> None:
        """Another host has claimed the folder, and found `progress` in it. This one must see the same."""
        record = self._read(self._record)
        if record is None or self.progress() != progress:
            raise JobError(
                f"{self.path} is not the folder that process 0 writes. Name an output that all hosts share."
            )
        if changed := [key for key, value in identity.items() if record.get(key, value) != value]:
            raise JobError(
                f"This host's run differs from process 0's in {', '.join(changed)}. "
                "Give every host the same config and files."
            )

    def cache(self, split: str) -> Path:
        (self.work / "data").mkdir(exist_ok=True)
        return self.work / "data" / split

    def progress(self) -> dict[str, Any] | None:
        """What was saved with the checkpoint, if there is one."""
        return (self._read(self._checkpoint) or {}).get("progress")

    def save(self, learning: Learning, progress: Mapping[str, Any]) -> None:
        arrays = {name: np.asarray(leaf) for name, leaf in _named(learning).items()}
        folder = write_arrays(self.work, _ARRAYS, {name: array[None] for name, array in arrays.items()})
        described = {name: describe(array) for name, array in arrays.items()}
        self._write(self._checkpoint, {"folder": folder, "arrays": described, "progress": progress})
        remove_arrays(self.work, _ARRAYS, keep=[folder])

    def restore(self, outline: Learning) -> Learning:
        header = self._read(self._checkpoint) or {}

        def read(name: str, like: Any) -> jax.Array:
            arrays = {name: read_arrays(self.work / header["folder"], [name], [0])[name][0]}
            check_arrays(header, arrays)
            return place_like(arrays[name], like)

        try:
            return jax.tree.unflatten(
                jax.tree.structure(outline), (read(*item) for item in _named(outline).items())
            )
        except OSError as error:
            raise JobError(
                f"The checkpoint in {self.work} is truncated or damaged ({error}). {_AGAIN}"
            ) from error

    def _made(self, identity: Mapping[str, Any]) -> set[str]:
        """What the run that is here has written. A damaged one is taken to be like the new one."""
        try:
            earlier, progress = self._read(self._record), self.progress()
        except JobError:
            return _products(identity, finished=True)
        return _products(earlier, finished=bool(progress and progress["finished"])) if earlier else set()

    def _write(self, file: Path, content: Mapping[str, Any]) -> None:
        record = {"format": FORMAT, "version": VERSION, "checksum": checksum(content), "content": content}
        (draft := file.with_suffix(".draft")).write_text(json.dumps(record, indent=1), encoding="ascii")
        replace_synced(draft, file)

    def _read(self, file: Path) -> dict[str, Any] | None:
        if not file.exists():
            return None
        with contextlib.suppress(ValueError, TypeError, KeyError):
            record = json.loads(file.read_bytes())
            if record["format"] == FORMAT and record["version"] != VERSION:
                raise JobError(
                    f"{file} has format version {record['version']!r}, and this release reads {VERSION}. "
                    "Upgrade rwkv-jax."
                )
            if record["checksum"] == checksum(record["content"]):
                return record["content"]
        raise JobError(f"{file} is truncated or damaged. {_AGAIN}")


def _products(identity: Mapping[str, Any], finished: bool) -> set[str]:
    wanted = {RESULTS[identity["train.method"]]: finished, TOKENIZER: identity["tokenizer"] == LEARN}
    return {name for name, is_made in wanted.items() if is_made}


def _named(learning: Learning) -> dict[str, Any]:
    """The optimiser's arrays go by their order, since the names in its tree are optax's to change."""
    return {
        **{f"weights.{name}": learning.weights[name] for name in sorted(learning.weights)},
        **{f"optimizer.{n}": leaf for n, leaf in enumerate(jax.tree.leaves(learning.optimizer))},
        **{f"carried.{n}": leaf for n, leaf in enumerate(jax.tree.leaves(learning.carried))},
    }
