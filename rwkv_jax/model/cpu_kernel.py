"""Putting a model's int8 matrices on the CPU kernel. Pure functions never do, so they can be exported."""

from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rwkv_jax import devices
from rwkv_jax.model.block import is_plain
from rwkv_jax.model.model import Model
from rwkv_jax.model.quantized import Int8Rows, is_quantized
from rwkv_jax.ops import cpu


class KernelRows(Int8Rows):
    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        if x.size > cpu.MOST_TOKENS * self.shape[1]:
            return super().__call__(x, out)
        return cpu.int8_product(x, self.codes, self.scale).astype(out or x.dtype)


def with_cpu_kernel(model: Model) -> Model:
    """The kernel has no derivative and no rule for `vmap`, which users' own parts might need."""

    def convert(node: Any) -> Any:
        if type(node) is not Int8Rows or node.activations or not cpu.fits(node.shape):
            return node
        if [device.platform for device in node.codes.devices()] != ["cpu"] or cpu.kernel_obstacle():
            return node
        return KernelRows(node.codes, node.scale, node.source, node.shape)

    if not devices.on_cpu() or model.mesh is not None or not all(map(is_plain, model.layers)):
        return model
    return jax.tree.map(convert, model, is_leaf=is_quantized)
