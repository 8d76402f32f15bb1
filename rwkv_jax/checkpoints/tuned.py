"""The matrices of a tuned state, alone in a file or merged into a model."""

import os
from pathlib import Path

from rwkv_jax.checkpoints.containers import Tensor, open_container
from rwkv_jax.checkpoints.layouts import to_official
from rwkv_jax.errors import CheckpointError
from rwkv_jax.model.exchange import TUNED_SUFFIX


def tuned_matrices(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Each is [H, value, key]."""
    tensors = to_official(open_container(Path(path).expanduser())).tensors
    if not (matrices := {name: tensor for name, tensor in tensors.items() if name.endswith(TUNED_SUFFIX)}):
        raise CheckpointError(
            f"{path} has no tensor blocks.0{TUNED_SUFFIX}. If it is a model, load it as one."
        )
    return matrices
