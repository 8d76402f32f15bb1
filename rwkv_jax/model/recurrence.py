"""A recurrence from its step alone, for mixers that have no kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from rwkv_jax.model.hooks import Hooks
from rwkv_jax.ops.span import Span


def recur(
    step: Callable[..., tuple[Array, Array]], inputs: tuple[Array, ...], state: Array, span: Span, hook: Hooks
) -> tuple[Array, Array]:
    """Scan `step(state, *inputs) -> (output, state)` over time, and return the outputs and the last state.

    Each input is [B, T, ...], and `step` sees one token of one row. Padding, packed texts and patches of the
    "state" are taken care of. Where a document starts, the state becomes zero.
    """

    def token(state: Array, now: Any) -> tuple[Array, Array]:
        values, valid, starts = now
        by_row = range(1, state.ndim)
        before = state if starts is None else jnp.where(jnp.expand_dims(starts, by_row), 0, state)
        output, after = jax.vmap(step)(before, *values)
        after = after.astype(state.dtype)
        return after if valid is None else jnp.where(jnp.expand_dims(valid, by_row), after, state), output

    def run(inputs: tuple[Array, ...], state: Array, span: Span, mode: str) -> tuple[Array, Array]:
        by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, span.valid, span.starts))
        state, outputs = lax.scan(token, state, by_time)
        return outputs.swapaxes(0, 1), state

    return hook.recur(run, tuple(inputs), state, span, "rnn")
