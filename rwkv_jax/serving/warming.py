"""Compiling all that a request can need, in the engine's idle moments. The server answers meanwhile."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.request import BurstInputs, Decode, Pooling, Read, Start
from rwkv_jax.engine.sampler import PLAIN
from rwkv_jax.errors import UsageError
from rwkv_jax.serving.axum.components import Lengthed, Nucleus
from rwkv_jax.serving.axum.pipeline import Inference, Pipeline
from rwkv_jax.serving.dispatcher import Dispatcher
from rwkv_jax.serving.jobs import Job, Sampling, SharedPrompt, Snapshotting
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.serving.states import States
from rwkv_jax.tasks.generate.seeds import sampler_state


class _Chore(Job):
    def __init__(self, slots: int, action: Callable[[], None]) -> None:
        super().__init__(slots=slots)
        self._action = action

    def advance(self, engine: Engine) -> None:
        self._action()
        self.result = True


class _Rehearsal(Decode):
    """For some steps, it does all that a row can."""

    is_watched = True

    def __init__(self, after: Start | Read, steps: int) -> None:
        super().__init__(after, PLAIN, sampler_state((0,), 0, None))
        self._left = steps

    def order(self, batch: Batch, rows: list[int], orders: BurstInputs) -> None:
        batch.wants_top, orders.tokens[rows], orders.given[rows] = True, 1, 0
        self.finished, self._left = not self._left, self._left - 1
        if self.finished:
            batch.logits(rows[0])
            for count in (1, 3):
                batch.take(rows * count)


async def warm_up(service: Service) -> None:
    """What a lone user needs comes first."""
    dispatcher, reader = service.dispatcher, service.reader

    async def rehearse(job: Job) -> Any:
        while dispatcher.slots_used or dispatcher.waiting:
            await asyncio.sleep(0.05)
        job.rehearsal = True
        return (await service.results([job]))[0]

    (read,) = await rehearse(Snapshotting(reader, [await off_loop(service.prompt, "a", None)], 1))
    for action in _chores(dispatcher, await off_loop(reader.start, read)):
        await rehearse(_Chore(dispatcher.slots, action))
    empty, scratch = await off_loop(service.empty_state), States(on_device=0, limit=2)
    await off_loop(scratch.put, "read", read)
    await off_loop(scratch.put, "empty", empty)
    sampler = Nucleus(temp=1, top_p=0.5)
    await off_loop(sampler.prepare, service.tokenizer, service.vocab_size)
    # States come from the device and from the host, with logits and without.
    for after in (read, empty, scratch.get("read"), scratch.get("empty")):
        prompt = service.prompt("a", after)
        pipeline = Pipeline([[]], sampler, Lengthed(length=2), None)
        await rehearse(Sampling(reader, SharedPrompt(prompt), PLAIN, None, keep_state=True))
        await rehearse(Inference(reader, [prompt], pipeline, 2, None))
    with contextlib.suppress(UsageError):  # The first grammar builds a table of the vocabulary.
        await off_loop(service.grammar, 'start: "a"')
    service.warm = True


def _chores(dispatcher: Dispatcher, start: Any) -> Iterator[Callable[[], None]]:
    """Each compiles the programs of one size of batch or of step, on one copy of the model."""
    tuning, (fewest, *more) = dispatcher.tuning, dispatcher.batch_sizes

    def run(engine: Engine, *requests: Any) -> None:
        for request in requests:
            engine.submit(request)
        while engine.step():
            pass

    def decode(place: Any, size: int) -> None:
        # The first outlasts the others, so that the batch both grows and shrinks.
        engine, prompt = dispatcher.new_engine(places=[place]), Read(np.zeros(1, np.int32))
        engine.submit(_Rehearsal(start, 8))
        engine.step()
        run(engine, *(_Rehearsal(prompt if row % 2 else start, 1) for row in range(1, max(size, 2))))

    def read(place: Any, size: int) -> None:
        engine = dispatcher.new_engine(places=[place], tuning=dataclasses.replace(tuning, sizes=(size,)))
        for count in sorted({1, 3, tuning.lanes, max(size // 64, 1)}):
            ids = np.zeros(max(size // count, 1), np.int32)
            starts = (dataclasses.replace(start) for _ in range(count))  # Each is loaded for itself.
            run(engine, *(Read(ids, own, targets=ids, keep_at=[len(ids)]) for own in starts))
        run(engine, Read(ids, targets=ids, top=True), Read(np.zeros(2, np.int32), pooling=Pooling(1, 0)))

    def make_pools(place: Any) -> None:
        # Or a short request would wait for a new one, the first time that a wide request held the other.
        runner = dispatcher.replicas.runner(place)
        for pool in [runner.borrow_pool() for _ in range(1 if tuning.is_parallel else 2)]:
            runner.return_pool(pool)

    for place in dispatcher.places:
        yield functools.partial(decode, place, fewest)
        yield from (functools.partial(read, place, size) for size in tuning.sizes)
        yield from (functools.partial(decode, place, size) for size in more)
        yield functools.partial(make_pools, place)
