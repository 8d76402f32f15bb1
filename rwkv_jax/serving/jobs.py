"""What a client's request becomes. Apart from `cancelled` and `listen`, only the dispatcher touches a job."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rwkv_jax.engine import request
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.sampler import Settings
from rwkv_jax.serving.refusals import NotFinite, Refusal
from rwkv_jax.tasks.generate.samples import Keeping, Sample, check_prompt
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


class Job:
    """It waits for its slots, and is then asked to `advance` after each step until it has a result."""

    def __init__(self, prompt_tokens: int = 0, slots: int = 1) -> None:
        self.prompt_tokens, self.slots = prompt_tokens, slots
        self.listen: Callable[[Any], None] = lambda event: None
        self.cancelled = False
        self.rehearsal = False  # Run only to compile, so it is neither counted nor cached.
        self.deadline: float | None = None  # For getting its slots, on the monotonic clock.
        self.requests: list[request.Request] = []
        self.events: list[Any] = []
        self.generated = 0
        self.result: Any = None

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        """Submit its first requests."""

    def advance(self, engine: Engine) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """End its requests and let go of its states, since a slow client may keep the job for long."""
        for each in self.requests:
            each.cancelled = True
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
    ) -> None:
        check_prompt(shared.prompt, "The prompt")
        super().__init__(own_tokens([shared.prompt]))
        self._reader, self._shared, self._how = reader, shared, (settings, seed, index)
        self._top, self._keep_state, self._shown = top, keep_state, 0

    def begin(self, engine: Engine, cache: PrefixCache | None) -> None:
        shared = vars(self).pop("_shared")
        shared.reading = shared.reading or Reading(
            self._reader, shared.prompt, keep=shared.samples > 1, cache=cache, opening=shared.opening
        )
        keeping = Keeping(self._reader, self._keep_state, cache)
        self.requests = [Sample(shared.reading, *self._how, keeping, self._top)]
        engine.submit(self.requests[0])

    def advance(self, engine: Engine) -> None:
        check_requests(self.requests)
        sample: Any = self.requests[0]
        draft, first = sample.draft, self.generated
        if len(draft.pieces) > self._shown:
            tops = sample.alternatives[first:] if self._top else [[]] * (len(draft.tokens) - first)
            tokens = list(map(Token, draft.tokens[first:], draft.logprobs[first:], tops))
            self.events.append(Progress("".join(draft.pieces[self._shown :]), tokens))
            self._shown, self.generated = len(draft.pieces), len(draft.tokens)
        if sample.finished:
            (self.result,) = sample.results
