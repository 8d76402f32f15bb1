"""A model's identity: a digest of its weights and adapter rounded to bfloat16, whatever the file and dtype.

A quantised matrix counts as the one that it was made from. Changed parts and patches add to the digest.
Users' files hold it, so for a stock model neither this recipe nor the weights' names may change.
"""

import json
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from rwkv_jax.model.lora import lora_projections
from rwkv_jax.model.model import Model, named_weights, path_name, stock_config
from rwkv_jax.model.patching import all_hooks, patched_points
from rwkv_jax.model.placing import BY_VOCABULARY, copy_to_host
from rwkv_jax.model.programs import check_code_is_unchanged, exact_digest, program_digest
from rwkv_jax.model.quantized import is_quantized
from rwkv_jax.model.quantizing import source_digest
from rwkv_jax.model.variants import changes_of, has_own_code, is_floating, outline_of, unpatched

# By `id`, for as long as each array lives. Only JAX's are kept, since NumPy's can change.
_digests: dict[int, str] = {}


def fingerprint(model: Model) -> str:
    """It leaves out patches, since a patched model and its original share snapshots."""
    check_code_is_unchanged(model)
    model, weights = unpatched(model), {}
    for path, weight in jax.tree.leaves_with_path(model, is_leaf=is_quantized):
        if is_quantized(weight):
            name, digest = f"{path_name(path)}.weight", source_digest(weight)
            shape = weight.shape
        else:
            name, shape = path_name(path), np.shape(weight)
            if model.mesh and name.removesuffix(".weight") in BY_VOCABULARY:  # The mesh may have padded it.
                shape = (model.config.vocab_size, *shape[1:])
            digest = _digest_of(weight, shape)
        weights[name] = f"{name} {shape} {digest}"
    lines = [stock_config(model.config).architecture, *(weights[name] for name in sorted(weights))]
    lines += sorted(f"{name} {lora.alpha!r}" for name, lora in lora_projections(model).items())
    if h := model.config.hybrid:  # The settings that the weights' shapes do not show.
        lines.append(f"{h.head_size} {h.rope_theta:g} {h.epsilon:g} {h.group_epsilon:g}")
    return xxhash.xxh3_128_hexdigest("\n".join(lines + describe_changes(model)).encode())


def describe_changes(model: Model) -> list[str]:
    """What sets a model apart from the stock one, whatever its weights. A stock model has nothing."""
    if not (changes := changes_of(model)):
        return []
    code = [program_digest(outline_of(model, jnp.float32))] if has_own_code(changes) else []
    return [json.dumps(changes, sort_keys=True), *code]


def with_patches_counted(plain: str, model: Model) -> str:
    """The identity of the model's results, given its `fingerprint`. Without patches they are the same."""
    if not patched_points(model):
        return plain
    # In the model's own dtype, a patch reuses the trace in which its variables got their values.
    program = program_digest(outline_of(model, model.dtype))
    arrays = map(exact_digest, jax.tree.leaves(all_hooks(model)))
    return xxhash.xxh3_128_hexdigest(" ".join([plain, program, *arrays]).encode())


def remember_digests(model: Model, digests: Mapping[str, str]) -> None:
    """Keep the digests that were taken on the host, by each weight's name, to spare fetching the weights."""
    for name, weight in named_weights(model).items():
        if digest := digests.get(name.replace(".base.", ".")):
            _remember(weight, digest)


def weight_digest(values: np.ndarray) -> str:
    if not (values.ndim and is_floating(values)):  # Rounding would join two indices, or two near settings.
        return exact_digest(values.astype(np.float32) if is_floating(values) else values)
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values, jnp.bfloat16).view(np.uint8).data)


def _digest_of(weight: Any, shape: tuple[int, ...]) -> str:
    if (digest := _digests.get(id(weight))) is None:
        values = copy_to_host(weight)
        _remember(weight, digest := weight_digest(values[: shape[0]] if shape else values))
    return digest


def _remember(weight: Any, digest: str) -> None:
    if isinstance(weight, jax.Array):
        _digests[id(weight)] = digest
        weakref.finalize(weight, _digests.pop, id(weight), None).atexit = False
