"""What both protocols share: the engine, the named states and the limits, as seen from the event loop."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.errors import UsageError
from rwkv_jax.lm import LanguageModel
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.texts import Ids
from rwkv_jax.serving.config import MB, ServeConfig
from rwkv_jax.serving.dispatcher import Dispatcher, hand_out, usual_slots
from rwkv_jax.serving.jobs import Done, Job
from rwkv_jax.serving.locks import NamedLocks
from rwkv_jax.serving.refusals import TooLarge
from rwkv_jax.serving.states import States
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore
from rwkv_jax.tasks.prompts import Prompt
from rwkv_jax.text.chat import Template, built_in_template
from rwkv_jax.text.grammar import Grammar, Timed, compile_grammar

T = TypeVar("T")
Events = AsyncIterator[tuple[int, Any]]

MOST_GRAMMAR_CHARACTERS = 2**18
_USUAL_IDLE_STATES = 32
_MOST_UNREAD = 256  # Events that may wait for a client before its texts pause.
# A cut in a text changes only the few tokens beside it.
_PIECE, _TOKENS_A_CUT = 2**16, 256


class Service:
    @explaining_memory("serving")
    def __init__(self, lm: LanguageModel, config: ServeConfig) -> None:
        if lm.tokenizer is None:
            raise UsageError("The server needs a tokenizer, and none is known for this model. Name one.")
        self.lm, self.reader, self.tokenizer, self.config = lm, lm._reader, lm.tokenizer, config
        self.name, self.started = lm._snapshots.name or "rwkv", int(time.time())
        self.warm = False
        self.vocab_size = lm.model.config.vocab_size
        self.template(None)
        model, self.limits = config.model, config.server
        slots = model.max_concurrency or usual_slots(self.reader.replicas)
        self.on_device = on_device = model.max_batch_count or slots + min(slots, _USUAL_IDLE_STATES)
        slots, cache_bytes = min(slots, on_device), int(self.limits.prefix_cache_mb * MB)
        self.dispatcher = Dispatcher(
            self.reader.replicas,
            slots=slots,
            chunk=model.max_chunk_count,
            max_queue=self.limits.max_queue,
            cache=PrefixCache(cache_bytes) if cache_bytes else None,
        )
        on_host = int(self.limits.host_states_mb * MB) // self.reader.replicas.state_bytes
        most = min(on_device - slots + on_host, self.limits.max_states)
        self.states, self.locks = (
            States(on_device - slots, most, self._store("named"), lm.restore),
            NamedLocks(),
        )
        most = max(int(self.limits.responses_mb * MB) // self.reader.replicas.state_bytes, 1)
        self.responses = States(0, most, self._store("responses"), lm.restore, evicts=True)

    def _store(self, kind: str) -> SnapshotStore | None:
        """Each model has its own, so that one folder can serve several in turn."""
        if not self.limits.keep_states:
            return None
        return SnapshotStore(Path(self.config.axum.state_dump, kind, self.reader.snapshots.signature))

    def start(self) -> None:
        """Call it on the event loop."""
        loop = asyncio.get_running_loop()
        self.dispatcher.post = lambda mail: loop.call_soon_threadsafe(hand_out, mail)
        self.dispatcher.start()

    def template(self, name: str | None) -> Template:
        name = name or self.config.model.template
        return self.lm.template if name in (None, self.lm.template.name) else built_in_template(name)

    def grammar(self, source: Any) -> Grammar:
        size = len(source if isinstance(source, str) else json.dumps(source, ensure_ascii=False))
        if size > MOST_GRAMMAR_CHARACTERS:
            raise TooLarge(
                f"The grammar has {size:,} characters, and the limit is {MOST_GRAMMAR_CHARACTERS:,}."
            )
        return Timed(compile_grammar(source, self.tokenizer, self.vocab_size, within_budget=True))

    def empty_state(self) -> Snapshot:
        prompt = self.prompt([], None, start_token=False)
        return self.reader.snapshot(prompt, 0, self.reader.start(prompt.after) or self.reader.empty())

    def prompt(self, text: Any, after: Snapshot | None, *, start_token: bool = True) -> Prompt:
        return self.reader.prompt(text, after or self.reader.snapshots.origin(None), start_token)

    def check_size(self, texts: Sequence[Any]) -> None:
        """Refuse texts and ids that are far too long, having tokenised little more than the limit."""
        limit, least = self.limits.max_prompt_tokens, 0
        if sum(map(len, texts)) <= limit:
            return
        for text in texts:
            for first in range(0, len(text), _PIECE):
                piece = text[first : first + _PIECE]
                is_cut = isinstance(text, str) and len(text) > _PIECE
                count = len(self.tokenizer.encode(piece) if isinstance(piece, str) else piece)
                if (least := least + count - is_cut * _TOKENS_A_CUT) > limit:
                    raise TooLarge(f"This request has more tokens to read than the limit of {limit:,}.")

    def check_length(self, texts: Sequence[Ids]) -> None:
        if (total := sum(map(len, texts))) > (limit := self.limits.max_prompt_tokens):
            raise TooLarge(f"This request has {total:,} tokens to read, and the limit is {limit:,}.")

    async def find(self, name: str | None) -> Snapshot | None:
        return None if name is None else await off_loop(self.states.get, name)

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[Events]:
        """Submit jobs, and give their events, each with its job's index. Leaving early cancels them."""
        queue: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()

        def set_all(**values: Any) -> None:
            for job in jobs:
                vars(job).update(values)
            self.dispatcher.wake()

        def listen(index: int, event: Any) -> None:
            queue.put_nowait((index, event))
            if queue.qsize() > _MOST_UNREAD and jobs[0].paused_at is None:
                set_all(paused_at=time.monotonic())

        async def events() -> Events:
            left = len(jobs)
            while left:
                index, event = await queue.get()
                if queue.empty() and jobs[0].paused_at is not None:
                    set_all(paused_at=None)
                if isinstance(event, Done):
                    left -= 1
                    if event.error:
                        raise event.error
                yield index, event

        for index, job in enumerate(jobs):
            job.listen = functools.partial(listen, index)
        self.dispatcher.submit(jobs)
        try:
            yield events()
        finally:
            set_all(cancelled=True)

    async def results(self, jobs: Sequence[Job]) -> list[Any]:
        with self.running(jobs) as events:
            found = {index: event.result async for index, event in events if isinstance(event, Done)}
        return [found[index] for index in range(len(jobs))]


async def off_loop(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Run in a thread. A thread cannot be stopped, so a cancelled caller keeps its turn until the end."""
    future = asyncio.ensure_future(asyncio.to_thread(function, *arguments, **options))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(future, return_exceptions=True)
        raise
