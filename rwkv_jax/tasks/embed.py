"""Texts as vectors: the hidden states of chosen layers, pooled."""

import numbers
from typing import Any

import numpy as np
from jaxtyping import Float

from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.request import Pooling, Read
from rwkv_jax.errors import UsageError
from rwkv_jax.model.model import Model
from rwkv_jax.model.texts import is_iterable
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.running import finish, warn_of_failures

POOLS = ("last", "mean")


def embed_texts(reader: Reader, texts: list[Any], layer: Any, pool: Any) -> Float[np.ndarray, "N ... D"]:
    is_many = is_iterable(layer) and not isinstance(layer, str)
    depths = tuple(check_embedding(reader.model, each, pool) for each in (layer if is_many else [layer]))
    if not depths:
        raise UsageError("`layer` is an empty list. Give at least one layer.")
    requests = [embedding(reader, prompt, depths, pool) for prompt in reader.prompts(texts, None, True)]
    finish(Engine(reader.replicas, iter(requests)), "Embedding", sum(len(r.ids) for r in requests))
    warn_of_failures([request.is_finite for request in requests])
    vectors = np.full((len(requests), len(depths), reader.model.config.width), np.nan, np.float32)
    for row, request in enumerate(requests):
        if request.is_finite:
            vectors[row] = request.vector
    return vectors if is_many else vectors[:, 0]


def embedding(reader: Reader, prompt: Prompt, depth: int | tuple[int, ...], pool: str) -> Read:
    last = len(prompt.ids) - 1
    pooling = Pooling(depth, last if pool == "last" else min(prompt.opening, last))
    return Read(prompt.ids, reader.start(prompt.after), pooling=pooling)


def check_embedding(model: Model, layer: Any, pool: Any) -> int:
    """The number of layers to run."""
    count = len(model.layers)
    if not isinstance(layer, numbers.Integral) or isinstance(layer, bool) or not -count <= int(layer) < count:
        raise UsageError(f"`layer` is {layer!r:.40}; this model's are 0 to {count - 1}, and -1 is the last.")
    if not isinstance(pool, str) or pool not in POOLS:
        raise UsageError(f"`pool` is {pool!r:.40}; choose from {', '.join(POOLS)}.")
    return int(layer) % count + 1
