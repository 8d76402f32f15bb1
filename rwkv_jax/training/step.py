"""One step of training: the loss, its gradient over parts of the batch, and the update."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from rwkv_jax.devices import DATA, axis_size
from rwkv_jax.engine.compiling import begin_compiling
from rwkv_jax.model.exchange import tuned_tensors
from rwkv_jax.model.lora import get_lora
from rwkv_jax.model.model import Model, map_weights, named_weights, split_name
from rwkv_jax.model.placing import off_mesh, place_rows, put
from rwkv_jax.model.sharding import keep_rows_split
from rwkv_jax.model.state import State, init_state
from rwkv_jax.model.variants import is_floating, unpatched
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import Weights
from rwkv_jax.training.placing import Learning, learning_shardings
from rwkv_jax.training.stages import Places, backward, cut, forward, placed, program

Scalar = Float[Array, ""]
Call = Callable[..., Any]  # Given a program and its arguments, it runs it or only compiles it.


class Stepper:
    """The model's weights are two dicts by name: those that learn, and the frozen rest.

    A step calls a few programs for each layer, so the time to compile it does not grow with the depth.
    `optimizer` sees one stage's weights at a time, and gets the whole gradient's norm as `norm`.
    """

    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        *,
        method: str = "full",
        mode: str = "auto",
        remat: bool = True,
        accumulate: int = 1,
        logit_penalty: float = 0.0,
        over_data: bool = False,
    ) -> None:
        self.mesh, self._over_data = model.mesh, over_data
        self._outline, self._optimizer, self._method = jax.eval_shape(lambda: model), optimizer, method
        self._sharding = model.embedding.sharding if getattr(model.embedding, "committed", False) else None
        self._remat, self._parts, self._compiled = remat, accumulate, set[str]()
        learnt = self._learnt(model)
        self._frozen = {name: weight for name, weight in named_weights(model).items() if name not in learnt}
        self._stages, self._names = cut(
            model, learnt, mode=mode, is_tuned=method == "state", penalty=logit_penalty
        )
        self._learning = [index for index, names in enumerate(self._names) if names]  # Of the stages.
        self._update = program(
            functools.partial(_update, optax.with_extra_args_support(optimizer)),
            static_argnames=("structure", "places"),
            donate_argnames=("weights", "moments"),
        )
        self._stage_places: list[Places] = [None] * len(self._stages)
        if self.mesh is not None:
            places = self._by_stage(self._places(Learning(learnt, None, None)).weights)
            self._stage_places = [tuple(own.items()) for own in places]

    def begin(self, model: Model, carried_rows: int = 0) -> Learning:
        """The first step deletes from `model` the weights that learn."""
        weights, carried = self._learnt(model), init_state(model, carried_rows) if carried_rows else None
        if (mesh := self.mesh) is None:
            return Learning(weights, self._optimizer.init(weights), carried)
        places = self._places(Learning(weights, jax.eval_shape(self._optimizer.init, weights), carried))
        weights = {name: put(x, mesh, places.weights[name].spec) for name, x in weights.items()}
        return Learning(
            weights, jax.jit(self._optimizer.init, out_shardings=places.optimizer)(weights), carried
        )

    def step(self, learning: Learning, batch: Batch) -> tuple[Learning, Scalar, Scalar]:
        """It uses up `learning`. With the next come the mean loss before, and its gradient's norm."""
        return self._run("the training step", self._step, learning, self._placed(batch))

    def evaluate(self, weights: Weights, batch: Batch, state: State | None) -> tuple[Scalar, State | None]:
        """The sum of the counted tokens' losses, and the state to carry if one was given."""
        return self._run("validation", self._evaluate, weights, self._placed(batch), state)

    def model(self, weights: Weights) -> Model:
        every = self._frozen | weights
        return map_weights(lambda name, _: every[name], self._outline)

    def _placed(self, batch: Batch) -> Batch:
        return jax.device_put(batch, self._sharding) if self.mesh is None else place_rows(batch, self.mesh)

    def _places(self, learning: Learning) -> Learning:
        assert self.mesh is not None
        return learning_shardings(learning, self._outline, self.mesh, self._over_data)

    def _learnt(self, model: Model) -> Weights:
        if self._method == "state":
            return jax.tree.map(jnp.asarray, tuned_tensors(off_mesh(init_state(model, 1))))
        if self._method == "attention" and (hybrid := model.config.hybrid):
            weights = named_weights(unpatched(model)).items()
            return {
                name: x.astype(jnp.float32) for name, x in weights if split_name(name)[0] in hybrid.attention
            }
        if self._method == "lora":
            return get_lora(model)
        return {name: x for name, x in named_weights(unpatched(model)).items() if is_floating(x)}

    def _by_stage(self, weights: Weights) -> list[Weights]:
        return [{own: weights[name] for own, name in names.items()} for names in self._names]

    def _run(self, what: str, calls: Callable[..., Any], *arguments: Any) -> Any:
        """The first time, compile side by side the programs that `calls` passes to the function given it."""
        if self.mesh is None and what not in self._compiled:
            begin_compiling(what, lambda call: calls(call, *arguments), self._sharding, False)()
            self._compiled.add(what)
        return calls(operator.call, *arguments)

    def _forward(
        self, call: Call, weights: list[Weights], batch: Batch, state: State | None, keeps: bool
    ) -> tuple[list[tuple[Any, Any]], State | None]:
        """The arguments of each stage that gradients reach, with what it kept; and the last state.

        The head is yet to run.
        """
        saved, flow, lasts = [], None, []
        for index, stage in enumerate(self._stages[:-1]):
            given = stage, weights[index], flow, batch, state and state.layers[index]
            is_reached = index >= self._learning[0]
            flow, last, kept = forward(call, given, keeps and is_reached)
            saved += [(given, kept)] * is_reached
            lasts.append(last)
        saved.append(((self._stages[-1], weights[-1], flow, batch, None), None))
        return saved, state and State(tuple(lasts))

    def _evaluate(self, call: Call, weights: Weights, batch: Batch, state: State | None) -> Any:
        [(rows, state)], _ = call(_split, batch, state, parts=1, mesh=self.mesh)
        saved, last = self._forward(call, self._by_stage(weights), rows, state, keeps=False)
        _, loss, _ = forward(call, saved[-1][0], False)
        return loss, last and call(_join, [last], rows=len(batch.tokens), mesh=self.mesh)

    def _step(self, call: Call, learning: Learning, batch: Batch) -> tuple[Learning, Scalar, Scalar]:
        weights, places, losses, lasts = self._by_stage(learning.weights), self._stage_places, [], []
        parts, share = call(_split, batch, learning.carried, parts=self._parts, mesh=self.mesh)
        gradients = [
            call(_zeros, own, places=at) if self._parts > 1 else None
            for own, at in zip(weights, places, strict=True)
        ]
        for rows, state in parts:
            saved, last = self._forward(call, weights, rows, state, keeps=not self._remat)
            d_flow, squares = share, []
            for index in reversed(range(self._learning[0], len(weights))):
                gradients[index], square, d_flow, loss = call(
                    backward, *saved.pop(), d_flow, gradients[index], places=places[index]
                )
                squares.append(square)
                losses.append(loss)
            lasts.append(last)
        loss, norm = call(_totals, losses, squares, share)
        carried = learning.carried and call(_join, lasts, rows=len(batch.tokens), mesh=self.mesh)
        updated, optimizer = self._updated(call, learning, gradients, norm)
        return Learning(updated, optimizer, carried), loss, norm

    def _updated(self, call: Call, learning: Learning, gradients: list[Any], norm: Scalar) -> Any:
        """The next weights and optimiser's state. In that, a dict has an array for each weight."""
        nodes, structure = jax.tree.flatten(learning.optimizer, is_leaf=_is_dict)
        counts = {at: node for at, node in enumerate(nodes) if not _is_dict(node)}
        moments = {at: self._by_stage(node) for at, node in enumerate(nodes) if _is_dict(node)}
        weights, results = self._by_stage(learning.weights), []
        for index in self._learning:
            own = weights[index], {at: each[index] for at, each in moments.items()}
            static = {"structure": structure, "places": self._stage_places[index]}
            results.append(call(self._update, *own, counts, gradients[index], norm, **static))

        def whole(*nodes: Any) -> Any:
            if not _is_dict(nodes[0]):
                return nodes[0]
            pairs = zip(self._learning, nodes, strict=True)
            return {self._names[index][own]: x for index, node in pairs for own, x in node.items()}

        return jax.tree.map(whole, *results, is_leaf=_is_dict)


