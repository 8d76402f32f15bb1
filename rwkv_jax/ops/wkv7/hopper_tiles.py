"""Tiles of 64 rows on a Hopper GPU: their copies, products and masks, which both kernels are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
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


def for_each_head(
    body: Callable[..., None], outputs: Sequence[Array], scratch: Sequence[Any], batch: int, heads: int
) -> Callable[..., Any]:
    """A kernel with a program for each head of each sequence, and results shaped like `outputs`."""
    return plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(t.shape, t.dtype) for t in outputs],
        scratch_types=list(scratch),
        grid=(batch, heads),
        grid_names=("sequence", "head"),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )


def window(ref: Ref, chunk: Array | int) -> Ref:
    """This program's tile of a [B, T, H * 64] array."""
    sequence, head = lax.axis_index("sequence"), lax.axis_index("head")
    return ref.at[sequence, pl.ds(chunk * ROWS, ROWS), pl.ds(head * ROWS, ROWS)]


def fetch_windows(sources: Sequence[Ref], chunk: Array | int, targets: Ref, arrived: Ref) -> None:
    """Start to copy this program's tile of each source into a stack of tiles."""
    for i, source in enumerate(sources):
        plgpu.copy_gmem_to_smem(window(source, chunk), targets.at[i], arrived)


def shared_tiles(*shape: int) -> pl.MemoryRef:
    """Shared memory in the layout that the tensor cores and the copy engine both read."""
    width = min(shape[-1], 64)
    layout = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=layout)


def read(ref: Ref) -> Array:
    return plgpu.load(ref, layout=TILE)


def publish(*writes: tuple[Ref, Array]) -> None:
    """Store tiles where the next product or copy will see them."""
    for ref, tile in [(ref, tile.astype(jnp.bfloat16)) for ref, tile in writes]:
        ref[...] = tile
    plgpu.commit_smem()


def send(tile: Array, through: Ref, target: Ref, *, wait: bool = True) -> None:
    """Copy a tile out by way of shared memory, after waiting for the last to have left it."""
    if wait:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    publish((through, tile))
    plgpu.copy_smem_to_gmem(through, target)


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


def solve(triangle: Array, known: Array, system: Ref, *, upper: bool = False) -> Ref:
    """Solve X = triangle X + known, leaving X in the left half of `system`.

    Each round of elimination doubles the diagonal blocks that are solved. Every intermediate belongs to
    the solution of a smaller system, so none grows, as the triangle's powers do on repeated tokens.
    """
    both = jnp.concatenate([known, triangle.astype(jnp.float32)], axis=1)
    for size in (1, 2, 4, 8, 16):
        rounded = both.astype(jnp.bfloat16)
        publish((system, rounded))
        both = product((_joining_blocks(rounded[:, ROWS:], size, upper), system), onto=both)
    x, known = system.at[:, pl.ds(0, ROWS)], both[:, :ROWS]
    publish((x, known))
    publish((x, product((_joining_blocks(both[:, ROWS:].astype(jnp.bfloat16), 32, upper), x), onto=known)))
    return x


def split_digits(tile: Array) -> tuple[Array, Array]:
    """Two bfloat16 tiles whose sum keeps 16 bits of a float32 one."""
    high = tile.astype(jnp.bfloat16)
    return high, (tile - high).astype(jnp.bfloat16)


def solve_refined(
    query: tuple[Ref, Array],
    from_state: tuple[Bool[Array, " 64"], Ref, Ref],
    from_values: tuple[Ref, Array, Ref],
    from_itself: tuple[Ref, Array],
    system: Ref,
    row: Array,
    *,
    upper: bool = False,
) -> Ref:
    """Solve X = rows * Q S^T + (mask * Q K^T) V + (mask * Q B^T) X, though its terms nearly cancel.

    The three terms are (rows, *S), (K, mask, V) and (B, mask), with Q and S from `split_digits`.
    X is left in the right half of `system`.
    """

    def meet(key: Ref, *more: tuple[Ref, Ref]) -> Array:
        return product(*((part, transposed(key)) for part in query), *more)

    triangle = meet(from_itself[0]).astype(jnp.bfloat16) * from_itself[1]
    inverse = solve(triangle, columns_between(row, row + 1).astype(jnp.float32), system, upper=upper)

    (rows, high, low), (keys, mask, values) = from_state, from_values
    known = meet(high, (query[0], transposed(low))) * across(number(rows, jnp.float32))
    known = product(*((part * mask, values) for part in split_digits(meet(keys))), onto=known)

    x = system.at[:, pl.ds(ROWS, ROWS)]
    publish((x, known))
    rough = product((inverse, x)).astype(jnp.bfloat16)
    publish((x, rough))
    publish((x, product((triangle, x), onto=known - rough)))  # The residual.
    publish((x, product((inverse, x), onto=rough.astype(jnp.float32))))
    return x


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


def _joining_blocks(tile: Array, size: int, upper: bool) -> Array:
    """The entries that join each pair of neighbouring diagonal blocks of `size`, below them or above."""

    def joins(i: Array, j: Array | int, size: int) -> Array:
        return ((i ^ j) >= size) & ((i ^ j) < 2 * size) & (i < j if upper else i > j)

    # Each warp holds 16 rows, so a mask is cheapest as a pattern within, and a choice of, 16 x 16 blocks.
    row = row_numbers()
    strips = [tile[:, start : start + 16] for start in range(0, 64, 16)]
    if size < 16:
        pattern = number(joins(across(row & 15, 16), down(column_numbers(16)), size))
        strips = [strip * pattern for strip in strips]
    chosen = [row >> 4 == j if size < 16 else joins(row >> 4, j, size // 16) for j in range(4)]
    return jnp.concatenate([s * across(number(c), 16) for s, c in zip(strips, chosen, strict=True)], axis=1)
