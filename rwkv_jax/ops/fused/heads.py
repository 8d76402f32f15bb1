"""What RWKV-7 does within a head, between its projections, on values that a kernel holds in registers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from rwkv_jax.ops.fused.launch import F32, rounded

N = 64


class Projected(NamedTuple):
    """Each is [..., D]. The low-rank maps' results have no bias yet."""

    r: Any
    k: Any
    v: Any
    decay: Any
    rate: Any
    gate: Any
    residual: Any
    first_v: Any


class Channels(NamedTuple):
    """Weights, each [D]."""

    decay_bias: Any
    rate_bias: Any
    residual_bias: Any
    erase_scale: Any
    write_rate: Any
    bonus: Any
    norm_weight: Any
    norm_bias: Any


Read = Callable[[Any], Array]  # From an entry of either to its float32 values.
Total = Callable[[Array], Array]  # The sum over a head, in a shape that multiplies its values.


def log_decay(x: Projected, weights: Channels, read: Read) -> Array:
    return -math.exp(-0.5) * jax.nn.sigmoid(read(x.decay) + read(weights.decay_bias))


def keys(x: Projected, weights: Channels, read: Read, total: Total) -> tuple[Array, Array, Array]:
    """The recurrence's k, a and b."""
    k = read(x.k)
    erase = k * read(weights.erase_scale)
    erase *= lax.rsqrt(jnp.maximum(total(erase * erase), 1e-24))
    rate = jax.nn.sigmoid(read(x.rate) + read(weights.rate_bias))
    return rounded(k * (1 + (rate - 1) * read(weights.write_rate))), rounded(-erase), rounded(erase * rate)


def values(x: Projected, weights: Channels, read: Read) -> Array:
    v = read(x.v)
    return rounded(v + (read(x.first_v) - v) * jax.nn.sigmoid(read(x.residual) + read(weights.residual_bias)))


def normed(y: Array, weights: Channels, read: Read, total: Total, epsilon: float) -> Array:
    centred = y.astype(F32) - total(y.astype(F32)) * (1 / N)
    unit = centred * lax.rsqrt(total(centred * centred) * (1 / N) + epsilon)
    return unit * read(weights.norm_weight) + read(weights.norm_bias)
