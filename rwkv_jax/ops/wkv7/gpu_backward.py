"""The WKV-7 backward kernel for NVIDIA GPUs.

One program walks one head of one sequence from its last chunk to its first, with the state's gradient in
registers. docs/kernels.md derives the formulas.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref, across, number, product, publish, read, transposed, window
from rwkv_jax.ops.wkv7.inputs import (
    CHUNK,
    Inputs,
    Kept,
    Matrix,
    Starts,
    Vectors,
    document_begins,
    document_ends,
    pad_time,
)
from rwkv_jax.ops.wkv7.modes import is_portable

N = 64
BF16, F32 = jnp.bfloat16, jnp.float32


class Scratch(NamedTuple):
    """Shared memory: 13 tiles, as in the forward kernel. Here the other program hides the copies too.

    The portable kernel has 12: the state arrives late, in the half of the system that the solution leaves.
    """

    fetched: Ref  # r, log_w, k, v, a, b, the state, U and dY
    made: Ref  # The gradient of the state before its decay, and whichever result is leaving
    system: Ref  # Where dX is solved for
    begins: Ref
    ends: Ref
    arrived: Ref


def wkv7_gpu_backward(
    x: Inputs, kept: Kept, starts: Starts, dy: Vectors, d_state: Matrix
) -> tuple[Inputs, Matrix]:
    """The gradients of the inputs and of the start state."""
    batch, length, heads, _ = x.r.shape
    (padded, dy), starts = pad_time((x, dy), starts, CHUNK)
    flat = [t.astype(BF16).reshape(batch, -1, heads * N) for t in (*padded, *kept, dy)]
    scratch = Scratch(
        tiles.shared_tiles(len(flat) - is_portable(), CHUNK, N),
        tiles.shared_tiles(2, CHUNK, N),
        tiles.shared_tiles(1, CHUNK, 2 * N),
        plgpu.SMEM((CHUNK,), jnp.int32),
        plgpu.SMEM((CHUNK,), jnp.int32),
        plgpu.Barrier(num_arrivals=len(flat) + 2),
    )
    *gradients, d_state = tiles.for_each_head(_wkv7_backward, [*flat[:6], d_state], scratch, batch, heads)(
        *flat, document_begins(starts), document_ends(starts), d_state
    )
    dx = Inputs(*(t.reshape(padded.r.shape)[:, :length] for t in gradients))
    return jax.tree.map(lambda gradient, like: gradient.astype(like.dtype), dx, x), d_state


def _wkv7_backward(*refs: Ref) -> None:
    *inputs, begins, ends, ds_in, r_out, w_out, k_out, v_out, a_out, b_out, ds_out = refs[
        : -len(Scratch._fields)
    ]
    scratch = Scratch(*refs[-len(Scratch._fields) :])
    sequence, head = lax.axis_index("sequence"), lax.axis_index("head")
    chunks = begins.shape[1]
    late_states = inputs.pop(len(Inputs._fields)) if is_portable() else None

    def fetch(chunk: Array | int) -> None:
        tiles.fetch_windows(inputs, chunk, scratch.fetched, scratch.arrived)
        for source, target in ((begins, scratch.begins), (ends, scratch.ends)):
            tiles.fetch(source.at[sequence, chunk], target, scratch.arrived)

    def step(done: Array, ds: Array) -> Array:
        chunk = chunks - 1 - done
        tiles.await_fetched(scratch.arrived)
        begin, end = (
            plgpu.load(ref, layout=tiles.BY_ROW, optimized=False) for ref in (scratch.begins, scratch.ends)
        )
        last_begin = scratch.begins[CHUNK - 1]
        zero = jnp.minimum(last_begin + 1, 0)  # It keeps work in the loop, as in the forward kernel.
        r, log_w, k, v, a, b, *early, u, dy = (scratch.fetched.at[zero + i] for i in range(len(inputs)))
        s = early[0] if early else scratch.system.at[zero, :, pl.ds(0, N)]
        dz, leaving, row = scratch.made.at[zero], scratch.made.at[1], tiles.row_numbers() + zero
        in_first, in_last = begin < 0, row >= last_begin
        carried = last_begin < 0

        def before(strictly: int = 0) -> Array:
            return tiles.columns_between(begin, row + 1 - strictly)

        def after(strictly: int = 0) -> Array:
            return tiles.columns_between(row + strictly, end)

        def emit(target: Ref, tile: Array) -> None:
            tiles.send(tile, leaving, window(target, chunk))

        # Fold in the decay, as the forward kernel did. Later on it is cheaper to sum again than to keep.
        def decay() -> Array:
            return product((before(), log_w))

        g = decay()
        undo = jnp.exp(-g)
        b_high, b_low = tiles.split_digits(read(b) * undo)
        publish(
            (r, read(r) * jnp.exp(g)),
            (a, read(a) * jnp.exp(g - read(log_w))),
            (b, b_high),
            (k, read(k) * undo),
        )
        ds *= jnp.exp(product((tiles.down(number(tiles.column_numbers() >= last_begin)), log_w)))
        tiles.await_sent(read_only=True)
        publish(*zip((dz, leaving), tiles.split_digits(ds), strict=True))

        terms = (in_last, dz, leaving), (r, after(), dy), (a, after(1))
        dx = tiles.solve_refined((b, b_low), *terms, scratch.system.at[zero], row, upper=True)
        if late_states is not None:
            tiles.fetch(window(late_states, chunk), s, scratch.arrived)
        emit(
            v_out, _through(k, (r, after(), dy), (a, after(1), dx), onto=_in_rows(in_last, k, transposed(dz)))
        )
        if late_states is not None:
            tiles.await_fetched(scratch.arrived)

        # `dg` is the gradient of the summed decay from within the chunk, and `written` that from the state.
        dr = _through(dy, (u, before(), b), (v, before(), k), onto=_in_rows(in_first, dy, s))
        dg = dr * read(r)
        emit(r_out, dr * jnp.exp(decay()))

        def key_gradient(key: Ref, value: Ref, target: Ref) -> tuple[Array, Array]:
            within = _through(value, (dy, after(), r), (dx, after(1), a))
            by_state = _in_rows(in_last, value, dz)
            emit(target, (within + by_state) * jnp.exp(-decay()))
            return within * read(key), (by_state * read(key)).astype(BF16)

        within, written = key_gradient(b, u, b_out)
        dg -= within
        within, more = key_gradient(k, v, k_out)
        dg, written = dg - within, written + more

        da = _through(dx, (u, before(1), b), (v, before(1), k), onto=_in_rows(in_first, dx, s))
        emit(a_out, da * jnp.exp(decay() - read(log_w)))
        own = da * read(a)

        # The terms of `dg` nearly cancel down the rows, so it is summed as two halves of its digits.
        dg += own
        high, low = tiles.split_digits(dg)
        sums = (u, high), (v, low), (b, written), (k, read(dz).astype(F32) * read(s))
        publish(*sums)
        masks = after(), after(), before(1), across(number(in_last)) * number(carried)
        emit(w_out, product(*((mask, ref) for mask, (ref, _) in zip(masks, sums, strict=True)), onto=-own))

        @pl.when(last_begin >= 0)
        def only_the_first_document_reads() -> None:
            publish(*((ref, read(ref) * across(number(in_first))) for ref in (r, a)))

        ds = product((transposed(dy), r), (transposed(dx), a), onto=ds * number(carried, F32))
        pl.when(chunk > 0)(lambda: fetch(chunk - 1))
        return ds

    fetch(chunks - 1)
    last = plgpu.load(ds_in.at[sequence, head], layout=tiles.TILE, optimized=False)
    ds_out[sequence, head] = lax.fori_loop(0, chunks, step, last)
    tiles.await_sent()


def _met(x: Ref, other: Ref, mask: Array) -> Array:
    return product((x, transposed(other))).astype(BF16) * mask


def _through(x: Ref, *terms: tuple[Ref, Array, Ref], onto: Array | None = None) -> Array:
    """`onto` plus, for each (p, mask, q), (mask * x p^T) q."""
    return product(*((_met(x, p, mask), q) for p, mask, q in terms), onto=onto)


def _in_rows(rows: Array, left: Ref, right: Ref) -> Array:
    return product((left, right)) * across(number(rows, F32))
