"""The compiled scoring step, and moving rows between batches of state."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from rwkv_jax.model.forward import embed, run_layers
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span

# Trying Triton's matrix products doubles the compile time, and at these sizes cuBLAS wins.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
_LAYERS_IN_ONE_PROGRAM = 4


def score_step(
    model: Model, state: State, tokens: ArrayLike, targets: ArrayLike, starts: ArrayLike, mode: str
) -> tuple[Float[Array, "B T"], Bool[Array, "B T"], State]:
    """Each target's log-probability, whether it was the most likely token, and the state. Ids are trusted.

    A deep model runs a layer at a time, so it compiles as three programs whatever its depth.
    """
    count = len(model.layers)
    cuts = [0, count] if count <= _LAYERS_IN_ONE_PROGRAM else [*range(count + 1), count]
    ends = model.replace(layers=())
    x, targets, starts = jax.device_put((tokens, targets, starts))
    shared, after = None, ()
    for stage, (low, high) in enumerate(itertools.pairwise(cuts)):
        first, last = stage == 0, stage == len(cuts) - 2
        x, made, states = _stage(
            ends if first else None,
            model.layers[low:high],
            (ends, targets) if last else None,
            x,
            shared,
            state.layers[low:high],
            starts,
            mode,
        )
        shared, after = shared if made is None else made, after + states
    logprobs, greedy = x
    return logprobs, greedy, State(after)


@functools.partial(jax.jit, static_argnames="mode", compiler_options=_COMPILER_OPTIONS)
def _stage(
    entry: Model | None,
    layers: tuple[Any, ...],
    finish: tuple[Model, Array] | None,
    x: Array,
    shared: Any,
    states: tuple[Any, ...],
    starts: Bool[Array, "B T"],
    mode: str,
) -> tuple[Any, Any, tuple[Any, ...]]:
    def cleared(leaf: Array) -> Array:
        return jnp.where(starts[:, 0].reshape(-1, *[1] * (leaf.ndim - 1)), 0, leaf)

    if entry is not None:
        x = embed(entry, x)
    # The chunked modes empty a state by multiplying, which would let a NaN live on in its lane.
    x, made, states = run_layers(layers, x, shared, jax.tree.map(cleared, states), Span(None, starts), mode)
    if finish is not None:
        model, targets = finish
        return judge_targets(model, model.last_norm(x), targets), None, states
    return x, made if shared is None else None, states


@jax.jit
def take_row(state: State, row: int) -> State:
    return jax.tree.map(lambda leaf: leaf[row][None], state)


@jax.jit
def put_row(state: State, row: int, single: State) -> State:
    return jax.tree.map(lambda leaf, new: leaf.at[row].set(new[0]), state, single)
