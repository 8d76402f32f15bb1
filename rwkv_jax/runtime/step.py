"""The compiled scoring step, and moving rows between batches of state."""

import functools
import itertools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rwkv_jax.model.forward import embed, run_layers
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span

# Trying Triton's matrix products doubles the compile time, and at these sizes cuBLAS wins.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
_LAYERS_IN_ONE_PROGRAM = 4


_compiled: set[Hashable] = set()


def score_step(
    model: Model, state: State, tokens: np.ndarray, targets: np.ndarray, starts: np.ndarray, mode: str
) -> tuple[Float[Array, "B T"], Bool[Array, "B T"], State]:
    """Each target's log-probability, whether it was the likeliest token, and the state. Ids are trusted."""
    arguments: tuple[Any, ...] = model, state, *jax.device_put((tokens, targets, starts)), mode
    if (kind := (model.config, model.dtype, tokens.shape, mode)) not in _compiled:
        _compile_stages(arguments)
        _compiled.add(kind)
    return _chain(_stage, *arguments)


def _chain(
    stage: Callable[..., Any], model: Model, state: State, x: Any, targets: Array, starts: Array, mode: str
) -> tuple[Array, Array, State]:
    """A deep model runs a layer at a time, so it compiles as three programs whatever its depth."""
    count = len(model.layers)
    cuts = [0, count] if count <= _LAYERS_IN_ONE_PROGRAM else [*range(count + 1), count]
    ends = model.replace(layers=())
    shared, after = None, ()
    for index, (low, high) in enumerate(itertools.pairwise(cuts)):
        entry = ends if index == 0 else None
        finish = (ends, targets) if index == len(cuts) - 2 else None
        x, made, states = stage(
            entry, model.layers[low:high], finish, x, shared, state.layers[low:high], starts, mode
        )
        shared, after = shared if made is None else made, after + states
    logprobs, greedy = x
    return logprobs, greedy, State(after)


def _compile_stages(arguments: tuple[Any, ...]) -> None:
    """Compile the programs side by side. Calling them would do it one after another."""
    compiling = {}
    with ThreadPoolExecutor() as pool:

        def plan(*stage_arguments: Any) -> Any:
            traced = _stage.trace(*stage_arguments)
            if traced.jaxpr not in compiling:
                compiling[traced.jaxpr] = pool.submit(traced.lower().compile)
            return traced.out_info

        _chain(plan, *arguments)
    for future in compiling.values():
        future.result()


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


def copy_row(source: State, row: int, target: State, target_row: int) -> State:
    """`target`, with one row replaced by a row of `source`."""
    pairs = zip(source.layers, target.layers, strict=True)
    return State(tuple(_copy_row(old, row, new, target_row) for old, new in pairs))


@jax.jit
def _copy_row(source: Any, row: int, target: Any, target_row: int) -> Any:
    return jax.tree.map(lambda old, new: new.at[target_row].set(old[row]), source, target)
