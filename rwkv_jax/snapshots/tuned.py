"""Tuned-state files, which hold a state and nothing about its model."""

import os
from pathlib import Path

from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.checkpoints.pth_writer import write_pth
from rwkv_jax.checkpoints.tuned import open_tuned
from rwkv_jax.errors import CheckpointError, SnapshotError, UsageError
from rwkv_jax.model.exchange import STATE_SUFFIXES, import_state, tuned_tensors
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State


def read_tuned(path: str | os.PathLike[str], model: Model) -> State:
    try:
        return import_state(model, {name: x.read() for name, x in open_tuned(path).items()}, layout="tuned")
    except (CheckpointError, UsageError) as error:
        raise SnapshotError(f"Cannot use {path} as a tuned state: {error}") from error


def write_tuned(state: State, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike) or (file := Path(path).expanduser()).suffix.lower() != ".pth":
        raise UsageError(f"A tuned state is a .pth file, and {str(path)!r:.200} is not the name of one.")
    if any(layer is None for layer in state.layers):
        raise UsageError(f"A tuned state needs every layer, and this is a {state}.")
    if file.exists() and not _is_tuned_state(file):
        raise SnapshotError(
            f"{file} exists and is not a tuned state, so it is left alone. Name another file."
        )
    write_pth(file, tuned_tensors(state))


def _is_tuned_state(file: Path) -> bool:
    """Models have the same suffix, and a slip should not cost one."""
    try:
        return not file.stat().st_size or all(
            n.endswith(STATE_SUFFIXES) for n in open_container(file).tensors
        )
    except CheckpointError:
        return False
