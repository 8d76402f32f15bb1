"""The tensors of a tuned state, alone in a file or merged into a model."""

import dataclasses
import os
from pathlib import Path

from rwkv_jax.checkpoints.containers import Tensor, open_container
from rwkv_jax.checkpoints.layouts import to_official
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.errors import CheckpointError
from rwkv_jax.model.exchange import STATE_SUFFIXES, TUNED_SUFFIX


def open_tuned(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Each layer's matrix, as [H, value, key], and any shifts. A tensor of any other kind is refused."""
    container = to_official(open_container(Path(path).expanduser()))
    state = {name: x for name, x in container.tensors.items() if name.endswith(STATE_SUFFIXES)}
    others = {name: x for name, x in container.tensors.items() if name not in state}
    if not any(name.endswith(TUNED_SUFFIX) for name in state):
        raise CheckpointError(
            f"{path} has no tensor blocks.0{TUNED_SUFFIX}. If it is a model, load it as one."
        )
    if "emb.weight" in others:
        read_config(dataclasses.replace(container, tensors=others))
    elif others:
        raise CheckpointError(
            f"{path} has {', '.join(sorted(others)[:4])}, which is neither a time_state nor a ts_state. "
            "Ignoring that would give wrong results."
        )
    return state
