"""What the engine asks of a job. Apart from `cancelled` and `listen`, only its thread touches one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rwkv_jax.engine.reading import Prompt, Reached, Reader
from rwkv_jax.model.state import State
from rwkv_jax.serving.engine.chunks import Passage
from rwkv_jax.serving.engine.lanes import Lanes, Orders, Outcome, Rows
from rwkv_jax.serving.refusals import NotFinite, Overflowed, Refusal


class Done(NamedTuple):
    """A job's last event."""

    result: Any = None
    error: Refusal | None = None


class Job:
    """It waits for its slots, has its passages read, and then does `work` until it has a result."""

    def __init__(self, reader: Reader, passages: Sequence[Passage], slots: int = 1) -> None:
        self.reader, self.passages, self.slots = reader, list(passages), slots
        self.listen: Callable[[Any], None] = lambda event: None
        self.cancelled = False
        self.rehearsal = False  # Run only to compile, so it is neither counted nor cached.
        self.deadline: float | None = None  # For getting its slots, on the monotonic clock.
        self.events: list[Any] = []
        self.result: Any = None
        self.prompt_tokens = sum(len(p.prompt.ids) - p.prompt.opening for p in self.passages)

    def work(self) -> int:
        """Do a little more, and return its cost in tokens."""
        raise NotImplementedError

    def release(self) -> None:
        """Let go of its states at once, since a slow client may keep the job for long after its end."""
        self.passages, self.result = [], None


class Reading(Job):
    """Its result is a snapshot for each prompt. With more prompts than there are slots, it takes them all."""

    def __init__(self, reader: Reader, prompts: Sequence[Prompt], slots: int) -> None:
        super().__init__(reader, list(map(Passage, prompts)), min(len(prompts), slots))

    def work(self) -> int:
        self.result = [self.reader.snapshot(checked(passage.at)) for passage in self.passages]
        return 0


class Decoding(Job):
    """A job that has rows in the batch once its passages are read."""

    def start(self, blank: Rows) -> list[Rows]:
        """What to put in its slots. It may have a result already, and then needs none."""
        raise NotImplementedError

    def plan(self, lanes: Lanes, rows: list[int], orders: Orders) -> None:
        raise NotImplementedError

    def follow(self, lanes: Lanes, rows: list[int], outcome: Outcome) -> None:
        """Take in what the step did."""


def rows_at(at: Reached, blank: Rows) -> Rows:
    return blank._replace(state=at.state, logits=_as_row(at.logits))


def moved_to(start: Reached, row: Rows) -> Reached:
    return start._replace(state=row.state, logits=_from_row(row.logits))


def checked(at: Reached) -> Reached:
    """Refuse a state that nothing should follow."""
    if at.logits is not None:
        overflowed, finite = np.asarray(_health(at.state, at.logits))
        if overflowed:
            raise Overflowed
        if not finite:
            raise NotFinite
    return at


@jax.jit
def _health(state: State, logits: Float[Array, " V"]) -> Array:
    return jnp.stack([state.overflowed[0], jnp.isfinite(logits).all()])


_as_row = jax.jit(lambda logits: logits[None])
_from_row = jax.jit(lambda logits: logits[0])
