"""Which model a file in the official layout holds, from its tensors' names and shapes."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.layouts.hybrid import hybrid_metadata, stored_hybrid
from rwkv_jax.checkpoints.layouts.shapes import count_layers
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.checkpoints.variants import check_variant, registered_config
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.model.architectures import architectures
from rwkv_jax.model.config import Config, Hybrid, title
from rwkv_jax.model.exchange import STATE_SUFFIXES, TUNED_SUFFIX
from rwkv_jax.model.model import Model, check_model, named_weights, outline
from rwkv_jax.model.variants import changes_of, is_floating, outline_of

Tensors = Mapping[str, Tensor]

# The official trainer writes these, and nothing reads them.
_NEVER_READ = {"blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2"}

# Files that are told by one tensor's name. Several variants contain a whole ordinary model.
_OTHER_KINDS = {
    r"\.qkv\.": "an RWKV-7b or RWKV-8 hybrid with attention",
    r"\.ffn\.enn\.": "an RWKV-8 model",
    r"\.rosa\.": "an RWKV-8 (ROSA) model",
    r"\.att\.(gate_w1|time_maa_rkvw_w1)": "an RWKV-6 variant (x060a, b or c)",
    r"\.tiny_|\.att\.qq\.|^head_[qk]\.|\.ffnPre\.|^pos_emb_": "an experimental RWKV-4 variant",
}
# The first that some layer has.
_SIGNS = {
    r"att\.(r_k|x_r)": "rwkv7",
    r"att\.time_maa_\w+": "rwkv6",
    r"att\.gate\.weight": "rwkv5.2",
    r"att\.ln_x\.weight": "rwkv5.0",
    r"att\.time_(first|decay)": "rwkv4",
}


def read_config(container: Container, like: Model | None = None) -> Config:
    """The architecture and its sizes. Every tensor must be present, fit and be used, in `like` if given."""
    if like is not None:
        check_model(like)
    try:
        if like is None and (registered := registered_config(container)):
            like = outline(registered, np.dtype("float32"))
        check_variant(container, None if like is None else changes_of(like))
        hybrid = stored_hybrid(container.metadata)
        if like is None:
            empty = outline(_from_tensors(container.tensors, hybrid), np.dtype("float32"))
        elif hybrid_metadata(hybrid) != hybrid_metadata(like.config.hybrid):
            raise CheckpointError("it and `like` are not the same kind of hybrid.")
        else:
            empty = outline_of(like, np.dtype("float32"))
        _check_tensors(container.tensors, empty)
    except (CheckpointError, UsageError) as error:
        raise CheckpointError(f"Cannot load {container.path}: {error}") from None
    return empty.config


def _from_tensors(tensors: Tensors, hybrid: Hybrid | None) -> Config:
    # The latest registration comes first, so that a user's variant may extend one of ours.
    told = [x for x in reversed(architectures().values()) if x.sign and f"blocks.0.{x.sign}" in tensors]
    if not told or told[0].is_stock:
        _refuse_other_kinds(tensors)
    config = _sizes(tensors, hybrid)
    is_told = told and told[0].base == config.architecture
    return dataclasses.replace(config, architecture=told[0].name) if is_told else config


def _refuse_other_kinds(names: Collection[str]) -> None:
    if names and all(name.endswith(STATE_SUFFIXES) for name in names):
        raise CheckpointError("it is a tuned state, to pass as `after=` or --after beside its model.")
    if any(re.search(r"\.lora(_[AB]|\.[01]$)", name) for name in names):
        raise CheckpointError("it is a LoRA adapter, to pass as `lora=` or --lora beside its model.")
    for pattern, kind in _OTHER_KINDS.items():
        if found := [name for name in names if re.search(pattern, name)]:
            raise CheckpointError(f"it is {kind} (it has {_some(found)}), which this library does not run.")


def _shape(tensors: Tensors, name: str, *axes: int) -> tuple[int, ...]:
    if name not in tensors:
        raise CheckpointError(f"it lacks the RWKV tensor {name}. It has {_some(tensors) or 'no tensors'}.")
    if len(shape := tensors[name].shape) not in (axes or (2,)) or 0 in shape:
        raise CheckpointError(
            f"{name} has shape {shape}; expected {axes[0] if axes else 'a matrix of 2'} axes."
        )
    return shape


def _architecture(names: Collection[str]) -> str:
    for pattern, architecture in _SIGNS.items():
        if any(re.fullmatch(rf"blocks\.\d+\.{pattern}", name) for name in names):
            return architecture
    raise CheckpointError(f"it has the layers of no RWKV from 4 to 7. It has {_some(names)}.")


def _sizes(tensors: Tensors, hybrid: Hybrid | None) -> Config:
    shape = functools.partial(_shape, tensors)
    vocab_size, width = shape("emb.weight")
    # Counting the blocks, not taking the largest number, keeps one stray name from sizing the model.
    layers, architecture = count_layers(tensors), "hybrid" if hybrid else _architecture(tensors)
    sizes: dict[str, Any] = {"ffn_width": shape("blocks.0.ffn.key.weight")[0]}
    if architecture in ("rwkv7", "hybrid"):
        mixers = [f"blocks.{i}.att" for i in range(layers) if not (hybrid and i in hybrid.attention)]
        sizes |= _rwkv7_sizes(tensors, mixers, width, gate=not hybrid or hybrid.gate)
    elif architecture == "rwkv6":
        sizes["head_size"] = shape("blocks.0.att.time_faaaa")[1]
        sizes["shift_rank"] = shape("blocks.0.att.time_maa_w2", 3)[1]
        sizes["decay_rank"] = shape("blocks.0.att.time_decay_w1")[1]
    elif architecture != "rwkv4":
        decay = shape("blocks.0.att.time_decay", 2, 1, 3)
        sizes["head_size"] = max(width // decay[0], 1)
        if architecture == "rwkv5.2" and (len(decay) == 1 or math.prod(decay) != width):
            architecture = "rwkv5.1"
    tuned = any(name.endswith(TUNED_SUFFIX) for name in tensors)
    return Config(
        layers=layers,
        width=width,
        vocab_size=vocab_size,
        architecture=architecture,
        tuned=tuned,
        hybrid=hybrid,
        **sizes,
    )


def _rwkv7_sizes(tensors: Tensors, mixers: list[str], width: int, gate: bool) -> dict[str, int]:
    if not mixers:
        return {"head_size": width}
    places = {"head_size": "r_k", "decay_rank": "w1", "rate_rank": "a1"} | (
        {"gate_rank": "g1"} if gate else {}
    )
    names = {size: f"{mixers[0]}.{name}" for size, name in places.items()}
    names |= {"value_rank": f"{mixers[1]}.v1"} if mixers[1:] else {}
    return {size: _shape(tensors, name)[1] for size, name in names.items()}


def _check_tensors(tensors: Tensors, empty: Model) -> None:
    config, shapes = empty.config, {official_name(name): x for name, x in named_weights(empty).items()}
    if missing := shapes.keys() - tensors.keys():
        raise CheckpointError(f"it lacks {_some(missing)}. Is the file complete?")
    if unused := tensors.keys() - shapes.keys() - (_NEVER_READ if config.base == "rwkv7" else set()):
        raise CheckpointError(
            f"it has {_some(unused)}, which {title(config)} does not use. "
            "Ignoring that would give wrong results."
        )
    for name, wanted in shapes.items():
        tensor, shape = tensors[name], wanted.shape
        if tensor.shape != shape and not (len(shape) == 1 and tensor.shape == (1, 1, *shape)):
            raise CheckpointError(f"{name} has shape {tensor.shape}, but the other tensors imply {shape}.")
        if is_floating(wanted) and not (
            jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize in (2, 4)
        ):
            raise CheckpointError(f"{name} holds {tensor.dtype}; expected bfloat16, float16 or float32.")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
