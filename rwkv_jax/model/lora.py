"""Low-rank adapters on the large matrices of each block."""

import fnmatch
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rwkv_jax.errors import UsageError
from rwkv_jax.model.architectures import is_ours
from rwkv_jax.model.model import Model, check_model, path_name, split_name
from rwkv_jax.model.projections import Dense, LoRA, is_projection
from rwkv_jax.model.quantized import Quantized
from rwkv_jax.ops.matmul import matmul


def add_lora(
    model: Model,
    key: PRNGKeyArray,
    *,
    rank: int,
    alpha: float,
    matrices: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
) -> Model:
    """Give the blocks' large matrices a float32 adapter, scaled by `alpha / rank`. It starts at zero.

    `matrices`, such as "att.key" or "ffn.*", and `layers` choose among them. By default all get one.
    """
    if lora_projections(model):
        raise UsageError("The model already has an adapter. Fold that in first, with `merge_lora`.")
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or rank < 1:
        raise UsageError(f"rank is {rank!r}; it must be a positive integer.")
    if not isinstance(alpha, numbers.Real) or not 0 < alpha < math.inf:
        raise UsageError(f"alpha is {alpha!r}; it must be a positive number.")
    if not isinstance(key, jax.Array):
        raise UsageError(f"Expected a key such as jax.random.key(0), and found {key!r}.")
    names, chosen = list(block_projections(model)), _chosen(model, matrices, layers)
    keys = dict(zip(names, jax.random.split(key, len(names)), strict=True))

    def adapt(name: str, base: Dense | Quantized) -> Any:
        if name not in chosen:
            return base
        outputs, inputs = base.shape
        down = jax.random.uniform(keys[name], (rank, inputs), jnp.float32, -1, 1) / math.sqrt(inputs)
        return LoRA(base, down, jnp.zeros((outputs, rank), jnp.float32), float(alpha))

    return map_projections(adapt, model)


def _chosen(model: Model, matrices: Any, layers: Any) -> set[str]:
    def listed(value: Any) -> list[Any]:
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]

    count = len(model.layers)
    indices = listed(range(count) if layers is None else layers)
    for index in indices:
        if (
            not isinstance(index, numbers.Integral)
            or isinstance(index, bool)
            or not -count <= int(index) < count
        ):
            raise UsageError(
                f"`layers` holds {index!r:.40}; this model's are 0 to {count - 1}, and -1 is the last."
            )
    wanted = {int(index) % count for index in indices}
    found = {name: split_name(name)[1] for name in block_projections(model) if split_name(name)[0] in wanted}
    chosen, patterns = set[str](), listed("*" if matrices is None else matrices)
    if not (found and patterns):
        raise UsageError("No matrix is chosen for the adapter. Give at least one matrix and one layer.")
    for pattern in patterns:
        if not (own := {name for name, part in found.items() if fnmatch.fnmatchcase(part, str(pattern))}):
            known = ", ".join(dict.fromkeys(found.values()))
            raise UsageError(f"`matrices` holds {pattern!r:.60}. Choose from {known}; `*` matches anything.")
        chosen |= own
    return chosen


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
