"""From a path to a state to start from, whichever kind of file holds it."""

import os

from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.snapshots.packing import as_folder
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.tuned import read_tuned


def open_state(path: str | os.PathLike[str], model: Model) -> Snapshot | State:
    """A saved snapshot, of whichever model, or a tuned state, which is checked to have `model`'s shapes."""
    return read_tuned(path, model) if as_folder(path).is_file() else Snapshot.load(path)
