"""What a file says of its model, checked against what its tensors will be run as."""

import math
from collections.abc import Mapping
from typing import Any

from rwkv_jax.checkpoints.layouts.shapes import Tensors, count_layers
from rwkv_jax.errors import CheckpointError

NORM_EPSILON = 1e-5


def require(settings: Mapping[str, Any], place: str, expected: Mapping[str, Any]) -> None:
    """Refuse a setting that changes the arithmetic. One that is left out has its usual value."""
    for key, value in expected.items():
        found = settings.get(key, value)
        numbers = isinstance(found, float) and isinstance(value, float)
        if not (math.isclose(found, value, rel_tol=1e-6) if numbers else found == value):
            raise CheckpointError(
                f"its {place} has {key} = {found!r:.80}, and only {value!r} can be run. "
                "Ignoring that would give wrong results."
            )


def require_layers(stated: object, place: str, tensors: Tensors) -> None:
    if stated not in (None, layers := count_layers(tensors)):
        raise CheckpointError(
            f"its {place} states {stated!r:.40} layers, but it has the tensors of {layers}. Is it complete?"
        )


def configured(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    """The tensors of a Hugging Face folder, which stores a tied head only as the embedding."""
    require_layers(settings.get("num_hidden_layers"), "config.json", tensors)
    if settings.get("tie_word_embeddings") and "emb.weight" in tensors:
        return {"head.weight": tensors["emb.weight"]} | tensors
    return tensors
