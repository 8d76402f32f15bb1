"""Our own adapter files: safetensors with RWKV-PEFT's names, and the alpha that its files lack."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rwkv_jax.checkpoints.containers import Container, open_container, write_safetensors
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.model.lora import get_lora, lora_projections
from rwkv_jax.model.model import Model, path_name
from rwkv_jax.model.placing import BY_VOCABULARY
from rwkv_jax.model.quantized import is_quantized

_VERSION_KEY, _VERSION, _ALPHA_KEY = "rwkv_jax.adapter_version", "1", "rwkv_jax.alpha"
_PEFT_SETTINGS = "adapter_config.json"
_PARTS = {"down": "lora_A", "up": "lora_B"}


def save_lora(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model's adapter alone, as a `.safetensors` file for `lora=`.

    Whole tensors that came with the adapter, such as trained norms, are written too.
    """
    weights = get_lora(model)
    if (target := Path(path).expanduser()).suffix.lower() != ".safetensors":
        raise UsageError(f"An adapter is a .safetensors file, and {path} is not the name of one.")
    if target.exists() and target.stat().st_size and not is_adapter(target):
        raise CheckpointError(
            f"{target} exists and is not an adapter, so it is left alone. Name another file."
        )
    tensors = {_stored_name(*name.rsplit(".", 1)): np.asarray(weight) for name, weight in weights.items()}
    (alpha,) = {lora.alpha for lora in lora_projections(model).values()}
    tensors |= _whole_tensors(model)
    with contextlib.suppress(OSError):  # Writing then says what is wrong.
        target.parent.mkdir(parents=True, exist_ok=True)
    write_safetensors(target, tensors, {"format": "pt", _VERSION_KEY: _VERSION, _ALPHA_KEY: repr(alpha)})


def _whole_tensors(model: Model) -> dict[str, np.ndarray]:
    changed, tensors = {name for lora in lora_projections(model).values() for name in lora.changed}, {}
    for path, weight in jax.tree.leaves_with_path(model, is_leaf=is_quantized):
        name = path_name(path).replace(".base", "") + ".weight" * is_quantized(weight)
        if official_name(name) in changed:
            values = np.asarray(weight.matrix() if is_quantized(weight) else weight)
            is_padded = name.removesuffix(".weight") in BY_VOCABULARY  # By a mesh, perhaps.
            tensors[official_name(name)] = values[: model.config.vocab_size] if is_padded else values
    return tensors


def is_ours(container: Container) -> bool:
    return _VERSION_KEY in container.metadata


def is_adapter(file: Path) -> bool:
    """Models have the same suffix, and a slip should cost neither."""
    try:
        return file.is_file() and is_ours(open_container(file))
    except CheckpointError:
        return False


def stated_alpha(container: Container) -> float | None:
    """The alpha in one of our files, or in the settings that Hugging Face's `peft` writes beside its own."""
    if (version := container.metadata.get(_VERSION_KEY)) is None:
        return _peft_alpha(container.path)
    if version != _VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this release reads {_VERSION}. Upgrade rwkv-jax."
        )
    return _positive(container.metadata.get(_ALPHA_KEY))


def peft_settings(file: Path) -> list[str]:
    return [_PEFT_SETTINGS] if file.stem == "adapter_model" else []


def _peft_alpha(file: Path) -> float | None:
    if not peft_settings(file) or not (beside := file.with_name(_PEFT_SETTINGS)).is_file():
        return None
    try:
        settings = dict(json.loads(beside.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{beside.name} beside it cannot be read ({error}).") from error
    # Each of these changes what the factors mean, or which weights they belong to.
    odd = [key for key in ("use_rslora", "use_dora", "alpha_pattern") if settings.get(key)]
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        odd.append("init_lora_weights")
    if odd:
        raise CheckpointError(
            f"{beside.name} sets {odd[0]}, so it is not plain LoRA. Merge it with its own trainer."
        )
    return _positive(settings["lora_alpha"]) if "lora_alpha" in settings else None


def _positive(stated: Any) -> float:
    try:
        alpha = float(stated)
    except (TypeError, ValueError):
        alpha = math.nan
    if not 0 < alpha < math.inf:
        raise CheckpointError(f"its alpha is {stated!r:.40}, not a positive number.")
    return alpha


def _stored_name(projection: str, part: str) -> str:
    return f"{official_name(f'{projection}.weight').removesuffix('.weight')}.{_PARTS[part]}"
