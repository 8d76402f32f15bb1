"""From a config to a model on the device that it names."""

import warnings
from typing import Any

import jax

from rwkv_jax import devices
from rwkv_jax.errors import UsageError
from rwkv_jax.lm import LanguageModel, load
from rwkv_jax.serving.config import ModelTable, ServeConfig


def load_served(config: ServeConfig) -> LanguageModel:
    table = config.model
    idle = [key for key in ("max_state_size", "preference") if getattr(table, key) is not None]
    if table.adapter is not None and not _choose_device(table):
        idle.append("adapter")
    if idle:
        warnings.warn(
            f"These keys have no effect here: {', '.join(f'model.{k}' for k in idle)}.", stacklevel=2
        )
    options: dict[str, Any] = {"tokenizer": config.tokenizer.path, "dtype": table.dtype, "mode": table.mode}
    if table.quantization:
        options["quantize"] = table.quantization
    if table.lora_config:
        known: Any = {"path": True, "blends": {"__all__": {"pattern", "alpha"}}}
        options["lora"] = [lora.model_dump(include=known, exclude_none=True) for lora in table.lora_config]
    return load(table.path, **options)


def _choose_device(table: ModelTable) -> bool:
    """Whether `adapter` counts. As in axum, `preference` overrides it."""
    if table.adapter is None or table.preference is not None or devices.on_cpu():
        return False
    if table.adapter >= len(found := jax.local_devices()):
        raise UsageError(f"`model.adapter` is {table.adapter}, and the devices are 0 to {len(found) - 1}.")
    jax.config.update("jax_default_device", found[table.adapter])
    return True
