"""The forward pass of a WKV-7 gradient on NVIDIA GPUs. It keeps each chunk's incoming state, and U.

The gradient of b needs more of U's digits than y does, so this kernel refines U and the plain one does not.
docs/kernels.md derives the formulas.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref, across, number, product, publish, read, transposed, window
from rwkv_jax.ops.wkv7.inputs import CHUNK, Inputs, Kept, Matrix, Starts, Vectors, document_begins, pad_time

N = 64
BF16, F32 = jnp.bfloat16, jnp.float32


class Scratch(NamedTuple):
    """Shared memory: 11 tiles of 8 KiB, so that another program on the multiprocessor hides the copies."""

    fetched: Ref  # r, log_w, k, v, a and b
    made: Ref  # The state's high and low digits, and U on its way out. y leaves in the low digits' place.
    system: Ref  # Where U is solved for
    begins: Ref
    arrived: Ref


def wkv7_gpu_keeping(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix, Kept]:
    batch, length, heads, _ = x.r.shape
    x, starts = pad_time(x, starts, CHUNK)
    flat = [t.astype(BF16).reshape(batch, -1, heads * N) for t in x]
    scratch = Scratch(
        tiles.shared_tiles(len(flat), CHUNK, N),
        tiles.shared_tiles(3, CHUNK, N),
        tiles.shared_tiles(1, CHUNK, 2 * N),
        plgpu.SMEM((CHUNK,), jnp.int32),
        plgpu.Barrier(num_arrivals=len(flat) + 1),
    )
    state, y, *kept = tiles.for_each_head(_wkv7_keeping, [state, *flat[:3]], scratch, batch, heads)(
        *flat, document_begins(starts), state
    )
    return y.reshape(x.r.shape)[:, :length], state, Kept(*kept)


def _wkv7_keeping(*refs: Ref) -> None:
    *inputs, begins, state_in, state_out, y_out, states_out, u_out = refs[: -len(Scratch._fields)]
    scratch = Scratch(*refs[-len(Scratch._fields) :])
    sequence, head = lax.axis_index("sequence"), lax.axis_index("head")
    chunks = begins.shape[1]

    def fetch(chunk: Array | int) -> None:
        tiles.fetch_windows(inputs, chunk, scratch.fetched, scratch.arrived)
        tiles.fetch(begins.at[sequence, chunk], scratch.begins, scratch.arrived)

    def step(chunk: Array, s: Array) -> Array:
        tiles.await_fetched(scratch.arrived)
        begin = plgpu.load(scratch.begins, layout=tiles.BY_ROW, optimized=False)
        last_begin = scratch.begins[CHUNK - 1]
        zero = jnp.minimum(last_begin + 1, 0)  # It keeps work in the loop, as in the plain kernel.
        r, log_w, k, v, a, b = (scratch.fetched.at[zero + i] for i in range(len(inputs)))
        s_high, s_low, leaving = (scratch.made.at[zero + i] for i in range(3))
        row = tiles.row_numbers() + zero

        def before(strictly: int = 0) -> Array:
            return tiles.columns_between(begin, row + 1 - strictly)

        g = product((before(), log_w))
        undo = jnp.exp(-g)
        a_high, a_low = tiles.split_digits(read(a) * jnp.exp(g - read(log_w)))
        publish((r, read(r) * jnp.exp(g)), (a, a_high), (b, read(b) * undo), (k, read(k) * undo))
        tiles.await_sent(read_only=True)
        publish(*zip((s_high, s_low), tiles.split_digits(s), strict=True))
        tiles.copy_out(s_high, window(states_out, chunk))

        terms = (begin < 0, s_high, s_low), (k, before(1), v), (b, before(1))
        u = tiles.solve_refined((a, a_low), *terms, scratch.system.at[zero], row)
        tiles.send(read(u), leaving, window(u_out, chunk), wait=False)

        rb, rk = (product((r, transposed(key))).astype(BF16) * before() for key in (b, k))
        from_state = product((r, transposed(s_high))) * across(number(begin < 0, F32))
        tiles.send(product((rb, u), (rk, v), onto=from_state), s_low, window(y_out, chunk), wait=False)

        @pl.when(last_begin > 0)
        def only_the_last_document_writes() -> None:
            publish(*((ref, read(ref) * across(number(row >= last_begin))) for ref in (b, k)))

        s = product((transposed(u), b), (transposed(v), k), onto=s * number(last_begin < 0, F32))
        s *= jnp.exp(product((tiles.down(number(tiles.column_numbers() >= last_begin)), log_w)))
        pl.when(chunk + 1 < chunks)(lambda: fetch(chunk + 1))
        return s

    fetch(0)
    first = plgpu.load(state_in.at[sequence, head], layout=tiles.TILE, optimized=False)
    state_out[sequence, head] = lax.fori_loop(0, chunks, step, first)
    tiles.await_sent()
