"""From a config to a model on the device that it names."""

import re
import warnings
from typing import Any

import jax

from rwkv_jax import devices
from rwkv_jax.checkpoints.files import open_checkpoint
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.errors import UsageError
from rwkv_jax.lm import LanguageModel, load
from rwkv_jax.serving.config import Lora, ModelTable, ServeConfig


def load_served(config: ServeConfig) -> LanguageModel:
    table = config.model
    idle = [key for key in ("max_state_size", "preference") if getattr(table, key) is not None]
    if table.adapter is not None and not _choose_device(table):
        idle.append("adapter")
    if idle:
        warnings.warn(
            f"These keys have no effect here: {', '.join(f'model.{k}' for k in idle)}.", stacklevel=2
        )
    return load(
        table.path,
        tokenizer=config.tokenizer.path,
        dtype=table.dtype,
        mode=table.mode,
        mesh=table.mesh,
        cache_size=table.cache_size,
        cache_overflow=table.cache_overflow,
        quantize=_quantize(table),
        lora=list(map(_adapter, table.lora_config)),
    )


def _adapter(lora: Lora) -> dict[str, Any]:
    options = lora.model_dump(include=set(Lora.model_fields), exclude_none=True)
    if lora.blends is not None:
        # The last match counts. axum leaves alone what no pattern matches, which the library would refuse.
        blends = [(".*", 0.0), *((blend.pattern, blend.alpha) for blend in lora.blends)]
        options["blends"] = [{"pattern": pattern, "alpha": alpha} for pattern, alpha in blends]
    return options


def _quantize(table: ModelTable) -> str | None:
    """axum takes any other character for 0, and ignores those beyond the last layer."""
    written = table.quantization
    if not written or re.fullmatch("[a-zA-Z][^12]*", written):  # The name of a kind, such as int8.
        return written or None
    return re.sub("[^12]", "0", written[: read_config(open_checkpoint(table.path)).layers])


def _choose_device(table: ModelTable) -> bool:
    """Whether `adapter` counts. As in axum, `preference` overrides it."""
    if table.adapter is None or table.preference is not None or devices.on_cpu():
        return False
    if table.adapter >= len(found := jax.local_devices()):
        raise UsageError(f"`model.adapter` is {table.adapter}, and the devices are 0 to {len(found) - 1}.")
    jax.config.update("jax_default_device", found[table.adapter])
    return True
