"""Running one job of each kind before any client comes, so that no request waits for the compiler."""

import asyncio

from rwkv_jax.serving.axum.components import Lengthed, Nucleus
from rwkv_jax.serving.axum.pipeline import Inference, Pipeline
from rwkv_jax.serving.engine.analysis import Embedding, Scoring
from rwkv_jax.serving.engine.chunks import Passage
from rwkv_jax.serving.engine.jobs import Reading
from rwkv_jax.serving.engine.loop import PLAIN
from rwkv_jax.serving.engine.sampling import Sampling
from rwkv_jax.serving.service import Service
from rwkv_jax.serving.states import States


async def start_warm(service: Service) -> None:
    engine, reader, length = service.engine, service.reader, service.analysis_length
    await asyncio.to_thread(engine.warm_up)
    service.start()
    scratch = States(on_device=0, on_host=2, most=2)
    ((read,),) = await service.results([Reading(reader, [service.prompt("a", None)], 1)])
    scratch.put("read", read)
    scratch.put("empty", empty := service.empty_state())
    # A state that was on the host comes back placed differently, which is enough to compile anew.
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
            await service.results([job])
    engine.forget()
