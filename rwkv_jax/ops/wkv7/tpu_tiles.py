"""Tiles of 64 x 128 on a TPU, which hold two heads' matrices side by side, and the grid that walks them.

Every value is a whole 32-bit tile, since that is all that some generations' vector units take. Only the
operands of products are narrowed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from rwkv_jax.ops.wkv7.inputs import CHUNK, Matrix, Starts, Vectors, document_begins, like
from rwkv_jax.ops.wkv7.steps import Algebra, document_masks, only

N, LANES = 64, 128
F32 = jnp.float32
# A chunk is a chain of dependent products. Several tiles in a grid step give the scheduler several chains.
_MOST_TILES = 4

Tile = Float[Array, "64 128"]
Flat = Float[Array, "B rows pairs*128"]


def flatten(x: Vectors) -> Flat:
    """Zeros fill the last chunk, and stand beside an odd head."""
    batch, length, heads, _ = x.shape
    return jnp.pad(x.reshape(batch, length, -1), [(0, 0), (0, -length % CHUNK), (0, heads % 2 * N)])


def unflatten(x: Flat, shape: tuple[int, ...]) -> Vectors:
    return x[:, : shape[1], : shape[2] * N].reshape(shape)


def walk_chunks(
    step: Callable[..., Sequence[Tile]],
    carried: Matrix,
    starts: Starts,
    inputs: Sequence[Flat],
    outputs: Sequence[DTypeLike],
    *,
    name: str,
    reverse: bool = False,
) -> tuple[Matrix, list[Flat]]:
    """Scan `step(masks, carried, *input tiles) -> (carried, *output tiles)` over each pair's chunks."""
    batch, rows, width = inputs[0].shape
    chunks, pairs = rows // CHUNK, width // LANES
    tiles = max(count for count in range(1, _MOST_TILES + 1) if pairs % count == 0)
    block = None, CHUNK, tiles * LANES

    def kernel(begins: Any, first: Any, *refs: Any) -> None:
        sources, (held, *targets) = refs[: len(inputs)], refs[len(inputs) :]

        # This output's block is the same all along the last axis, so it stays in VMEM until that ends.
        @pl.when(pl.program_id(2) == 0)
        def begin() -> None:
            held[...] = first[...]

        last_begin = jnp.broadcast_to(begins[CHUNK - 1 :, :], (CHUNK, LANES))
        masks = document_masks(ALGEBRA, begins[...], last_begin)
        blocks = [ref[...].astype(F32) for ref in (held, *sources)]
        results = [step(masks, *(t[:, at : at + LANES] for t in blocks)) for at in range(0, block[2], LANES)]
        for index, ref in enumerate((held, *targets)):
            ref[...] = jnp.concatenate([result[index] for result in results], axis=1).astype(ref.dtype)

    def chunk(at: Array) -> Array:
        return chunks - 1 - at if reverse else at

    moving = pl.BlockSpec(block, lambda sequence, group, at: (sequence, chunk(at), group))
    staying = pl.BlockSpec(block, lambda sequence, group, at: (sequence, 0, group))
    for_all_heads = pl.BlockSpec((None, CHUNK, LANES), lambda sequence, group, at: (sequence, chunk(at), 0))
    # Spreading a column over the lanes is slow inside a kernel, so it is done here.
    begins = document_begins(jnp.pad(starts, [(0, 0), (0, rows - starts.shape[1])]))
    begins = jnp.broadcast_to(begins.reshape(batch, rows, 1), (batch, rows, LANES))
    by_value = carried.swapaxes(1, 2)

    @_rows_apart
    def call(*arrays: Array) -> list[Array]:
        run = pl.pallas_call(
            kernel,
            out_shape=[like(arrays[1], F32), *(like(arrays[2], dtype) for dtype in outputs)],
            grid=(len(arrays[0]), pairs // tiles, chunks),
            in_specs=[for_all_heads, staying, *[moving] * len(inputs)],
            out_specs=[staying, *[moving] * len(outputs)],
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
            name=name,
        )
        return list(run(*arrays))

    last, *results = call(begins, flatten(by_value), *inputs)
    return unflatten(last, by_value.shape).swapaxes(1, 2), results


def _rows_apart(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Make `vmap` enlarge the batch. Pallas's own rule adds a grid axis, which its interpreter cannot run."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def merged(size: int, mapped: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        whole = (
            t if is_mapped else lax.broadcast(t, (size,)) for t, is_mapped in zip(arrays, mapped, strict=True)
        )
        results = wrapped(*(lax.collapse(t, 0, 2) for t in whole))
        return [t.reshape(size, -1, *t.shape[1:]) for t in results], [True] * len(results)

    return wrapped


def indices() -> tuple[Int[Array, "64 128"], Int[Array, "64 128"]]:
    """Each entry's row and column in its own head's matrix."""
    row, lane = (lax.broadcasted_iota(jnp.int32, (CHUNK, LANES), axis) for axis in (0, 1))
    return row, lane & (N - 1)


def product(x: Tile, y: Tile, dtype: DTypeLike = F32, *, transpose: bool = False) -> Tile:
    """Each head's x y, or x y^T, in one pass through the 128-wide matrix unit."""
    # Unless told otherwise, the unit rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if dtype == F32 else lax.Precision.DEFAULT
    axes = ((1,), (int(transpose),)), ((), ())
    return lax.dot_general(
        x.astype(dtype), _diagonal(y).astype(dtype), axes, precision=precision, preferred_element_type=F32
    )


def transposed(x: Tile) -> Tile:
    both = _diagonal(x).T
    return both[:CHUNK] + both[CHUNK:]


def _diagonal(x: Tile) -> Float[Array, "128 128"]:
    """[P | Q] as the blocks [[P, 0], [0, Q]], so that a product keeps the heads apart."""
    lane = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return jnp.concatenate([only(lane < N, x), only(lane >= N, x)], axis=0)


ALGEBRA = Algebra(product, product, transposed, jnp.exp, indices)
