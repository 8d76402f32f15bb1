"""Several tokens a call. A fast device would otherwise spend most of each step waiting for the host."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from rwkv_jax import devices
from rwkv_jax.engine.reading import Reader
from rwkv_jax.engine.step import COMPILER_OPTIONS
from rwkv_jax.model.capacity import cache_limit
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.tasks.generate.batch import Batch, Keeping
from rwkv_jax.tasks.generate.results import Draft, Generation
from rwkv_jax.tasks.generate.sampling import Draw, Rules, Scores, sample
from rwkv_jax.tasks.generate.step import Feeder, feed

STEPS = 16


def start_batch(reader: Reader, drafts: Sequence[Draft], keeping: Keeping) -> Batch:
    """In bursts, unless the host must see each token before the next is drawn."""
    watched = any(d.settings.grammar or (d.settings.stop_strings and len(drafts) > 1) for d in drafts)
    plain = watched or not _pays() or reader.model.mesh is not None or cache_limit(reader.model.config)
    return (Batch if plain else Bursts)(reader, drafts, keeping)


def _pays() -> bool:
    return not devices.on_cpu()


class _Carry(NamedTuple):
    state: State
    logits: Scores
    counts: Scores
    going: Bool[Array, " B"]  # Until a row draws an end token or a stop token.


class _Orders(NamedTuple):
    temperature: Float[np.ndarray, "steps B"]
    steps: UInt32[np.ndarray, "steps B"]
    wanted: Bool[np.ndarray, "steps B"]


class _Sent(NamedTuple):
    before: _Carry
    orders: _Orders
    draws: Draw


class Bursts(Batch):
    """The device runs up to two bursts ahead of `advance`, and leaves a row alone once it has finished.

    It cannot foresee a stop string or a closed stream. For those, a single row's last burst is run again.
    """

    def __init__(self, reader: Reader, drafts: Sequence[Draft], keeping: Keeping) -> None:
        super().__init__(reader, drafts, keeping)
        stops = np.zeros(self.logits.shape, bool)
        for row, draft in enumerate(drafts):
            stops[row, list(draft.settings.stop_ids)] = True
        self._stops, going = jax.device_put((stops, np.ones(self.size, bool)))
        self._carry = _Carry(self.state, self.logits, self.counts, going)
        self._burst = Feeder(reader.model, reader.mode, _burst if self.size == 1 else _burst_in_place)
        self._sent: deque[_Sent] = deque()
        self._rows: deque[Any] = deque()  # What is left of the oldest burst, a step at a time.
        self._ordered, self._longest = 0, max(draft.settings.max_tokens for draft in drafts)

    def advance(self) -> None:
        if not self._rows:
            if self._sent:
                self._sent.popleft()
            while len(self._sent) < 2 and self._ordered < self._longest:
                self._send(self._next_orders())
            self._rows.extend(zip(*(part.tolist() for part in self._sent[0].draws), strict=True))
        for draft, *drawn in zip(self.drafts, *self._rows.popleft(), strict=False):
            if not draft.reason:
                draft.add(*drawn)

    def results(self) -> list[Generation]:
        if self.size == 1 and self._sent and self.drafts[0].reason == "stop":
            self._carry, orders, _ = self._sent[0]
            self._send(orders._replace(wanted=np.arange(STEPS)[:, None] < STEPS - len(self._rows)))
        self.state, self.logits, self.counts, _ = self._carry
        return super().results()

    def _next_orders(self) -> _Orders:
        orders = _Orders(*(np.zeros((STEPS, self.size), dtype) for dtype in (np.float32, np.uint32, bool)))
        for row, draft in enumerate(self.drafts):
            count = 0 if draft.reason else min(STEPS, max(draft.settings.max_tokens - self._ordered, 0))
            steps = range(first := draft.sampler.step + self._ordered, first + count)
            orders.temperature[:count, row] = list(map(draft.settings.temperature, steps))
            orders.steps[:count, row], orders.wanted[:count, row] = steps, True
        self._ordered += STEPS
        return orders

    def _send(self, orders: _Orders) -> None:
        before = self._carry
        self._carry, draws = self._burst(before, self.rules, self._stops, orders)
        for part in draws:
            part.copy_to_host_async()
        self._sent.append(_Sent(before, orders, draws))


def _run(
    model: Model, carry: _Carry, rules: Rules, stops: Bool[Array, "B V"], orders: _Orders, mode: str
) -> tuple[_Carry, Draw]:
    def step(carry: _Carry, order: Any) -> tuple[_Carry, Draw]:
        state, logits, counts, going = carry
        draw, counts = sample(logits, rules, counts, order.temperature, order.steps, going & order.wanted)
        state, logits = feed(model, state, logits, draw.tokens, draw.fed, mode)
        return _Carry(state, logits, counts, draw.fed & ~stops[jnp.arange(len(stops)), draw.tokens]), draw

    return lax.scan(step, carry, orders)


_compile = functools.partial(jax.jit, _run, static_argnames="mode", compiler_options=COMPILER_OPTIONS)
_burst, _burst_in_place = _compile(), _compile(donate_argnames="carry")
