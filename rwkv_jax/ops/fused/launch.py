"""What the fused kernels share: how they start, and how values are spread over a program's 128 threads."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.wkv7.gpu_tiles import Ref
from rwkv_jax.ops.wkv7.modes import interpreting, is_portable

BF16, F32 = jnp.bfloat16, jnp.float32
_PORTABLE_ROOM = 92 * 1024  # Of the 99 KiB that the smallest cards allow. Sums and alignment take the rest.

Layout = Any  # Pallas has no public type for these.


def kernel(
    body: Callable[..., None],
    outputs: Any,
    grid: Mapping[str, int],
    scratch: Sequence[Any] = (),
    sums: int = 2048,
    **mesh: Any,
) -> Callable[..., Any]:
    """`body` takes a reference for each argument, then one for `outputs`, each in its tree, then scratch.

    `sums` is the bytes of shared memory that are set aside for sums across warps.
    """

    def call(*arguments: Any) -> Any:
        inputs, before = jax.tree.flatten(arguments)
        results, after = jax.tree.flatten(outputs)

        def unpack(*refs: Ref) -> None:
            made = jax.tree.unflatten(after, refs[len(inputs) :][: len(results)])
            body(*jax.tree.unflatten(before, refs[: len(inputs)]), made, *refs[len(inputs) + len(results) :])

        unpack.__name__ = body.__name__  # Profiles show it.
        run = plgpu.kernel(
            unpack,
            out_type=[jax.ShapeDtypeStruct(t.shape, t.dtype) for t in results],
            scratch_types=list(scratch),
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                reduction_scratch_bytes=sums,
            ),
            **mesh,
        )
        return jax.tree.unflatten(after, run(*inputs))

    return call


def in_turn(counts: Sequence[int], work: Callable[[int, Array], None], program: Array | None = None) -> None:
    """Share programs among jobs. `work` is given a job's index, and the program's place in it."""
    program = lax.axis_index("program") if program is None else program
    if len(counts) == 1:
        return work(0, program)
    for index, (low, high) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        pl.when((program >= low) & (program < high))(functools.partial(work, index, program - low))


def has_room(buffers: Iterable[Any]) -> bool:
    """Whether shared memory holds these. If not, a kernel reads its weights where they lie."""
    return not is_portable() or sum(math.prod(t.shape) * t.dtype.itemsize for t in buffers) <= _PORTABLE_ROOM


def flat(width: int) -> Layout:
    """A vector that lies over all the threads, or if it does not divide so, over those of each warp."""
    if width % 256:
        return by_rows(32, 2).reduce(0)
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // 128, 8))


def by_rows(lanes: int, vector: int) -> Layout:
    """Each row of a matrix lies on `lanes` threads of one warp, which hold `vector` neighbours at a time."""
    rows = 32 // lanes
    if rows == 1:
        return plgpu.Layout.TILED(plgpu.Tiling(((4, 32 * vector), (vector,))), (-3,), (-2,), -1)
    tiling = plgpu.Tiling(((4 * rows, lanes * vector), (rows, lanes * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, (-5,), (-3, -2), -1)


def load(ref: Ref, layout: Layout) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """Write to global memory, even where a thread has less than four bytes, which newer JAX refuses."""
    if hasattr(plgpu, "store") and not interpreting():
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def spread(x: Array, axes: tuple[int, ...], shape: tuple[int, ...], layout: Layout) -> Array:
    """Broadcast `x`, whose axes become `axes` of the result."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), layout)


def rounded(x: Array) -> Array:
    """Rounded where the plain model stores it."""
    return x.astype(BF16).astype(F32)
