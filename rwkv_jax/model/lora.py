"""Low-rank adapters on the large matrices of each block."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rwkv_jax.errors import UsageError
from rwkv_jax.model.architectures import is_ours
from rwkv_jax.model.model import Model, check_model, path_name
from rwkv_jax.model.projections import Dense, LoRA, is_projection
from rwkv_jax.model.quantized import Quantized
from rwkv_jax.ops.matmul import matmul


def add_lora(model: Model, key: PRNGKeyArray, *, rank: int, alpha: float) -> Model:
    """Give each block's large matrices a float32 adapter, scaled by `alpha / rank`. It starts at zero."""
    if lora_projections(model):
        raise UsageError("The model already has an adapter. Fold that in first, with `merge_lora`.")
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or rank < 1:
        raise UsageError(f"rank is {rank!r}; it must be a positive integer.")
    if not isinstance(alpha, numbers.Real) or not 0 < alpha < math.inf:
        raise UsageError(f"alpha is {alpha!r}; it must be a positive number.")
    if not isinstance(key, jax.Array):
        raise UsageError(f"Expected a key such as jax.random.key(0), and found {key!r}.")
    keys = iter(jax.random.split(key, len(block_projections(model))))

    def adapt(name: str, base: Dense | Quantized) -> LoRA:
        outputs, inputs = base.shape
        down = jax.random.uniform(next(keys), (rank, inputs), jnp.float32, -1, 1) / math.sqrt(inputs)
        return LoRA(base, down, jnp.zeros((outputs, rank), jnp.float32), float(alpha))

    return map_projections(adapt, model)


def get_lora(model: Model) -> dict[str, Array]:
    """The adapter's weights by name: the tree to differentiate and optimise."""
    if not (found := lora_projections(model)):
        raise UsageError("The model has no adapter. Add one with `add_lora`, or load one with `lora=`.")
    return {f"{name}.{part}": getattr(lora, part) for name, lora in found.items() for part in ("down", "up")}


def set_lora(model: Model, weights: Mapping[str, Array]) -> Model:
    """The model with `weights`, shaped as `get_lora` gives them, as its adapter."""
    wanted = {name: weight.shape for name, weight in get_lora(model).items()}
    found = {name: jnp.shape(x) for name, x in weights.items()} if isinstance(weights, Mapping) else {}
    if odd := sorted(name for name in wanted.keys() | found.keys() if wanted.get(name) != found.get(name)):
        raise UsageError(
            f"The adapter's {odd[0]} is {found.get(odd[0], 'missing')}, but the model needs "
            f"{wanted.get(odd[0], 'none')}. Pass a dict like the one from `get_lora`."
        )

    def replace(name: str, old: Any) -> Any:
        return (
            old.replace(down=weights[f"{name}.down"], up=weights[f"{name}.up"])
            if isinstance(old, LoRA)
            else old
        )

    return map_projections(replace, model)


def merge_lora(model: Model) -> Model:
    """Fold any adapter into the weights, which keep their dtype. Bfloat16 loses the smallest changes.

    A quantised matrix under it becomes a plain one, since rounding it again would undo most of the change.
    """
    check_model(model)
    plain = model.embedding.dtype
    return map_projections(lambda _, old: _merged(old, plain) if isinstance(old, LoRA) else old, model)


@functools.partial(jax.jit, static_argnums=1)
def _merged(lora: LoRA, plain: np.dtype) -> Dense:
    base = lora.base
    if not is_ours(type(base)):
        raise UsageError(f"Cannot merge an adapter into a {type(base).__name__}, which may not be linear.")
    weight, dtype = (base.weight, base.weight.dtype) if isinstance(base, Dense) else (base.matrix(), plain)
    return Dense((weight + lora.gain * matmul(lora.up.astype(jnp.float32), lora.down)).astype(dtype))


def map_projections(change: Callable[[str, Any], Any], model: Model) -> Model:
    """Replace each of the blocks' large matrices, given its name (such as "layers.3.att.key") and itself."""

    def visit(path: tuple[Any, ...], node: Any) -> Any:
        return change(f"layers.{path_name(path)}", node) if is_projection(node) else node

    return model.replace(layers=jax.tree.map_with_path(visit, model.layers, is_leaf=is_projection))


def block_projections(model: Model) -> dict[str, Any]:
    check_model(model)
    nodes = jax.tree.leaves_with_path(model.layers, is_leaf=is_projection)
    return {f"layers.{path_name(path)}": node for path, node in nodes if is_projection(node)}


def lora_projections(model: Model) -> dict[str, LoRA]:
    return {name: node for name, node in block_projections(model).items() if isinstance(node, LoRA)}
