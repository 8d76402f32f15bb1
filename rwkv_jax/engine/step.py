"""The compiled steps that read many tokens at once."""

import itertools
import operator
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rwkv_jax.model.forward import embed, head, run_layers
from rwkv_jax.model.fusing import FUSED, fused_blocks, step_mode
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.model import Model
from rwkv_jax.model.placing import place_rows
from rwkv_jax.model.sharding import keep_rows_split
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span

# Trying Triton's matrix products doubles the compile time, and at these sizes cuBLAS wins.
# Joined hosts that score compile different programs, so they cannot share the tuning.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_shard_autotuning": False}
_LAYERS_IN_ONE_PROGRAM = 4


_compiled: set[Hashable] = set()


def score_step(
    model: Model, state: State, tokens: np.ndarray, targets: np.ndarray, starts: np.ndarray, mode: str
) -> tuple[Float[Array, "B T"], Bool[Array, "B T"], State]:
    """Each target's log-probability, whether it was the likeliest token, and the state. Ids are trusted."""
    (logprobs, greedy), state = _run(model, state, tokens, targets, (None, starts), mode)
    return logprobs, greedy, state


def read_step(
    model: Model, state: State, tokens: np.ndarray, lengths: np.ndarray, mode: str
) -> tuple[Float[Array, "B V"], State]:
    """The logits and the state after each row's first `lengths` tokens. Ids are trusted."""
    return _run(model, state, tokens, None, (np.arange(tokens.shape[1]) < lengths[:, None], None), mode)


def _run(
    model: Model, state: State, tokens: np.ndarray, targets: np.ndarray | None, masks: Any, mode: str
) -> tuple[Any, State]:
    inputs = place_rows((tokens, targets, Span(*masks)), model.mesh)
    if model.mesh is not None:
        # Where a stage's results lie is known only once it is compiled, so these compile in turn.
        return _chain(operator.call, model, place_rows(state, model.mesh), *inputs, mode)  # type: ignore[call-arg]
    arguments: tuple[Any, ...] = model, state, *inputs

    def compile_in(mode: str) -> str:
        if (kind := (jax.tree.structure(model), tokens.shape, targets is None, mode)) not in _compiled:
            _compile_stages((*arguments, mode))
            _compiled.add(kind)
        return mode

    chosen = step_mode(model, mode, tokens.shape[1], compile_in) or compile_in(mode)
    return _chain(operator.call, *arguments, chosen)  # type: ignore[call-arg]


def _chain(
    stage: Callable[..., Any],
    model: Model,
    state: State,
    x: Any,
    targets: Array | None,
    span: Span,
    mode: str,
) -> tuple[Any, State]:
    """A deep model runs a layer at a time, so it compiles as three programs whatever its depth."""
    count = len(model.layers)
    cuts = [0, count] if count <= _LAYERS_IN_ONE_PROGRAM else [*range(count + 1), count]
    ends = model.replace(layers=())
    shared, after = None, ()
    for index, (low, high) in enumerate(itertools.pairwise(cuts)):
        entry = ends if index == 0 else None
        finish = (ends, targets) if index == len(cuts) - 2 else None
        x, made, states = stage(
            _end_stage if entry or finish else _middle_stage,
            entry,
            model.layers[low:high],
            finish,
            x,
            shared,
            state.layers[low:high],
            span,
            mode,
        )
        shared, after = shared if made is None else made, after + states
    return x, State(after)


def _compile_stages(arguments: tuple[Any, ...]) -> None:
    """Compile the programs side by side. Calling them would do it one after another."""
    compiling = {}
    with ThreadPoolExecutor() as pool:

        def plan(program: Any, *stage_arguments: Any) -> Any:
            traced = program.trace(*stage_arguments)
            if traced.jaxpr not in compiling:
                compiling[traced.jaxpr] = pool.submit(traced.lower().compile)
            return traced.out_info

        _chain(plan, *arguments)
    for future in compiling.values():
        future.result()


def _stage(
    entry: Model | None,
    layers: tuple[Any, ...],
    finish: tuple[Model, Array | None] | None,
    x: Array,
    shared: Any,
    states: tuple[Any, ...],
    span: Span,
    mode: str,
) -> tuple[Any, Any, tuple[Any, ...]]:
    if entry is not None:
        x = embed(entry, x)
    if span.starts is not None:
        # The chunked modes empty a state by multiplying, which would let a NaN live on in its lane.
        fresh = span.starts[:, 0]
        states = jax.tree.map(
            lambda leaf: jnp.where(fresh.reshape(-1, *[1] * (leaf.ndim - 1)), 0, leaf), states
        )
    x, made, states = layers_in_mode(layers, x, shared, states, span, mode)
    if finish is None:
        return x, made if shared is None else None, states
    model, targets = finish
    if targets is not None:
        hidden = model.last_norm(x)
        verdict = fused_blocks().summarise(model.head, hidden, targets) if mode == FUSED else None
        return verdict or judge_targets(model, hidden, targets)[:2], None, states
    if model.mesh is not None and span.lengths is not None:
        # Indexed by row, it would be fetched from every device.
        last = jnp.take_along_axis(x, span.lengths[:, None, None] - 1, 1)[:, 0]
    else:
        last = x[jnp.arange(len(x)), -1 if (lengths := span.lengths) is None else lengths - 1]
    return last_logits(model, last, mode), None, states


_end_stage = jax.jit(_stage, static_argnames="mode", compiler_options=COMPILER_OPTIONS)
# A product adds to the stream in place, so one that is not donated would be copied first.
_middle_stage = jax.jit(
    _stage, static_argnames="mode", donate_argnames="x", compiler_options=COMPILER_OPTIONS
)


def layers_in_mode(
    layers: tuple[Any, ...], x: Array, shared: Any, states: tuple[Any, ...], span: Span, mode: str
) -> tuple[Array, Any, tuple[Any, ...]]:
    if mode == FUSED:
        return fused_blocks().run_layers(layers, x, shared, states, span)
    return run_layers(layers, x, shared, states, span, mode)


def last_logits(model: Model, x: Float[Array, "B D"], mode: str) -> Float[Array, "B V"]:
    """On a mesh, the devices that have a row get all its logits, so that sampling needs no communication."""
    if mode == FUSED:
        return fused_blocks().logits(model.head, model.last_norm(x))
    if model.mesh is None:
        return model.head(model.last_norm(x), jnp.float32)
    return keep_rows_split(head(model, model.last_norm(x)), model.mesh)
