"""The compiled step that reads one token a row."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.model.forward import embed, run_layers
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.ops.span import Span
from rwkv_jax.runtime.step import COMPILER_OPTIONS, last_logits


@functools.partial(jax.jit, donate_argnames="state", compiler_options=COMPILER_OPTIONS)
def feed(
    model: Model, state: State, logits: Float[Array, "B V"], tokens: Int[Array, " B"], fed: Bool[Array, " B"]
) -> tuple[State, Float[Array, "B V"]]:
    """Rows that are not `fed` keep their state and logits. `state` is donated, so pass a private copy."""
    x = embed(model, tokens[:, None])
    x, _, layers = run_layers(model.layers, x, None, state.layers, Span(fed[:, None], None), "rnn")
    return State(layers), jnp.where(fed[:, None], last_logits(model, x[:, 0]), logits)
