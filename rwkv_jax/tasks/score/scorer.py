"""The loop that keeps the device fed with documents and adds up what comes back."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from rwkv_jax.engine.rows import copy_rows
from rwkv_jax.engine.shapes import RowShapes, Shape, data_ways, small_shape, step_shape
from rwkv_jax.engine.step import score_step
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State, init_state
from rwkv_jax.model.texts import NO_IDS
from rwkv_jax.tasks.score.documents import NOT_FINITE, Document, Place, Tally
from rwkv_jax.tasks.score.lanes import Attempt, Piece, lay_out

# Results leave in order, so those behind a long document wait. This many may; then no more are begun.
WINDOW = 2**16
# A step with all its tokens in one lane takes about this much longer than the usual one.
_ONE_LANE_COST = 1.3
# Steps' worth of documents to look ahead, so that the last of them can be begun longest first.
_STEPS_AHEAD = 64
# Documents that wait with a state, which is enough to find some of like length.
_MOST_HEADS = 64


class _Step(NamedTuple):
    pieces: list[Piece]
    logprobs: Array
    greedy: Array
    state: State


class Scorer:
    """Scores one stream of documents. Any of them may arrive with a tally, and is taken up from there."""

    def __init__(
        self,
        model: Model,
        mode: str,
        *,
        lanes: int | None = None,
        length: int | None = None,
        token_logprobs: bool = False,
    ) -> None:
        self._keeps_tokens = token_logprobs
        self.model = model
        self.shape = step_shape(model, lanes, length)
        self._may_shrink = lanes is None and length is None
        self._row_shapes = RowShapes(model)
        self.mode = resolve_mode(model, mode, length=self.shape.length)
        self.pending: deque[Document] = deque()  # Taken in and not yet given back, in order.
        self.taken = self.read = 0  # Positions, for progress.
        self._source: Iterator[Document] = iter(())
        self._exhausted = False
        self._heads: list[Attempt] = []  # These must begin a lane: they have a state, or are tried alone.
        self._fresh: deque[Attempt] = deque()
        self._state: State | None = None

    def run(self, documents: Iterable[Document]) -> Iterator[list[Document]]:
        """After each step, yield the documents that are newly complete, in the order that they came."""
        self._source = iter(documents)
        running: _Step | None = None
        while self.pending or not self._exhausted:
            # The next step is sent before this one's results are awaited, so the device never waits.
            following = self._send()
            if running is not None:
                self._add_up(running)
            running = following
            complete = []
            while self.pending and self.pending[0].finished:
                complete.append(self.pending.popleft())
            yield complete

    def _take_in(self) -> Attempt | None:
        """Read on to the next document that has work left."""
        most_heads = max(_MOST_HEADS, self.shape.lanes)
        while not self._exhausted and len(self.pending) < WINDOW and len(self._heads) <= most_heads:
            if (document := next(self._source, None)) is None:
                self._exhausted = True
                self._fresh = deque(sorted(self._fresh, key=lambda fresh: -(fresh.left // self.shape.length)))
                break
            self.pending.append(document)
            if not document.finished:
                attempt = Attempt(document, document.tally.read, document.tally.place)
                (self._heads if attempt.place else self._fresh).append(attempt)
                self.taken += attempt.left
                return attempt
        return None

    def _take_fresh(self) -> Attempt | None:
        while not self._fresh and self._take_in():
            pass
        return self._fresh.popleft() if self._fresh else None

    def _plan(self) -> tuple[Shape, list[Attempt]]:
        """The next step's shape, and the documents that begin its lanes."""
        usual = self.shape
        # The look-ahead grows by a little at each step, so that the first is not held up.
        ahead = min(self.read + _STEPS_AHEAD * usual.tokens, self.taken + 2 * usual.tokens)
        while self.read and self.taken < ahead and self._take_in():
            pass
        ready = 0
        for waiting in itertools.chain(self._heads, self._fresh):
            if (ready := ready + min(waiting.left, usual.length)) >= usual.tokens:
                break
        while ready < usual.tokens and (attempt := self._take_in()):
            ready += min(attempt.left, usual.length)
        if self._may_shrink and self._heads and self._heads[0].document.follows_a_state:
            # Such documents cannot share a lane, so they go with others of about their length.
            shape, chosen = self._row_shapes.plan(attempt.left for attempt in self._heads)
            return shape, [self._heads[index] for index in chosen]
        if self._state is None and self._exhausted and self._may_shrink:
            usual = self.shape = small_shape(self.taken, usual, data_ways(self.model))
        # One lane cannot be shared among devices, so it holds only what one of them would.
        one_lane = Shape(1, usual.tokens // (ways := data_ways(self.model)))
        if ready * _ONE_LANE_COST < one_lane.tokens and usual.lanes > ways:
            # Too few documents to fill the lanes. A long one can have the whole step to itself.
            longest = max((*self._heads, *self._fresh), key=lambda attempt: attempt.left, default=None)
            if longest is not None and longest.left >= one_lane.tokens:
                if longest not in self._heads:
                    self._fresh.remove(longest)
                    self._heads.append(longest)
                return one_lane, [longest]
        return usual, self._heads[: usual.lanes]

    def _send(self) -> _Step | None:
        shape, heads = self._plan()
        *arrays, pieces = lay_out(shape, heads, self._take_fresh)
        if not pieces:
            return None
        tokens, targets, starts = arrays
        logprobs, greedy, state = score_step(
            self.model, self._gather_state(shape, pieces), tokens, targets, starts, self.mode
        )
        logprobs.copy_to_host_async()
        greedy.copy_to_host_async()
        unfinished = [piece for piece in pieces if piece.attempt.left]
        for piece in unfinished:
            piece.attempt.place = Place(state, piece.lane)
        # Oldest first, so that none waits for ever when there are more of them than lanes.
        heads = [*self._heads, *(piece.attempt for piece in unfinished)]
        self._heads = [attempt for attempt in dict.fromkeys(heads) if attempt.left]
        self._state = state
        return _Step(pieces, logprobs, greedy, state)

    def _gather_state(self, shape: Shape, pieces: list[Piece]) -> State:
        """A batch with each continuing document's state in its lane. The other lanes may hold anything."""
        base = self._state
        if base is None or base.batch != shape.lanes:
            base = init_state(self.model, shape.lanes)
        moves: dict[int, tuple[State, np.ndarray]] = {}
        for piece in pieces:
            place = piece.attempt.place
            if place is not None and (place.batch is not base or place.lane != piece.lane):
                _, rows = moves.setdefault(id(place.batch), (place.batch, np.full(shape.lanes, -1, np.int32)))
                rows[piece.lane] = place.lane
        for source, rows in moves.values():
            base = copy_rows(source, rows, base)
        return base

    def _add_up(self, step: _Step) -> None:
        logprobs, greedy = np.asarray(step.logprobs), np.asarray(step.greedy)
        all_finite = np.isfinite(logprobs).all()
        for attempt, lane, offset, begin, end in step.pieces:
            document, stop = attempt.document, offset + end - begin
            if attempt.abandoned:
                continue
            if not (all_finite or np.isfinite(logprobs[lane, offset:stop]).all()):
                self._give_up(attempt)
                continue
            tally = document.tally
            unscored = max(document.length - document.n_tokens - begin, 0)
            scored = lane, slice(offset + unscored, stop)
            tally.read = end
            tally.logprob += float(logprobs[scored].sum(dtype=np.float64))
            tally.greedy = tally.greedy and bool(greedy[scored].all())
            if self._keeps_tokens:
                tally.token_logprobs.append(logprobs[scored].copy())
            tally.place = None if document.finished else Place(step.state, lane)
            if document.finished:
                document.ids, document.first = NO_IDS, None
            self.read += end - begin

    def _give_up(self, attempt: Attempt) -> None:
        """A NaN spreads along its lane, so a document is blamed only once it has failed alone."""
        document, attempt.abandoned = attempt.document, True
        if attempt in self._heads:
            self._heads.remove(attempt)
        if attempt.alone or document.first is None:
            self.taken -= document.length - document.tally.read
            document.error, document.first, document.tally = NOT_FINITE, None, Tally()
        else:
            self.taken += document.tally.read
            document.tally = document.first.copy()
            self._heads.append(Attempt(document, place=document.tally.place, alone=True))
