"""A stream of documents through the engine, and out again in the order in which they came."""

from collections import deque
from collections.abc import Iterable, Iterator

from rwkv_jax.engine.engine import Engine, Replicas
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.tasks.score.documents import Document, Tally

# Results leave in order, so those behind a long document wait. This many may; then no more are begun.
WINDOW = 2**16


class Scorer:
    """A step on all the devices together has `lanes` segments of `length` tokens, where those are given."""

    def __init__(self, replicas: Replicas, lanes: int | None = None, length: int | None = None) -> None:
        self.model, self.mode = replicas.model, resolve_mode(replicas.model, replicas.mode)
        self.pending: deque[Document] = deque()  # Taken in and not yet given back, in order.
        self.taken = 0  # Positions, for progress.
        self._documents: Iterator[Document] | None = None
        tuning = replicas.tuning.with_steps(lanes and -(-lanes // len(replicas.places())), length)
        self._engine = Engine(replicas, iter(self._take, self), tuning=tuning)

    @property
    def read(self) -> int:
        return self._engine.tokens_read

    def run(self, documents: Iterable[Document]) -> Iterator[list[Document]]:
        """After each step, yield the documents that are newly complete."""
        self._documents = iter(documents)
        while self.pending or self._documents is not None:
            self._engine.step()
            complete = []
            while self.pending and self.pending[0].finished:
                complete.append(self.pending.popleft())
            yield complete

    def checkpoint(self) -> dict[Document, Tally]:
        """What is worth saving of the pending documents. A state is large, so it must spare some work."""
        tuning = self._engine.tuning
        least = tuning.sizes[-1] // max(tuning.lanes, 4)
        starts = self._engine.checkpoint([d for d in self.pending if least <= d.sent < d.length])
        worth = (d for d in self.pending if d.read and not d.error and (d.finished or d in starts))
        return {document: document.saved(starts.get(document)) for document in worth}

    def _take(self) -> Document | None:
        if self._documents is None or len(self.pending) >= WINDOW:
            return None
        if (document := next(self._documents, None)) is None:
            self._documents = None
        else:
            self.pending.append(document)
            self.taken += document.length - document.read
        return document
