"""Four-bit codes to their levels. A warp's threads hold an entry of the table each, and shuffle."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm, vector
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.launch import F32, Layout, load
from rwkv_jax.ops.wkv7.gpu_tiles import Ref
from rwkv_jax.ops.wkv7.modes import interpreting


def by_blocks(vector: int) -> Layout:
    """For [rows, blocks, 8 * vector]: a row lies in one warp, and a block on eight of its threads."""
    return plgpu.Layout.TILED(plgpu.Tiling(((4, 4, 8 * vector), (vector,))), (-4,), (-3, -2), -1)


def load_in_blocks(vector: Ref) -> Float[Array, "blocks 64"]:
    if interpreting():  # The interpreter cannot reshape a reference.
        return vector[...].reshape(-1, 64)
    return load(vector.reshape(vector.shape[0] // 64, 64), by_blocks(8).reduce(0))


def look_up(held: Ref, levels: Sequence[float]) -> Float[Array, "rows blocks 64"]:
    """The levels of bytes [rows, blocks, 32], with each one's low half first."""
    codes, shape = load(held, by_blocks(4)), (*held.shape[:2], 64)
    if interpreting():  # The interpreter has no warps.
        halves = jnp.stack([codes & 15, codes >> 4], -1).reshape(shape)
        found = (jnp.where(halves == code, np.float32(level), 0) for code, level in enumerate(levels))
        return functools.reduce(jnp.add, found)

    @plgpu.inline_mgpu(
        arg_types=(by_blocks(4),), return_type=plgpu.ShapeDtypeStruct(shape, np.dtype(F32), by_blocks(8))
    )
    def shuffled(_: Any, packed: Any) -> Any:
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
        lane, entry = arith.andi(mgpu.thread_idx(), mgpu.c(15, i32)), mgpu.c(levels[0], f32)
        for code, level in enumerate(levels[1:], 1):
            is_own = arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(code, i32))
            entry = arith.select(is_own, mgpu.c(level, f32), entry)

        def level_at(word: Any, bit: int) -> Any:
            # A shuffle heeds five bits, and the warp holds the table twice, so nothing need be masked.
            source = arith.shrui(word, mgpu.c(bit, i32))
            return nvvm.shfl_sync(mgpu.c(-1, i32), entry, source, mgpu.c(31, i32), nvvm.ShflKind.idx)

        registers = np.empty_like(packed.registers)
        for index, four in np.ndenumerate(packed.registers):
            found = [level_at(mgpu.utils.bitcast(four, i32), bit) for bit in range(0, 32, 4)]
            registers[index] = vector.from_elements(ir.VectorType.get((8,), f32), found)
        return mgpu.FragmentedArray(_registers=registers, _layout=by_blocks(8).to_mgpu(), _is_signed=None)

    return shuffled(codes)
