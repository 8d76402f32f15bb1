"""The forward kernel of RWKV-5 and RWKV-6 for NVIDIA GPUs, on Pallas's Mosaic GPU back end.

One program walks one head of one sequence, a chunk at a time, with the state in registers as [value, key].
docs/kernels.md gives the plan.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.wkv6.plain import FORGET, Inputs, Matrix
from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref, across, number, product, publish, read, transposed, window
from rwkv_jax.ops.wkv7.inputs import CHUNK, Starts, Vectors, pad_time

N = 64
BF16, F32 = jnp.bfloat16, jnp.float32


class Scratch(NamedTuple):
    """Shared memory: 11 tiles of 8 KiB, which lets two programs share a multiprocessor."""

    inputs: Ref  # r, log_w, k and v. Chunks take turns between two copies.
    work: Ref  # The scaled keys, the state, and y on its way out.
    starts: Ref
    arrived: Ref


def wkv6_gpu(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    batch, length, heads, _ = x.r.shape
    log_w = jnp.where(starts[..., None, None], FORGET, jnp.maximum(x.log_w, FORGET))
    vectors, starts = pad_time((x.r, log_w, x.k, x.v), starts, CHUNK)
    flat = [t.astype(BF16).reshape(batch, -1, heads * N) for t in vectors]
    scratch = Scratch(
        tiles.shared_tiles(2, len(flat), CHUNK, N),
        tiles.shared_tiles(1, 3, CHUNK, N),
        plgpu.SMEM((CHUNK,), jnp.int32),
        plgpu.Barrier(num_arrivals=len(flat) + 1),
    )
    boost = jnp.broadcast_to(x.u, (heads, N)).astype(F32)
    state, y = tiles.for_each_head(_wkv6_kernel, [state, flat[0]], scratch, batch, heads)(
        *flat, starts.astype(jnp.int32).reshape(batch, -1, CHUNK), boost, state.mT
    )
    return y[:, :length].reshape(x.r.shape).astype(F32), state.mT


def _wkv6_kernel(*refs: Ref) -> None:
    *inputs, starts, boost, state_in, state_out, y_out = refs[: -len(Scratch._fields)]
    scratch = Scratch(*refs[-len(Scratch._fields) :])
    sequence, head = lax.axis_index("sequence"), lax.axis_index("head")
    chunks = starts.shape[1]

    def staged(chunk: Array | int) -> list[Ref]:
        return [scratch.inputs.at[lax.rem(chunk, 2), i] for i in range(len(inputs))]

    def fetch(chunk: Array | int) -> None:
        for source, target in zip(inputs, staged(chunk), strict=True):
            tiles.fetch(window(source, chunk), target, scratch.arrived)
        tiles.fetch(starts.at[sequence, chunk], scratch.starts, scratch.arrived)

    def step(chunk: Array, s: Array) -> Array:
        tiles.await_fetched(scratch.arrived)
        r_in, log_w, k_in, v = staged(chunk)
        goes_on = plgpu.load(scratch.starts, layout=tiles.BY_ROW, optimized=False) == 0
        # A zero that the compiler cannot see through, or it hoists every mask out of the loop and spills.
        zero = jnp.minimum(scratch.starts[0], 0)
        keys, s_shared, leaving = (scratch.work.at[zero, i] for i in range(3))
        row, r, k = tiles.row_numbers() + zero, read(r_in), read(k_in)
        own = (r.astype(F32) * k.astype(F32) * tiles.down(u)).sum(1)
        publish((s_shared, s))
        pl.when(chunk + 1 < chunks)(lambda: fetch(chunk + 1))

        def log_decay(low: Array, high: Array) -> Array:
            return product((tiles.columns_between(low, high), log_w))

        # Each row in the later of two neighbouring blocks of `size` meets the rows of the earlier.
        weights = product((r, transposed(k_in))).astype(BF16) * tiles.columns_between(row & -2, row)
        for size in (2, 4, 8, 16, 32):
            begin, is_later = row & -size, (row & size) != 0
            bounds = jnp.where(is_later, begin, row + 1), jnp.where(is_later, row, begin + size)
            decay = jnp.exp(log_decay(*bounds)).astype(BF16)
            publish((keys, k * decay))
            met = product((r * decay, transposed(keys))).astype(BF16)
            weights += met * tiles.columns_between(row & (-2 * size), begin)

        before = log_decay(row * 0, row)
        y = product(((r * jnp.exp(before)).astype(BF16), transposed(s_shared)), (weights, v))
        y = y * across(number(goes_on, F32)) + across(own) * read(v)
        tiles.send(y, leaving, window(y_out, chunk))

        after = log_decay(row + 1, row * 0 + CHUNK)
        publish((keys, k * jnp.exp(after)))
        return product((transposed(v), keys), onto=s * jnp.exp(before + read(log_w) + after))

    fetch(0)
    u = plgpu.load(boost.at[head], layout=tiles.BY_COLUMN, optimized=False)
    start = plgpu.load(state_in.at[sequence, head], layout=tiles.TILE, optimized=False)
    state_out[sequence, head] = lax.fori_loop(0, chunks, step, start)
    tiles.await_sent()
