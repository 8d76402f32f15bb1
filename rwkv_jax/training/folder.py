"""A run's folder: what the run is, and its one checkpoint. Replacing `checkpoint.json` commits a save."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.inputs import Inputs
from rwkv_jax.jobs.journal import START_AGAIN, Journal
from rwkv_jax.snapshots.arrays import array_folders, names_in, read_arrays, remove_arrays, write_arrays
from rwkv_jax.snapshots.packing import check_arrays, describe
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

_WORK, _ARRAYS, _DATA, _STAGE = "training", "arrays", "data", "next"
_RECORD, _CHECKPOINT, _LOCK = "run.json", "checkpoint.json", "run.lock"


class RunFolder:
    """The run writes in `path`. That is `output`, unless an earlier run stays there until this is whole."""

    def __init__(self, output: Path) -> None:
        self.output, self._outer = output, _journal(output)
        self.watched: list[Inputs] = []  # Files that must be unchanged at each save.
        self._work_in(output)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only run in this folder."""
        inside = self._outer.names()
        if not inside & {_LOCK, _RECORD} and (names := self._outer.root.names() - {_WORK} | inside):
            raise JobError(
                f"{self.output} is not a training run (it has {min(names)!r}), so it is left alone. "
                "Name a new folder."
            )
        with self._outer.held(self.output, _LOCK):
            self._outer.recover(_STAGE)
            yield

    def claim(self, identity: Mapping[str, Any], overwrite: bool, needed: Sequence[Path]) -> None:
        """Go on with the run that is here if `identity` is its own. One that never saved is replaced.

        `needed` are files that the run reads.
        """
        made, to_make = self._made(identity), _products(identity, finished=True)
        for name in made | to_make:
            if (self.output / name).resolve() in {file.resolve() for file in needed}:
                raise JobError(
                    f"This run begins from {self.output / name}, and would delete it. Name another output."
                )
        for path in () if overwrite else (self._outer.path(_STAGE), self.output):
            self._work_in(path)
            if self._goes_on(identity):
                return
            self._outer.remove(_STAGE)
        if others := (to_make - made) & names_in(self.output):
            raise JobError(
                f"No run here wrote {self.output / min(others)}, so it is left alone. "
                "Move it, or name another output."
            )
        self._outer.remove(_STAGE)
        if _CHECKPOINT in self._outer.names():
            self._work_in(self._outer.path(_STAGE))
            warnings.warn(
                f"The earlier run stays until this one is done. It is in {self.path}.", stacklevel=1
            )
        else:
            for name in (*made, METRICS, PLOT, *self._work_of(self.output)):
                self._outer.root.remove(name)
        self.journal.write(_RECORD, identity)

    def publish(self) -> None:
        """Put a finished run in the place of the one that it replaces, if there is one."""
        if self.path != self.output:
            new = [*self._work_of(self.path), *sorted(names_in(self.path) - {_WORK})]
            old = {*self._made(self.journal.read(_RECORD) or {}), PLOT, *self._work_of(self.output)} - set(
                new
            )
            self._outer.commit(_STAGE, new, sorted({*old, f"{_WORK}/{_DATA}"}))

    def _goes_on(self, identity: Mapping[str, Any]) -> bool:
        if (earlier := self.journal.read(_RECORD)) is None:
            return False
        changed = [key for key, value in identity.items() if earlier.get(key, value) != value]
        if not changed or not (progress := self.progress()):
            return not changed
        changes = ", ".join(
            f"{key} (was {earlier[key]!r:.40}, now {identity[key]!r:.40})" if "." in key else f"the {key}"
            for key in changed
        )
        # Only the optimiser may change, which is how a run that diverged is rescued.
        if progress["finished"] or not all(key.startswith("optimizer.") for key in changed):
            raise JobError(f"{self.path} holds a run that differs in {changes}. {START_AGAIN}")
        warnings.warn(f"Going on from step {progress['steps']} with another {changes}.", stacklevel=1)
        self.journal.write(_RECORD, identity)
        return True

    def check_shared(self, identity: Mapping[str, Any], progress: Mapping[str, Any] | None) -> None:
        """Another host has claimed the folder, and found `progress` in it. This one must see the same."""
        if (stage := self._outer.path(_STAGE)).exists():
            self._work_in(stage)
        record = self.journal.read(_RECORD)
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
        (self.work / _DATA).mkdir(exist_ok=True)
        return self.work / _DATA / split

    def progress(self) -> dict[str, Any] | None:
        """What was saved with the checkpoint, if there is one."""
        return (self.journal.read(_CHECKPOINT) or {}).get("progress")

    def save(self, learning: Learning, progress: Mapping[str, Any]) -> None:
        for inputs in self.watched:
            inputs.check()
        arrays = {name: np.asarray(leaf) for name, leaf in _named(learning).items()}
        folder = write_arrays(self.work, _ARRAYS, {name: array[None] for name, array in arrays.items()})
        described = {name: describe(array) for name, array in arrays.items()}
        self.journal.write(_CHECKPOINT, {"folder": folder, "arrays": described, "progress": progress})
        remove_arrays(self.work, _ARRAYS, keep=[folder])

    def restore(self, outline: Learning) -> Learning:
        header = self.journal.read(_CHECKPOINT) or {}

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
                f"The checkpoint in {self.work} is truncated or damaged ({error}). {START_AGAIN}"
            ) from error

    def _made(self, identity: Mapping[str, Any]) -> set[str]:
        """What the run in the output has written. A damaged one is taken to be like the new one."""
        try:
            earlier, progress = (
                self._outer.read(_RECORD),
                (self._outer.read(_CHECKPOINT) or {}).get("progress"),
            )
        except JobError:
            return _products(identity, finished=True)
        return _products(earlier, finished=bool(progress and progress["finished"])) if earlier else set()

    def _work_in(self, path: Path) -> None:
        self.path, self.work, self.journal = path, path / _WORK, _journal(path)

    @staticmethod
    def _work_of(path: Path) -> list[str]:
        """The files that only resuming needs."""
        names = *array_folders(names_in(path / _WORK), _ARRAYS), _DATA, _CHECKPOINT, _RECORD
        return [f"{_WORK}/{name}" for name in names]


def _journal(path: Path) -> Journal:
    return Journal(SharedFolder(path), _WORK, FORMAT, VERSION)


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
