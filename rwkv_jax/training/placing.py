"""Where a run's arrays lie on a mesh. Checkpoints hold them whole and unpadded, so any mesh can resume."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rwkv_jax.model.model import Model, named_weights
from rwkv_jax.model.placing import BY_VOCABULARY, is_on_mesh, pad_rows, put, to_host
from rwkv_jax.model.sharding import also_over_data, shardings, state_specs, weight_specs
from rwkv_jax.model.state import State
from rwkv_jax.training.leader import is_leader
from rwkv_jax.training.optimizer import Weights


class Learning(NamedTuple):
    """All that a step changes. `carried` is the state in which the last batch's rows ended."""

    weights: Weights
    optimizer: Any
    carried: State | None


def learning_shardings(learning: Learning, model: Model, mesh: Mesh, over_data: bool) -> Learning:
    """A weight lies as it does in `model`, and the optimiser's moments lie with it."""
    specs = named_weights(weight_specs(model, mesh))

    def spec(path: tuple[Any, ...], leaf: Any) -> Any:
        found: Any = specs.get(_weight_name(path), PartitionSpec())
        return also_over_data(found, leaf.shape, mesh) if over_data else found

    weights, optimizer = jax.tree.map_with_path(spec, learning[:2])
    return shardings(Learning(weights, optimizer, state_specs(learning.carried, mesh)), mesh)


def fetch(tree: Any, vocab_size: int) -> Any:
    """A copy of `Learning` or of weights on the leader's host. Every host must call it."""

    def whole(path: tuple[Any, ...], leaf: jax.Array) -> np.ndarray | None:
        array = to_host(leaf)
        if not is_leader():
            return None
        return array[:vocab_size] if _weight_name(path).removesuffix(".weight") in BY_VOCABULARY else array

    return jax.tree.map_with_path(whole, tree)


def place_like(array: np.ndarray, like: Any) -> jax.Array:
    """The reverse of `fetch`, for one array."""
    if not (is_on_mesh(like) and isinstance(sharding := like.sharding, NamedSharding)):
        return jax.numpy.array(array)
    padded = pad_rows(array, like.shape[0]) if array.ndim else array
    return put(padded, sharding.mesh, sharding.spec)  # type: ignore[arg-type]


def _weight_name(path: tuple[Any, ...]) -> str:
    return str(getattr(path[-1], "key", ""))
