"""The compiled step that reads one token a row."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.model.forward import embed
from rwkv_jax.model.fusing import step_mode
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span
from rwkv_jax.runtime.step import COMPILER_OPTIONS, last_logits, layers_in_mode

Logits = Float[Array, "B V"]


class Feeder:
    """Steps one batch. How it does so is settled at the first step, since asking takes as long as one."""

    def __init__(self, model: Model, mode: str) -> None:
        self._model, self._asked = model, mode
        self._mode: str | None = None

    def __call__(
        self, state: State, logits: Logits, tokens: Int[Array, " B"], fed: Bool[Array, " B"]
    ) -> tuple[State, Logits]:
        """Rows that are not `fed` keep their state and logits. `state` is donated, so pass a private copy."""
        arguments = self._model, state, logits, tokens, fed
        self._mode = self._mode or step_mode_of(feed, arguments, self._asked)
        return feed(*arguments, self._mode)


def step_mode_of(program: Any, arguments: tuple[Any, ...], asked: str) -> str:
    """The mode of a compiled step whose first argument is the model, and whose last is the mode."""
    return step_mode(arguments[0], asked, 1, lambda mode: program.lower(*arguments, mode).compile()) or "rnn"


def read_one(
    model: Model, state: State, logits: Logits, tokens: Int[Array, " B"], fed: Bool[Array, " B"], mode: str
) -> tuple[State, Logits]:
    x = embed(model, tokens[:, None])
    x, _, layers = layers_in_mode(model.layers, x, None, state.layers, Span(fed[:, None], None), mode)
    return State(layers), jnp.where(fed[:, None], last_logits(model, x[:, 0], mode), logits)


feed = jax.jit(read_one, static_argnames="mode", donate_argnames="state", compiler_options=COMPILER_OPTIONS)
