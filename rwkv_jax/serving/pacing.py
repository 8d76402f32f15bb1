"""Keeping slow work, such as a grammar's mask or a large reply, from holding up the engine's thread."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rwkv_jax.serving.refusals import Refusal
from rwkv_jax.text.grammar import QUICK_SECONDS, SIMPLIFY

T = TypeVar("T")

_WORK_SECONDS = 1e-3
MOST_SECONDS = 1.0  # Of processor time, for one token.
# Slow work leaves cores for the model, and never delays work that may yet prove quick.
_UNTRIED = ThreadPoolExecutor(4, "rwkv-jax first mask")
_SLOW = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1), "rwkv-jax slow mask")


def with_rests(items: Iterable[T]) -> Iterator[T]:
    """For a long loop off the event loop. It leaves the interpreter to other threads half of the time."""
    began = time.thread_time()
    for item in items:
        yield item
        if (worked := time.thread_time() - began) > _WORK_SECONDS:
            time.sleep(worked)
            began = time.thread_time()


class Pacer:
    """It runs one piece of work at a time, and calls `wake` when one ends on another thread."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._seconds = wake, math.inf
        self._future: Future[Any] | None = None

    @property
    def is_working(self) -> bool:
        return self._future is not None and not self._future.done()

    def poll(self, prepare: Callable[[], Callable[[], Any]]) -> tuple[bool, Any]:
        """Whether the result is ready, and the result. If none is under way, `prepare` gives the work."""
        if self._future is None:
            if self._seconds < QUICK_SECONDS:
                return True, self._timed(prepare())
            self._future = (_UNTRIED if self._seconds == math.inf else _SLOW).submit(self._timed, prepare())
            self._future.add_done_callback(lambda _: self._wake())
        if not self._future.done():
            return False, None
        future, self._future = self._future, None
        return True, future.result()

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()

    def _timed(self, work: Callable[[], Any]) -> Any:
        began = time.thread_time()
        result = work()
        # Work that was slow once stays away for a while.
        earlier = 0 if self._seconds == math.inf else 0.7 * self._seconds
        self._seconds = max(time.thread_time() - began, earlier)
        if self._seconds > MOST_SECONDS:
            raise Refusal(
                f"The grammar has passed its budget of {MOST_SECONDS:g} s for one token. {SIMPLIFY}"
            )
        return result
