"""The compiled step that reads one token a row."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.engine.step import COMPILER_OPTIONS, last_logits, layers_in_mode
from rwkv_jax.model.forward import embed
from rwkv_jax.model.fusing import fused_blocks, step_mode
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span

Logits = Float[Array, "B V"]


def feed(
    model: Model, state: State, logits: Logits, tokens: Int[Array, " B"], fed: Bool[Array, " B"], mode: str
) -> tuple[State, Logits]:
    """Rows that are not `fed` keep their state and logits."""
    x = embed(model, tokens[:, None])
    x, _, layers = layers_in_mode(model.layers, x, None, state.layers, Span(fed[:, None], None), mode)
    return State(layers), jnp.where(fed[:, None], last_logits(model, x[:, 0], mode), logits)


_feed = jax.jit(feed, static_argnames="mode", donate_argnames="state", compiler_options=COMPILER_OPTIONS)


class Feeder:
    """Calls `feed` for one batch, whose state is donated; or a program that takes its model and mode alike.

    The mode is settled at the first call, since that takes as long as a step.
    """

    def __init__(self, model: Model, mode: str, program: Any = _feed) -> None:
        self._model, self._asked, self._program = model, mode, program
        self._mode: str | None = None

    def __call__(self, *arguments: Any) -> Any:
        def compile_in(mode: str) -> None:
            model = fused_blocks().for_steps(self._model)
            self._program.lower(model, *arguments, mode).compile()
            self._model = model

        self._mode = self._mode or step_mode(self._model, self._asked, 1, compile_in) or "rnn"
        return self._program(self._model, *arguments, self._mode)
