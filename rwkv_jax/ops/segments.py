"""Many texts laid end to end in one row of tokens, each with its own state in a pool of them.

Products and norms see only the row. Token shift and the recurrences also see where each segment lies.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Int
from numpy.typing import ArrayLike

from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7.inputs import CHUNK

NO_SLOT = -1
BAND = 8  # The fused kernels need each segment to begin at a multiple of this.
_SPARE = np.array([[0], [0], [0], [NO_SLOT]], np.int32)

Tokens = tuple[Array, ...]  # Each leads with [B, T].


class Segments(struct.PyTreeNode):
    """It takes the place of a `Span` for tokens [1, N], whose states then lead with the pool's slots.

    No segment ends in a slot that another starts from. Tokens outside every segment give any result.
    """

    # A column for each, in the order of the row: its offset, its length, the slot that it starts from, and
    # the slot that it ends in or `NO_SLOT`. Spare columns have a length of 0.
    table: Int[Array, "4 S"]
    # The first column of each bundle, and how many it has. A bundle is one segment, or several that fit in a
    # chunk together, take the same room, start from the same slot and end in none.
    bundles: Int[Array, "2 S"]
    slots: Int[Array, "2 N"]  # At each one's first token its source, at its last its target, else `NO_SLOT`.
    # The rows and tokens that a recurrence takes at once.
    tile: tuple[int, int] = struct.field(pytree_node=False)


def arrange(
    lengths: ArrayLike, sources: ArrayLike, targets: ArrayLike, size: int, align: int, tile: tuple[int, int]
) -> tuple[Segments, Int[np.ndarray, " S"]]:
    """Lay segments in a row of `size`, by falling room and like ones together. Also gives their offsets."""
    lengths, sources, targets = np.array([lengths, sources, targets])
    rooms, offsets, count = lengths + -lengths % align, np.empty_like(lengths), len(lengths)
    order = np.lexsort((sources, targets, -rooms))
    offsets[order] = np.cumsum(rooms[order]) - rooms[order]

    table, bundles = _SPARE.repeat(size // align, 1), np.zeros((2, size // align), np.int32)
    table[:, :count] = np.array([offsets, lengths, sources, targets])[:, order]
    # No two end in one slot, so only those that end in none can be alike.
    columns, kinds = np.arange(count), np.array([rooms, sources, targets])[:, order]
    first_alike = np.maximum.accumulate(columns * (kinds != kinds[:, columns - 1]).any(0))
    (firsts,) = np.nonzero((columns - first_alike) % np.maximum(CHUNK // rooms[order], 1) == 0)
    bundles[:, : len(firsts)] = firsts, np.diff(firsts, append=count)

    slots = np.full((2, size), NO_SLOT, np.int32)
    slots[0, offsets], slots[1, offsets + lengths - 1] = sources, targets
    return Segments(table, bundles, slots, tile), offsets  # type: ignore[arg-type]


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
        y, state = lax.fori_loop(0, -(-group[1].max() // length), each_tile, (y, starting(group, pool)))
        return y, jax.tree.map(lambda leaf, new: set_slots(leaf, group[3], new), pool, state)

    table = jnp.concatenate([span.table, _SPARE.repeat(-span.table.shape[1] % rows, 1)], 1)
    like = jax.eval_shape(lambda group: tile(group, 0, starting(group, pool))[1], table[:, :rows])
    empty = jnp.zeros((size, *like.shape[2:]), like.dtype)
    y, pool = lax.fori_loop(0, -(-(table[1] > 0).sum() // rows), each_group, (empty, pool))
    return y[None], pool
