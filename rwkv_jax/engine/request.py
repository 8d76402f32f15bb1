"""What can be asked of the engine. A task subclasses a request, and is called with its results."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from rwkv_jax.engine.sampler import PLAIN, Settings
from rwkv_jax.model.stacked import StackedState
from rwkv_jax.model.state import State
from rwkv_jax.model.texts import Ids
from rwkv_jax.snapshots.snapshot import SamplerState

if TYPE_CHECKING:
    from rwkv_jax.engine.batch import Batch

MOST_ALTERNATIVES = 20


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """A state outside the engine, with a batch of one, and the logits of the next token if it has any."""

    state: State | StackedState
    logits: Any = None


class Alternatives(NamedTuple):
    """The likeliest tokens at each position, likeliest first."""

    logprobs: Float[np.ndarray, "T K"]
    ids: Int[np.ndarray, "T K"]


class Pooling(NamedTuple):
    """The mean of what `layers` layers, or each of several counts, make of the ids from `first` on."""

    layers: int | tuple[int, ...]
    first: int

    @property
    def depths(self) -> tuple[int, ...]:
        return self.layers if isinstance(self.layers, tuple) else (self.layers,)


class Taps(NamedTuple):
    """The values to keep, each by its layer and point, and their positions, which rise.

    A request with these keeps nothing else, and all in one engine have the same points.
    """

    points: tuple[tuple[int | None, str], ...]
    positions: Int[np.ndarray, " P"]


class Request:
    """`after` is where its state comes from: a `Start`, the end of a `Read`, or None for the empty state.

    One that follows a `Read` is made before that ends, unless that keeps its last state.
    """

    owner = 0  # Its text's row in the arrays of patches that differ by text.

    def __init__(self, after: "Start | Read | None") -> None:
        while isinstance(after, Read) and (after.end or not len(after.ids)):
            after = after.end or after.after
        self.after: Start | Read | None = after
        self.is_submitted = self.cancelled = False
        self.is_finite = True  # False once any result of its own is not. Its neighbours are unharmed.
        if isinstance(after, Read):
            after.followers.append(self)
            self.is_submitted = True  # It goes with the one that it follows.

    @property
    def rows(self) -> int:
        """The rows of the decoding batch that it, and what follows it, need."""
        raise NotImplementedError

    @property
    def is_abandoned(self) -> bool:
        return self.cancelled


class Read(Request):
    """Ids to read, and what to keep of them.

    `targets` are scored at the last positions, and with `top` those keep their alternatives too. States are
    kept after the numbers of ids in `keep_at`, which rise, and with `keep_each_step` wherever a step ends.
    """

    def __init__(
        self,
        ids: Ids,
        after: "Start | Read | None" = None,
        *,
        targets: Ids | None = None,
        top: bool = False,
        pooling: Pooling | None = None,
        taps: Taps | None = None,
        keep_at: Sequence[int] = (),
        keep_each_step: bool = False,
    ) -> None:
        self.ids, self.targets, self.top, self.pooling = ids, targets, top, pooling
        self.keep_at, self.keep_each_step, self.taps = keep_at, keep_each_step, taps
        self.followers: list[Request] = []
        self.sent = self.read = 0  # The ids that the device has been given, and those that it has answered.
        self.paused = False
        self.end: Start | None = None  # Its last state, if that is kept.
        # What `pooling` asks for, with a row for each of its `layers` if it has several.
        self.vector: Any = 0.0
        super().__init__(after)

    @property
    def rows(self) -> int:
        return sum(follower.rows for follower in self.followers) if self.followers else 0

    @property
    def is_abandoned(self) -> bool:
        """Whether it was cancelled, or all that were to follow it were."""
        return self.cancelled or (bool(self.followers) and all(each.is_abandoned for each in self.followers))

    @property
    def finished(self) -> bool:
        return self.read == len(self.ids)

    def on_scores(
        self, logprobs: Float[np.ndarray, " T"], total: float, is_greedy: bool, top: Alternatives | None
    ) -> None:
        """The next targets' log-probabilities, as a view; their sum; and whether each was the likeliest."""

    def on_values(self, values: list[np.ndarray]) -> None:
        """Each tapped point's values at the next positions. They are views."""

    def on_state(self, start: Start) -> None:
        """The state after `self.read` ids."""


class Decode(Request):
    """A text that grows in `width` rows of the decoding batch. A failure in its methods is its own."""

    width = 1
    others: Sequence[Start] = ()  # What its last rows start from, if not from `after`.
    # Whether the host must see each token before the next is drawn. Otherwise the device runs ahead.
    is_watched = False
    keeps_states = False

    def __init__(
        self, after: Start | Read, settings: Settings, sampler: SamplerState, before: bytes = b""
    ) -> None:
        """A stop string may begin in the text `before`."""
        super().__init__(after)
        self.owner = getattr(after, "owner", 0)
        self.settings, self.sampler, self.before = settings, sampler, before
        self.finished = False
        self.error: Exception | None = None

    @property
    def rows(self) -> int:
        return self.width

    def order(self, batch: "Batch", rows: list[int], orders: "BurstInputs") -> None:
        """Say what its rows are to do next."""
        raise NotImplementedError

    def follow(self, batch: "Batch", rows: list[int], drawn: "Drawn") -> None:
        """Take in what they did."""

    def on_end(self, states: list[Start]) -> None:
        """It has finished, and its rows are free. It gets their states if it `keeps_states`."""


class BurstInputs(NamedTuple):
    """What each row is to do in one burst: draw that many `tokens`, or read one that is `given`."""

    tokens: Int[np.ndarray, " B"]
    given: Int[np.ndarray, " B"]
    resume: Bool[np.ndarray, " B"]  # Go on, though it halted.
    step: UInt32[np.ndarray, " B"]  # The place of its first draw in its random stream.
    temperature: Float[np.ndarray, "burst B"]
    keys: UInt32[np.ndarray, "B 2"]
    top_k: Int[np.ndarray, " B"]
    amounts: Float[np.ndarray, "5 B"]

    @staticmethod
    def resting(size: int, burst: int) -> "BurstInputs":
        return BurstInputs(
            tokens=np.zeros(size, np.int32),
            given=np.full(size, -1, np.int32),
            resume=np.zeros(size, bool),
            step=np.zeros(size, np.uint32),
            temperature=np.zeros((burst, size), np.float32),
            keys=np.zeros((size, 2), np.uint32),
            top_k=np.zeros(size, np.int32),
            amounts=np.array([PLAIN.amounts], np.float32).T.repeat(size, 1),
        )


class Drawn(NamedTuple):
    """For each row of the batch, the tokens of one burst with their log-probabilities.

    A list for each row would set off full garbage collections, during which the device runs out of work.
    """

    tokens: Int[np.ndarray, "B burst"]
    logprobs: Float[np.ndarray, "B burst"]
    counts: list[int]
    halted: list[bool]  # At an end token, a stop token, or what may be a stop string.
    top: Alternatives | None  # For the first token.
