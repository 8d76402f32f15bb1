"""Four-bit codes to their levels. A warp's threads hold the table, one entry each, and read it by shuffles."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm, vector
from jaxtyping import Array, UInt8

from rwkv_jax.ops.fused.launch import F32, Layout
from rwkv_jax.ops.wkv7.modes import interpreting


def look_up(codes: UInt8[Array, "..."], levels: Sequence[float], layout: Layout) -> list[Array]:
    """The levels of each byte's low half, and of its high half. `layout` holds four bytes to a register."""
    if interpreting():  # The interpreter has no warps.
        halves = codes & 15, codes >> 4
        return [sum(jnp.where(half == code, np.float32(x), 0) for code, x in enumerate(levels)) for half in halves]

    result = plgpu.ShapeDtypeStruct(codes.shape, F32, layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[result, result])
    def shuffled(_: Any, packed: Any) -> list[Any]:
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
        lane, entry = arith.andi(mgpu.thread_idx(), mgpu.c(15, i32)), mgpu.c(levels[0], f32)
        for code, level in enumerate(levels[1:], 1):
            is_own = arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(code, i32))
            entry = arith.select(is_own, mgpu.c(level, f32), entry)

        def level_at(word: Any, bit: int) -> Any:
            # A shuffle heeds five bits, and the warp holds the table twice, so nothing need be masked.
            source = arith.shrui(word, mgpu.c(bit, i32))
            return nvvm.shfl_sync(mgpu.c(-1, i32), entry, source, mgpu.c(31, i32), nvvm.ShflKind.idx)

        def half(first: int) -> Any:
            registers = np.empty_like(packed.registers)
            for index, four in np.ndenumerate(packed.registers):
                word = mgpu.utils.bitcast(four, i32)
                found = [level_at(word, bit) for bit in range(first, 32, 8)]
                registers[index] = vector.from_elements(ir.VectorType.get((4,), f32), found)
            return mgpu.FragmentedArray(_registers=registers, _layout=packed.layout, _is_signed=None)

        return [half(0), half(4)]

    return shuffled(codes)
