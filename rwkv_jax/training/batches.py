"""Documents laid into rows. A batch depends on its step alone, so a resumed run needs no reader's state."""

import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rwkv_jax.errors import DataError
from rwkv_jax.training.corpus import Corpus

# "stream": end to end, and cut wherever a row ends. "whole": several to a row, but none across two.
# "alone": each begins a row of its own.
Packing = Literal["stream", "whole", "alone"]


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "B T"]
    targets: Int[np.ndarray, "B T"]
    starts: Bool[np.ndarray, "B T"]
    counted: Bool[np.ndarray, "B T"]  # Neither padding nor a prompt.


class _Epoch(NamedTuple):
    """The documents in their order, where each begins and ends on the line that rows are cut from."""

    documents: Int[np.ndarray, " N"]
    begins: Int[np.ndarray, " N"]
    ends: Int[np.ndarray, " N"]
    rows: Int[np.ndarray, " R"]  # The order in which rows are taken.


class Batches:
    """With `carry`, each row of a batch goes on from the same row of the batch before."""

    def __init__(
        self,
        corpus: Corpus,
        size: int,
        length: int,
        packing: Packing,
        carry: bool,
        seed: int,
        truncate: bool = False,
    ) -> None:
        self._corpus, self._size, self._length = corpus, size, length
        self._packing, self._carry, self._seed = packing, carry, seed
        self._documents, self._sizes = np.arange(len(corpus.lengths)), corpus.lengths + 1
        if packing == "whole" or (packing == "alone" and corpus.prompts.any()):
            self._fit(truncate)
        self._number, self._latest = 0, self._lay_out(0)
        self.rows = len(self._latest.rows)
        self.steps_per_epoch = -(-self.rows // size)

    def __getitem__(self, step: int) -> Batch:
        """Epochs follow one another without end, each in a new order."""
        if not self._carry:
            places = (divmod(step * self._size + lane, self.rows) for lane in range(self._size))
            return _stacked([self._row(epoch, self._epoch(epoch).rows[row], True) for epoch, row in places])
        epoch, within = divmod(step, self.steps_per_epoch)
        return _stacked([self._row(epoch, row % self.rows, not within) for row in self._lanes(within)])

    def once(self) -> Iterator[Batch]:
        """Every row exactly once, with empty rows to fill the batches."""
        for step in range(self.steps_per_epoch):
            yield _stacked([self._row(0, row, not (self._carry and step)) for row in self._lanes(step)])

    def _lanes(self, step: int) -> list[int]:
        return [lane * self.steps_per_epoch + step for lane in range(self._size)]

    def _fit(self, truncate: bool) -> None:
        """A response is of no use apart from its prompt, so each example must fit in a row."""
        if (long := int((self._sizes > self._length).sum())) and not truncate:
            raise DataError(
                f"{long:,} of {len(self._sizes):,} examples are longer than the context of {self._length} "
                f"tokens. Set data.context = {self._sizes.max()} to hold them all, or data.truncate = true "
                "to drop their ends."
            )
        usable = self._corpus.prompts < self._length
        if not usable.any():
            raise DataError(f"Every prompt fills the context of {self._length} tokens. Raise data.context.")
        if long:
            warnings.warn(
                f"{long:,} of {len(usable):,} rows are longer than the context of {self._length} tokens "
                f"and are cut; {(~usable).sum():,} have no room for a response. Raise data.context.",
                stacklevel=1,
            )
        self._documents, self._sizes = self._documents[usable], np.minimum(self._sizes, self._length)

    def _epoch(self, number: int) -> _Epoch:
        if number != self._number:
            if self._packing == "whole":  # Packing them anew would change the number of rows.
                self._latest = self._latest._replace(rows=self._random(number).permutation(self.rows))
            else:
                self._latest = self._lay_out(number)
            self._number = number
        return self._latest

    def _lay_out(self, number: int) -> _Epoch:
        # The last digit of the seed tells the two shuffles apart.
        documents = self._random(number, 1).permutation(self._documents)
        sizes = self._sizes[documents]
        if self._packing == "whole":
            begins = np.fromiter(_next_fit(sizes.tolist(), self._length), np.int64)
        else:
            room = sizes if self._packing == "stream" else sizes + -sizes % self._length
            begins = room.cumsum() - room
        rows = -(-(begins[-1] + sizes[-1]) // self._length)
        return _Epoch(documents, begins, begins + sizes, self._random(number).permutation(rows))

    def _random(self, epoch: int, purpose: int = 0) -> np.random.RandomState:
        # The one generator whose draws NumPy never changes, so a run can resume after an upgrade.
        return np.random.RandomState([self._seed, epoch, purpose])

    def _row(self, number: int, row: int, fresh: bool) -> Batch:
        epoch, origin = self._epoch(number), row * self._length
        made = Batch(*np.zeros((2, self._length), np.int32), *np.zeros((2, self._length), bool))
        made.starts[0] = fresh
        first, last = (
            epoch.ends.searchsorted(origin, "right"),
            epoch.begins.searchsorted(origin + self._length),
        )
        for document, begin, end in zip(*(column[first:last] for column in epoch[:3]), strict=True):
            low, high = max(begin, origin), min(end, origin + self._length)
            ids, place = (
                self._corpus.ids(document, low - begin, high - begin + 1),
                slice(low - origin, high - origin),
            )
            made.tokens[place], made.targets[place] = ids[:-1], ids[1:]
            made.counted[place] = self._corpus.counted(document, low - begin, high - begin)
            made.starts[place.start] |= low == begin
        return made


def _next_fit(sizes: list[int], length: int) -> Iterator[int]:
    at = 0
    for size in sizes:
        if at % length + size > length:
            at += -at % length
        yield at
        at += size


def _stacked(rows: list[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
