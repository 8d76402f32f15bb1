"""Running a task's requests: all of them to their end, or a stream of them in order."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.engine import Engine, Replicas
from rwkv_jax.engine.request import Read
from rwkv_jax.engine.tuning import Tuning

R = TypeVar("R", bound=Read)


def finish(engine: Engine, label: str, tokens: int) -> None:
    """Run an engine that has `tokens` to read until it has no more to do, with a progress bar."""
    with TokenBar(label) as bar:
        while engine.step():
            bar.show(engine.tokens_read / max(tokens, 1), engine.tokens_read)


class InOrder(Generic[R]):
    """Iterating takes a step at a time, and gives the requests that have ended, in the order they came.

    Those behind an unfinished one wait. So that memory stays bounded, no more are begun while the `share`s
    of all that are `pending` add up to 1, or while the caller says that it `is_full`.
    """

    def __init__(
        self,
        replicas: Replicas,
        requests: Iterable[R],
        share: Callable[[R], float],
        tuning: Tuning | None = None,
    ) -> None:
        self.pending: deque[R] = deque()
        self.is_full = self._is_exhausted = False
        self._share, self._taken, self._source = share, 0.0, self._feed(requests)
        self.engine = Engine(replicas, self._source, tuning=tuning)

    def __iter__(self) -> Iterator[list[R]]:
        # Left open, the source would be a cycle of references that keeps the engine's states alive.
        with contextlib.closing(self._source):
            while self.pending or not self._is_exhausted:
                self.engine.step()
                ended = []
                while self.pending and self.pending[0].finished:
                    ended.append(self.pending.popleft())
                self._taken -= sum(map(self._share, ended))
                yield ended

    def _feed(self, requests: Iterable[R]) -> Generator[R | None, None, None]:
        try:
            for request in requests:
                self.pending.append(request)
                self._taken += self._share(request)
                yield request
                while self.pending and (self._taken >= 1 or self.is_full):
                    yield None
        finally:  # Python 3.12.3 keeps the variables of a closed generator that has no such clause.
            self._is_exhausted = True


def warn_of_failures(are_finite: Sequence[bool], first_row: int = 0) -> None:
    """Every call in Python says so of the rows that failed, and returns them with the rest."""
    if failed := [row for row, is_finite in enumerate(are_finite, first_row) if not is_finite]:
        message = f"The model's result is not finite for {len(failed)} texts, first {failed[0]}."
        warnings.warn(message, stacklevel=2)
