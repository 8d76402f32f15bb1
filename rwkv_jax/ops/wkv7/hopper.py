"""The WKV-7 forward kernel for Hopper GPUs, on Pallas's Mosaic GPU back end.

One program walks one head of one sequence, a chunk at a time, with the state in registers.
docs/kernels.md derives the formulas.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.wkv7 import hopper_tiles as tiles
from rwkv_jax.ops.wkv7.hopper_tiles import Ref, across, number, product, publish, read, transposed, window
from rwkv_jax.ops.wkv7.inputs import CHUNK, Inputs, Kept, Matrix, Starts, Vectors, document_begins, pad_time

N = 64
BF16, F32 = jnp.bfloat16, jnp.float32


class Scratch(NamedTuple):
    """Shared memory: 13 tiles of 8 KiB, which lets two programs share a multiprocessor."""

    read_early: Ref  # r, k, a and b, which are free for the next chunk as soon as they are scaled
    read_late: Ref  # log_w and v, which are needed to the end, so chunks take turns between two copies
    keys: Ref  # b, k and the state, stacked so that one product meets all three
    system: Ref  # [U | AB], while U is solved for
    begins: Ref
    arrived: Ref

    def inputs(self, chunk: Array | int) -> tuple[Ref, ...]:
        r, k, a, b = (self.read_early.at[i] for i in range(4))
        log_w, v = (self.read_late.at[lax.rem(chunk, 2), i] for i in range(2))
        return r, log_w, k, v, a, b


def wkv7_hopper(
    x: Inputs, state: Matrix, starts: Starts, *, keep: bool = False
) -> tuple[Vectors, Matrix, Kept | None]:
    """With `keep`, it also returns what the backward kernel needs."""
    batch, length, heads, _ = x.r.shape
    x, starts = pad_time(x, starts, CHUNK)
    flat = [t.astype(BF16).reshape(batch, -1, heads * N) for t in x]
    scratch = Scratch(
        tiles.shared_tiles(4, CHUNK, N),
        tiles.shared_tiles(2, 2, CHUNK, N),
        tiles.shared_tiles(1, 3 * CHUNK, N),
        tiles.shared_tiles(1, CHUNK, 2 * N),
        plgpu.SMEM((CHUNK,), jnp.int32),
        plgpu.Barrier(num_arrivals=len(flat) + 1),
    )
    outputs = [state, *flat[: 3 if keep else 1]]
    state, y, *kept = tiles.for_each_head(_wkv7_kernel, outputs, scratch, batch, heads)(
        *flat, document_begins(starts), state
    )
    return y.reshape(x.r.shape)[:, :length], state, Kept(*kept) if keep else None


def _wkv7_kernel(*refs: Ref) -> None:
    inputs = refs[: len(Inputs._fields)]
    begins, state_in, state_out, y_out, *kept = refs[len(inputs) : -len(Scratch._fields)]
    scratch = Scratch(*refs[-len(Scratch._fields) :])
    sequence, head = lax.axis_index("sequence"), lax.axis_index("head")
    chunks = begins.shape[1]

    def fetch(chunk: Array | int) -> None:
        for source, target in zip(inputs, scratch.inputs(chunk), strict=True):
            plgpu.copy_gmem_to_smem(window(source, chunk), target, scratch.arrived)
        plgpu.copy_gmem_to_smem(begins.at[sequence, chunk], scratch.begins, scratch.arrived)

    def step(chunk: Array, s: Array) -> Array:
        plgpu.barrier_wait(scratch.arrived)
        r_in, log_w, k_in, v, a_in, b_in = scratch.inputs(chunk)
        begin = plgpu.load(scratch.begins, layout=tiles.BY_ROW, optimized=False)
        last_begin = scratch.begins[CHUNK - 1]
        # A zero that the compiler cannot see through. Without it, addresses and masks are hoisted out of
        # the loop, registers spill, and the kernel takes a quarter longer.
        zero = jnp.minimum(last_begin + 1, 0)
        keys, system, row = scratch.keys.at[zero], scratch.system.at[zero], tiles.row_numbers()
        b, k, s_shared = (keys.at[pl.ds(i * CHUNK, CHUNK)] for i in range(3))

        # Fold the decay since each document's beginning into the vectors.
        lower = tiles.columns_between(begin, row + zero + 1)
        g = product((lower, log_w))
        r = (read(r_in) * jnp.exp(g)).astype(BF16)
        a = (read(a_in) * jnp.exp(g - read(log_w))).astype(BF16)
        undo = jnp.exp(-g)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last chunk's y is leaving from `s_shared`.
        publish((b, read(b_in) * undo), (k, read(k_in) * undo), (s_shared, s))
        pl.when(chunk + 1 < chunks)(lambda: fetch(chunk + 1))
        if kept:
            plgpu.copy_smem_to_gmem(s_shared, window(Kept(*kept).states, chunk))

        def meet_keys(query: Array, mask: Array) -> tuple[Array, Array, Array]:
            """The query against b and k within its document, and against the state if that came before."""
            met = product((query, transposed(keys)))
            from_state = met[:, 2 * N :] * across(number(begin < 0, F32))
            return met[:, :N].astype(BF16) * mask, met[:, N : 2 * N].astype(BF16) * mask, from_state

        ab, ak, from_state = meet_keys(a, tiles.columns_between(begin, row + zero))
        u = tiles.solve(ab, product((ak, v), onto=from_state), system)
        rb, rk, from_state = meet_keys(r, lower)
        if kept:
            tiles.send(read(u), s_shared, window(Kept(*kept).u, chunk))
        y = product((rb, u), (rk, v), onto=from_state)
        tiles.send(y, s_shared, window(y_out, chunk), wait=bool(kept))

        @pl.when(last_begin > 0)
        def only_the_last_document_writes() -> None:
            publish(*((ref, read(ref) * across(number(row >= last_begin))) for ref in (b, k)))

        s = product((transposed(u), b), (transposed(v), k), onto=s * number(last_begin < 0, F32))
        return s * jnp.exp(product((tiles.down(number(tiles.column_numbers() >= last_begin)), log_w)))

    fetch(0)
    start = plgpu.load(state_in.at[sequence, head], layout=tiles.TILE, optimized=False)
    state_out[sequence, head] = lax.fori_loop(0, chunks, step, start)
    plgpu.wait_smem_to_gmem(0)
