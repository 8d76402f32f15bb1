"""The products and copies that every NVIDIA GPU has from Ampere on: `mma` and `cp.async`.

Pallas picks a copy's instruction by the card, and its `cp.async` takes no ragged or short slice. These copies
are the same on all cards, so a run on one tests them for the rest.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm
from jaxtyping import Array

Ref = Any  # Pallas has no public type that covers references and their slices.

TILE = plgpu.Layout.WGMMA
_THREADS, _BYTES = 128, 16  # Of a program, and of what a thread copies at once.
_SCALAR = plgpu.Layout.WG_SPLAT(())
# Newer JAX takes a reference to be written unless told otherwise, and refuses that for an input.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
# For a copy in which only some threads take part. A branch would do, but JAX 0.11.2 lets LLVM put the next
# barrier in both of its arms, and then a warp hangs.
_SOME_COPY_IN = "@$2 cp.async.cg.shared.global [$1], [$0], 16;"
_SOME_COPY_OUT = """{
    .reg .b32 a, b, c, d;
    @$2 ld.shared.v4.b32 {a, b, c, d}, [$1];
    @$2 st.global.v4.b32 [$0], {a, b, c, d};
}"""


def swizzled(columns: int, itemsize: int) -> tuple[Any, ...]:
    """The layout of a tile in shared memory, which the tensor cores and the copies both read."""
    width = min(columns, 128 // itemsize)
    return plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(itemsize * width)  # type: ignore[abstract]


def multiply(total: Array, left: Array | Ref, right: Ref) -> Array:
    """`total + left @ right`, with tiles in registers laid out as for `wgmma`."""
    lhs, rhs = plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16)
    left = _relabelled(left, lhs) if isinstance(left, Array) else plgpu.load(left, layout=lhs)
    return plgpu.mma(total, left, plgpu.load(right, layout=rhs))


def multiply_by_blocks(total: Array, blocks: Array, right: Array) -> Array:
    """The same for a block-diagonal left factor, given as its four 16 x 16 blocks one above another.

    A warp then needs only its own rows of `right`, so they never pass through shared memory.
    """
    lhs, rhs = plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16)
    return plgpu.mma(total, _relabelled(blocks, lhs), _relabelled(right, rhs, 16, _turned))


def _turned(register: Any) -> Any:
    """Transpose the 8 x 8 entries that a warp holds in this register."""
    word = mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32))
    code = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    turned = llvm.inline_asm(word.type, [word], code, "=r,r", has_side_effects=True)
    return mgpu.utils.bitcast(turned, register.type)


def _relabelled(
    tile: Array, layout: Any, rows: int = 64, change: Callable[[Any], Any] | None = None
) -> Array:
    """The layouts keep their 8 x 8 pieces in the same order, so no register moves."""
    result = plgpu.ShapeDtypeStruct((rows, tile.shape[1]), tile.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)
    def relabel(_: Any, x: Any) -> Any:
        registers = np.frompyfunc(change, 1, 1)(x.registers) if change else x.registers
        registers = registers.reshape(layout.to_mgpu().registers_shape(result.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return relabel(plgpu.layout_cast(tile, TILE))


def start_copy(source: Ref, target: Ref, *, is_tile: bool, rows: Array | None = None) -> None:
    """Start to copy into shared memory. If only the first `rows` of a tile exist, the last is repeated."""

    def copy(far: Any, near: Any) -> None:
        nvvm.cp_async_shared_global(near, far, _BYTES, nvvm.LoadCacheModifierKind.CG)

    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()  # Other warps may still be reading the target.
    _for_each_piece(copy, _SOME_COPY_IN, _READ_ONLY, source, target, is_tile, rows)
    plgpu.inline_mgpu()(_commit)()


def _commit(_: Any) -> None:
    nvvm.cp_async_commit_group()


def await_copies(but: int = 0) -> None:
    """Wait for all that have started, but for the last few."""
    plgpu.inline_mgpu()(lambda context: context.await_cp_async_copy(but))()


def copy_out(tile: Ref, target: Ref) -> None:
    """From shared memory, through registers."""

    def copy(far: Any, near: Any) -> None:
        piece = ir.VectorType.get((_BYTES // 4,), ir.IntegerType.get_signless(32))
        llvm.store(llvm.load(piece, near, alignment=_BYTES), far, alignment=_BYTES)

    _for_each_piece(copy, _SOME_COPY_OUT, plgpu.RefType(), target, tile, True, None)


def _for_each_piece(
    copy: Callable[[Any, Any], None],
    some_copy: str,
    far_type: Any,
    far: Ref,
    near: Ref,
    is_tile: bool,
    rows: Array | None,
) -> None:
    """Call `copy` with the addresses of each of a thread's pieces, in global and in shared memory."""
    shape, itemsize = near.shape, near.dtype.itemsize
    size = math.prod(shape) * itemsize
    assert size % _BYTES == 0
    limit = () if rows is None else (rows,)
    types = (
        far_type,
        plgpu.RefType(swizzled(shape[-1], itemsize) if is_tile else ()),
        *(_SCALAR for _ in limit),
    )

    @plgpu.inline_mgpu(arg_types=types)
    def each_piece(_: Any, far: Any, near: Any, *limit: Any) -> None:
        thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False)
        pieces = _of_tile(thread, itemsize, far, near, *limit) if is_tile else _of_run(thread, size)
        bases = llvm.addrspacecast(llvm.PointerType.get(address_space=1), _start(far)), _start(near)
        for threads, *offsets in pieces:
            addresses = [_moved(base, *offset) for base, offset in zip(bases, offsets, strict=True)]
            if threads >= _THREADS:
                copy(*addresses)
            else:
                takes_part = (thread < threads).registers.item()
                mgpu.utils.inline_ptx(some_copy, *addresses, takes_part, has_side_effects=True)

    each_piece(far, near, *limit)


# How many threads take part, and for each memory an offset in bytes: a thread's own part, and a constant.
Pieces = Iterator[tuple[int, tuple[Any, int], tuple[Any, int]]]


def _of_run(thread: Any, size: int) -> Pieces:
    own = thread * _BYTES
    for first in range(0, size, _THREADS * _BYTES):
        yield (size - first) // _BYTES, (own, first), (own, first)


def _of_tile(thread: Any, itemsize: int, far: Any, near: Any, rows: Any = None) -> Pieces:
    """In shared memory it is [bands, blocks, 8, width], and a row's pieces are permuted by its number."""
    bands, blocks, _, columns = near.type.shape
    strides = ([itemsize * s for s in t.type.get_strides_and_offset()[0]] for t in (near, far))
    (band, block, *_), (pitch, _) = strides
    across = (width := itemsize * columns) // _BYTES
    row, piece = thread // across, thread % across
    within = row % 8 * width
    shared = row // 8 * band + within + (piece ^ (within // 128)) * _BYTES
    for first in range(0, 8 * bands, _THREADS // across):
        source, skipped = row, first
        if rows is not None:
            last = mgpu.FragmentedArray.splat(rows.registers.item(), (), is_signed=False) - 1
            source, skipped = (row + first).min(last), 0
        for column in range(blocks):
            yield (
                (8 * bands - first) * across,
                (source * pitch + piece * _BYTES, skipped * pitch + column * width),
                (shared, first // 8 * band + column * block),
            )


def _start(ref: Any) -> Any:
    return mgpu.utils.memref_ptr(ref)


def _moved(pointer: Any, *offsets: Any) -> Any:
    own, constant = offsets
    for offset in (own.registers.item(), constant):
        pointer = mgpu.utils.getelementptr(pointer, [offset], ir.IntegerType.get_signless(8))
    return pointer
