"""Splitting time among programs, when there are too few sequences to fill a GPU.

A part of a sequence maps the state S to S scale + shift. The kernel finds `shift` by starting from zero, and
`scale` by starting from the identity with no values. From those comes each part's true first state.
"""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.ops.matmul import matmul
from rwkv_jax.ops.wkv7.inputs import CHUNK, Matrix
from rwkv_jax.ops.wkv7.modes import is_portable

Goal = Literal["scale", "shift", "outputs"]

# Each part is walked three times, and each costs a small product, so few or short ones gain nothing.
_FEWEST, _MOST, _SHORTEST = 4, 16, 4 * CHUNK


def count_parts(programs: int, length: int) -> int:
    """A power of two, so that the usual lengths need no padding."""
    most = min(_programs_at_once() // programs, length // _SHORTEST, _MOST)
    return 1 << most.bit_length() - 1 if most >= _FEWEST else 1


def _programs_at_once() -> int:
    """An H100 holds two on each of its 132 multiprocessors. Most other cards have shared memory for one."""
    if not is_portable():
        return 264
    device = devices.default_device()
    has_room_for_two = getattr(device, "shared_memory_per_block_optin", 0) >= 200 * 1024
    return getattr(device, "core_count", 132) * (2 if has_room_for_two else 1)


def in_parts(
    run: Callable[[Goal, Matrix], list[Array]], state: Matrix, parts: int
) -> tuple[Matrix, list[Array]]:
    """`run` takes a state for each part of each sequence, and returns their last states and any outputs."""
    batch, *shape = state.shape
    if parts > 1:
        empty = jnp.zeros((batch * parts, *shape), state.dtype)
        starts: dict[Goal, Array] = {"scale": empty + jnp.eye(shape[-1], dtype=state.dtype), "shift": empty}
        scale, shift = (run(*start)[0].reshape(batch, parts, *shape) for start in starts.items())
        firsts = [state]
        for part in range(parts - 1):
            firsts.append(matmul(firsts[-1], scale[:, part]) + shift[:, part])
        state = jnp.stack(firsts, 1).reshape(empty.shape)
    last, *outputs = run("outputs", state)
    return last[parts - 1 :: parts], outputs
