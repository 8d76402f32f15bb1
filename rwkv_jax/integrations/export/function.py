"""The function that is exported, and the names of its arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config
from rwkv_jax.model.forward import head, run_layers
from rwkv_jax.model.model import Model, path_name
from rwkv_jax.model.state import init_state, state_from_leaves, state_outline
from rwkv_jax.ops.span import Span


def check_exportable(config: Config) -> None:
    if config.hybrid and config.hybrid.attention:
        raise UsageError(
            "Cannot export a hybrid with attention layers: they read their key/value cache in chunks, "
            "which needs a fixed length. RWKV-4 to 7 can be exported."
        )


def flat_forward(model: Model, tokens: Int[Array, "B T"], *leaves: Array) -> tuple[Array, ...]:
    """`forward` on plain arrays, less its checks, which need sizes. Only mode "rnn" takes any length."""
    before = state_from_leaves(model, leaves)
    x, after = run_layers(model, tokens, before, Span(None, None), "rnn")
    return head(model, model.last_norm(x)), *jax.tree.leaves(after)


def inputs(model: Model, step: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """The arguments that follow the model, by name."""
    batch, length = jax.export.symbolic_shape("batch, 1" if step else "batch, length")
    state = _named(state_outline(model, 1).layers)
    return {"tokens": jax.ShapeDtypeStruct((batch, length), jnp.int32)} | {
        name: jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), leaf.dtype) for name, leaf in state.items()
    }


def start_arrays(model: Model) -> dict[str, np.ndarray]:
    """The state of one row that has read nothing. It is not all zeros in RWKV-4, or with a tuned state."""
    return {name: np.asarray(leaf) for name, leaf in _named(init_state(model, 1).layers).items()}


def _named(layers: tuple[Any, ...]) -> dict[str, Any]:
    return {f"state.{path_name(path)}": leaf for path, leaf in jax.tree.leaves_with_path(layers)}
