"""The WKV-7 kernels for NVIDIA GPUs from Ampere on, forward and backward, on Pallas's Triton back end.

`steps.py` has the maths. The kernels use only Pallas's core, so its plain interpreter runs them on any JAX.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax.ops.wkv7 import steps
from rwkv_jax.ops.wkv7.inputs import (
    CHUNK,
    Inputs,
    Kept,
    Matrix,
    Starts,
    Vectors,
    document_begins,
    like,
    pad_time,
)
from rwkv_jax.ops.wkv7.modes import interpreting
from rwkv_jax.ops.wkv7.steps import Numbers, Tile

N = 64
BF16, F32 = jnp.bfloat16, jnp.float32

Ref = Any  # Pallas has no public type that covers references and their slices.
Step = Callable[..., Sequence[Tile]]


class Launch(NamedTuple):
    warps: int
    stages: int  # Each stage after the first holds a chunk's inputs in shared memory.


_FORWARD, _CHAIN, _REST = Launch(warps=4, stages=2), Launch(warps=4, stages=1), Launch(warps=4, stages=1)


def wkv7_triton(
    x: Inputs, state: Matrix, starts: Starts, *, keep: bool = False
) -> tuple[Vectors, Matrix, Kept | None]:
    """With `keep`, it also returns what the backward kernels need."""
    flat, begins = _flatten(x, starts)
    step, launch, outputs = (steps.keeping, _CHAIN, 3) if keep else (steps.forward, _FORWARD, 1)
    state, y, *kept = _walk_chunks(step, launch, begins, state, flat, outputs)
    return _unflatten(y, x.r.shape), state, Kept(*kept) if keep else None


def wkv7_triton_backward(
    x: Inputs, kept: Kept, starts: Starts, dy: Vectors, d_state: Matrix
) -> tuple[Inputs, Matrix]:
    """The gradients of the inputs and of the start state. As one kernel, it would spill most of its tiles."""
    flat, begins = _flatten((dy, *x), starts)
    d_state, dz, dx, dv = _walk_chunks(steps.backward_chain, _CHAIN, begins, d_state, flat, 3, reverse=True)
    inputs = [dz, dx, *kept, *flat]
    db, dk, *partial = _each_chunk(steps.backward_keys, begins, inputs, [BF16, BF16, F32, F32])
    dr, da, dw = _each_chunk(
        steps.backward_queries, begins, [*partial, *inputs[1:]], [BF16, BF16, x.log_w.dtype]
    )
    return Inputs(*(_unflatten(t, x.r.shape) for t in (dr, dw, dk, dv, da, db))), d_state


def _flatten(vectors: Sequence[Vectors], starts: Starts) -> tuple[list[Array], Array]:
    vectors, starts = pad_time(vectors, starts, CHUNK)
    flat = [t.astype(BF16).reshape(*starts.shape, -1) for t in vectors]
    return flat, document_begins(starts).reshape(starts.shape)


def _unflatten(x: Array, shape: tuple[int, ...]) -> Vectors:
    return x[:, : shape[1]].reshape(shape)


def _walk_chunks(
    step: Step,
    launch: Launch,
    begins: Array,
    carried: Matrix,
    inputs: Sequence[Array],
    outputs: int,
    *,
    reverse: bool = False,
) -> Sequence[Array]:
    """Scan `step` over each head's chunks. Returns what is carried, and then its first `outputs` results."""
    batch, rows, width = inputs[0].shape
    chunks = rows // CHUNK

    def kernel(begins: Ref, first: Ref, *refs: Ref) -> None:
        sources, (last, *targets) = refs[: len(inputs)], refs[len(inputs) :]

        def visit(count: Array, held: Tile) -> Tile:
            top = (chunks - 1 - count if reverse else count) * CHUNK
            here = pl.ds(top, CHUNK)
            held, *results = step(_ALGEBRA, BF16, _masks(begins, top), held, *(t[here, :] for t in sources))
            for ref, tile in zip(targets, results[:outputs], strict=True):
                ref[here, :] = tile.astype(BF16)
            return held

        last[...] = lax.fori_loop(0, chunks, visit, first[...])

    moving = pl.BlockSpec((None, rows, N), lambda sequence, head: (sequence, 0, head))
    staying = pl.BlockSpec((None, None, N, N), lambda sequence, head: (sequence, head, 0, 0))
    for_all_heads = pl.BlockSpec((None, rows), lambda sequence, head: (sequence, 0))
    return pl.pallas_call(
        kernel,
        out_shape=[like(carried, F32), *[like(inputs[0], BF16)] * outputs],
        grid=(batch, width // N),
        in_specs=[for_all_heads, staying, *[moving] * len(inputs)],
        out_specs=[staying, *[moving] * outputs],
        compiler_params=_compiler_params(launch),
        name=f"wkv7_{step.__name__}",
    )(begins, carried, *inputs)


def _each_chunk(
    step: Step, begins: Array, inputs: Sequence[Array], outputs: Sequence[DTypeLike]
) -> Sequence[Array]:
    """Map `step` over every head's chunks, with a program for each."""
    batch, rows, width = inputs[0].shape

    def kernel(begins: Ref, *refs: Ref) -> None:
        results = step(_ALGEBRA, BF16, _masks(begins, 0), *(ref[...] for ref in refs[: len(inputs)]))
        for ref, tile in zip(refs[len(inputs) :], results, strict=True):
            ref[...] = tile.astype(ref.dtype)

    block = pl.BlockSpec((None, CHUNK, N), lambda chunk, sequence, head: (sequence, chunk, head))
    for_all_heads = pl.BlockSpec((None, CHUNK), lambda chunk, sequence, head: (sequence, chunk))
    return pl.pallas_call(
        kernel,
        out_shape=[like(inputs[0], dtype) for dtype in outputs],
        grid=(rows // CHUNK, batch, width // N),
        in_specs=[for_all_heads, *[block] * len(inputs)],
        out_specs=[block] * len(outputs),
        compiler_params=_compiler_params(_REST),
        name=f"wkv7_{step.__name__}",
    )(begins, *inputs)


def _masks(begins: Ref, top: Array | int) -> steps.Masks:
    bounds = begins[pl.ds(top, CHUNK)][:, None], begins[top + CHUNK - 1]
    return steps.document_masks(_ALGEBRA, *(jnp.broadcast_to(t, (CHUNK, N)) for t in bounds))


def _compiler_params(launch: Launch) -> Any:
    if interpreting():
        return None
    from jax.experimental.pallas.triton import CompilerParams

    # JAX warns when it lowers the caller's program, which is after any `catch_warnings` here would end.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    return CompilerParams(num_warps=launch.warps, num_stages=launch.stages)


def _product(x: Tile, y: Tile, dtype: DTypeLike = BF16, *, transpose: bool = False) -> Tile:
    axes = ((1,), (int(transpose),)), ((), ())
    return lax.dot_general(
        x.astype(dtype), y.astype(dtype), axes, precision=lax.Precision.DEFAULT, preferred_element_type=F32
    )


def _sums(ones: Tile, y: Tile) -> Tile:
    """Two bfloat16 parts keep 16 bits of a float32, and stay on the tensor cores."""
    high = y.astype(BF16)
    parts = [high] if y.dtype == BF16 else [y - high, high]
    return functools.reduce(jnp.add, (_product(ones, part) for part in parts))


def _exp(x: Tile) -> Tile:
    return lax.exp2(x * math.log2(math.e))  # A GPU has an instruction for this, and `exp` takes several more.


def _indices() -> tuple[Numbers, Numbers]:
    row, column = (lax.broadcasted_iota(jnp.int32, (CHUNK, N), axis) for axis in (0, 1))
    return row, column


_ALGEBRA = steps.Algebra(_product, _sums, jnp.transpose, _exp, _indices)
