"""llama.cpp's RWKV-6 and RWKV-7, in GGUF files."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.layouts.settings import NORM_EPSILON, require, require_layers
from rwkv_jax.checkpoints.layouts.shapes import Tensors, collected, official_shape, unstacked
from rwkv_jax.errors import CheckpointError

_OUTER = {"token_embd": "emb", "token_embd_norm": "blocks.0.ln0", "output_norm": "ln_out", "output": "head"}
# These have `.weight` or `.bias` after them in both layouts.
_MODULES = {
    "attn_norm": "ln1",
    "attn_norm_2": "ln2",
    "time_mix_ln": "att.ln_x",
    **{f"time_mix_{word}": f"att.{word}" for word in ("receptance", "key", "value", "output", "gate")},
    **{f"channel_mix_{word}": f"ffn.{word}" for word in ("receptance", "key", "value")},
}
# These have `.weight` after them in GGUF alone.
_PARAMETERS = {
    "rwkv7": {
        **{f"time_mix_{q}{digit}": f"att.{q}{digit}" for q in "wavg" for digit in "012"},
        **{f"time_mix_{name}": f"att.{name}" for name in ("k_k", "k_a", "r_k")},
        "channel_mix_lerp_k": "ffn.x_k",
    },
    "rwkv6": {
        **{f"time_mix_lerp_{q}": f"att.time_maa_{q}" for q in "xwkvrg"},
        **{f"time_mix_{name}": f"att.time_maa_{name}" for name in ("w1", "w2")},
        **{f"time_mix_{name}": f"att.time_{name}" for name in ("decay", "decay_w1", "decay_w2")},
        **{f"channel_mix_lerp_{q}": f"ffn.time_maa_{q}" for q in "kr"},
        "time_mix_first": "att.time_faaaa",
    },
}
_FUSED = {"rwkv7": ("att.x_", "rwkvag"), "rwkv6": ("att.time_maa_", "wkvrg")}
# The converter fills these with copies of other tensors.
_DUMMIES = {f"blk.0.time_mix_v{digit}.weight" for digit in "012"}


def matches(container: Container) -> bool:
    return container.kind == "gguf"


def to_official(container: Container) -> Tensors:
    if (architecture := container.header.get("general.architecture")) not in _PARAMETERS:
        raise CheckpointError(
            f"its architecture is {architecture!r:.80}, and only rwkv6 and rwkv7 are read from GGUF. "
            "If it is an RWKV hybrid, use its safetensors."
        )
    header = {key.removeprefix(f"{architecture}."): value for key, value in container.header.items()}
    require(header, "header", {"attention.layer_norm_epsilon": NORM_EPSILON})
    tensors = collected(_official(container.tensors, architecture, header))
    require_layers(header.get("block_count"), "header", tensors)
    return tensors


def _official(tensors: Tensors, architecture: str, header: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    head_size = _count(header, "wkv.head_size", least=1)
    every = _count(header, "rescale_every_n_layers", least=0) if architecture == "rwkv6" else 0
    for name, tensor in tensors.items():
        if name in _DUMMIES:
            continue
        match = re.fullmatch(r"(?:blk\.(\d{1,4})\.)?(\w+)\.(weight|bias)", name)
        layer, word, part = match.groups() if match else (None, None, None)
        if layer is None:
            yield f"{_OUTER[word]}.{part}" if word in _OUTER else name, tensor
        elif word in _MODULES:
            if every and word in ("time_mix_output", "channel_mix_value"):
                tensor = _doubled(tensor, int(layer) // every)
            yield f"blocks.{layer}.{_MODULES[word]}.{part}", tensor
        elif word in _PARAMETERS[architecture] and part == "weight":
            official = f"blocks.{layer}.{_PARAMETERS[architecture][word]}"
            yield official, _shaped(official, tensor, head_size)
        elif word == "time_mix_lerp_fused" and part == "weight":
            prefix, letters = _FUSED[architecture]
            yield from unstacked(name, tensor, f"blocks.{layer}.{prefix}", letters)
        else:
            yield name, tensor


def _count(header: dict[str, Any], key: str, least: int) -> int:
    if type(value := header.get(key, 0)) is not int or value < least:
        raise CheckpointError(f"its header has {key} = {header.get(key)!r:.40}. Convert the model again.")
    return value


def _doubled(tensor: Tensor, times: int) -> Tensor:
    """llama.cpp halves RWKV-6's activations every few layers, and these matrices are stored to match."""
    return tensor.map(lambda x: np.ldexp(x.astype(np.float32), times), dtype=np.float32) if times else tensor


def _shaped(name: str, tensor: Tensor, head_size: int) -> Tensor:
    if name.endswith((".r_k", ".time_faaaa")) and tensor.size % head_size == 0:
        return tensor.reshape(tensor.size // head_size, head_size)
    if name.endswith(".time_decay"):
        return tensor.reshape(1, 1, tensor.size)
    return official_shape(name, tensor)
