"""Reading ahead on another thread."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

_BATCHES_AHEAD = 16
_STOP_SECONDS = 2.0


def prefetch(items: Iterable[T], weigh: Callable[[T], int], batch_weight: int) -> Generator[T, None, None]:
    """Yield `items`, which another thread makes ahead of need, and then raise whatever stopped them."""
    batches: queue.Queue[tuple[list[T], BaseException | None]] = queue.Queue(_BATCHES_AHEAD)
    closed = threading.Event()

    def produce() -> None:
        batch: list[T] = []
        weight = 0
        try:
            for item in items:
                batch.append(item)
                weight += weigh(item)
                if weight >= batch_weight:
                    batches.put((batch, None))
                    batch, weight = [], 0
                if closed.is_set():
                    return
            batches.put((batch, StopIteration()))
        except BaseException as error:
            batches.put((batch, error))

    # A daemon, because it may be waiting on a pipe that never ends.
    thread = threading.Thread(target=produce, name="rwkv-jax reader", daemon=True)
    thread.start()
    try:
        while True:
            batch, end = batches.get()
            yield from batch
            if isinstance(end, StopIteration):
                return
            if end is not None:
                raise end
    finally:
        closed.set()
        while not batches.empty():
            batches.get()
        # Python aborts if it exits while the thread is busy in a native library. One that waits is harmless.
        thread.join(_STOP_SECONDS)
