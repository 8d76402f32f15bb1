"""Tiles of 64 rows on an NVIDIA GPU: their copies, products and masks, which all the kernels are made of.

Hopper has its own instructions for copies and products. Other cards take those in `portable.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from rwkv_jax.ops.wkv7 import portable
from rwkv_jax.ops.wkv7.modes import interpreting, is_portable
from rwkv_jax.ops.wkv7.portable import TILE, Ref

ROWS = 64
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)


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


def _is_portable_code() -> bool:
    """The interpreter has only Hopper's instructions, so there they stand in for the portable ones."""
    return is_portable() and not interpreting()


def fetch(source: Ref, target: Ref, arrived: Ref, *, rows: Array | None = None, is_run: bool = False) -> None:
    """Start to copy a tile or a vector into shared memory, or with `is_run` any contiguous bytes.

    A tile that may pass the end of its array needs the `rows` that are left. Those beyond hold anything.
    """
    options: dict[str, Any] = {"oob_mode": plgpu.OOBFillMode.PROMISE_IN_BOUNDS} if is_run else {}

    def at_once(own: Ref) -> None:
        plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(source, target, own, **options)
        plgpu.barrier_wait(own)

    if _is_portable_code():
        portable.start_copy(source, target, is_tile=len(target.shape) > 1 and not is_run, rows=rows)
    elif is_portable():
        pl.run_scoped(at_once, plgpu.Barrier())
    else:
        plgpu.copy_gmem_to_smem(source, target, arrived, **options)


def await_fetched(arrived: Ref, *, later: int = 0) -> None:
    """Portable copies tell no barrier, so this waits for all of them but the last `later`."""
    if _is_portable_code():
        portable.await_copies(later)
    elif not is_portable():
        plgpu.barrier_wait(arrived)


def copy_out(tile: Ref, target: Ref) -> None:
    (portable.copy_out if _is_portable_code() else plgpu.copy_smem_to_gmem)(tile, target)


def await_sent(*, read_only: bool = False) -> None:
    if not _is_portable_code():
        plgpu.wait_smem_to_gmem(0, wait_read_only=read_only)


def commit() -> None:
    """Order what the threads did to shared memory before the copies and products that follow."""
    if not _is_portable_code():  # There each store and each copy begins with a barrier.
        plgpu.commit_smem()


def fetch_windows(sources: Sequence[Ref], chunk: Array | int, targets: Ref, arrived: Ref) -> None:
    """Start to copy this program's tile of each source into a stack of tiles."""
    for i, source in enumerate(sources):
        fetch(window(source, chunk), targets.at[i], arrived)


def shared_tiles(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> pl.MemoryRef:
    return plgpu.SMEM(shape, dtype, transforms=portable.swizzled(shape[-1], jnp.dtype(dtype).itemsize))


def read(ref: Ref) -> Array:
    return plgpu.load(ref, layout=TILE)


def publish(*writes: tuple[Ref, Array]) -> None:
    """Store tiles where the next product or copy will see them."""
    for ref, tile in [(ref, tile.astype(jnp.bfloat16)) for ref, tile in writes]:
        ref[...] = tile
    commit()


def send(tile: Array, through: Ref, target: Ref, *, wait: bool = True) -> None:
    """Copy a tile out by way of shared memory, after waiting for the last to have left it."""
    if wait:
        await_sent(read_only=True)
    publish((through, tile))
    copy_out(through, target)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def product(*pairs: tuple[Array | Ref, Ref], onto: Array | None = None) -> Array:
    """`onto` plus the sum of the pairs' products, in float32. A right factor must be in shared memory."""

    def accumulate(total: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(total, left, right)

    if onto is None:
        onto = plgpu.layout_cast(jnp.zeros((ROWS, pairs[0][1].shape[1]), jnp.float32), TILE)
    if _is_portable_code():
        return functools.reduce(lambda total, pair: portable.multiply(total, *pair), pairs, onto)
    return pl.run_state(accumulate)(plgpu.ACC.init(onto))


def solve(triangle: Array, known: Array, system: Ref, *, upper: bool = False) -> Ref:
    """Solve X = triangle X + known, leaving X in the left half of `system`.

    Each round of elimination doubles the diagonal blocks that are solved. Every intermediate belongs to
    the solution of a smaller system, so none grows, as the triangle's powers do on repeated tokens.
    """
    both = jnp.concatenate([known, triangle.astype(jnp.float32)], axis=1)
    for size in (1, 2, 4, 8, 16):
        rounded = both.astype(jnp.bfloat16)
        if size < 16 and _is_portable_code():
            strips = _joining_strips(rounded[:, ROWS:], size, upper)
            both = portable.multiply_by_blocks(both, functools.reduce(jnp.add, strips), rounded)
        else:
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
    return jnp.concatenate(_joining_strips(tile, size, upper), axis=1)


def _joining_strips(tile: Array, size: int, upper: bool) -> list[Array]:
    """The same, 16 columns at a time."""

    def joins(i: Array, j: Array | int, size: int) -> Array:
        return ((i ^ j) >= size) & ((i ^ j) < 2 * size) & (i < j if upper else i > j)

    # Each warp holds 16 rows, so a mask is cheapest as a pattern within, and a choice of, 16 x 16 blocks.
    row = row_numbers()
    strips = [tile[:, start : start + 16] for start in range(0, 64, 16)]
    if size < 16:
        pattern = number(joins(across(row & 15, 16), down(column_numbers(16)), size))
        strips = [strip * pattern for strip in strips]
    chosen = [row >> 4 == j if size < 16 else joins(row >> 4, j, size // 16) for j in range(4)]
    return [s * across(number(c), 16) for s, c in zip(strips, chosen, strict=True)]
