"""Tiles of 64 rows on a Hopper GPU: their products, their copies in shared memory, and masks for them."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

ROWS = 64
TILE = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)

Ref = Any  # Pallas has no public type that covers references and their slices.


def shared_tiles(*shape: int) -> pl.MemoryRef:
    """Shared memory in the layout that the tensor cores and the copy engine both read."""
    layout = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=layout)


def read(ref: Ref) -> Array:
    return plgpu.load(ref, layout=TILE)


def publish(*writes: tuple[Ref, Array]) -> None:
    """Store tiles where the next product or copy will see them."""
    for ref, tile in [(ref, tile.astype(jnp.bfloat16)) for ref, tile in writes]:
        ref[...] = tile
    plgpu.commit_smem()


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def product(*pairs: tuple[Array | Ref, Ref], onto: Array | None = None) -> Array:
    """`onto` plus the sum of the pairs' products, in float32. A right factor must be in shared memory."""

    def accumulate(total: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(total, left, right)

    if onto is None:
        onto = plgpu.layout_cast(jnp.zeros((ROWS, pairs[0][1].shape[1]), jnp.float32), TILE)
    return pl.run_state(accumulate)(plgpu.ACC.init(onto))


# Masks are tiles of 0 and 1 in bfloat16, made from vectors. Multiplying by one takes an instruction for
# two entries; comparing and selecting takes about eight.


def row_numbers() -> Int[Array, " 64"]:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=BY_ROW)


def column_numbers(count: int = 64) -> Int[Array, " count"]:
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=BY_COLUMN)


def across(by_row: Array, columns: int = 64) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(by_row, (ROWS, columns), (0,)), TILE)


def down(by_column: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(by_column, (ROWS, len(by_column)), (1,)), TILE)


def number(x: Int[Array, "..."] | Bool[Array, "..."], dtype: DTypeLike = jnp.bfloat16) -> Array:
    return x.astype(jnp.int32).astype(jnp.float32).astype(dtype)


def columns_between(low: Int[Array, " 64"], high: Int[Array, " 64"]) -> Array:
    """The mask of `low <= column < high`, with bounds for each row."""
    column = down(number(column_numbers()))
    margin = jnp.minimum(column - across(number(low - 1)), across(number(high)) - column)
    return jnp.minimum(jnp.maximum(margin, 0), 1)


def joining_blocks(tile: Array, size: int) -> Array:
    """The entries that join each pair of neighbouring diagonal blocks of `size`, below the diagonal."""

    def joins(i: Array, j: Array | int, size: int) -> Array:
        return ((i ^ j) >= size) & ((i ^ j) < 2 * size) & (i > j)

    # Each warp holds 16 rows, so a mask is cheapest as a pattern within, and a choice of, 16 x 16 blocks.
    row = row_numbers()
    strips = [tile[:, start : start + 16] for start in range(0, 64, 16)]
    if size < 16:
        pattern = number(joins(across(row & 15, 16), down(column_numbers(16)), size))
        strips = [strip * pattern for strip in strips]
    chosen = [row >> 4 == j if size < 16 else joins(row >> 4, j, size // 16) for j in range(4)]
    return jnp.concatenate([s * across(number(c), 16) for s, c in zip(strips, chosen, strict=True)], axis=1)
