"""Rounding tokens to float8 while they are in registers. XLA would read each twice."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.launch import F32, flat, kernel, load, rounded, store
from rwkv_jax.ops.matmul import FP8, FP8_MAX

_SMALLEST_SCALE = 1e-30  # Its reciprocal is finite.


class Float8(struct.PyTreeNode):
    """Tokens as multiples of a scale each. In a kernel the leaves are references, and rows can be set."""

    steps: Any  # [M, D]
    scale: Any  # [M]

    def __len__(self) -> int:
        return len(self.steps)

    @classmethod
    def like(cls, x: Float[Array, "M D"]) -> "Float8":
        return cls(jax.ShapeDtypeStruct(x.shape, FP8), jax.ShapeDtypeStruct(x.shape[:1], F32))

    def __setitem__(self, at: Array, token: Float[Array, " D"]) -> None:
        wide = token.astype(F32)
        scale = jnp.maximum(jnp.abs(wide).max() / FP8_MAX, _SMALLEST_SCALE)
        store(self.steps.at[at], (wide * (1 / scale)).astype(FP8))
        self.scale[at] = scale


class Sums(struct.PyTreeNode):
    """A float8 product that has yet to take the scales of its two factors."""

    values: Float[Array, "M D"]
    scales: tuple[Float[Array, " M"], Float[Array, " D"]]


def to_float8(tokens: Float[Array, "M D"] | Sums, then: Callable[[Array], Array] | None = None) -> Float8:
    """`then(tokens)`."""
    x, scales = (tokens.values, tokens.scales) if isinstance(tokens, Sums) else (tokens, None)
    layout = flat(x.shape[1])

    def round_to_float8(x: Any, scales: Any, out: Float8) -> None:
        at = lax.axis_index("token")
        token = load(x.at[at], layout).astype(F32)
        if scales is not None:
            token = rounded(token * scales[0][at] * load(scales[1], layout))
        out[at] = rounded(then(token)) if then else token

    return kernel(round_to_float8, Float8.like(x), {"token": len(x)})(x, scales)
