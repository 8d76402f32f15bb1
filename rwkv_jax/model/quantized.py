"""Projections that hold their matrix in eight or four bits a weight."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, UInt8

from rwkv_jax import devices
from rwkv_jax.model.layers import stored
from rwkv_jax.ops.matmul import FP8, FP8_MAX, einsum
from rwkv_jax.ops.streamed import FEW_TOKENS, can_stream, project, streamed_product

NF4_BLOCK = 64
NF4_LEVELS = np.array([
    -1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0,
], np.float32)  # fmt: skip
# Each byte's two levels. The earlier weight is in the low half.
_NF4_PAIRS = np.stack([np.tile(NF4_LEVELS, 16), np.repeat(NF4_LEVELS, 16)], -1)
_CPU_TILE = 2**20
_TIE_HOLDS = (0, 12, 2)


class Quantized(struct.PyTreeNode):
    """`source` is the digest of the matrix that was quantised. As a leaf, a new one compiles nothing."""

    codes: Array
    scale: Float[Array, " groups"]
    source: UInt8[Array, " 16"]
    shape: tuple[int, int] = struct.field(pytree_node=False)

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def matrix(self) -> Float[Array, "Out In"]:
        """The weights that the codes stand for, in float32."""
        raise NotImplementedError

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        # Tied to its input, each matrix is expanded when it is needed; XLA would expand them all at once.
        x, held = stored((x, self))
        outputs, tile = self.shape[0], self._tile(x.size // self.shape[1])

        @functools.partial(jax.checkpoint, static_argnums=1)  # A gradient expands it again, and keeps none.
        def part(first: Any, count: int) -> Array:
            is_all = held._groups(0, count)[1] == len(held.codes)
            return (held if is_all else held._rows(first, count))._product(x, out or x.dtype)

        if not tile:
            return part(0, outputs)
        rest = outputs % tile
        tiles = lax.map(lambda first: part(first, tile), jnp.arange(0, outputs - rest, tile))
        most = jnp.moveaxis(tiles, 0, -2).reshape(*x.shape[:-1], outputs - rest)
        return jnp.concatenate([most, part(outputs - rest, rest)], -1) if rest else most

    def _product(self, x: Array, out: DTypeLike) -> Array:
        return project(x, self.matrix(), out=out)

    def _tile(self, tokens: int) -> int:
        """How many rows to expand at a time, in a loop, or 0 for all at once."""
        outputs, inputs = self.shape
        half, cached = (rows // NF4_BLOCK * NF4_BLOCK for rows in (outputs // 2, _CPU_TILE // inputs))
        if not devices.on_cpu():
            return 0
        # Fresh memory for a large matrix costs ten times as much as a few tokens' product with it.
        if tokens <= FEW_TOKENS and 0 < cached <= half:
            return cached
        # Older compilers drop the tie on a CPU, but move nothing out of a loop.
        return half if jax.__version_info__ < _TIE_HOLDS else 0

    def _rows(self, first: Any, count: int) -> Self:
        """`count` rows from `first`, which is a multiple of the NF4 block."""
        start, groups = self._groups(first, count)
        codes, scale = (lax.dynamic_slice_in_dim(t, start, groups) for t in (self.codes, self.scale))
        return self.replace(codes=codes, scale=scale, shape=(count, self.shape[1]))

    def _groups(self, first: Any, count: int) -> tuple[Any, int]:
        """The first of the groups that hold those rows, and their number. A group shares a scale."""
        raise NotImplementedError


class Int8Rows(Quantized):
    """`codes` is [Out, In], and each row has a scale. With `activations`, so has each token."""

    activations: bool = struct.field(pytree_node=False, default=False)
    across: str | None = struct.field(pytree_node=False, default=None)  # A mesh's axis that splits `In`.

    @property
    def kind(self) -> str:
        return "int8-activations" if self.activations else "int8"

    def matrix(self) -> Float[Array, "Out In"]:
        return self.codes.astype(jnp.float32) * self.scale[:, None]

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        if self.activations or not can_stream(x, self.codes):
            return super().__call__(x, out)
        return _streamed(self, x).astype(out or x.dtype)

    def _product(self, x: Array, out: DTypeLike) -> Array:
        if not self.activations:
            return super()._product(x, out)
        return (_integer_product(x, self.codes, self.across) * self.scale).astype(out)

    def _tile(self, tokens: int) -> int:
        return 0 if self.activations else super()._tile(tokens)

    def _groups(self, first: Any, count: int) -> tuple[Any, int]:
        return first, count


@jax.custom_jvp
def _streamed(rows: Int8Rows, x: Float[Array, "... In"]) -> Float[Array, "... Out"]:
    return streamed_product(x, rows.codes) * rows.scale


@_streamed.defjvp
def _derivative_by_expanding(primals: tuple[Int8Rows, Array], tangents: tuple) -> tuple[Array, Array]:
    # A gradient has to expand the matrices, and the general path keeps that to one at a time.
    return jax.jvp(lambda rows, x: Quantized.__call__(rows, x, jnp.float32), primals, tangents)


class Fp8Rows(Int8Rows):
    """The bytes of `codes` are float8 E4M3, and each token is rounded to that too.

    With `is_native`, the device multiplies in float8. Only the fused blocks ask for it, as they are checked.
    """

    activations: bool = struct.field(pytree_node=False, default=True)
    is_native: bool = struct.field(pytree_node=False, default=False)

    @property
    def kind(self) -> str:
        return "fp8"

    def matrix(self) -> Float[Array, "Out In"]:
        return self.codes.view(FP8).astype(jnp.float32) * self.scale[:, None]

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        # With nothing to expand, the rounding is free to share a kernel with whatever made `x`.
        return self._product(x, out or x.dtype) if self.is_native else super().__call__(x, out)

    def _product(self, x: Array, out: DTypeLike) -> Array:
        return (_fp8_product(x, self.codes, self.across, self.is_native) * self.scale).astype(out)


class NF4Blocks(Quantized):
    """`codes` is [blocks, 32]. Blocks run on across the ends of rows, so any width will do."""

    @property
    def kind(self) -> str:
        return "nf4"

    def matrix(self) -> Float[Array, "Out In"]:
        levels = jnp.asarray(_NF4_PAIRS).at[self.codes].get(mode="promise_in_bounds")
        return (levels * self.scale[..., None, None]).ravel()[: self.size].reshape(self.shape)

    def _groups(self, first: Any, count: int) -> tuple[Any, int]:
        return first // NF4_BLOCK * self.shape[1], -(-count * self.shape[1] // NF4_BLOCK)


class NF4Rows(NF4Blocks):
    """The same weights in a form that a mesh can split: `codes` is [Out, blocks, bytes]."""

    def _groups(self, first: Any, count: int) -> tuple[Any, int]:
        return first, count


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def _scaled(x: Float[Array, "... In"], largest: int, across: str | None) -> tuple[Array, Array]:
    """Each token over the scale that brings its largest value to `largest`, and that scale."""
    x = x.astype(jnp.float32)
    scale = jnp.abs(x).max(-1, keepdims=True) / largest
    scale = scale if across is None else lax.pmax(scale, across)
    return (x / jnp.where(scale > 0, scale, 1)).clip(-largest, largest), scale


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _fp8_product(
    x: Float[Array, "... In"], codes: Int8[Array, "Out In"], across: str | None, is_native: bool
) -> Float[Array, "... Out"]:
    steps, scale = _scaled(x, FP8_MAX, across)
    rounded, weights = stored(steps.astype(FP8)), codes.view(FP8)  # XLA may drop a rounding that is undone.
    if is_native:
        return jnp.einsum("...i,oi->...o", rounded, weights, preferred_element_type=x.dtype) * scale
    return einsum("...i,oi->...o", rounded.astype(x.dtype), weights) * scale


@_fp8_product.defjvp
def _as_if_not_fp8(
    across: str | None, is_native: bool, primals: tuple[Array, Array], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    change = einsum("...i,oi->...o", tangents[0], primals[1].view(FP8))
    return _fp8_product(*primals, across, is_native), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _integer_product(
    x: Float[Array, "... In"], codes: Int8[Array, "Out In"], across: str | None
) -> Float[Array, "... Out"]:
    steps, scale = _scaled(x, 127, across)
    rounded = lax.round(steps).astype(jnp.int8)
    if not devices.on_cpu():
        # XLA's int8 product gave twice the right sums for some shapes on an H100. Bfloat16 holds any int8.
        return einsum("...i,oi->...o", rounded.astype(jnp.bfloat16), codes) * scale
    rows = rounded.reshape(-1, x.shape[-1])
    # For a single row, a CPU would first widen the whole matrix to 32 bits.
    padded = jnp.pad(rows, [(0, int(len(rows) == 1)), (0, 0)])
    sums = jnp.einsum("ti,oi->to", padded, codes, preferred_element_type=jnp.int32)[: len(rows)]
    return sums.reshape(*x.shape[:-1], len(codes)) * scale


@_integer_product.defjvp
def _as_if_unrounded(
    across: str | None, primals: tuple[Array, Array], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    # Rounding has no slope, which would leave adapters and states nothing to learn from.
    return _integer_product(*primals, across), einsum("...i,oi->...o", tangents[0], primals[1])
