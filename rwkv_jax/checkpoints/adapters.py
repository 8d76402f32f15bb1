"""Adapter files: safetensors with RWKV-PEFT's names, and the alpha that its own files lack."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.containers import Container, open_container, write_safetensors
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.hub import Wanted, find_file
from rwkv_jax.model.config import Config
from rwkv_jax.model.lora import block_projections, get_lora, lora_projections, map_projections
from rwkv_jax.model.model import Model, outline
from rwkv_jax.model.projections import LoRA

_VERSION_KEY, _VERSION, _ALPHA_KEY = "rwkv_jax.adapter_version", "1", "rwkv_jax.alpha"
_PARTS = {"down": "lora_A", "up": "lora_B"}
_ADAPTER = Wanted("adapter", CheckpointError, (("adapter*.safetensors",), ("*.safetensors",)), ())


def save_lora(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model's adapter alone, as a `.safetensors` file for `lora=`."""
    weights = get_lora(model)
    if (target := Path(path).expanduser()).suffix.lower() != ".safetensors":
        raise UsageError(f"An adapter is a .safetensors file, and {path} is not the name of one.")
    if target.exists() and target.stat().st_size and not is_adapter(target):
        raise CheckpointError(
            f"{target} exists and is not an adapter, so it is left alone. Name another file."
        )
    tensors = {_stored_name(*name.rsplit(".", 1)): np.asarray(weight) for name, weight in weights.items()}
    (alpha,) = {lora.alpha for lora in lora_projections(model).values()}
    with contextlib.suppress(OSError):  # Writing then says what is wrong.
        target.parent.mkdir(parents=True, exist_ok=True)
    write_safetensors(target, tensors, {"format": "pt", _VERSION_KEY: _VERSION, _ALPHA_KEY: repr(alpha)})


def open_adapter(source: str | os.PathLike[str], config: Config) -> Container:
    """Check, from its header alone, that every tensor has a place in such a model."""
    container = open_container(find_file(source, _ADAPTER))
    try:
        _alpha(container)
        _check_tensors(container, outline(config, np.dtype("float32")))
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use {container.path} as an adapter: {error}") from None
    return container


def attach_adapter(model: Model, container: Container) -> Model:
    def adapt(name: str, base: Any) -> Any:
        if _stored_name(name, "down") not in container.tensors:
            return base
        down, up = (jnp.asarray(container.tensors[_stored_name(name, p)].read(), jnp.float32) for p in _PARTS)
        return LoRA(base, down, up, _alpha(container))

    return map_projections(adapt, model)


def merged_tensor(name: str, values: np.ndarray, container: Container) -> np.ndarray:
    """The model's tensor of that official name, with the adapter's change to it, if it has one."""
    names = [f"{name.removesuffix('.weight')}.{part}" for part in _PARTS.values()]
    if names[0] not in container.tensors:
        return values
    down, up = (container.tensors[part].read().astype(np.float32) for part in names)
    return values.astype(np.float32) + _alpha(container) / len(down) * (up @ down)


def _stored_name(projection: str, part: str) -> str:
    return f"{official_name(projection)}.{_PARTS[part]}"


def is_adapter(file: Path) -> bool:
    """Models have the same suffix, and a slip should cost neither."""
    try:
        return file.is_file() and _VERSION_KEY in open_container(file).metadata
    except CheckpointError:
        return False


def _alpha(container: Container) -> float:
    if (version := container.metadata.get(_VERSION_KEY)) is None:
        raise CheckpointError(
            "it does not state its alpha. This version loads what `save_lora` and `train` write."
        )
    if version != _VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this release reads {_VERSION}. Upgrade rwkv-jax."
        )
    try:
        alpha = float(container.metadata.get(_ALPHA_KEY, "nan"))
    except ValueError:
        alpha = math.nan
    if not 0 < alpha < math.inf:
        raise CheckpointError(
            f"its alpha is {container.metadata.get(_ALPHA_KEY)!r:.40}, not a positive number."
        )
    return alpha


def _check_tensors(container: Container, model: Model) -> None:
    shapes = {name: tensor.shape for name, tensor in container.tensors.items()}
    if not shapes:
        raise CheckpointError("it has no tensors.")
    for name, base in block_projections(model).items():
        down, up = (shapes.pop(_stored_name(name, part), None) for part in _PARTS)
        outputs, inputs = base.weight.shape
        rank = down[0] if down else 0
        if (down, up) != (None, None) and (not rank or (down, up) != ((rank, inputs), (outputs, rank))):
            raise CheckpointError(
                f"its two factors for {official_name(name)} have the shapes {down} and {up}, which do "
                f"not make this model's {(outputs, inputs)}. Use the model that it was trained on."
            )
    if shapes:
        raise CheckpointError(
            f"this model has no place for {min(shapes)}. Use the model that it was trained on."
        )