def _is_dict(node: Any) -> bool:
    return isinstance(node, dict)


@functools.partial(program, static_argnames="places")
def _zeros(weights: Weights, *, places: Places) -> Weights:
    return placed(jax.tree.map(jnp.zeros_like, weights), places)


@program
def _totals(losses: list[Scalar | None], squares: list[Scalar], share: Scalar) -> tuple[Scalar, Scalar]:
    return sum(jax.tree.leaves(losses)) * share, jnp.sqrt(sum(squares))


def _update(
    optimizer: Any,
    weights: Weights,
    moments: Any,
    counts: Any,
    gradients: Weights,
    norm: Scalar,
    *,
    structure: Any,
    places: Places,
) -> tuple[Weights, Any]:
    state = structure.unflatten(node for _, node in sorted((moments | counts).items()))
    updates, state = optimizer.update(gradients, state, weights, norm=norm)
    results = optax.apply_updates(weights, updates), state
    return jax.tree.map(
        lambda node: placed(node, places) if _is_dict(node) else node, results, is_leaf=_is_dict
    )


@functools.partial(program, static_argnames=("parts", "mesh"))
def _split(batch: Batch, state: State | None, *, parts: int, mesh: Mesh | None) -> tuple[list[Any], Scalar]:
    """The rows and states of each part, and a counted token's share of the mean."""
    rows, found = len(batch.tokens) // parts, []
    extra = -rows % axis_size(mesh, DATA)

    def take(part: int, x: Array) -> Array:
        # On a mesh, each part takes some of every device's rows, so that none has to move.
        x = x[part * rows :][:rows] if mesh is None else x.reshape(rows, parts, *x.shape[1:])[:, part]
        # Copies of the last row, which count for nothing, give every device an equal share.
        return jnp.concatenate([x, x[-1:].repeat(extra, 0)])

    for part in range(parts):
        some, own = jax.tree.map(functools.partial(take, part), (batch, state))
        found.append((some._replace(counted=some.counted.at[rows:].set(False)), own))
    return keep_rows_split(found, mesh), 1 / jnp.maximum(batch.counted.sum(), 1)


@functools.partial(program, static_argnames=("rows", "mesh"))
def _join(states: list[State], *, rows: int, mesh: Mesh | None) -> State:
    def join(*parts: Array) -> Array:
        whole = jnp.stack([x[: rows // len(parts)] for x in parts], 0 if mesh is None else 1)
        return lax.collapse(whole, 0, 2)

    return keep_rows_split(jax.tree.map(join, *states), mesh)
