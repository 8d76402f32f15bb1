"""One copy of the model at work: its scheduler, pool and decoding batch, and the steps that it has sent."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from rwkv_jax.engine.batch import Batch, SentBurst
from rwkv_jax.engine.layout import lay_out, needs_logits
from rwkv_jax.engine.pool import Pool
from rwkv_jax.engine.request import Alternatives, Decode, Read, Request, Start
from rwkv_jax.engine.runner import Results, Runner
from rwkv_jax.engine.scheduler import Scheduler, Segment, Step
from rwkv_jax.engine.tuning import Tuning
from rwkv_jax.model.placing import copy_to_host

# More followers than this start from a copy of the state, so that any worker can take them.
_MOST_FOLLOWERS = 16


class _SentStep(NamedTuple):
    segments: list[Segment]
    edges: list[int]  # Between their rows of the scores or the tapped values.
    results: Results
    finite: list[Array]  # For the segments that have logits, in groups.
    predicted: list[Read]
    kept: dict[Read, Start]


class Worker:
    """`batch_sizes` are those that the batch moves between. If `is_interactive`, reading makes way for it."""

    def __init__(
        self, runner: Runner, tuning: Tuning, batch_sizes: Sequence[int], is_interactive: bool, is_alone: bool
    ) -> None:
        self._runner, self._tuning, self._batch_sizes = runner, tuning, batch_sizes
        self._is_interactive, self._is_alone = is_interactive, is_alone
        self._scheduler = Scheduler(tuning, runner.align, may_outgrow=not is_interactive)
        self._pool: Pool | None = None
        self._batch: Batch | None = None
        self._unseated: deque[Decode] = deque()
        self._sent: deque[_SentStep | SentBurst] = deque()
        self._steps_since_burst = 0
        self.tokens_read = self.tokens_drawn = self.bursts = 0

    @property
    def is_idle(self) -> bool:
        return not (self._sent or self._scheduler.running or self._unseated or self._seated)

    def rows(self, least: int = 0) -> int:
        """The rows of the batch that it has given out or promised, with at least `least` for each request."""
        return self._seated + sum(each.rows or least for each in (*self._unseated, *self._scheduler.running))

    @property
    def _seated(self) -> int:
        return self._batch.used if self._batch else 0

    def add(self, request: Request) -> None:
        (self._unseated if isinstance(request, Decode) else self._scheduler.running).append(request)  # type: ignore[arg-type]

    def send(self, take: Callable[[], Request | None], give: Callable[[list[Request]], None]) -> int:
        """Start a step, a burst or both, and return how many of all that it has sent are to be received.

        `take` gives another request, and `give` takes those that any worker may run.
        """

        def take_read() -> Read | None:
            while isinstance(request := take(), Decode):
                self.add(request)
            return request  # type: ignore[return-value]

        if step := self._scheduler.next_step(take_read):
            if self._batch is None and _will_draw(step.segments[0].request):
                self._runner.expect_batch(self._batch_sizes[0])
            self._read(step, give)
        self._seat()
        if self._pool is not None and not self._scheduler.slots:
            self._pool = self._runner.return_pool(self._pool)  # type: ignore[func-returns-value]
        # A batch that fills before it starts takes fewer bursts.
        self._steps_since_burst += 1
        is_due = not step or (self._is_interactive and self._steps_since_burst >= self._tuning.burst)
        if self._batch is not None and is_due and (burst := self._batch.send()):
            self._sent.append(burst)
            self._steps_since_burst, self.bursts = 0, self.bursts + 1
            return len(self._sent) if burst.is_watched else max(len(self._sent) - 1 - bool(step), 0)
        return max(len(self._sent) - bool(step), 0)

    def receive(self, count: int | None = None) -> None:
        """Wait for the oldest steps, or all, and pass their results to the requests."""
        for _ in range(len(self._sent) if count is None else count):
            if isinstance(sent := self._sent.popleft(), _SentStep):
                self._deliver(sent)
            elif self._batch is not None:
                self.tokens_drawn += self._batch.receive(sent)

    def state_of(self, request: Read) -> Start | None:
        """A copy of the state that a request has been sent up to, if it is here."""
        if self._pool is None or (slot := self._scheduler.slots.get(request)) is None:
            return None
        return self._runner.take(self._pool, [slot])[0]

    def _read(self, step: Step, give: Callable[[list[Request]], None]) -> None:
        runner, segments = self._runner, step.segments
        tile = runner.tile(step.size, [segment.end - segment.begin for segment in segments])
        layout, edges = lay_out(step, runner.align, self._tuning.slots, runner.depth, tile, runner.has_owners)
        # It is donated, so it must not be found here after a failure.
        pool, self._pool = self._pool or runner.borrow_pool(), None
        pool = runner.put(pool, step.loads.items(), singly=len(step.loads) <= 2)
        pool, results = runner.read(pool, layout)
        predicted, finite = list(filter(needs_logits, segments)), list[Array]()
        if results.hidden is not None:
            pool, finite = runner.predict(pool, results.hidden, [segment.target for segment in predicted])
        self._pool = pool
        for part in jax.tree.leaves((results.scores, results.vectors, finite)):
            part.copy_to_host_async()
        slots = {segment.request: segment.target for segment in segments if segment.is_kept}
        kept = dict(zip(slots, runner.take(pool, list(slots.values())), strict=True))
        self._sent.append(_SentStep(segments, edges, results, finite, [s.request for s in predicted], kept))
        for request, _, end, _, slot, _ in segments:
            if end == len(request.ids):
                request.end = kept.get(request)
                if request.followers:
                    self._hand_on(request, slot, give)
                else:
                    self._scheduler.hold(request, 0)

    def _hand_on(self, request: Read, slot: int, give: Callable[[list[Request]], None]) -> None:
        """Start what follows a request whose last step has been sent."""
        followers, request.followers = request.followers, []
        if isinstance(followers[0], Decode):
            are_free = len(followers) > 1 and not self._is_alone
        else:
            are_free = request.end is not None or len(followers) > _MOST_FOLLOWERS
        self._scheduler.hold(request, 0 if are_free else len(followers))
        if are_free:
            assert self._pool is not None
            start = request.end or self._runner.take(self._pool, [slot])[0]
            for follower in followers:
                follower.after = start
            return give(followers)
        self._unseated.extend(follower for follower in followers if isinstance(follower, Decode))
        self._scheduler.running.extendleft(f for f in reversed(followers) if isinstance(f, Read))

    def _seat(self) -> None:
        for request in [request for request in self._unseated if request.cancelled]:
            self._unseated.remove(request)
            self._scheduler.leave(request)
        if not (self._unseated or self._batch):
            return
        # Rows for a prompt that is far from its end would slow the others until then.
        far = (each for each in self._scheduler.running if len(each.ids) - each.sent > self._tuning.sizes[-1])
        sizes, rows = self._batch_sizes, self.rows() - sum(each.rows for each in far)
        size = next((size for size in sizes if size >= rows), sizes[-1])
        self._batch = batch = self._batch or Batch(self._runner, size)
        while batch.size != size:
            self.receive()
            # By way of the sizes between, so that few pairs of them compile.
            self._batch = batch = batch.resized(
                sizes[sizes.index(batch.size) + (1 if size > batch.size else -1)]
            )
        joining, free = [], len(batch.free)
        while self._unseated and self._unseated[0].width <= free:
            request = self._unseated.popleft()
            free -= request.width
            after: Any = request.after
            source = after if isinstance(after, Start) else self._scheduler.slots[after]
            joining.append((request, [*[source] * (request.width - len(request.others)), *request.others]))
        if joining:
            batch.seat(joining, self._pool)
        for request, _ in joining:
            self._scheduler.leave(request)

    def _deliver(self, sent: _SentStep) -> None:
        # Steps that keep nothing would otherwise pile up on the device, ahead of any newcomer.
        jax.block_until_ready(sent.results.stream)
        scores, vectors = jax.device_get(sent.results[:2])
        values = copy_to_host(sent.results.tapped) if sent.results.tapped and sent.edges[-1] else None
        if sent.predicted:
            for request, is_finite in zip(sent.predicted, np.concatenate(sent.finite), strict=False):
                request.is_finite &= bool(is_finite)
        sums = _sums(scores, sent.edges) if scores else iter(())
        rows = itertools.pairwise(sent.edges)
        for (request, begin, end, _, slot, is_kept), (low, high) in zip(sent.segments, rows, strict=True):
            total, is_greedy = next(sums) if scores and high > low else (None, True)
            if request.cancelled:
                continue
            request.read, self.tokens_read = end, self.tokens_read + end - begin
            if total is not None:
                request.is_finite &= math.isfinite(total)
                top = Alternatives(scores[2][low:high], scores[3][low:high]) if request.top else None
                request.on_scores(scores[0][low:high], total, is_greedy, top)
            if values:
                request.on_values([value[low:high] for value in values])
            if (pooling := request.pooling) and end > pooling.first:
                found = [vectors[depth][slot] for depth in pooling.depths]
                count = len(request.ids) - pooling.first
                request.vector += (np.stack(found) if len(found) > 1 else found[0]) / count
                request.is_finite &= bool(np.isfinite(request.vector).all())
            if is_kept:
                request.on_state(self._runner.export(sent.kept[request]))


def _will_draw(request: Any) -> bool:
    if isinstance(request, Decode):
        return request.settings.max_tokens > 0
    return any(map(_will_draw, request.followers))


def _sums(scores: Sequence[np.ndarray], edges: list[int]) -> Iterator[tuple[float, bool]]:
    """For each segment that has scores, their sum and whether all were greedy. Short ones can be many."""
    *firsts, count = dict.fromkeys(edges)
    totals = np.add.reduceat(scores[0][:count], firsts, dtype=np.float64)
    return zip(totals.tolist(), np.logical_and.reduceat(scores[1][:count], firsts).tolist(), strict=True)
