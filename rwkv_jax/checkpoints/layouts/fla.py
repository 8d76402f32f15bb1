"""flash-linear-attention's RWKV-7, as in the `fla-hub` repos."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.layouts.settings import NORM_EPSILON, configured, require
from rwkv_jax.checkpoints.layouts.shapes import (
    Tensors,
    collected,
    count_layers,
    is_factor,
    official_shape,
    transposed,
    unstacked,
)
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.model.layers import GROUP_EPSILON

_PARTS = ("weight", "bias")
_NORMS = {"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "att.ln_x": "attn.g_norm"}
# Both tables go from the official name to fla's.
_OUTER = {
    "emb.weight": "model.embeddings.weight",
    "head.weight": "lm_head.weight",
    **{f"ln_out.{part}": f"model.norm.{part}" for part in _PARTS},
}
_INNER = {
    **{f"{ours}.{part}": f"{theirs}.{part}" for ours, theirs in _NORMS.items() for part in _PARTS},
    **{f"att.{p}.weight": f"attn.{p[0]}_proj.weight" for p in ("receptance", "key", "value", "output")},
    **{f"att.{q}0": f"attn.{q}_lora.lora.2.bias" for q in "wav"},
    **{f"att.{q}1": f"attn.{q}_lora.lora.0.weight" for q in "wavg"},
    **{f"att.{q}2": f"attn.{q}_lora.lora.2.weight" for q in "wavg"},
    **{f"att.{name}": f"attn.{name}" for name in ("k_k", "k_a", "r_k", *(f"x_{q}" for q in "rwkvag"))},
    **{f"ffn.{name}": f"ffn.{name}" for name in ("x_k", "key.weight", "value.weight")},
}
_OUTER_OFFICIAL, _INNER_OFFICIAL = ({v: k for k, v in table.items()} for table in (_OUTER, _INNER))
_FIXED = {
    "attn": None,
    "hidden_act": "sqrelu",
    "norm_first": True,
    "norm_bias": True,
    "norm_eps": NORM_EPSILON,
}


def matches(container: Container) -> bool:
    return _OUTER["emb.weight"] in container.tensors


def to_official(container: Container) -> Tensors:
    check_settings(container.settings)
    tensors = collected(_official(container.tensors))
    if not any(name.endswith(".att.r_k") for name in tensors):
        raise CheckpointError(
            "it has fla's embedding but no model.layers.0.attn.r_k, and of fla's models only RWKV-7 is read. "
            "Use the model's .pth file."
        )
    return configured(tensors, container.settings)


def check_settings(settings: Mapping[str, Any]) -> None:
    require(settings, "config.json", _FIXED)
    widths = settings.get("value_dim") or []
    for width in widths if isinstance(widths, list) else [widths]:
        require({"value_dim": width}, "config.json", {"value_dim": settings.get("hidden_size", width)})


def renamed(name: str) -> str:
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    if match and match[2] in _INNER_OFFICIAL:
        return f"blocks.{match[1]}.{_INNER_OFFICIAL[match[2]]}"
    return _OUTER_OFFICIAL.get(name, name)


def _official(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.attn\.x_x", name):
            yield from unstacked(name, tensor, f"blocks.{match[1]}.att.x_", "rwkvag")
        else:
            yield renamed(name), official_shape(renamed(name), tensor)


def from_official(tensors: Tensors) -> Tensors:
    if "blocks.0.att.r_k" not in tensors:
        raise UsageError("The fla layout holds only RWKV-7, and this is not one. Choose another layout.")
    written = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        if name in _OUTER:
            written[_OUTER[name]] = tensor
        elif not match or match[2] not in _INNER:
            raise UsageError(f"The fla layout has no place for {name}. Choose the official layout.")
        elif not re.fullmatch(r"blocks\.0\.att\.v[012]", name):  # Nothing reads these, and fla has none.
            written[f"model.layers.{match[1]}.{_INNER[match[2]]}"] = _stored(name, tensor)
    return written


def _stored(name: str, tensor: Tensor) -> Tensor:
    if ".att.x_" in name:
        return tensor.reshape(1, 1, tensor.size)
    if len(tensor.shape) == 3:
        return tensor.reshape(tensor.size)
    return transposed(tensor) if is_factor(name) else tensor


def settings_for(tensors: Tensors) -> dict[str, Any]:
    """The config.json of a model in the official layout."""
    vocab_size, width = tensors["emb.weight"].shape
    heads, head_size = tensors["blocks.0.att.r_k"].shape
    hidden, layers = tensors["blocks.0.ffn.key.weight"].shape[0], count_layers(tensors)
    ranks = {"decay": "0.att.w1", "a": "0.att.a1", "gate": "0.att.g1", "v": "1.att.v1"}
    return _FIXED | {
        "architectures": ["RWKV7ForCausalLM"],
        "model_type": "rwkv7",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_heads": heads,
        "head_dim": head_size,
        "intermediate_size": hidden,
        "hidden_ratio": hidden / width,
        **{
            f"{word}_low_rank_dim": tensors[f"blocks.{name}"].shape[1]
            for word, name in ranks.items()
            if f"blocks.{name}" in tensors
        },
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "dtype": tensors["emb.weight"].dtype.name,
    }


def group_epsilon(tensors: Tensors) -> float:
    """fla's is `norm_eps` times the size of a head, which is the official one only with heads of 64."""
    shape = tensors["blocks.0.att.r_k"].shape if "blocks.0.att.r_k" in tensors else ()
    return float(f"{shape[1]}e-5") if len(shape) == 2 else GROUP_EPSILON
