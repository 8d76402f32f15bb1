"""Texts as vectors: the hidden states of one layer, pooled."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.reading import Prompt, Reader
from rwkv_jax.engine.rows import stack_rows
from rwkv_jax.engine.shapes import RowShapes, Shape
from rwkv_jax.errors import UsageError
from rwkv_jax.model.forward import embed, resolve_mode, run_layers
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span

POOLS = ("last", "mean")


class Piece(NamedTuple):
    """The hidden states from position `at` of each prompt on, and the state after them."""

    at: int
    hidden: Float[Array, "B T D"]
    state: State


def embed_texts(reader: Reader, texts: list[Any], layer: Any, pool: Any) -> Float[np.ndarray, "N D"]:
    depth, prompts = check_embedding(reader.model, layer, pool), reader.prompts(texts, None, True)
    vectors = np.zeros((len(prompts), reader.model.config.width), np.float32)
    # Texts of like length share a batch, so that little of it is padding.
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row].ids))
    shapes, total, read = RowShapes(reader.model), sum(len(prompt.ids) for prompt in prompts), 0
    with TokenBar("Embedding") as bar:
        done = 0
        while ahead := order[done : done + 64]:
            shape, chosen = shapes.plan(len(prompts[row].ids) for row in ahead)
            rows = ahead[: len(chosen)]
            group = [prompts[row] for row in rows]
            for piece in walk(reader, group, shape, depth):
                vectors[rows] += pooled(group, piece, pool)
            done, read = done + len(rows), read + sum(len(prompt.ids) for prompt in group)
            bar.show(read / total, read)
    return vectors


def check_embedding(model: Model, layer: Any, pool: Any) -> int:
    """The number of layers to run."""
    count = len(model.layers)
    if not isinstance(layer, numbers.Integral) or isinstance(layer, bool) or not -count <= int(layer) < count:
        raise UsageError(f"`layer` is {layer!r:.40}; this model's are 0 to {count - 1}, and -1 is the last.")
    if not isinstance(pool, str) or pool not in POOLS:
        raise UsageError(f"`pool` is {pool!r:.40}; choose from {', '.join(POOLS)}.")
    return int(layer) % count + 1


def walk(reader: Reader, prompts: Sequence[Prompt], shape: Shape, depth: int) -> Iterator[Piece]:
    """Read prompts side by side through the first `depth` layers, a step of `shape` at a time."""
    model, mode = reader.model, resolve_mode(reader.model, reader.mode)
    origins = [prompt.after.state if prompt.after else reader._empty for prompt in prompts]
    states = stack_rows(origins, shape.lanes).layers[:depth]
    ends = model.replace(layers=())
    for at in range(0, max(len(prompt.ids) for prompt in prompts), shape.length):
        tokens, valid = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for lane, prompt in enumerate(prompts):
            ids = prompt.ids[at : at + shape.length]
            tokens[lane, : len(ids)], valid[lane, : len(ids)] = ids, True
        # Outside a jit each layer is a program of its own, which all like layers and all depths share.
        span = Span(jax.device_put(valid), None)
        x, _, states = run_layers(model.layers[:depth], _enter(ends, tokens), None, states, span, mode)
        yield Piece(at, _leave(ends, x) if depth == len(model.layers) else x, State(states))


def pooled(prompts: Sequence[Prompt], piece: Piece, pool: str) -> Float[np.ndarray, "N D"]:
    """What this piece adds to each prompt's vector."""
    weights = np.zeros(piece.hidden.shape[:2], np.float32)
    for lane, prompt in enumerate(prompts):
        end = len(prompt.ids)
        first = end - 1 if pool == "last" else min(prompt.opening, end - 1)
        weights[lane, max(first - piece.at, 0) : max(end - piece.at, 0)] = 1 / (end - first)
    return np.asarray(_weigh(piece.hidden, weights))[: len(prompts)]


@jax.jit
def _enter(ends: Model, tokens: Int[Array, "B T"]) -> Float[Array, "B T D"]:
    return embed(ends, tokens)


@jax.jit
def _leave(ends: Model, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
    return ends.last_norm(x)


@jax.jit
def _weigh(hidden: Float[Array, "B T D"], weights: Float[Array, "B T"]) -> Float[Array, "B D"]:
    return jnp.where(weights[..., None] > 0, hidden * weights[..., None], 0).sum(1)
