"""transformers' RWKV-4, the RWKV-5 and RWKV-6 repos that follow it, and RWKV-7 under the prefix `rwkv7.`."""

import re

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts import fla
from rwkv_jax.checkpoints.layouts.settings import NORM_EPSILON, configured, require
from rwkv_jax.checkpoints.layouts.shapes import Tensors, collected

_PREFIX = re.compile(r"^rwkv7?\.")
_WORDS = {
    "embeddings": "emb",
    "pre_ln": "ln0",
    "attention": "att",
    "feed_forward": "ffn",
    **{f"time_mix_{word}": f"time_mix_{word[0]}" for word in ("key", "value", "receptance", "gate")},
}


def matches(container: Container) -> bool:
    return any(_PREFIX.match(name) for name in container.tensors)


def to_official(container: Container) -> Tensors:
    # `rescale_every` is applied after loading, so the stored values are the official ones.
    require(container.settings, "config.json", {"layer_norm_epsilon": NORM_EPSILON})
    tensors = collected((_official_name(name), tensor) for name, tensor in container.tensors.items())
    if "blocks.0.att.r_k" in tensors:
        fla.check_settings(container.settings)
    elif "blocks.0.att.ln_x.weight" in tensors:
        require(container.settings, "config.json", {"head_size_divisor": 8})
    return configured(tensors, container.settings)


def _official_name(name: str) -> str:
    return ".".join(_WORDS.get(word, word) for word in _PREFIX.sub("", name).split("."))
