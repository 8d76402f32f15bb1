"""The official layout of RWKV-7: from a file's tensor names to a model's weights, and back."""

import dataclasses
import re
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.model.config import Config
from rwkv_jax.model.model import Model, named_weights, outline, split_name

_NORMS = {
    "first_norm": "blocks.0.ln0",
    "last_norm": "ln_out",
    "att_norm": "ln1",
    "ffn_norm": "ln2",
    "att.norm": "att.ln_x",
}
_LOW_RANKS = {"decay": "w", "rate": "a", "residual": "v", "gate": "g"}
# Names that are not listed, such as "att.key.weight", are the same in both.
_NAMES = {
    "embedding": "emb.weight",
    "att.erase_scale": "att.k_k",
    "att.write_rate": "att.k_a",
    "att.bonus": "att.r_k",
    "ffn.mix": "ffn.x_k",
    **{f"att.mix_{q}": f"att.x_{q}" for q in "rwkvag"},
    **{
        f"{ours}.{part}": f"{theirs}.{part}" for ours, theirs in _NORMS.items() for part in ("weight", "bias")
    },
    **{
        f"att.{ours}.{part}": f"att.{letter}{digit}"
        for ours, letter in _LOW_RANKS.items()
        for digit, part in enumerate(("bias", "down", "up"))
    },
}
# The official trainer writes these, and nothing reads them.
_NEVER_READ = {"blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2"}

# Files that are told by one tensor's name. Several variants contain a whole ordinary model.
_OTHER_KINDS = {
    r"\.qkv\.": "an RWKV-7b or RWKV-8 hybrid with attention",
    r"\.ffn\.s_emb": "an RWKV-7a (DeepEmbed) model",
    r"\.ffn\.enn\.": "an RWKV-8 model",
    r"\.rosa\.": "an RWKV-8 (ROSA) model",
    r"\.time_state$": "a tuned state, or a model with one merged in",
    r"\.lora_[AB]": "a LoRA adapter, to pass as `lora=` or --lora beside its model",
    r"\.time_maa_|\.time_mix_w1": "an RWKV-6 model",
    r"\.time_decay$": "an RWKV-4 or RWKV-5 model",
    r"^(model\.layers|rwkv7?)\.": "in a layout of fla or transformers",
}


def official_name(name: str) -> str:
    layer, rest = split_name(name)
    return ("" if layer is None else f"blocks.{layer}.") + _NAMES.get(rest, rest)


def official_tensors(model: Model) -> dict[str, np.ndarray]:
    """The weights under their official names, in which every vector but a norm's is [1, 1, D]."""
    return {
        official_name(name): np.asarray(weight)[None, None]
        if weight.ndim == 1 and "norm." not in name
        else np.asarray(weight)
        for name, weight in named_weights(model).items()
    }


def read_config(container: Container) -> Config:
    """The sizes, from the tensors' shapes. Every tensor must be present, fit and be used."""
    try:
        _refuse_other_kinds(container.tensors)
        config = _sizes(container.tensors)
        _check_tensors(container.tensors, config)
    except (CheckpointError, UsageError) as error:
        raise CheckpointError(f"Cannot load {container.path}: {error}") from None
    return config


def _refuse_other_kinds(names: Collection[str]) -> None:
    for pattern, kind in _OTHER_KINDS.items():
        if found := [name for name in names if re.search(pattern, name)]:
            raise CheckpointError(
                f"it is {kind} (it has {_some(found)}). "
                "This version runs plain RWKV-7 in the official layout."
            )


def _sizes(tensors: Mapping[str, Tensor]) -> Config:
    def matrix(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise CheckpointError(
                f"it lacks the RWKV-7 tensor {name}. It has {_some(tensors) or 'no tensors'}."
            )
        if len(shape := tensors[name].shape) != 2 or 0 in shape:
            raise CheckpointError(f"{name} has shape {shape}; expected a matrix.")
        return shape

    vocab_size, width = matrix("emb.weight")
    down = matrix("blocks.0.att.w1")
    if down[0] != width == down[1]:
        raise CheckpointError(
            f"blocks.0.att.w1 has shape {down}, which is transposed as in web-rwkv's .st files. "
            "Load the .pth that it was made from."
        )
    # Counting the blocks, not taking the largest number, keeps one stray name from sizing the model.
    layers = len({match[1] for name in tensors if (match := re.match(r"blocks\.(\d+)\.", name))})
    config = Config(
        layers=layers,
        width=width,
        vocab_size=vocab_size,
        head_size=matrix("blocks.0.att.r_k")[1],
        ffn_width=matrix("blocks.0.ffn.key.weight")[0],
        decay_rank=down[1],
        rate_rank=matrix("blocks.0.att.a1")[1],
        gate_rank=matrix("blocks.0.att.g1")[1],
    )
    return config if layers == 1 else dataclasses.replace(config, value_rank=matrix("blocks.1.att.v1")[1])


def _check_tensors(tensors: Mapping[str, Tensor], config: Config) -> None:
    weights = named_weights(outline(config, np.dtype("float32")))
    shapes = {official_name(name): weight.shape for name, weight in weights.items()}
    if missing := shapes.keys() - tensors.keys():
        raise CheckpointError(f"it lacks {_some(missing)}. Is the file complete?")
    if unused := tensors.keys() - shapes.keys() - _NEVER_READ:
        raise CheckpointError(
            f"it has {_some(unused)}, which RWKV-7 does not use. Ignoring that would give wrong results."
        )
    for name, shape in shapes.items():
        tensor = tensors[name]
        if tensor.shape != shape and not (len(shape) == 1 and tensor.shape == (1, 1, *shape)):
            raise CheckpointError(f"{name} has shape {tensor.shape}, but the other tensors imply {shape}.")
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize not in (2, 4):
            raise CheckpointError(f"{name} holds {tensor.dtype}; expected bfloat16, float16 or float32.")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
