"""Many texts laid end to end in one row of tokens, each with its own state in a pool of them.

Products and norms see only the row. Token shift and the recurrences also see where each segment lies.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from rwkv_jax.ops.span import Span

NO_SLOT = -1
BAND = 8  # The fused kernels need each segment to begin at a multiple of this.

Tokens = tuple[Array, ...]  # Each leads with [B, T].


class Segments(struct.PyTreeNode):
    """It takes the place of a `Span` for tokens [1, N], whose states then lead with the pool's slots.

    No segment ends in a slot that another starts from. Tokens outside every segment give any result.
    """

    # A column for each, longest first: its offset, its length, the slot that it starts from, and the slot
    # that it ends in or `NO_SLOT`. Spare columns have a length of 0.
    table: Int[Array, "4 S"]
    sources: Int[Array, "1 N"]  # The same slots at each one's first token, and `NO_SLOT` elsewhere.
    targets: Int[Array, "1 N"]  # And at its last.
    # The rows and tokens that a recurrence takes at once.
    tile: tuple[int, int] = struct.field(pytree_node=False)


def set_slots(pool: Array, slots: Int[Array, "..."], values: Array) -> Array:
    """Values for `NO_SLOT` are dropped."""
    return pool.at[slots].set(values.astype(pool.dtype), mode="drop", wrap_negative_indices=False)


def over_segments(
    run: Callable[[Tokens, Any, Span], tuple[Array, Any]], tokens: Tokens, pool: Any, span: Span | Segments
) -> tuple[Array, Any]:
    """Run a recurrence that takes rows. Segments are gathered into those, a tile at a time."""
    if not isinstance(span, Segments):
        return run(tokens, pool, span)
    (rows, length), size = span.tile, tokens[0].shape[1]

    def tile(group: Array, index: Array | int, state: Any) -> tuple[Array, Array, Any]:
        offsets, lengths = group[:2, :, None]
        within = index * length + jnp.arange(length)
        # Padding repeats the segment's own last token, since a neighbour's could be NaN.
        at, valid = offsets + jnp.clip(within, 0, jnp.maximum(lengths - 1, 0)), within < lengths
        return jnp.where(valid, at, NO_SLOT), *run(tuple(t[0, at] for t in tokens), state, Span(valid, None))

    def starting(group: Array, pool: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[group[2]], pool)

    def each_group(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        group = lax.dynamic_slice_in_dim(table, index * rows, rows, 1)

        def each_tile(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            at, y, state = tile(group, index, carry[1])
            return set_slots(carry[0], at, y), state

        y, pool = carry
        y, state = lax.fori_loop(0, -(-group[1, 0] // length), each_tile, (y, starting(group, pool)))
        return y, jax.tree.map(lambda leaf, new: set_slots(leaf, group[3], new), pool, state)

    spare = jnp.array([[0], [0], [0], [NO_SLOT]], jnp.int32).repeat(-span.table.shape[1] % rows, 1)
    table = jnp.concatenate([span.table, spare], 1)
    like = jax.eval_shape(lambda group: tile(group, 0, starting(group, pool))[1], table[:, :rows])
    empty = jnp.zeros((size, *like.shape[2:]), like.dtype)
    y, pool = lax.fori_loop(0, -(-(table[1] > 0).sum() // rows), each_group, (empty, pool))
    return y[None], pool
