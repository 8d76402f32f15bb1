"""Writing a checkpoint again, without building its model."""

import dataclasses
import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from rwkv_jax.checkpoints.adapters import merged_tensor, open_adapter
from rwkv_jax.checkpoints.blends import Lora
from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.convert_quantized import convert_quantized
from rwkv_jax.checkpoints.exports import write_fla, write_st
from rwkv_jax.checkpoints.files import (
    Source,
    is_pth,
    lost_in_pth,
    open_checkpoint,
    target_file,
    text_metadata,
    write_model,
)
from rwkv_jax.checkpoints.layouts import fla
from rwkv_jax.checkpoints.layouts.hybrid import hybrid_metadata
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.checkpoints.quantized import TABLE_KEY
from rwkv_jax.checkpoints.templates import stated_template
from rwkv_jax.checkpoints.tokenizers import saved_tokenizer
from rwkv_jax.checkpoints.tuned import open_tuned
from rwkv_jax.checkpoints.variants import CONFIG_KEY, VARIANT_KEY, stored_epsilon
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import title
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.exchange import TUNED_SUFFIX
from rwkv_jax.model.layers import GROUP_EPSILON
from rwkv_jax.model.model import outline
from rwkv_jax.model.variants import is_floating
from rwkv_jax.text import open_tokenizer

_EXPORTS = {"fla": write_fla, "st": write_st}


def convert(
    source: Source,
    path: Source,
    *,
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    tokenizer: Source | None = None,
    quantize: str | None = None,
    lora: Lora | None = None,
    after: Source | None = None,
    overwrite: bool = False,
) -> Path:
    """Check a checkpoint and write it again. `lora` and the tuned state `after` are merged in."""
    layout, target = _destination(path, layout)
    stored = _stored_dtype(dtype, layout)
    container = open_checkpoint(source)
    if after is not None:
        if target.resolve() in (container.path.resolve(), Path(after).expanduser().resolve()):
            raise UsageError(f"Merging into {target} would lose one of its two sources. Name another file.")
        container = dataclasses.replace(container, tensors=container.tensors | _matrices(after))
    config = read_config(container)
    if config.hybrid and layout != "official":
        raise UsageError(f"The {layout} layout cannot hold a hybrid. Name a .safetensors file.")
    variant = {key: container.metadata[key] for key in (VARIANT_KEY, CONFIG_KEY) if key in container.metadata}
    gains = {}
    if layout != "official" or is_pth(target):  # These cannot state an epsilon.
        own = stored_epsilon(container)
        wanted = fla.group_epsilon(container.tensors) if layout == "fla" else GROUP_EPSILON
        gains, variant = _gains(own or GROUP_EPSILON, wanted, config.layers), {} if own else variant
    if (variant and is_pth(target)) or (
        layout != "official" and (variant or config.architecture != config.base)
    ):
        raise UsageError(f"{target} cannot hold {title(config)}. Name an official .safetensors file.")
    chosen = saved_tokenizer(container) if tokenizer is None else open_tokenizer(tokenizer)
    template = stated_template(container, config.vocab_size)
    if lost := lost_in_pth(target, config.vocab_size, chosen, template):
        warnings.warn(f"A .pth file cannot hold {' or '.join(lost)}; name it when loading.", stacklevel=1)
    adapter = None if lora is None else open_adapter(lora, outline(config, np.dtype("float32")))
    if adapter and target.resolve() == container.path.resolve():
        raise UsageError(f"Merging into {container.path} would lose the adapter's base. Name another file.")
    if adapter and target.resolve() in {file.resolve() for file in adapter.paths}:
        raise UsageError(f"{target} is an adapter, so it is left alone. Name another file.")
    _keep_source(container, target, layout)
    if not overwrite and target.resolve() != container.path.resolve():
        _keep_others(target, layout)
    if quantize or TABLE_KEY in container.metadata:
        if layout == "official" and not is_pth(target):
            return convert_quantized(container, target, quantize, stored, chosen, template, lora)
        if quantize:
            raise UsageError(f"{target} cannot hold a quantised model. Name an official .safetensors file.")
        warnings.warn(f"{target} cannot hold quantised matrices, so they are expanded.", stacklevel=1)

    dtypes = {
        name: stored or (np.dtype("float32") if name in gains else tensor.dtype)
        for name, tensor in container.tensors.items()
    }

    def read(name: str) -> np.ndarray:
        values = container.tensors[name].read()
        if not (values.ndim and is_floating(values)):  # A variant's indices and settings.
            return values
        merged = merged_tensor(name, values, adapter) if adapter else values
        return np.asarray(merged.astype(np.float32) * gains[name] if name in gains else merged, dtypes[name])

    if layout == "official":
        return write_model(
            path,
            {name: read(name) for name in container.tensors},
            chosen,
            template,
            hybrid_metadata(config.hybrid) | variant,
        )
    tensors = {n: Tensor(t.shape, dtypes[n], partial(read, n)) for n, t in container.tensors.items()}
    _EXPORTS[layout](target, tensors, text_metadata(chosen, template))
    return target


