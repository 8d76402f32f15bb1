"""From a path to a state to start from, whichever kind of file holds it."""

import os
from pathlib import Path

import numpy as np

from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.errors import CheckpointError, SnapshotError, UsageError
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import TUNED_SUFFIX, State, import_state
from rwkv_jax.snapshots.snapshot import Snapshot


def open_state(path: str | os.PathLike[str], model: Model) -> Snapshot | State:
    """A saved snapshot, of whichever model, or a tuned state, which is checked to have `model`'s shapes."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"Expected the path of a snapshot or tuned state, and found a {type(path).__name__}."
        )
    file = Path(path).expanduser()
    if not file.is_file():
        return Snapshot.load(file)
    try:
        return import_state(model, _read_tuned(file), layout="tuned")
    except (CheckpointError, UsageError) as error:
        raise SnapshotError(f"Cannot use {path} as a tuned state: {error}") from error


def _read_tuned(path: Path) -> dict[str, np.ndarray]:
    tensors = open_container(path).tensors
    matrices = {name: tensor for name, tensor in tensors.items() if name.endswith(TUNED_SUFFIX)}
    if not matrices:
        raise CheckpointError(f"it has no tensor blocks.0{TUNED_SUFFIX}. If it is a model, load it as one.")
    # The matrices are square, so only the file's name and type show that its axes are swapped.
    if path.suffix.lower() in (".st", ".state") and all(t.dtype == np.float16 for t in matrices.values()):
        raise CheckpointError("it was transposed for web-rwkv. Use the .pth that it was made from.")
    return {name: tensor.read() for name, tensor in matrices.items()}
