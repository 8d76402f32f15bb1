"""Linear maps. Layers call one without asking its kind."""

from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rwkv_jax.model.quantized import Quantized
from rwkv_jax.ops.matmul import einsum
from rwkv_jax.ops.streamed import project


class Projection(Protocol):
    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        """Multiply in `x`'s dtype, which is also the result's unless `out` says otherwise."""


class Dense(struct.PyTreeNode):
    """A linear map. Adapters and quantisation apply to each one in a model."""

    weight: Float[Array, "Out In"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        return project(x, self.weight, out=out or x.dtype)


class Padded(Dense):
    """A head with rows of zeros after its `outputs`, so that a mesh divides it."""

    outputs: int = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        return super().__call__(x, out)[..., : self.outputs]


class LoRA(struct.PyTreeNode):
    """A projection plus a low-rank change to it."""

    base: Dense | Quantized
    down: Float[Array, "R In"]
    up: Float[Array, "Out R"]
    alpha: float = struct.field(pytree_node=False)
    # The model's own weights that its adapter changed as it loaded, such as norms. They are saved with it.
    changed: tuple[str, ...] = struct.field(pytree_node=False, default=())

    @property
    def gain(self) -> float:
        return self.alpha / self.down.shape[0]

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        return self.base(x, out) + Dense(self.up)(self.gain * Dense(self.down)(x), out)


def is_projection(node: Any) -> bool:
    return isinstance(node, Dense | LoRA | Quantized)


class LowRank(struct.PyTreeNode):
    """A narrow two-step map, whose float32 result feeds a gate or a decay."""

    down: Float[Array, "D R"]
    up: Float[Array, "R D"]
    bias: Float[Array, " D"] | None

    def __call__(
        self, x: Float[Array, "... D"], between: Callable[[Array], Array] = lambda x: x
    ) -> Float[Array, "... D"]:
        narrow = between(einsum("...i,ir->...r", x, self.down)).astype(x.dtype)
        wide = einsum("...r,ro->...o", narrow, self.up, out=x.dtype).astype(jnp.float32)
        return wide if self.bias is None else wide + self.bias
