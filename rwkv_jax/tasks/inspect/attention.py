"""The attention matrix that a mixer implies.

Once its other inputs are fixed, every mixer's output is affine in its values. The matrix is the derivative of
that map, so it comes from the mixer's own code, whatever the architecture.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.model.block import Block
from rwkv_jax.model.hooks import Hooks
from rwkv_jax.model.hybrid import Attention
from rwkv_jax.ops.span import Span
from rwkv_jax.tasks.inspect.recording import Values

DERIVED = ("attention", "carried")
_INPUTS = ("input", "r", "q", "k", "v", "log_decay", "rate", "erase")


def inputs_needed(layer: Block) -> tuple[str, ...]:
    return tuple(point for point in layer.points if point in _INPUTS)


@jax.jit
def implied(layer: Block, given: Values, shared: Any, state: Any, span: Span) -> Values:
    """The weights [B, H, T, T], and what the incoming state adds to the output, [B, T, D]."""
    is_softmax = isinstance(layer.att, Attention)
    # In RWKV-4 each channel has weights of its own.
    size = layer.att.settings.head_size if is_softmax else state.wkv.shape[-1] if hasattr(state, "wkv") else 1
    batch, length, width = given["v"].shape

    def output(v: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        found = []

        def keep(y: Array) -> Array:
            found.append(y)
            return y

        hooks = Hooks().added("heads" if is_softmax else "y", keep)
        for point, value in (given | {"v": v}).items():
            hooks = hooks.added(point, lambda _, fixed: fixed, (value,))
        layer.replace(hooks=hooks)(given["input"], shared, state, span, "rnn")
        return found[0].astype(jnp.float32)

    zero = jnp.zeros_like(given["v"])

    def columns(first: Array) -> Float[Array, "B T H N"]:
        # A head's N channels are mixed alike, so each can follow another token: N columns in one pass.
        marks = jnp.arange(length)[:, None] == first + jnp.arange(width) % size
        _, weights = jax.jvp(output, (zero,), (zero + marks.astype(zero.dtype),))
        return weights.reshape(batch, length, -1, size)

    blocks = lax.map(columns, jnp.arange(0, length, size)).transpose(1, 3, 2, 0, 4)
    return {"attention": blocks.reshape(*blocks.shape[:3], -1)[..., :length], "carried": output(zero)}
