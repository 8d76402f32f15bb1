"""transformers-rwkv's RWKV-7 with `linear_attn` layers: Llama's names around the official shapes."""

import re

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts.settings import configured
from rwkv_jax.checkpoints.layouts.shapes import Tensors, broadcast, collected
from rwkv_jax.checkpoints.layouts.transformers import check_settings

_RENAMES = {
    r"^model\.embed_tokens\.": "emb.",
    r"^model\.embedding_norm\.": "blocks.0.ln0.",
    r"^model\.norm\.": "ln_out.",
    r"^lm_head\.": "head.",
    r"^model\.layers\.": "blocks.",
    r"\.input_layernorm\.": ".ln1.",
    r"\.post_attention_layernorm\.": ".ln2.",
    r"\.linear_attn\.g_norm\.": ".att.ln_x.",
    **{rf"\.linear_attn\.{p[0]}_proj\.": f".att.{p}." for p in ("receptance", "key", "value", "output")},
    r"\.linear_attn\.": ".att.",
    r"\.mlp\.": ".ffn.",
}


def matches(container: Container) -> bool:
    return "model.layers.0.linear_attn.r_k" in container.tensors


def to_official(container: Container) -> Tensors:
    tensors = collected((renamed(n), broadcast(renamed(n), t)) for n, t in container.tensors.items())
    check_settings(container.settings, tensors)
    return configured(tensors, container.settings)


def renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
