"""A step's segments as the arrays that its programs take."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from rwkv_jax.engine.scheduler import Segment, Step
from rwkv_jax.ops.segments import NO_SLOT, Segments


class Layout(NamedTuple):
    tokens: Int[np.ndarray, "1 N"]
    segments: Segments
    wanted: Int[np.ndarray, "2 N"] | None  # The positions to score and their targets, if there are any.
    places: Int[np.ndarray, " slots"] | None  # The last token of each slot's segment, if any is needed.
    bounds: dict[int, Int[np.ndarray, "2 slots"]]  # The positions that each slot pools, by number of layers.
    top: bool
    depth: int  # The layers to run.


def lay_out(
    step: Step, align: int, slots: int, layers: int, tile: tuple[int, int]
) -> tuple[Layout, list[slice]]:
    """The layout, and where each segment's scores will be among those of the step."""
    tokens = np.zeros((1, step.size), np.int32)
    wanted = np.array([[-1], [0]], np.int32).repeat(step.size, 1)
    bounds: dict[int, np.ndarray] = {}
    columns, scores, offset, scored, depth = [], [], 0, 0, 0
    for segment in step.segments:
        request, begin, end, source, target, _ = segment
        stop, count = offset + end - begin, 0
        tokens[0, offset:stop] = request.ids[begin:end]
        if request.targets is not None:
            last = end - len(request.ids) + len(request.targets)
            if count := min(max(last, 0), end - begin):
                wanted[0, scored : scored + count] = np.arange(stop - count, stop)
                wanted[1, scored : scored + count] = request.targets[last - count : last]
        if pooling := request.pooling:
            own = bounds.setdefault(pooling.layers, np.zeros((2, slots), np.int32))
            own[:, target] = offset + min(max(pooling.first - begin, 0), end - begin), stop
        columns.append((offset, end - begin, source, target))
        scores.append(slice(scored, scored + count))
        offset, scored = stop + -stop % align, scored + count
        depth = max(depth, pooling.layers if pooling else layers)

    table = np.array([[0], [0], [0], [NO_SLOT]], np.int32).repeat(step.size // align, 1)
    table[:, : len(columns)] = np.array(sorted(columns, key=lambda column: -column[1])).T
    offsets, lengths, sources, targets = table[:, : len(columns)]
    marks: Any = np.full((2, 1, step.size), NO_SLOT, np.int32)
    marks[0, 0, offsets], marks[1, 0, offsets + lengths - 1] = sources, targets
    places = None
    if any(map(needs_logits, step.segments)):
        places = np.zeros(slots, np.int32)
        places[targets[targets >= 0]] = (offsets + lengths - 1)[targets >= 0]
    top = any(segment.request.top for segment in step.segments)
    segments = Segments(table, *marks, tile)  # type: ignore[arg-type, call-arg]
    return Layout(tokens, segments, wanted if scored else None, places, bounds, top, depth), scores


def needs_logits(segment: Segment) -> bool:
    request = segment.request
    return segment.is_kept or (segment.end == len(request.ids) and request.rows > 0)
