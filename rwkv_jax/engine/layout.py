"""A step's segments as the arrays that its programs take."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from rwkv_jax.engine.request import Read
from rwkv_jax.engine.scheduler import Segment, Step
from rwkv_jax.model.texts import NO_IDS, Ids
from rwkv_jax.ops.segments import Segments, arrange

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
    step: Step, align: int, slots: int, layers: int, tile: tuple[int, int], has_owners: bool
) -> tuple[Layout, list[int]]:
    """The layout, and the edges between the segments' rows of the step's scores or tapped values."""
    requests, begins, ends, sources, targets, _ = zip(*step.segments, strict=True)
    lengths = np.subtract(ends, begins)
    segments, offsets = arrange(lengths, sources, targets, step.size, align, tile)
    stops, filled = offsets + lengths, _runs(offsets, lengths)
    tokens, owners = np.zeros((2, 1, step.size), np.int32)
    tokens[0, filled] = np.concatenate([request.ids[begin:end] for request, begin, end, *_ in step.segments])
    if has_owners:
        owners[0, filled] = np.repeat([request.owner for request in requests], lengths)

    places = None
    if any(map(needs_logits, step.segments)):
        # The spare last place takes the segments that end in no slot.
        places = np.zeros(slots + 1, np.int32)
        places[list(targets)] = stops - 1
        places = places[:-1]

    scored, wanted = list(map(_targets, requests, begins, ends)), None
    edges = [0, *itertools.accumulate(map(len, scored))]
    if edges[-1]:
        wanted, counts = np.array([[-1], [0]], np.int32).repeat(step.size, 1), np.diff(edges)
        wanted[:, : edges[-1]] = _runs(stops - counts, counts), np.concatenate(scored)
    pooled, top = _pooled(step, offsets, slots), any(request.top for request in requests)
    depth = max(pooled) if all(request.pooling for request in requests) else layers
    layout = Layout(
        tokens, segments, wanted, places, pooled, top, depth, owners=owners if has_owners else None
    )
    return _with_taps(layout, step, offsets) if requests[0].taps else (layout, edges)


def _runs(firsts: Ids, counts: Ids) -> Ids:
    """The ranges of these lengths from these numbers on, joined."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1]) + np.repeat(firsts - ends + counts, counts)


def _targets(request: Read, begin: int, end: int) -> Ids:
    """Those of the last positions from `begin` to `end` that are scored."""
    if request.targets is None:
        return NO_IDS
    unscored = len(request.ids) - len(request.targets)
    return request.targets[max(begin - unscored, 0) : max(end - unscored, 0)]


def _pooled(step: Step, offsets: Ids, slots: int) -> dict[int, np.ndarray]:
    bounds: dict[int, np.ndarray] = {}
    for (request, begin, end, _, target, _), offset in zip(step.segments, offsets.tolist(), strict=True):
        if pooling := request.pooling:
            for depth in pooling.depths:
                own = bounds.setdefault(depth, np.zeros((2, slots), np.int32))
                own[:, target] = (
                    offset + min(max(pooling.first - begin, 0), end - begin),
                    offset + end - begin,
                )
    return {depth: own if (own[1] - own[0] > 1).any() else own[0] for depth, own in bounds.items()}


def _with_taps(layout: Layout, step: Step, offsets: Ids) -> tuple[Layout, list[int]]:
    places = []
    for (request, begin, end, *_), offset in zip(step.segments, offsets, strict=True):
        assert request.taps is not None
        points, positions = request.taps
        places.append(positions[slice(*positions.searchsorted([begin, end]))] - begin + offset)
    edges, size = [0, *itertools.accumulate(map(len, places))], _FEWEST_TAPPED
    while size < edges[-1]:
        size *= 4
    tapped = np.zeros(min(size, step.size), np.int32)
    tapped[: edges[-1]] = np.concatenate(places)
    depth = max(0 if layer is None else layer + 1 for layer, _ in points)
    return layout._replace(taps=points, tapped=tapped, depth=depth), edges


def needs_logits(segment: Segment) -> bool:
    request = segment.request
    return segment.is_kept or (
        bool(request.followers) and segment.end == len(request.ids) and request.rows > 0
    )
