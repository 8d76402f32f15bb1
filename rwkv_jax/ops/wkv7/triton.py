"""The WKV-7 kernels for NVIDIA GPUs from Ampere on, forward and backward, on Pallas's Triton back end.

One program walks one head of one sequence, a chunk at a time, with the state in registers.
"""

import functools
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


class Launch(NamedTuple):
    warps: int
    stages: int  # Each stage after the first holds a chunk's inputs in shared memory.


_FORWARD, _BACKWARD = Launch(warps=4, stages=2), Launch(warps=4, stages=1)


def wkv7_triton(
    x: Inputs, state: Matrix, starts: Starts, *, keep: bool = False, launch: Launch = _FORWARD
) -> tuple[Vectors, Matrix, Kept | None]:
    """With `keep`, it also returns what the backward kernel needs."""
    flat, begins = _flatten(x, starts)
    state, y, *kept = _walk_chunks(steps.forward, state, begins, flat, [BF16] * (3 if keep else 1), launch)
    return _unflatten(y, x.r.shape), state, Kept(*kept) if keep else None


def wkv7_triton_backward(
    x: Inputs, kept: Kept, starts: Starts, dy: Vectors, d_state: Matrix, *, launch: Launch = _BACKWARD
) -> tuple[Inputs, Matrix]:
    """The gradients of the inputs and of the start state."""
    flat, begins = _flatten((dy, *x), starts)
    d_state, *gradients = _walk_chunks(
        steps.backward, d_state, begins, [*kept, *flat], [t.dtype for t in x], launch, reverse=True
    )
    return Inputs(*(_unflatten(t, x.r.shape) for t in gradients)), d_state


def _flatten(vectors: Sequence[Vectors], starts: Starts) -> tuple[list[Array], Array]:
    vectors, starts = pad_time(vectors, starts, CHUNK)
    flat = [t.astype(BF16).reshape(*starts.shape, -1) for t in vectors]
    return flat, document_begins(starts).reshape(starts.shape)


def _unflatten(x: Array, shape: tuple[int, ...]) -> Vectors:
    return x[:, : shape[1]].reshape(shape)


def _walk_chunks(
    step: Callable[..., Sequence[Tile]],
    carried: Matrix,
    begins: Array,
    inputs: Sequence[Array],
    outputs: Sequence[DTypeLike],
    launch: Launch,
    *,
    reverse: bool = False,
) -> Sequence[Array]:
    """Scan `step` over each head's chunks. Returns what is carried, and then the outputs."""
    batch, rows, width = inputs[0].shape
    chunks = rows // CHUNK

    def wkv7(begins: Any, first: Any, *refs: Any) -> None:
        sources, (last, *targets) = refs[: len(inputs)], refs[len(inputs) :]

        def visit(count: Array, held: Tile) -> Tile:
            top = (chunks - 1 - count if reverse else count) * CHUNK
            here = pl.ds(top, CHUNK)
            bounds = begins[here][:, None], begins[top + CHUNK - 1]
            masks = steps.document_masks(_ALGEBRA, *(jnp.broadcast_to(t, (CHUNK, N)) for t in bounds))
            held, *results = step(_ALGEBRA, BF16, masks, held, *(ref[here, :] for ref in sources))
            for ref, tile in zip(targets, results, strict=False):
                ref[here, :] = tile.astype(ref.dtype)
            return held

        last[...] = lax.fori_loop(0, chunks, visit, first[...])

    moving = pl.BlockSpec((None, rows, N), lambda sequence, head: (sequence, 0, head))
    staying = pl.BlockSpec((None, None, N, N), lambda sequence, head: (sequence, head, 0, 0))
    for_all_heads = pl.BlockSpec((None, rows), lambda sequence, head: (sequence, 0))
    return pl.pallas_call(
        wkv7,
        out_shape=[like(carried, F32), *(like(inputs[0], dtype) for dtype in outputs)],
        grid=(batch, width // N),
        in_specs=[for_all_heads, staying, *[moving] * len(inputs)],
        out_specs=[staying, *[moving] * len(outputs)],
        compiler_params=None if interpreting() else _compiler_params(launch),
        name="wkv7_triton_backward" if reverse else "wkv7_triton",
    )(begins, carried, *inputs)


def _compiler_params(launch: Launch) -> Any:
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


def _indices() -> tuple[Numbers, Numbers]:
    row, column = (lax.broadcasted_iota(jnp.int32, (CHUNK, N), axis) for axis in (0, 1))
    return row, column


_ALGEBRA = steps.Algebra(_product, _sums, jnp.transpose, _indices)
