"""Rows' products with one vector on the tensor cores, which spares widening each weight to float32."""

from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Float

from rwkv_jax.ops.fused.launch import F32, by_rows
from rwkv_jax.ops.wkv7.modes import interpreting

_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
# Two of a word's int8 as float16. With 128 added, each becomes the low byte of 1024, and 1152 is taken off.
_WIDEN = """{
    .reg .b32 raised, offset;
    xor.b32 raised, $1, 0x80808080;
    prmt.b32 raised, raised, 0x64, BYTES;
    mov.b32 offset, 0x64806480;
    sub.f16x2 $0, raised, offset;
}"""


def dots(rows: Float[Array, "R K"], x: Float[Array, " K"], lanes: int, size: int) -> Float[Array, "R parts"]:
    """Parts whose sum is `rows @ x`. Both are laid out by `by_rows(lanes, size)`.

    Both are bfloat16, or else `rows` are int8 and `x` is float16.

    What four neighbouring threads hold of two rows and of `x` are two rows of a left factor and a column of
    a right one. So no value moves, and the sums that are wanted lie on the product's two diagonals.
    """
    if interpreting():
        return (rows.astype(F32) * x.astype(F32)).reshape(len(rows), -1, 2 * lanes).sum(1)
    layout, parts = by_rows(lanes, size), by_rows(lanes, 2)
    result = plgpu.ShapeDtypeStruct((len(rows), 2 * lanes), np.dtype(F32), parts)
    mma = _MMA.replace("TYPE", "f16" if (is_narrow := rows.dtype == np.int8) else "bf16")

    @plgpu.inline_mgpu(arg_types=(layout, layout.reduce(0)), return_type=result)
    def multiply(_: Any, rows: Any, x: Any) -> Any:
        own, right = [_words(row) for row in rows.registers], _words(x.registers)
        own = list(map(_widened, own)) if is_narrow else own
        pairs = [own[at : at + 2] for at in range(0, len(own), 2)]
        sums = [each for pair in pairs for each in _sums(mma, pair[0], pair[-1], right)]
        registers = np.empty(parts.to_mgpu().registers_shape(result.shape), object)
        registers.flat = [_on_diagonal(*pair) for pair in sums[: len(own)]]
        return mgpu.FragmentedArray(_registers=registers, _layout=parts.to_mgpu(), _is_signed=None)

    return multiply(rows, x)


def _words(registers: np.ndarray) -> list[Any]:
    count = mgpu.utils.bitwidth(registers.flat[0].type) // 32
    kind = ir.VectorType.get((count,), ir.IntegerType.get_signless(32))
    vectors = [vector.bitcast(kind, register) for register in registers.flat]
    return [vector.extract(each, [], [at]) for each in vectors for at in range(count)]


def _widened(words: list[Any]) -> list[Any]:
    codes = [_WIDEN.replace("BYTES", order) for order in ("0x4140", "0x4342")]
    return [llvm.inline_asm(word.type, [word], code, "=r,r") for word in words for code in codes]


def _sums(mma: str, upper: list[Any], lower: list[Any], right: list[Any]) -> tuple[list[Any], list[Any]]:
    f32, four = ir.F32Type.get(), ir.Type.parse("!llvm.struct<(f32, f32, f32, f32)>")
    total = [mgpu.c(0, f32)] * 4
    for at in range(0, len(right), 2):
        given = [upper[at], lower[at], upper[at + 1], lower[at + 1], *right[at : at + 2], *total]
        made = llvm.inline_asm(four, given, mma, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", has_side_effects=True)
        total = [llvm.extractvalue(f32, made, [index]) for index in range(4)]
    return total[:2], total[2:]


def _on_diagonal(first: Any, second: Any) -> Any:
    """A thread holds two neighbouring columns of one row. Those off the diagonal become zero."""
    lane = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False) % 32
    zero = mgpu.c(0, first.type)
    kept = [
        arith.select((lane // 4 == lane % 4 * 2 + at).registers.item(), value, zero)
        for at, value in enumerate((first, second))
    ]
    return vector.from_elements(ir.VectorType.get((2,), first.type), kept)
