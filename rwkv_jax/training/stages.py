"""A model cut into stages, a layer each, and their passes. Like stages share their compiled programs."""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jaxtyping import Array

from rwkv_jax.devices import COMPILER_OPTIONS
from rwkv_jax.model.exchange import import_state
from rwkv_jax.model.forward import embed, layer_spans, run_block
from rwkv_jax.model.hooks import Hooks
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.model import Model, map_weights, path_name
from rwkv_jax.model.state import init_state
from rwkv_jax.ops.span import Span
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import Weights

Places = tuple[tuple[str, Any], ...] | None  # On a mesh, the sharding of each weight that learns.

program = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)

_IN_A_LAYER = re.compile(r"^(layers|blocks|start)\.(\d+)")
_COSTLY = {
    "dot_general",
    "optimization_barrier",
    "pallas_call",
    "custom_vjp_call",
    "remat_opt",
    "custom_jvp_call",
}


class Stage(struct.PyTreeNode):
    """One layer, or the head. The first layer's also has the embedding.

    `frozen` is a model of only those parts, with None for each weight that learns.
    """

    frozen: Model
    mode: str = struct.field(pytree_node=False)
    is_tuned: bool = struct.field(pytree_node=False)  # What learns is the state that it starts from.
    penalty: float = struct.field(pytree_node=False)

    def __call__(self, weights: Weights, flow: Any, batch: Batch, state: Any, keeps: bool) -> Any:
        """A layer gives the next `flow`, which is the stream and `shared`, and its last state if it had one.

        The head gives the sum to minimise, and the same without the penalty.
        """
        model = jax.tree.map_with_path(
            lambda path, x: weights.get(path_name(path), x), self.frozen, is_leaf=lambda x: x is None
        )
        if not model.layers:
            logprobs, _, largest = judge_targets(model, model.last_norm(flow[0]), batch.targets)
            loss = -jnp.where(batch.counted, logprobs, 0).sum()
            return loss + self.penalty / 2 * jnp.where(batch.counted, jnp.square(largest), 0).sum(), loss
        (layer,), rows, start = model.layers, len(batch.tokens), state
        tokens = jnp.asarray(batch.tokens)
        x, shared = flow or (embed(model, tokens), layer.begin(tokens))
        if self.is_tuned:
            (start,) = import_state(model, weights, layout="tuned").fork(rows).layers
        elif state is None:
            (start,) = init_state(model, rows).layers
        starts = None if self.is_tuned or model.start is not None else jnp.asarray(batch.starts)
        (span,) = layer_spans(model, Span(None, starts))
        given = layer, x, shared, start, span
        run = jax.checkpoint(run_block, prevent_cse=False, policy=_is_kept, static_argnums=5)
        x, made, last = (run if keeps else run_block)(*given, self.mode)
        return (x, shared if flow and _hands_on(*given) else made), None if state is None else last


def cut(model: Model, learnt: Iterable[str], **settings: Any) -> tuple[list[Stage], list[dict[str, str]]]:
    """The stages, and for each the model's names of the weights that learn, by their names in the stage."""
    none = model.replace(
        embedding=None, first_norm=None, layers=(), last_norm=None, head=None, start=None, hooks=Hooks()
    )
    parts = [
        (none if index else model.replace(last_norm=None, head=None)).replace(
            layers=(layer,), start=model.start and (model.start[index],)
        )
        for index, layer in enumerate(model.layers)
    ]
    parts.append(none.replace(last_norm=model.last_norm, head=model.head))
    names: list[dict[str, str]] = [{} for _ in parts]
    for name in learnt:
        found = _IN_A_LAYER.match(name)
        index = int(found[2]) if found else -1 if name.startswith(("last_norm", "head")) else 0
        names[index][_IN_A_LAYER.sub(r"\1.0", name)] = name

    def stage(part: Model, own: dict[str, str]) -> Stage:
        return Stage(map_weights(lambda name, x: None if name in own else x, part), **settings)

    return list(map(stage, parts, names)), names


@functools.partial(program, static_argnames="keeps")
def _forward(given: tuple[Stage, Weights, Any, Batch, Any], *, keeps: bool) -> Any:
    # Even if nothing is kept, so that the backward pass recomputes with the same kernels.
    flow, pull, last = _differentiated(*given, keeps)
    return _without(given, (flow, last)), _without(given, pull) if keeps else None


def forward(call: Callable[..., Any], given: tuple[Any, ...], keeps: bool) -> tuple[Any, Any, Any]:
    """Call the stage `given[0]` with the rest. If it `keeps`, a third result saves `backward` that work."""
    results, kept = call(_forward, given, keeps=keeps)
    return *_with(given, results), kept


@functools.partial(program, static_argnames="places", donate_argnames="total")
def backward(
    given: tuple[Any, ...], kept: Any, d_result: Any, total: Weights | None, *, places: Places
) -> Any:
    """The weights' gradient added to `total`, its squared norm, the flow's gradient, and the head's loss."""
    _, pull, loss = _differentiated(*given) if kept is None else (None, _with(given, kept), None)
    found, d_flow = pull(d_result)
    if total is not None:
        found = jax.tree.map(jnp.add, total, found)
    found = placed(found, places)  # No device keeps more of the gradient than of the weights.
    square = jnp.asarray(optax.tree.norm(found, squared=True), jnp.float32)
    return found, square, d_flow, None if given[0].frozen.layers else loss


def placed(weights: Weights, places: Places) -> Weights:
    return weights if places is None else lax.with_sharding_constraint(weights, dict(places))


def _differentiated(
    stage: Stage, weights: Weights, flow: Any, batch: Batch, state: Any, keeps: bool = False
) -> Any:
    return jax.vjp(
        functools.partial(stage, batch=batch, state=state, keeps=keeps), weights, flow, has_aux=True
    )


def _is_kept(primitive: Any, *_: Any, new_dtype: Any = None, **__: Any) -> bool:
    """Much as one program would keep: not float32 values that its kernels would only compute in passing."""
    return primitive.name in _COSTLY or new_dtype == jnp.bfloat16


def _hands_on(layer: Any, x: Array, shared: Any, *rest: Any) -> bool:
    """Whether the layer gives back the `shared` that it gets, of which the pass then needs only one copy."""

    def compare(shared: Any) -> Any:
        made = layer(x, shared, *rest, "rnn")[1]
        return _without(shared, made), _without(shared, shared)

    return operator.eq(*map(jax.tree.structure, jax.eval_shape(compare, shared)))


@jax.tree_util.register_static
class _Input(int):
    """Stands for an array that a program was given, which it would otherwise copy to return."""


def _without(given: Any, results: Any) -> Any:
    places = {id(leaf): _Input(index) for index, leaf in enumerate(jax.tree.leaves(given))}
    return jax.tree.map(lambda leaf: places.get(id(leaf), leaf), results)


def _with(given: Any, results: Any) -> Any:
    def is_input(node: Any) -> bool:
        return isinstance(node, _Input)

    leaves = jax.tree.leaves(given)
    return jax.tree.map(lambda node: leaves[node] if is_input(node) else node, results, is_leaf=is_input)
