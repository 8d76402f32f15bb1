"""transformers' RWKV-4, the RWKV-5 and RWKV-6 repos that follow it, and RWKV-7 under `rwkv7.` or `model.`."""

import re
from collections.abc import Mapping
from typing import Any

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts import fla
from rwkv_jax.checkpoints.layouts.settings import NORM_EPSILON, configured, require
from rwkv_jax.checkpoints.layouts.shapes import Tensors, collected
from rwkv_jax.model.layers import GROUP_EPSILON

_PREFIX = re.compile(r"^(rwkv7?\.|model\.(?=(emb|blocks|ln_out|head)\.))")
_WORDS = {
    "embeddings": "emb",
    "lm_head": "head",
    "pre_ln": "ln0",
    "attention": "att",
    "feed_forward": "ffn",
    **{f"time_mix_{word}": f"time_mix_{word[0]}" for word in ("key", "value", "receptance", "gate")},
}
_FIXED = {
    "layer_norm_epsilon": NORM_EPSILON,
    "group_norm_epsilon": GROUP_EPSILON,
    "embedding_layer_norm_fused": False,
}


def matches(container: Container) -> bool:
    return any(_PREFIX.match(name) for name in container.tensors)


def to_official(container: Container) -> Tensors:
    tensors = collected((renamed(name), tensor) for name, tensor in container.tensors.items())
    check_settings(container.settings, tensors)
    return configured(tensors, container.settings)


def check_settings(settings: Mapping[str, Any], official: Tensors) -> None:
    # `rescale_every` is applied after loading, so the stored values are the official ones.
    require(settings, "config.json", _FIXED)
    if "blocks.0.att.r_k" in official:
        fla.check_settings(settings)
    elif "blocks.0.att.ln_x.weight" in official:
        require(settings, "config.json", {"head_size_divisor": 8})


def renamed(name: str) -> str:
    return ".".join(_WORDS.get(word, word) for word in _PREFIX.sub("", name).split("."))
