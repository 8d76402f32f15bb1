"""A model's identity: a digest of its weights and adapter rounded to bfloat16, whatever the file and dtype.

A quantised matrix counts as the one that it was made from.
Users' files hold it, so neither this recipe nor the weights' names may change.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from rwkv_jax.model.lora import lora_projections
from rwkv_jax.model.model import Model, path_name
from rwkv_jax.model.placing import BY_VOCABULARY
from rwkv_jax.model.quantized import is_quantized
from rwkv_jax.model.quantizing import source_digest


def fingerprint(model: Model, known: Mapping[str, str]) -> str:
    """`known` has the digests of any weights that were taken on the host, which spares fetching them."""
    weights = {}
    for path, weight in jax.tree.leaves_with_path(model, is_leaf=is_quantized):
        if is_quantized(weight):
            name, digest = f"{path_name(path)}.weight", source_digest(weight)
            shape = weight.shape
        else:
            name, shape = path_name(path), weight.shape
            if name.removesuffix(".weight") in BY_VOCABULARY:  # A mesh may have padded it.
                shape = (model.config.vocab_size, *shape[1:])
            # JAX keeps the host copy of an array that it has fetched, so fetch a copy that is then dropped.
            digest = known.get(name.replace(".base.", ".")) or weight_digest(
                np.asarray(jnp.copy(weight))[: shape[0]]
            )
        weights[name] = f"{name} {shape} {digest}"
    lines = [model.config.architecture, *(weights[name] for name in sorted(weights))]
    lines += sorted(f"{name} {lora.alpha!r}" for name, lora in lora_projections(model).items())
    if h := model.config.hybrid:  # The settings that the weights' shapes do not show.
        lines.append(f"{h.head_size} {h.rope_theta:g} {h.epsilon:g} {h.group_epsilon:g}")
    return xxhash.xxh3_128_hexdigest("\n".join(lines).encode())


def weight_digest(values: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values, jnp.bfloat16).view(np.uint8).data)
