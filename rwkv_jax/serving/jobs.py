"""What a client's request becomes. The event loop sets `cancelled`, `paused_at` and `listen`, and no more."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rwkv_jax.engine import request
from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.request import BurstInputs
from rwkv_jax.engine.sampler import Settings
from rwkv_jax.serving.pacing import Pacer
from rwkv_jax.serving.refusals import NotFinite, Refusal
from rwkv_jax.tasks.generate.samples import Sample, StateKeeper, check_prompt
from rwkv_jax.tasks.generate.seeds import Seed
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.read import Opening, Reading


class Done(NamedTuple):
    """A job's last event."""

    result: Any = None
    error: Refusal | None = None


class Token(NamedTuple):
    """`top` is the likeliest ids in its place, with their log-probabilities."""

    id: int
    logprob: float | None  # None for a first token, with nothing before it.
    top: list[tuple[int, float]]


class Progress(NamedTuple):
    """The text that has become safe to show, and the new tokens."""

    text: str
    tokens: list[Token]
    thought: str = ""
    thought_tokens: int = 0  # So far.


@dataclasses.dataclass(eq=False)
class Group:
    """The jobs of one request. A long one has much to read, and a wide one has many texts to draw."""

    is_long: bool = False
    is_wide: bool = False
    slots: int = 0  # Those that it holds.


class Job:
    """It waits for its slots, and is then asked to `advance` after each step until it has a result."""

    def __init__(self, prompt_tokens: int = 0, slots: int = 1) -> None:
        self.prompt_tokens, self.slots = prompt_tokens, slots
        self.listen: Callable[[Any], None] = lambda event: None
        self.wake: Callable[[], None] = lambda: None  # It ends the dispatcher's rest.
        self.cancelled, self.group = False, Group()
        self.paused_at: float | None = None  # When its client stopped reading, on the monotonic clock.
        self.rehearsal = False  # Run only to compile, so it is neither counted nor cached.
        self.deadline: float | None = None  # For getting its slots, on the monotonic clock.
        self.requests: list[request.Request] = []
        self.events: list[Any] = []
        self.generated = 0
        self.result: Any = None
        self._pacer: Pacer | None = None

    @property
    def pacer(self) -> Pacer:
        self._pacer = self._pacer or Pacer(self.wake)
        return self._pacer

    @property
    def is_resting(self) -> bool:
        return self.paused_at is not None or (self._pacer is not None and self._pacer.is_working)

    def unread(self) -> list[request.Read]:
        """The reading that its requests are doing or waiting for."""
        found = []
        each: Any
        for each in self._under_way():
            while isinstance(each, request.Request):
                if isinstance(each, request.Read) and not each.finished:
                    found.append(each)
                each = each.after
        return found

    def _under_way(self) -> Sequence[request.Request]:
        return self.requests

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        """Submit its first requests."""

    def advance(self, engine: Engine) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """End its requests and let go of its states, since a slow client may keep the job for long."""
        for each in self.requests:
            each.cancelled = True
        if self._pacer is not None:
            self._pacer.cancel()
        vars(self).update(requests=[], result=None)


def own_tokens(prompts: Sequence[Prompt]) -> int:
    return sum(len(prompt.ids) - prompt.opening for prompt in prompts)


def check_requests(requests: Sequence[request.Request]) -> None:
    for each in requests:
        if isinstance(each, request.Decode) and each.error:
            raise each.error
        if not each.is_finite:
            raise NotFinite


class Reads(Job):
    """Its result is its requests, finished. They go in a few at a time, so that others get their turns."""

    _AT_ONCE = 64

    def __init__(self, requests: Sequence[request.Read], prompt_tokens: int) -> None:
        super().__init__(prompt_tokens)
        self.requests = list(requests)
        self._left, self._running = deque(requests), list[request.Read]()

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        while self._left and len(self._running) < self._AT_ONCE:
            self._running.append(self._left.popleft())
            engine.submit(self._running[-1])

    def advance(self, engine: Engine) -> None:
        check_requests(self._running)
        self._running = [each for each in self._running if not each.finished]
        self.begin(engine, None)
        if not self._running:
            self.result = list(self.requests)

    def _under_way(self) -> Sequence[request.Request]:
        return self._running


