"""Laying documents end to end in the lanes of one step."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rwkv_jax.engine.shapes import Shape
from rwkv_jax.tasks.score.documents import Document, Place


@dataclasses.dataclass(eq=False)
class Attempt:
    """One pass over a document. It runs ahead of the document's tally by the steps still on the device."""

    document: Document
    sent: int = 0
    place: Place | None = None
    alone: bool = False
    abandoned: bool = False

    @property
    def left(self) -> int:
        return self.document.length - self.sent


class Piece(NamedTuple):
    """Positions `begin` to `end` of a document, which lie in `lane` from `offset` on."""

    attempt: Attempt
    lane: int
    offset: int
    begin: int
    end: int


class Layout(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    starts: np.ndarray
    pieces: list[Piece]


def lay_out(shape: Shape, heads: list[Attempt], take_fresh: Callable[[], Attempt | None]) -> Layout:
    """Begin a lane with each of `heads`, and fill the room that is left with fresh documents."""
    layout = Layout(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool), [])
    layout.starts[:, 0] = True
    for lane, attempt in enumerate(_seat(heads, shape.lanes)):
        offset, attempt = 0, attempt or take_fresh()
        while attempt is not None:
            begin, count = attempt.sent, min(attempt.left, shape.length - offset)
            ids = attempt.document.ids[begin : begin + count + 1]
            layout.tokens[lane, offset : offset + count] = ids[:-1]
            layout.targets[lane, offset : offset + count] = ids[1:]
            layout.starts[lane, offset] = begin == 0 and attempt.place is None
            layout.pieces.append(Piece(attempt, lane, offset, begin, begin + count))
            attempt.sent += count
            offset += count
            attempt = None if offset == shape.length or attempt.alone else take_fresh()
        if offset:
            # Nothing follows in this lane, so padding needs no mask. It repeats a token that the document
            # has, since another's embedding could be NaN and spoil the chunk.
            layout.tokens[lane, offset:] = layout.tokens[lane, offset - 1]
    return layout


def _seat(heads: list[Attempt], lanes: int) -> list[Attempt | None]:
    """Keep each document in the lane that it had where possible, so that no state has to move."""
    seats: list[Attempt | None] = [None] * lanes
    moved = []
    for attempt in heads:
        if attempt.place and attempt.place.lane < lanes and seats[attempt.place.lane] is None:
            seats[attempt.place.lane] = attempt
        else:
            moved.append(attempt)
    return [seat or (moved.pop() if moved else None) for seat in seats]
