"""Flax NNX modules. They hold the library's own trees, with a variable for each weight."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from rwkv_jax.errors import UsageError
from rwkv_jax.integrations.extras import needing
from rwkv_jax.model.block import Stream
from rwkv_jax.model.config import kernel_heads
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.forward import forward, hidden_states, run_block
from rwkv_jax.model.model import Model, check_model
from rwkv_jax.model.projections import LoRA
from rwkv_jax.model.quantized import is_quantized
from rwkv_jax.model.state import State, check_shapes, with_matrices
from rwkv_jax.model.variants import is_floating
from rwkv_jax.ops.span import as_array, check_span
from rwkv_jax.ops.wkv7.modes import choose_mode

with needing("nnx", "Flax NNX, which this Flax cannot load with this JAX,"):
    from flax import nnx

__all__ = ["RWKV", "RWKVBlock"]


class RWKV(nnx.Module):
    """A whole model. Weights are `nnx.Param`, an adapter's are `nnx.LoRAParam`, quantised ones neither.

    Params are float32, since bfloat16 loses small updates. `param_dtype=None` leaves them as they are.
    """

    def __init__(self, model: Model, *, param_dtype: DTypeLike | None = "float32") -> None:
        check_model(model)
        self.weights = nnx.data(_variables(model, param_dtype))

    @property
    def model(self) -> Model:
        """The weights as they are now, for any function of the library."""
        return _arrays(self.weights)

    def __call__(
        self, tokens: ArrayLike, state: State | None = None, **options: Any
    ) -> tuple[Float[Array, "B T V"], State]:
        """`forward`, with its options."""
        return forward(self.model, tokens, state, **options)

    def hidden_states(
        self, tokens: ArrayLike, state: State | None = None, **options: Any
    ) -> tuple[Stream, State]:
        """`hidden_states`, with its options."""
        return hidden_states(self.model, tokens, state, **options)


class RWKVBlock(nnx.Module):
    """One of a model's layers, with its norms and residual connections, for a network of one's own."""

    def __init__(self, model: Model, layer: int = 0, *, param_dtype: DTypeLike | None = "float32") -> None:
        check_model(model)
        if not isinstance(layer, int) or not -len(model.layers) <= layer < len(model.layers):
            raise UsageError(f"There is no layer {layer!r} in a model of {len(model.layers)} layers.")
        self.weights = nnx.data(_variables(model.layers[layer], param_dtype))
        self.start = nnx.data(None if model.start is None else nnx.Param(model.start[layer]))
        self._config, self._dtype = model.config, model.dtype

    def __call__(
        self,
        x: Stream,
        state: Any = None,
        *,
        first_values: Stream | None = None,
        lengths: ArrayLike | None = None,
        starts: ArrayLike | None = None,
        mode: str = "auto",
    ) -> tuple[Stream, Any, Stream | None]:
        """The new stream, this layer's state, and the `first_values` that RWKV-7's later layers need."""
        block, x = _arrays(self.weights), as_array("x", x)
        if x.ndim != 3 or x.shape[2] != self._config.width or not x.size:
            raise UsageError(f"`x` must have shape [B, T, {self._config.width}], not empty; found {x.shape}.")
        if getattr(block.att, "residual", None) is not None and getattr(first_values, "shape", 0) != x.shape:
            raise UsageError(
                f"This layer mixes in the first layer's values, of shape {x.shape}. "
                "Pass that block's third result as `first_values`."
            )
        span = check_span(x.shape[0], x.shape[1], lengths, starts)
        choose_mode(mode, self._dtype, kernel_heads(self._config), x.shape[1])
        before = self._checked(block.att.empty_state(len(x)), state)
        if span.starts is not None and self.start is not None:
            span = span._replace(restart=self._checked(block.att.empty_state(len(x)), None).wkv)
        y, first_values, after = run_block(
            block, jnp.asarray(x, self._dtype), first_values, before, span, mode
        )
        return y, after, first_values

    def _checked(self, empty: Any, state: Any) -> Any:
        if state is None:
            return (
                empty if self.start is None else with_matrices(State((empty,)), [self.start[...]]).layers[0]
            )
        if type(state) is not type(empty):
            raise UsageError(
                f"Expected this layer's state, and found a {type(state).__name__}. "
                "Pass the block's second result, or an entry of a model's `state.layers`."
            )
        check_shapes(jax.tree.leaves(state), [leaf.shape for leaf in jax.tree.leaves(empty)], "this layer")
        return state


def _variables(tree: Any, param_dtype: DTypeLike | None) -> Any:
    dtype = None if param_dtype is None else resolve_dtypes("float32", param_dtype)[1]

    def cast(weight: Any) -> Any:
        return weight if dtype is None or not is_floating(weight) else jnp.asarray(weight, dtype)

    def wrap(node: Any) -> Any:
        if isinstance(node, LoRA):
            down, up = nnx.LoRAParam(node.down), nnx.LoRAParam(node.up)
            return node.replace(base=_variables(node.base, dtype), down=down, up=up)
        return jax.tree.map(nnx.Variable, node) if is_quantized(node) else nnx.Param(cast(node))

    return jax.tree.map(wrap, tree, is_leaf=lambda node: isinstance(node, LoRA) or is_quantized(node))


def _arrays(tree: Any) -> Any:
    return jax.tree.map(lambda held: held[...], tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
