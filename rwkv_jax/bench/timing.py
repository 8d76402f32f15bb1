"""Timing work that a device does asynchronously."""

import contextlib
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax

from rwkv_jax import devices

_ROUND_SECONDS, _ROUNDS = 0.3, 5


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The median over rounds of calls sent back to back, after a first call that may compile."""

    def timed(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / count

    timed(1)
    count = min(int(_ROUND_SECONDS / timed(1)) + 1, 200)
    return statistics.median(timed(count) for _ in range(_ROUNDS))


def fastest(call: Callable[[], Any], rounds: int) -> float:
    """The seconds of a long call that waits for its result, after a first call that may compile."""
    call()
    return min(timeit.repeat(call, "gc.enable()", number=1, repeat=rounds))


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """The names of the programs that are compiled, or read from the persistent cache, meanwhile."""
    compiled: list[str] = []

    def listen(event: str, duration_secs: float, **about: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append(str(about.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def machine() -> dict[str, str]:
    return {"device": devices.default_device().device_kind, "jax": jax.__version__}
