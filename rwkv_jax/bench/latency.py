"""What one client waits for: a short request beside heavy ones, and a turn after a long conversation."""

import contextlib
import http.client
import json
import random
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rwkv_jax.bench.timing import machine
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.model import count_weights
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.server import in_background
from rwkv_jax.serving.service import Service

_TRIES = 5  # In each round.
_ENDLESS = {"max_tokens": 30000, "end_ids": [], "stream": True}
_HEAVY: dict[str, Callable[[], dict[str, Any]]] = {
    "ambiguous_grammar": lambda: _ENDLESS | {"grammar": 'start: e "~"\ne: e e | /[a-z ]/'},
    "n_128": lambda: _ENDLESS | {"n": 128},
    "prompt_of_100_kb": lambda: {"prompt": _words(100_000), "max_tokens": 1},
}


def bench_beside(lm: LanguageModel, rounds: int) -> dict[str, Any]:
    """Each round times a short request alone and then beside the other, so that both meet the same noise."""
    figures = {}
    with _serving(lm) as (service, port):

        def short() -> float:
            time.sleep(random.uniform(0, 0.05))  # So that it comes at any point in the other's step.
            return _post(port, "completions", {"prompt": _words(40), "max_tokens": 16, "end_ids": []})[0]

        short()
        for name, heavy in _HEAVY.items():
            alone, ratios = [], []
            for _ in range(rounds):
                alone.append(statistics.median(short() for _ in range(_TRIES)))
                with _repeating(service, port, heavy):
                    ratios += [short() / alone[-1] for _ in range(_TRIES)]
            figures[name] = {
                "alone_ms": [round(1000 * each, 1) for each in alone],
                "median_ratio": round(statistics.median(ratios), 2),
                "worst_ratio": round(max(ratios), 2),
            }
    return machine() | {"parameters": count_weights(lm.model), "beside": figures}


def bench_turns(lm: LanguageModel, tokens: int, rounds: int) -> dict[str, Any]:
    """One more turn of a conversation that has read a few tokens, and of one that has read `tokens`."""
    with _serving(lm, slots=1) as (_, port):

        def turn(text: str, after: Any) -> tuple[float, Any]:
            body = {"input": text, "max_output_tokens": 16, "end_ids": []}
            return _post(port, "responses", body | {"previous_response_id": after and after["id"]})

        long = few = turn("Hello", None)[1]
        while (left := tokens - long["usage"]["total_tokens"]) > 0:
            long = turn(_words(min(left, 2**18)), long)[1]
        times: list[list[float]] = [[], []]
        for _ in range(rounds * _TRIES):
            for own, after in zip(times, (few, long), strict=True):
                own.append(1000 * turn(_words(40), after)[0])
    turns = [
        {"after_tokens": after["usage"]["total_tokens"]}
        | {f"{how.__name__}_ms": round(how(own), 1) for how in (min, statistics.median, max)}
        for own, after in zip(times, (few, long), strict=True)
    ]
    return machine() | {"parameters": count_weights(lm.model), "turns": turns}


@contextlib.contextmanager
def _serving(lm: LanguageModel, slots: int | None = None) -> Iterator[tuple[Service, int]]:
    with tempfile.TemporaryDirectory() as folder:
        tables: Any = {"axum": {"state_dump": folder}, "model": {"max_concurrency": slots}}
        service = Service(lm, read_config(None, server={"port": 0}, **tables))
        with in_background(service, owns_process=True) as url:
            yield service, int(url.rpartition(":")[2])


def _words(size: int) -> str:
    """New ones each time, so that the prefix cache is no help."""
    return "".join(random.choices("etaoinshr ", k=size))


def _send(port: int, route: str, body: dict[str, Any]) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", f"/v1/{route}", json.dumps(body), {"content-type": "application/json"})
    return connection


def _post(port: int, route: str, body: dict[str, Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    with contextlib.closing(_send(port, route, body)) as connection:
        reply = json.load(connection.getresponse())
    if reply.get("error"):
        raise RuntimeError(reply["error"]["message"])
    return time.perf_counter() - began, reply


@contextlib.contextmanager
def _repeating(service: Service, port: int, heavy: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Keep such a request running, and read all that it sends."""
    over = threading.Event()

    def repeat() -> None:
        while not over.is_set():
            with contextlib.closing(_send(port, "completions", heavy())) as connection:
                link: socket.socket = connection.sock
                link.settimeout(0.05)
                last = b""
                while not (over.is_set() or b"[DONE]" in last or b'"usage"' in last or b'"error"' in last):
                    with contextlib.suppress(TimeoutError):
                        last = link.recv(2**20)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        while thread.is_alive() and not service.dispatcher.slots_used:
            time.sleep(0.01)
        yield
    finally:
        over.set()
        thread.join()
    while service.dispatcher.slots_used:
        time.sleep(0.01)
    time.sleep(0.2)  # For its last step or mask.