class Snapshotting(Job):
    """Its result is a snapshot for each prompt. With more prompts than there are slots, it takes them all."""

    def __init__(self, reader: Reader, prompts: Sequence[Prompt], slots: int) -> None:
        super().__init__(own_tokens(prompts), min(len(prompts), slots))
        self._reader, self._prompts = reader, prompts

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        self.requests = [Reading(self._reader, prompt, keep=True, cache=cache) for prompt in self._prompts]
        self._prompts = []
        for reading in self.requests:
            engine.submit(reading)

    def advance(self, engine: Engine) -> None:
        check_requests(self.requests)
        readings: Any = self.requests
        if all(reading.finished for reading in readings):
            ends = (reading.reached[-1] for reading in readings)
            self.result = [self._reader.snapshot(end.prompt, end.read, end.start) for end in ends]


@dataclasses.dataclass(eq=False)
class SharedPrompt:
    """A prompt that is read once for `samples` jobs, which may get their slots at different times."""

    prompt: Prompt
    samples: int = 1
    opening: Opening | None = None
    reading: Reading | None = None


class _ServedSample(Sample):
    """It rests while its client does not read, and while a slow mask is made."""

    job: Job

    def order(self, batch: Batch, rows: list[int], orders: BurstInputs) -> None:
        if self.job.paused_at is None:
            super().order(batch, rows, orders)

    def _allowed(self) -> Any:
        return self.job.pacer.poll(lambda: self.draft.allowed)[1]


class Sampling(Job):
    """Its result is what `lm.generate` gives. `index` is its place among those that share the prompt."""

    def __init__(
        self,
        reader: Reader,
        shared: SharedPrompt,
        settings: Settings,
        seed: Seed | None,
        *,
        index: int = 0,
        top: int = 0,
        keep_state: bool = False,
        shows_end: bool = False,
    ) -> None:
        """With `shows_end`, an end token is among the tokens of its events."""
        check_prompt(shared.prompt, "The prompt")
        super().__init__(own_tokens([shared.prompt]))
        self._reader, self._shared, self._how = reader, shared, (settings, seed, index)
        self._top, self._keep_state, self._shown = top, keep_state, 0
        self._shows_end, self._thoughts = shows_end, 0

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        shared = vars(self).pop("_shared")
        shared.reading = shared.reading or Reading(
            self._reader, shared.prompt, keep=shared.samples > 1, cache=cache, opening=shared.opening
        )
        keeping = StateKeeper(self._reader, self._keep_state, cache)
        sample = _ServedSample(shared.reading, *self._how, keeping, self._top)
        sample.job, self.requests = self, [sample]
        engine.submit(sample)

    def advance(self, engine: Engine) -> None:
        check_requests(self.requests)
        sample: Any = self.requests[0]
        draft, first = sample.draft, self.generated
        # One that rests must not hold the batch to a token a call.
        sample.is_watched = (draft.is_constrained or self._top > 0) and not self.is_resting
        if len(draft.pieces) > self._shown:
            tops = sample.alternatives[first:] if self._top else [[]] * (len(draft.tokens) - first)
            tokens = list(map(Token, draft.tokens[first:], draft.logprobs[first:], tops))
            if self._shows_end and draft.end_logprob is not None:
                tokens.append(Token(draft.end_token, draft.end_logprob, tops[-1] if self._top else []))
            reply, thought = draft.reply, ""
            if reply:
                thought, self._thoughts = "".join(reply.thoughts[self._thoughts :]), len(reply.thoughts)
            text = "".join(draft.pieces[self._shown :])
            self.events.append(Progress(text, tokens, thought, reply.thought_tokens if reply else 0))
            self._shown, self.generated = len(draft.pieces), len(draft.tokens)
        if sample.results:
            (self.result,) = sample.results
