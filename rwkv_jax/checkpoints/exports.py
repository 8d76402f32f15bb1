"""Writing a model for another tool."""

import json
import warnings
from pathlib import Path

import numpy as np

from rwkv_jax.checkpoints.containers import write_safetensors
from rwkv_jax.checkpoints.layouts import fla, web_rwkv
from rwkv_jax.checkpoints.layouts.shapes import Tensors
from rwkv_jax.data.durable import replacing
from rwkv_jax.errors import CheckpointError


def write_st(target: Path, official: Tensors, metadata: dict[str, str]) -> None:
    tensors = web_rwkv.from_official(official)
    arrays = _in_float16(tensors)
    _make_folder(target.parent)
    write_safetensors(target, arrays, metadata)


def write_fla(target: Path, official: Tensors, metadata: dict[str, str]) -> None:
    tensors, config = fla.from_official(official), target.with_name("config.json")
    _make_folder(target.parent)
    write_safetensors(target, {name: tensor.read() for name, tensor in tensors.items()}, metadata)
    _write_text(config, json.dumps(fla.settings_for(official), indent=2, sort_keys=True) + "\n")


def _in_float16(tensors: Tensors) -> dict[str, np.ndarray]:
    arrays, changed, largest = {}, 0, 0.0
    for name, tensor in tensors.items():
        values = tensor.read()
        with np.errstate(over="ignore"):
            arrays[name] = values.astype(np.float16)
        finite = np.isfinite(values)
        errors = abs(arrays[name][finite] - values[finite])
        if np.isinf(errors).any():
            raise CheckpointError(
                f"{name} reaches {np.abs(values[finite]).max():.3g}, which overflows the float16 of a .st "
                "file. Choose another layout."
            )
        changed += int(np.count_nonzero(errors))
        largest = max(largest, errors.max(initial=0))
    if changed:
        warnings.warn(
            f"Float16 changes {changed:,} of {sum(x.size for x in arrays.values()):,} weights, by at most "
            f"{largest:.1e}. The .st file is not an exact copy, so its fingerprint may differ.",
            stacklevel=1,
        )
    return arrays


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"Cannot make the folder {folder}: {error.strerror}.") from error


def _write_text(path: Path, text: str) -> None:
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Check that it has room.") from error
