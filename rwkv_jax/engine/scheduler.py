"""Which tokens each step reads, and which slots of the pool hold their states. It touches no device."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rwkv_jax.engine.request import Read, Request, Start
from rwkv_jax.engine.tuning import Tuning
from rwkv_jax.ops.segments import NO_SLOT

EMPTY = 0  # The slot of the state that has read nothing. It is never written.
# A job that has read this many steps of a size no longer takes smaller ones, which it might have to compile.
_OUTGROWN = 16


class Segment(NamedTuple):
    """A request's ids from `begin` to `end`. If `is_kept`, the state after them leaves the engine."""

    request: Read
    begin: int
    end: int
    source: int
    target: int
    is_kept: bool


class Step(NamedTuple):
    size: int
    segments: list[Segment]
    loads: dict[Start, int]  # States to put in slots first.


class Scheduler:
    """Requests take turns: those that a step has served go to the back."""

    def __init__(self, tuning: Tuning, align: int = 1, *, may_outgrow: bool = True) -> None:
        self._lanes, self._overhead, self._align = tuning.lanes, tuning.overhead, align
        self._sizes, self._may_outgrow = list(map(self._aligned, tuning.sizes)), may_outgrow
        self.running: deque[Read] = deque()
        self.slots: dict[Read, int] = {}
        self._free = list(range(tuning.slots - 1, EMPTY, -1))
        self._users: dict[Read, int] = {}  # The followers that have yet to start from a finished one's slot.
        self._sent = 0

    def next_step(self, take: Callable[[], Read | None]) -> Step | None:
        """`take` gives another request, if there is one. Slots that this frees are used by later steps."""
        for request in [request for request in self.running if request.is_abandoned]:
            self._drop(request)
        most = self._sizes[-1]
        ready = sum(self._share(request, most) for request in self.running if not request.paused)
        while ready < most and (new := take()):
            self.running.append(new)
            ready += self._share(new, most)
        counts = self._plan(most)
        tokens = sum(map(self._aligned, counts.values()))
        sizes = [s for s, larger in itertools.pairwise(self._sizes) if not self._has_outgrown(larger)]
        size = min([most, *reversed(sizes)], key=lambda size: -(-tokens // size) * (size + self._overhead))
        counts = counts if size == most else self._plan(size)
        return self._commit(size, counts) if counts else None

    def hold(self, request: Read, users: int) -> None:
        """Keep the slot of a request that has just ended, until that many followers `leave` it."""
        if users:
            self._users[request] = users
        elif request in self.slots:
            self._free.append(self.slots.pop(request))

    def leave(self, follower: Request) -> None:
        if isinstance(followed := follower.after, Read):
            self.hold(followed, self._users.pop(followed) - 1)
        follower.after = None

    def _plan(self, size: int) -> dict[Read, int]:
        """The tokens that each request would read in a step of `size`."""
        counts: dict[Read, int] = {}
        room, free, share = size, len(self._free), self._aligned(max(size // self._lanes, 1))
        starts = set[Start]()
        for request in self.running:
            if not room:
                break
            if request.paused:
                continue
            count = min(self._stretch(request), share, room)
            load = request.after if isinstance(request.after, Start) and request.after not in starts else None
            is_slotted = request not in self.slots and self._needs_slot(request, count)
            # One is spared for followers, or those that wait for them could hold every slot.
            if (need := (load is not None) + is_slotted) and need + bool(request.followers) > free:
                free = 0  # Nobody overtakes it.
                continue
            counts[request], room, free = count, room - self._aligned(count), free - need
            if load:
                starts.add(load)
        # So few would leave the device idle. A lone segment is cut into parts that run side by side.
        if self._lanes > 2 >= len(counts) > 0 and self._stretch(first := next(iter(counts))) >= size:
            return {first: size}
        while room and (longer := [r for r, count in counts.items() if count < self._stretch(r)]):
            each = self._aligned(-(-room // len(longer)))
            for request in longer:
                more = min(each, room, self._stretch(request) - counts[request])
                counts[request], room = counts[request] + more, room - self._aligned(more)
        return counts

    def _commit(self, size: int, counts: dict[Read, int]) -> Step:
        step = Step(size, [], {})
        for request, count in counts.items():
            if isinstance(after := request.after, Start):
                source = step.loads.get(after) or step.loads.setdefault(after, self._free.pop())
            else:
                source = self.slots.get(after or request, EMPTY)
            if request not in self.slots and self._needs_slot(request, count):
                self.slots[request] = self._free.pop()
            is_kept = request.keep_each_step or (
                count == self._stretch(request) and self._next_keep(request) is not None
            )
            target, begin = self.slots.get(request, NO_SLOT), request.sent
            step.segments.append(Segment(request, begin, begin + count, source, target, is_kept))
            request.sent += count
        self._free += step.loads.values()
        for request in counts:
            self.leave(request)
        waiting = (request for request in self.running if request not in counts)
        self.running = deque([*waiting, *(request for request in counts if request.sent < len(request.ids))])
        self._sent += sum(counts.values())
        return step

    def _drop(self, request: Read) -> None:
        self.running.remove(request)
        self.leave(request)
        self.hold(request, 0)

    def _needs_slot(self, request: Read, count: int) -> bool:
        keeps = request.followers or request.pooling or request.keep_each_step or request.keep_at
        return bool(keeps) or request.sent + count < len(request.ids)

    def _next_keep(self, request: Read) -> int | None:
        if not request.keep_at:
            return None
        index = bisect.bisect_right(request.keep_at, request.sent)
        return request.keep_at[index] if index < len(request.keep_at) else None

    def _stretch(self, request: Read) -> int:
        """The most tokens that its next segment may have."""
        return (self._next_keep(request) or len(request.ids)) - request.sent

    def _share(self, request: Read, size: int) -> int:
        """The room that it gets in a step before any gets more."""
        return self._aligned(min(self._stretch(request), max(size // self._lanes, 1)))

    def _aligned(self, count: int) -> int:
        return count + -count % self._align

    def _has_outgrown(self, larger: int) -> bool:
        return self._may_outgrow and self._sent >= _OUTGROWN * larger
