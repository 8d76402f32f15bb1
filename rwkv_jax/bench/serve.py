"""The server under load, beside `lm.generate` on the same work."""

import collections
import contextlib
import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from rwkv_jax import devices
from rwkv_jax.bench import clients as client_module
from rwkv_jax.bench.timing import compilations, machine
from rwkv_jax.lm import LanguageModel, _complete
from rwkv_jax.model.config import Config
from rwkv_jax.model.init import random_model
from rwkv_jax.model.model import count_weights
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.jobs import Done, Sampling, SharedPrompt
from rwkv_jax.serving.service import Service
from rwkv_jax.tasks.generate.settings import row_settings

Prompts = list[list[int]]
# It generates for each prompt, and returns the tokens made and the seconds taken.
Run = Callable[[Prompts, int], tuple[int, float]]

_PROMPT_TOKENS, _SOAK_PARTS = 32, 10


def bench_serve(
    lm: LanguageModel, clients: int, tokens: int, rounds: int, engine_only: bool
) -> dict[str, Any]:
    """The two take turns, so that both meet the same noise. Each is given its best round."""
    chance, service = np.random.default_rng(0), _service(lm, clients)

    def prompts() -> Prompts:  # New ones each time, so that the prefix cache is no help.
        return chance.integers(lm.model.config.vocab_size, size=(clients, _PROMPT_TOKENS)).tolist()

    def generate(prompts: Prompts, count: int) -> tuple[int, float]:
        began = time.perf_counter()
        results = lm.generate(prompts, max_tokens=count, end_ids=[], keep_state=False, batch_size=clients)
        return sum(len(result.tokens) for result in results), time.perf_counter() - began

    rates: dict[str, list[float]] = {"generate": [], "served": []}
    with (_engine if engine_only else _http)(service) as served:
        runs = {"generate": generate, "served": served}
        for run in runs.values():
            run(prompts(), 2)
        with compilations() as compiled:
            for _ in range(rounds):
                for name, run in runs.items():
                    made, seconds = run(prompts(), tokens)
                    rates[name].append(round(made / seconds, 1))
    return machine() | {
        "dtype": lm.model.dtype.name,
        "parameters": count_weights(lm.model),
        "through": "engine" if engine_only else "http",
        "clients": clients,
        "prompt_tokens": _PROMPT_TOKENS,
        "new_tokens": tokens,
        "generate_tokens_per_second": rates["generate"],
        "served_tokens_per_second": rates["served"],
        "share": round(max(rates["served"]) / max(rates["generate"]), 3),
        "compilations": len(compiled),
    }


def soak(lm: LanguageModel, clients: int, count: int) -> dict[str, Any]:
    """Mixed requests, with fewer slots than clients, and a prefix cache that is soon full."""
    from rwkv_jax.serving.server import in_background

    service = _service(lm, max(clients // 2, 1), prefix_cache_mb=64 * lm._reader.replicas.state_bytes / 2**20)
    chance, engine, ends, memory = random.Random(0), service.dispatcher, collections.Counter[str](), []
    with in_background(service, owns_process=True) as url, compilations() as compiled:
        for part in np.array_split(np.arange(count), min(_SOAK_PARTS, 1 + count // 100)):
            requests = [client_module.mixed_request(chance, service.vocab_size) for _ in part]
            ends.update(_send(url, clients, requests)["ends"])
            memory.append(_resident_mb())
        time.sleep(1)  # For the last clients that left to be noticed.
        jobs = {name: engine.totals[name] for name in ("accepted", "finished", "cancelled", "failed")}
        held = engine.slots_used + engine.waiting
    return machine() | {
        "parameters": count_weights(lm.model),
        "requests": {name: ends[name] for name in ("finished", "left", "lost")},
        "jobs": jobs,
        "slots_still_held": held,
        "compilations": len(compiled),
        "resident_mb": memory,
    }


def tiny_lm() -> LanguageModel:
    config = Config(layers=2, width=128, vocab_size=256)
    return LanguageModel(random_model(config, jax.random.key(0)))


def usual_rounds() -> int:
    return 2 if devices.on_cpu() else 4


def _service(lm: LanguageModel, slots: int, **limits: Any) -> Service:
    server = {"port": 0, "keep_states": False, **limits}
    return Service(lm, read_config(None, model={"max_concurrency": slots}, server=server))


@contextlib.contextmanager
def _engine(service: Service) -> Iterator[Run]:
    engine = service.dispatcher

    def run(prompts: Prompts, count: int) -> tuple[int, float]:
        ends, over, began = [], threading.Semaphore(0), time.perf_counter()

        def listen(event: Any) -> None:
            if isinstance(event, Done):
                ends.append(event)
                over.release()

        options = _complete({"max_tokens": count, "end_ids": []})
        (settings,) = row_settings(options, 1, service.vocab_size, service.tokenizer)
        shared = [SharedPrompt(service.prompt(prompt, None)) for prompt in prompts]
        jobs = [Sampling(service.reader, each, settings, None) for each in shared]
        with engine._changed:  # They come at one moment, but apart: one request is never given every slot.
            for job in jobs:
                job.listen = listen
                engine.submit([job])
        for _ in jobs:
            over.acquire()
        if errors := [end.error for end in ends if end.error]:
            raise errors[0]
        return sum(len(end.result.tokens) for end in ends), time.perf_counter() - began

    engine.start()
    with contextlib.closing(engine):
        yield run


@contextlib.contextmanager
def _http(service: Service) -> Iterator[Run]:
    from rwkv_jax.serving.server import in_background

    def run(prompts: Prompts, count: int) -> tuple[int, float]:
        requests = [({"prompt": prompt, "max_tokens": count, "end_ids": []}, None) for prompt in prompts]
        report = _send(url, len(prompts), requests)
        return report["tokens"], report["seconds"]

    with in_background(service, owns_process=True) as url:
        yield run


def _send(url: str, clients: int, requests: list[Any]) -> dict[str, Any]:
    work = json.dumps([int(url.rpartition(":")[2]), clients, requests])
    command = [sys.executable, "-P", client_module.__file__]
    return json.loads(
        subprocess.run(command, input=work, stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def _resident_mb() -> int | None:
    """None where the system does not say."""
    from prometheus_client import REGISTRY

    resident = REGISTRY.get_sample_value("process_resident_memory_bytes")
    return None if resident is None else round(resident / 2**20)
