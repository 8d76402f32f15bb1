"""One step of training: the loss, its gradient over parts of the batch, and the update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.devices import COMPILER_OPTIONS, DATA, axis_size
from rwkv_jax.model.exchange import import_state, tuned_tensors
from rwkv_jax.model.forward import hidden_states
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.lora import get_lora
from rwkv_jax.model.model import Model, map_weights, named_weights, split_name
from rwkv_jax.model.placing import off_mesh, place_rows, put
from rwkv_jax.model.sharding import keep_rows_split
from rwkv_jax.model.state import State, init_state
from rwkv_jax.model.variants import is_floating, unpatched
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import Weights
from rwkv_jax.training.placing import Learning, learning_shardings

Scalar = Float[Array, ""]


class Stepper:
    """The model's weights are two dicts by name: those that learn, and the frozen rest."""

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
        self._mode = mode
        self._remat, self._parts, self._penalty = remat, accumulate, logit_penalty
        learnt = self._learnt(model)
        self._frozen = {name: weight for name, weight in named_weights(model).items() if name not in learnt}
        jit = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
        self._compiled_step, self._compiled_losses = jit(self._step, donate_argnums=0), jit(self._losses)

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
        return self._compiled_step(learning, self._frozen, self._placed(batch))

    def evaluate(self, weights: Weights, batch: Batch, state: State | None) -> tuple[Scalar, State | None]:
        """The sum of the counted tokens' losses, and the state to carry if one was given."""
        return self._compiled_losses(weights, self._frozen, self._placed(batch), state)[1]

    def model(self, weights: Weights) -> Model:
        return self._assembled(weights, self._frozen)

    def _placed(self, batch: Batch) -> Batch:
        return batch if self.mesh is None else place_rows(batch, self.mesh)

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

    def _assembled(self, weights: Weights, frozen: Weights) -> Model:
        every = frozen | weights
        return map_weights(lambda name, _: every[name], self._outline)

    def _losses(
        self, weights: Weights, frozen: Weights, batch: Batch, state: State | None
    ) -> tuple[Scalar, tuple[Scalar, State | None]]:
        """The sum to minimise; and the same without the penalty, with the last state."""
        model = self._assembled(weights, frozen)
        rows, is_tuned = len(batch.tokens), self._method == "state"
        if extra := -rows % axis_size(model.mesh, DATA):
            # Copies of the last row, which count for nothing, give every device an equal share.
            batch, state = jax.tree.map(
                lambda x: jnp.concatenate([x, x[-1:].repeat(extra, 0)]), (batch, state)
            )
            batch = batch._replace(counted=jnp.asarray(batch.counted).at[rows:].set(False))
        start = import_state(model, weights, layout="tuned").fork(len(batch.tokens)) if is_tuned else state
        starts = None if is_tuned or model.start is not None else batch.starts
        hidden, last = hidden_states(
            model, batch.tokens, start, starts=starts, mode=self._mode, remat=self._remat
        )
        logprobs, _, largest = judge_targets(model, hidden, batch.targets)
        loss = -jnp.where(batch.counted, logprobs, 0).sum()
        penalty = self._penalty / 2 * jnp.where(batch.counted, jnp.square(largest), 0).sum()
        last = keep_rows_split(last[:rows] if extra else last, self.mesh)
        return loss + penalty, (loss, None if state is None else last)

    def _step(self, learning: Learning, frozen: Weights, batch: Batch) -> tuple[Learning, Scalar, Scalar]:
        count = jnp.maximum(batch.counted.sum(), 1)

        def gradient(rows: Batch, state: State | None) -> tuple[Weights, tuple[Scalar, State | None]]:
            def share(weights: Weights) -> tuple[Scalar, Any]:
                total, rest = self._losses(weights, frozen, rows, state)
                return total / count, rest

            found, rest = jax.grad(share, has_aux=True)(learning.weights)
            if self.mesh is not None:  # No device keeps more of the gradient than of the weights.
                found = lax.with_sharding_constraint(found, self._places(learning).weights)
            return found, rest

        def add(total: Weights, part: tuple[Batch, State | None]) -> tuple[Weights, Any]:
            more, rest = gradient(*part)
            return jax.tree.map(jnp.add, total, more), rest

        if self._parts == 1:  # A scan would hold a second copy of the gradients.
            gradients, (loss, carried) = gradient(batch, learning.carried)
        else:
            parts = jax.tree.map(self._in_parts, (batch, learning.carried))
            gradients, (loss, carried) = lax.scan(add, jax.tree.map(jnp.zeros_like, learning.weights), parts)
            carried = jax.tree.map(self._joined, carried)
        updates, optimizer = self._optimizer.update(gradients, learning.optimizer, learning.weights)
        learning = Learning(optax.apply_updates(learning.weights, updates), optimizer, carried)
        if self.mesh is not None:
            learning = lax.with_sharding_constraint(learning, self._places(learning))
        return learning, loss.sum() / count, optax.tree.norm(gradients)

    def _in_parts(self, x: Array) -> Array:
        if self.mesh is None:
            return x.reshape(self._parts, -1, *x.shape[1:])
        # Each part takes some of every device's rows, so that none has to move.
        return x.reshape(-1, self._parts, *x.shape[1:]).swapaxes(0, 1)

    def _joined(self, x: Array) -> Array:
        return (x if self.mesh is None else x.swapaxes(0, 1)).reshape(-1, *x.shape[2:])
