"""A step's segments as the arrays that its programs take."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from rwkv_jax.engine.scheduler import Segment, Step
from rwkv_jax.ops.segments import NO_SLOT, Segments

_FEWEST_TAPPED = 256


class Layout(NamedTuple):
    tokens: Int[np.ndarray, "1 N"]
    segments: Segments
    wanted: Int[np.ndarray, "2 N"] | None  # The positions to score and their targets, if there are any.
    places: Int[np.ndarray, " slots"] | None  # The last token of each slot's segment, if any is needed.
    # By number of layers, the one position that each slot pools, or the first and the one after the last.
    pooled: dict[int, Int[np.ndarray, "... slots"]]
    top: bool
    depth: int  # The layers to run.
    taps: tuple[tuple[int | None, str], ...] = ()
    tapped: Int[np.ndarray, " P"] | None = None  # Their positions, filled up to one of a few sizes.
    owners: Int[np.ndarray, "1 N"] | None = None


def lay_out(
    step: Step, align: int, slots: int, layers: int, tile: tuple[int, int]
) -> tuple[Layout, list[slice]]:
    """The layout, and where each segment's scores will be among those of the step."""
    tokens, is_scored = np.zeros((1, step.size), np.int32), np.zeros(step.size, bool)
    bounds: dict[int, np.ndarray] = {}
    columns, scores, wanted_ids, offset, scored, depth = [], [], [], 0, 0, 0
    for request, begin, end, source, target, _ in step.segments:
        stop, count = offset + end - begin, 0
        tokens[0, offset:stop] = request.ids[begin:end]
        if request.targets is not None and (last := end - len(request.ids) + len(request.targets)) > 0:
            count = min(last, end - begin)
            is_scored[stop - count : stop] = True
            wanted_ids.append(request.targets[last - count : last])
        if pooling := request.pooling:
            for layer_count in pooling.depths:
                own = bounds.setdefault(layer_count, np.zeros((2, slots), np.int32))
                own[:, target] = offset + min(max(pooling.first - begin, 0), end - begin), stop
        columns.append((offset, end - begin, source, target))
        scores.append(slice(scored, scored + count))
        offset, scored = stop + -stop % align, scored + count
        depth = max(depth, max(pooling.depths) if pooling else layers)

    wanted = None
    if scored:
        wanted = np.array([[-1], [0]], np.int32).repeat(step.size, 1)
        wanted[:, :scored] = np.flatnonzero(is_scored), np.concatenate(wanted_ids)
    pooled = {count: own if (own[1] - own[0] > 1).any() else own[0] for count, own in bounds.items()}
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
    return Layout(tokens, segments, wanted, places, pooled, top, depth), scores


def with_taps(layout: Layout, step: Step, align: int) -> tuple[Layout, list[slice]]:
    """The layout of a step whose requests have taps, and where each one's values will be among the step's."""
    places = []
    for (request, begin, end, *_), offset in zip(step.segments, _offsets(step, align), strict=False):
        assert request.taps is not None
        points, positions = request.taps
        places.append(positions[slice(*positions.searchsorted([begin, end]))] - begin + offset)
    edges, size = np.cumsum([0, *map(len, places)]).tolist(), _FEWEST_TAPPED
    while size < edges[-1]:
        size *= 4
    tapped = np.zeros(min(size, step.size), np.int32)
    tapped[: edges[-1]] = np.concatenate(places)
    depth = max(0 if layer is None else layer + 1 for layer, _ in points)
    return layout._replace(taps=points, tapped=tapped, depth=depth), list(map(slice, edges, edges[1:]))


def owners_of(step: Step, align: int) -> Int[np.ndarray, "1 N"]:
    owners = np.zeros((1, step.size), np.int32)
    for (request, begin, end, *_), offset in zip(step.segments, _offsets(step, align), strict=False):
        owners[0, offset : offset + end - begin] = request.owner
    return owners


def _offsets(step: Step, align: int) -> list[int]:
    lengths = (segment.end - segment.begin for segment in step.segments)
    return [0, *itertools.accumulate(length + -length % align for length in lengths)]


def needs_logits(segment: Segment) -> bool:
    request = segment.request
    return segment.is_kept or (
        bool(request.followers) and segment.end == len(request.ids) and request.rows > 0
    )
