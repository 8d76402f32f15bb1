"""Models with random weights in the released shapes, whose neurons are as sparse as trained ones."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.config import Config
from rwkv_jax.model.init import random_model
from rwkv_jax.model.model import Model, map_weights, path_name, split_name
from rwkv_jax.model.projections import is_projection
from rwkv_jax.model.quantizing import choose_kinds, quantize_matrix

# Two of the shapes in configs/, which an installed package does not have.
SMALL = Config(
    layers=12, width=768, vocab_size=65536, decay_rank=64, rate_rank=64, value_rank=32, gate_rank=128
)
LARGE = Config(
    layers=24, width=2048, vocab_size=65536, decay_rank=96, rate_rank=96, value_rank=64, gate_rank=256
)
# Squared ReLU zeroes 86% of the trained 1.5B model's neurons, and half of a random one's. So one channel of
# the feed-forward network's input is held at 1, and pushes every neuron down.
_FIRST_CHANNEL = {"ffn_norm.weight": 0.0, "ffn_norm.bias": 1.0, "ffn.key.weight": -1.05}


def random_lm(
    path: Path | None,
    *,
    tokenizer: str | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    mode: str = "auto",
    mesh: str | None = None,
) -> LanguageModel:
    config = Config.from_toml(path) if path else SMALL if devices.on_cpu() else LARGE
    model = map_weights(_sparse, random_model(config, jax.random.key(0), dtype=dtype))
    return LanguageModel(_quantized(model, quantize) if quantize else model, tokenizer, mode=mode, mesh=mesh)


def _sparse(name: str, weight: Array) -> Array:
    value = _FIRST_CHANNEL.get(split_name(name)[1])
    return weight if value is None else weight.at[..., 0].set(value)


def _quantized(model: Model, quantize: str) -> Model:
    """As `load_model` would have quantised it, but with no digests."""
    kinds = choose_kinds(quantize, model)
    nodes, structure = jax.tree.flatten_with_path(model, is_leaf=is_projection)

    def convert(path: Any, node: Any) -> Any:
        kind = kinds.get(f"{path_name(path)}.weight")
        return node if kind is None else quantize_matrix(kind, np.asarray(node.weight), "0" * 32)

    with ThreadPoolExecutor() as pool:
        return jax.device_put(jax.tree.unflatten(structure, pool.map(convert, *zip(*nodes, strict=True))))
