"""The WKV-7 forward kernel for NVIDIA GPUs, on Pallas's Mosaic GPU back end.

One program walks one head of one sequence, a chunk at a time, with the state in registers.
docs/kernels.md derives the formulas.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from rwkv_jax.ops.wkv7 import gpu_tiles as tiles
from rwkv_jax.ops.wkv7.gpu_tiles import Ref, across, number, product, publish, read, transposed, window
from rwkv_jax.ops.wkv7.inputs import CHUNK, Inputs, Matrix, Starts, Vectors, document_begins, pad_time
from rwkv_jax.ops.wkv7.modes import is_portable
from rwkv_jax.ops.wkv7.parts import Goal, count_parts, in_parts

N = 64
BF16, F32 = jnp.bfloat16, jnp.float32


class Scratch(NamedTuple):
    """Shared memory: 13 tiles of 8 KiB, which lets two programs share a multiprocessor.

    Some cards allow only 12. So the portable kernel has one tile for v, and fetches it between chunks.
    """

    read_early: Ref  # r, k, a and b, which are free for the next chunk as soon as they are scaled
    read_late: Ref  # log_w and v, which are needed to the end, so chunks take turns between two copies
    keys: Ref  # b, k and the state, stacked so that one product meets all three
    system: Ref  # [U | AB], while U is solved for
    begins: Ref
    arrived: Ref

    def inputs(self, chunk: Array | int) -> tuple[Ref, ...]:
        r, k, a, b = (self.read_early.at[i] for i in range(4))
        if is_portable():
            log_w, v = self.read_late.at[lax.rem(chunk, 2)], self.read_late.at[2]
        else:
            log_w, v = (self.read_late.at[lax.rem(chunk, 2), i] for i in range(2))
        return r, log_w, k, v, a, b


def scratch_for(copies: int) -> Scratch:
    """`copies` arrive for each chunk, besides its documents' beginnings."""
    return Scratch(
        tiles.shared_tiles(4, CHUNK, N),
        tiles.shared_tiles(3, CHUNK, N) if is_portable() else tiles.shared_tiles(2, 2, CHUNK, N),
        tiles.shared_tiles(1, 3 * CHUNK, N),
        tiles.shared_tiles(1, CHUNK, 2 * N),
        plgpu.SMEM((CHUNK,), jnp.int32),
        plgpu.Barrier(num_arrivals=copies + 1),
    )


def wkv7_gpu(x: Inputs, state: Matrix, starts: Starts) -> tuple[Vectors, Matrix]:
    batch, length, heads, _ = x.r.shape
    parts = count_parts(batch * heads, length)
    x, starts = pad_time(x, starts, parts * CHUNK)
    flat = [t.astype(BF16).reshape(batch * parts, -1, heads * N) for t in x]
    begins = document_begins(starts.reshape(batch * parts, -1))

    def run(goal: Goal, state: Matrix) -> list[Array]:
        outputs = [state, flat[0]] if goal == "outputs" else [state]
        body = functools.partial(_wkv7_kernel, goal)
        return tiles.for_each_head(body, outputs, scratch_for(len(flat)), len(state), heads)(
            *flat, begins, state
        )

    state, (y,) = in_parts(run, state, parts)
    return y.reshape(x.r.shape)[:, :length], state


def _wkv7_kernel(goal: Goal, *refs: Ref) -> None:
    inputs = refs[: len(Inputs._fields)]
    begins, state_in, state_out, *outputs = refs[len(inputs) : -len(Scratch._fields)]
    scratch = Scratch(*refs[-len(Scratch._fields) :])

    def fetch(chunk: Array | int) -> None:
        for name, source, target in zip(Inputs._fields, inputs, scratch.inputs(chunk), strict=True):
            if name != "v" or not is_portable():
                tiles.fetch(window(source, chunk), target, scratch.arrived)
        tiles.fetch(begins.at[lax.axis_index("sequence"), chunk], scratch.begins, scratch.arrived)

    def step(chunk: Array, s: Array) -> Array:
        def scaled() -> None:
            if is_portable():
                tiles.await_fetched(scratch.arrived)  # Now v is needed.
            pl.when(chunk + 1 < begins.shape[1])(lambda: fetch(chunk + 1))

        def send(y: Array, through: Ref) -> None:
            tiles.send(y, through, window(outputs[0], chunk), wait=False)

        if is_portable():
            tiles.fetch(window(Inputs(*inputs).v, chunk), Inputs(*scratch.inputs(chunk)).v, scratch.arrived)
        tiles.await_fetched(scratch.arrived, later=int(is_portable()))
        return advance(scratch, chunk, s, goal, scaled, lambda: send)

    fetch(0)
    walk(step, begins.shape[1], state_in, state_out)


def walk(step: Callable[[Array, Array], Array], chunks: int, state_in: Ref, state_out: Ref) -> None:
    own = lax.axis_index("sequence"), lax.axis_index("head")
    start = plgpu.load(state_in.at[own], layout=tiles.TILE, optimized=False)
    state_out[own] = lax.fori_loop(0, chunks, step, start)
    tiles.await_sent()


def advance(
    scratch: Scratch,
    chunk: Array,
    s: Array,
    goal: Goal,
    scaled: Callable[[], None],
    solved: Callable[[], Callable[[Array, Ref], None]],
    *,
    is_bundle: bool = False,
) -> Array:
    """The state after a chunk whose inputs have arrived.

    `scaled` is called when the early inputs are free. `solved` is called when registers are, and gives a
    function that sends y out through a tile of shared memory. If it `is_bundle`, every document in the
    chunk reads the state and writes to it. With several, the result serves only to show a NaN.
    """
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
    r = (read(r_in) * jnp.exp(g)).astype(BF16) if goal == "outputs" else None
    a = (read(a_in) * jnp.exp(g - read(log_w))).astype(BF16)
    undo = jnp.exp(-g)
    tiles.await_sent(read_only=True)  # The last chunk's y is leaving from `s_shared`.
    publish((b, read(b_in) * undo), (k, read(k_in) * undo), (s_shared, s))
    scaled()

    def from_before(by_state: Array) -> Array:
        return by_state if is_bundle else by_state * across(number(begin < 0, F32))

    def meet_keys(query: Array, mask: Array) -> tuple[Array, Array, Array]:
        """The query against b and k within its document, and against the state if that came before."""
        if is_portable():  # Its products do not wait for each other, and three small ones spill less.
            by_b, by_k = (product((query, transposed(key))).astype(BF16) * mask for key in (b, k))
            return by_b, by_k, from_before(product((query, transposed(s_shared))))
        met = product((query, transposed(keys)))
        from_state = from_before(met[:, 2 * N :])
        return met[:, :N].astype(BF16) * mask, met[:, N : 2 * N].astype(BF16) * mask, from_state

    ab, ak, from_state = meet_keys(a, tiles.columns_between(begin, row + zero))
    u = tiles.solve(ab, from_state if goal == "scale" else product((ak, v), onto=from_state), system)
    send = solved()
    if r is not None:
        rb, rk, from_state = meet_keys(r, lower)
        send(product((rb, u), (rk, v), onto=from_state), s_shared)

    @pl.when(not is_bundle and last_begin > 0)
    def only_the_last_document_writes() -> None:
        publish(*((ref, read(ref) * across(number(row >= last_begin))) for ref in (b, k)))

    writes = [(transposed(u), b), (transposed(v), k)][: 1 if goal == "scale" else 2]
    s = product(*writes, onto=s * number(last_begin < 0, F32))
    return s * jnp.exp(product((tiles.down(number(tiles.column_numbers() >= last_begin)), log_w)))
