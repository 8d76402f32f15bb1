"""Compiling all that a request can need, in the engine's idle moments. The server answers meanwhile."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from rwkv_jax.engine.reading import Reader
from rwkv_jax.serving.axum.components import Lengthed, Nucleus
from rwkv_jax.serving.axum.pipeline import Inference, Pipeline
from rwkv_jax.serving.engine.analysis import Embedding, Scoring
from rwkv_jax.serving.engine.chunks import Passage
from rwkv_jax.serving.engine.jobs import Job, Reading
from rwkv_jax.serving.engine.loop import PLAIN
from rwkv_jax.serving.engine.sampling import Sampling
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.serving.states import States


class _Chore(Job):
    def __init__(self, reader: Reader, slots: int, action: Callable[[], None]) -> None:
        super().__init__(reader, [], slots)
        self._action = action

    def work(self) -> int:
        self._action()
        self.result = True
        return 0


async def warm_up(service: Service) -> None:
    """What a lone user needs comes first."""
    engine, reader, length = service.engine, service.reader, service.analysis_length

    async def rehearse(job: Job) -> Any:
        while engine.slots_used or engine.waiting:
            await asyncio.sleep(0.05)
        job.rehearsal = True
        return (await service.results([job]))[0]

    (read,) = await rehearse(Reading(reader, [await off_loop(service.prompt, "a", None)], 1))
    chores: list[Callable[[], None]] = [
        functools.partial(engine.pool.warm_up, size) for size in engine.pool.sizes
    ]
    for action in (chores[0], *engine.chunks.warm_ups(), *chores[1:]):
        await rehearse(_Chore(reader, engine.slots, action))
    empty, scratch = await off_loop(service.empty_state), States(on_device=0, on_host=2, most=2)
    await off_loop(scratch.put, "read", read)
    await off_loop(scratch.put, "empty", empty)
    # States come from the device and from the host, with logits and without.
    for after in (read, empty, scratch.get("read"), scratch.get("empty")):
        prompt = service.prompt("a", after)
        pipeline = Pipeline([[]], Nucleus(temp=1, top_p=0.5), Lengthed(length=2), None)
        for job in (
            Sampling(reader, Passage(prompt), PLAIN, None, keep_state=True),
            Inference(reader, [prompt], pipeline, 2, None),
            Scoring(reader, prompt, length, 1),
            Embedding(reader, prompt, length, 1, "last"),
            Embedding(reader, prompt, length, len(reader.model.layers), "last"),
        ):
            await rehearse(job)
    service.warm = True
