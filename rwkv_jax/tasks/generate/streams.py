"""Text as it is generated."""

import dataclasses
from collections.abc import Callable, Iterator

from rwkv_jax.memory import explaining_memory
from rwkv_jax.tasks.generate.batch import Batch
from rwkv_jax.tasks.generate.results import Generation


class Stream(Iterator[str]):
    """Yields pieces that join to the whole text. `result` is None until it has ended or is closed."""

    def __init__(self, batch: Batch, clean: Callable[[str], str] | None = None) -> None:
        """`clean` turns the text so far into what is shown. More text must only ever add to that."""
        self.result: Generation | None = None
        self._batch: Batch | None = batch
        self._draft, self._clean = batch.drafts[0], clean
        self._pieces = self._shown = 0

    @explaining_memory("generating")
    def __next__(self) -> str:
        while not (piece := self._fresh()):
            if self._batch is None or self._draft.reason:
                self.close()
                raise StopIteration
            # An interrupt during a step leaves the state half made, so the stream ends with no result.
            batch, self._batch = self._batch, None
            batch.advance()
            self._batch = batch
        return piece

    def close(self) -> None:
        """Stop early. `result` then holds what was made, with the reason "stop"."""
        batch, self._batch = self._batch, None
        if batch is not None:
            if not self._draft.reason:
                self._draft.finish("stop")
            self.result = cleaned(batch.results()[0], self._clean)

    def _fresh(self) -> str:
        pieces, seen = self._draft.pieces, self._pieces
        self._pieces = len(pieces)
        if self._clean is None or seen == len(pieces):
            return "".join(pieces[seen:])
        text, shown = self._clean("".join(pieces)), self._shown
        self._shown = len(text)
        return text[shown:]


def cleaned(result: Generation, clean: Callable[[str], str] | None) -> Generation:
    return (
        result
        if clean is None or result.text is None
        else dataclasses.replace(result, text=clean(result.text))
    )
