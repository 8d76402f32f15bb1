"""The server's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rwkv_jax.serving.service import Service

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self.registry = service, CollectorRegistry()
        self._requests = Counter(
            "rwkv_http_requests", "HTTP responses begun.", ["route", "status"], registry=self.registry
        )
        self._waits = Histogram(
            "rwkv_http_wait_seconds",
            "Time until a response began: for a stream, until its first token.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._waits.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        dispatcher, states = self._service.dispatcher, self._service.states
        totals, cache = dispatcher.totals, dispatcher.cache
        jobs = CounterMetricFamily(
            "rwkv_jobs", "Texts given to the engine, and their ends.", labels=["event"]
        )
        for event in ("accepted", "finished", "cancelled", "failed"):
            jobs.add_metric([event], totals[event])
        yield jobs
        counters = {
            "prompt_tokens": ("Tokens of the prompts that were begun.", totals["prompt_tokens"]),
            "generated_tokens": ("Tokens generated and read back.", totals["generated_tokens"]),
            "decode_steps": ("Steps of the batch.", totals["steps"]),
            "cached_tokens": ("Tokens that the prefix cache spared.", getattr(cache, "tokens_reused", 0)),
        }
        gauges = {
            "slots": ("Texts that can run at once.", dispatcher.slots),
            "slots_used": ("Slots in use.", dispatcher.slots_used),
            "queue_depth": ("Texts that wait for a slot.", dispatcher.waiting),
            "states": ("Named states.", len(states)),
            "states_on_device": ("Named states on the device.", states.on_device),
            "states_limit": ("The most named states.", states.limit),
            "responses": ("Responses that are kept.", len(self._service.responses)),
            "prefix_cache_bytes": ("The size of the prefix cache.", getattr(cache, "nbytes", 0)),
        }
        for family, figures in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            yield from (family(f"rwkv_{name}", meaning, value) for name, (meaning, value) in figures.items())
