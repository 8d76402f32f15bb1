"""New weights: the official start for training, and random ones for tests and benchmarks."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from rwkv_jax.errors import UsageError
from rwkv_jax.model.architectures import find_architecture
from rwkv_jax.model.config import Config
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.model import Model, map_weights, named_weights, outline, split_name
from rwkv_jax.model.placing import place_weight, shard_model

Shape = tuple[int, ...]
Draw = Callable[[int | None, str, Shape, PRNGKeyArray], Array | np.ndarray]


def init_model(
    config: Config, key: PRNGKeyArray, *, dtype: DTypeLike | None = None, param_dtype: DTypeLike | None = None
) -> Model:
    """An untrained model, whose blocks start as the identity. RWKV-7 gets the official trainer's values."""
    return _fill(config, key, *resolve_dtypes(dtype, param_dtype), _starting(config))


def init_on_mesh(
    config: Config, key: PRNGKeyArray, dtypes: tuple[np.dtype, np.dtype], mesh: Mesh | None, over_data: bool
) -> Model:
    """`init_model`, with each weight sent to its shards as it is drawn."""
    return _fill(config, key, *dtypes, _starting(config), mesh, over_data)


def random_model(config: Config, key: PRNGKeyArray, *, dtype: DTypeLike | None = None) -> Model:
    """A model in which every weight matters, since zero projections hide faults and run faster."""
    return _fill(config, key, *resolve_dtypes(dtype, None), _random)


def _fill(
    config: Config,
    key: PRNGKeyArray,
    dtype: np.dtype,
    param_dtype: np.dtype,
    draw: Draw,
    mesh: Mesh | None = None,
    over_data: bool = False,
) -> Model:
    _check_config(config)
    if not isinstance(key, jax.Array):
        raise UsageError(f"Expected a key such as jax.random.key(0), and found {key!r}.")
    counter = itertools.count()

    def make(name: str, like: Array) -> Array:
        values = draw(*split_name(name), like.shape, jax.random.fold_in(key, next(counter)))
        weight = jnp.asarray(values, param_dtype)
        return weight if mesh is None else place_weight(name, weight, mesh, over_data=over_data)

    return shard_model(map_weights(make, outline(config, dtype)), mesh, over_data=over_data)


def _check_config(config: object) -> None:
    if not isinstance(config, Config):
        raise UsageError(f"Expected an rj.Config, and found a {type(config).__name__}.")


def _starting(config: Config) -> Draw:
    _check_config(config)
    own = find_architecture(config.architecture).init
    base = outline(dataclasses.replace(config, architecture=config.base), np.dtype("float32"))
    usual = {split_name(name)[1] for name in named_weights(base)}

    def draw(layer: int | None, name: str, shape: Shape, key: PRNGKeyArray) -> Array | np.ndarray:
        if own and (values := own(layer, name, shape, key)) is not None:
            return jnp.broadcast_to(values, shape)
        if name not in usual and len(shape) > 1:  # Two new matrices of zeros in a row would never learn.
            return _normal(key, shape, 0.0, shape[-1 if name.endswith(".weight") else -2] ** -0.5)
        if name not in usual and name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        return _official(config, layer, name, shape, key)

    return draw


def _official(
    config: Config, layer: int | None, name: str, shape: Shape, key: PRNGKeyArray
) -> Array | np.ndarray:
    if name == "embedding":
        return jax.random.uniform(key, shape, jnp.float32, -1e-4, 1e-4)
    if name == "head.weight":
        return _orthogonal(key, shape, 0.5 * math.sqrt(max(1, config.vocab_size / config.width)))
    if name.endswith(".up") or name == "att.key.weight":
        return _orthogonal(key, shape, 0.1)
    if name == "att.shift_up":
        return jax.random.uniform(key, shape, jnp.float32, -0.01, 0.01)
    if name in ("att.fade", "att.fade.bias"):  # From a long memory to a short one.
        return np.linspace(-6, -1, math.prod(shape), dtype=np.float32).reshape(shape)
    if name.endswith(
        ("receptance.weight", "query.weight", "gate.weight", "att.value.weight", "ffn.key.weight")
    ):
        return _orthogonal(key, shape, 1.0)
    if name.endswith("_norm.weight"):
        return np.ones(shape, np.float32)
    return np.full(shape, _ramps(config, layer or 0).get(name, 0), np.float32)


@functools.lru_cache(maxsize=1)
def _ramps(config: Config, layer: int) -> dict[str, np.ndarray | float]:
    """The vectors that vary by channel and depth. Whatever is not named here or above starts at 0."""
    channel = np.arange(config.width)
    across = channel / max(config.width - 1, 1)
    in_head = 2 * (channel % config.head_size) / max(config.head_size - 1, 1) - 1
    slope, zigzag = across - 0.5, in_head * abs(in_head)
    depth, remaining = layer / max(config.layers - 1, 1), 1 - layer / config.layers
    powers = {"r": 0.2, "g": 0.2, "w": 0.9, "a": 0.9, "k": 0.7, "v": 0.7}
    return {
        **{
            f"att.mix_{q}": 1 - (channel / config.width) ** (power * remaining) for q, power in powers.items()
        },
        "ffn.mix": 1 - (channel / config.width) ** (remaining**4),
        **{
            f"{part}.{word}_{q}": 0.5
            for part in ("att", "ffn")
            for word in ("keep", "shift")
            for q in "xwkvrg"
        },
        "att.boost": 0.5,
        "att.decay.bias": -5.5 + 6 * across ** (1 + depth**0.3) + 2.5 * zigzag,
        "att.rate.bias": -0.19 + 0.3 * zigzag + 0.4 * slope,
        "att.residual.bias": 0.73 - 0.4 * slope,
        "att.erase_scale": 0.71 - 0.1 * slope,
        "att.write_rate": 1.02,
        "att.bonus": -0.04,
        "att.norm.weight": ((layer + 1) / config.layers) ** 0.7,
    }


@functools.partial(jax.jit, static_argnums=1)
def _orthogonal(key: PRNGKeyArray, shape: Shape, gain: float) -> Array:
    return gain * jax.nn.initializers.orthogonal()(key, shape, jnp.float32)


def _random(layer: int | None, name: str, shape: Shape, key: PRNGKeyArray) -> Array:
    if name.endswith(("norm.weight", "erase_scale", "write_rate")):
        centre, spread = 1.0, 0.3
    elif re.search(r"mix|(keep|shift)_.$", name):
        centre, spread = 0.5, 0.3
    elif name in ("att.decay.bias", "att.fade", "att.fade.bias"):
        centre, spread = -2.0, 3.0  # From almost no decay to the strongest.
    elif name.endswith((".weight", "down", "up")):
        centre, spread = 0.0, shape[-1 if name.endswith(".weight") else -2] ** -0.5
    else:
        centre, spread = 0.0, 0.3
    return _normal(key, shape, centre, spread)


@functools.partial(jax.jit, static_argnums=1)
def _normal(key: PRNGKeyArray, shape: Shape, centre: float, spread: float) -> Array:
    return centre + spread * jax.random.normal(key, shape, jnp.float32)