def _destination(path: Source, layout: str | None) -> tuple[str, Path]:
    """The layout, and the file that will hold the weights."""
    if layout not in (None, "official", *_EXPORTS):
        raise UsageError(f"There is no layout {layout!r} to write. Choose official, fla or st.")
    named = Path(path).expanduser()
    if named.suffix.lower() == ".st":
        if layout not in (None, "st"):
            raise UsageError(f"A .st file has web-rwkv's layout, not the {layout} one. Name another place.")
        return "st", named
    target = target_file(path)
    if layout in _EXPORTS and target == named:
        place = "a .st file or a folder" if layout == "st" else "a folder"
        raise UsageError(f"The {layout} layout is written to {place}, and {path} is not the name of one.")
    return layout or "official", named / "model.st" if layout == "st" else target


def _gains(own: float, wanted: float, layers: int) -> dict[str, float]:
    """What to multiply tensors by, so that an RWKV-7 gives the same results under another epsilon.

    The group norm of g·y with the epsilon g²·e is that of y with e. A head's y is linear in r, and so is its
    bonus, which passes the norm by.
    """
    gain = math.sqrt(wanted / own)
    gains = {"receptance.weight": gain, "r_k": 1 / gain} if wanted != own else {}
    return {f"blocks.{index}.att.{name}": each for index in range(layers) for name, each in gains.items()}


def _matrices(after: Source) -> dict[str, Tensor]:
    state = open_tuned(after)
    if shifts := sorted(name for name in state if not name.endswith(TUNED_SUFFIX)):
        raise UsageError(
            f"{after} has {shifts[0]}, and a model's file holds only a state's matrices. "
            "Leave the state apart, and pass it as --after when the model runs."
        )
    return state


def _keep_others(target: Path, layout: str) -> None:
    files = [target]
    if target.name == "model.safetensors":  # It would hide a folder's shards.
        files += [*target.parent.glob("*.index.json"), *[target.with_name("config.json")] * (layout == "fla")]
    for file in files:
        keep_existing(file)


def keep_existing(file: Path) -> None:
    """Refuse to write over a file, for a command that was not given --overwrite."""
    if file.is_file() and file.stat().st_size:
        raise UsageError(f"{file} exists. Pass --overwrite to replace it, or name another place.")


def _stored_dtype(dtype: DTypeLike | None, layout: str) -> np.dtype | None:
    if layout != "st":
        return None if dtype is None else resolve_dtypes(dtype, None)[0]
    if dtype is not None and dtype not in ("float16", "fp16", "f16", np.float16):
        raise UsageError(f"A .st file is always float16, so it cannot be {dtype}. Leave out the dtype.")
    # Its writer rounds, once, and tells what that loses.
    return np.dtype("float32")


def _keep_source(container: Container, target: Path, layout: str) -> None:
    """Only one file in the official layout may be written again in place."""
    if layout == container.layout == "official" and not (container.shards or container.settings):
        return
    taken = [container.path, *container.shards]
    if container.shards or container.settings:
        # The folder would open as this file from then on, and fla's config.json would replace its own.
        taken.append(container.path.with_name("model.safetensors"))
    if target.resolve() in {file.resolve() for file in taken}:
        raise UsageError(f"Writing {target} would replace the source, {container.path}. Name another place.")
