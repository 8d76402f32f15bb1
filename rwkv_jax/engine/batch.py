"""The batch that is decoded. Requests take rows and leave them while it runs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.engine import programs
from rwkv_jax.engine.pool import Pool, choose_rows
from rwkv_jax.engine.programs import Rows, Tables
from rwkv_jax.engine.request import Alternatives, BurstInputs, Decode, Drawn, Start
from rwkv_jax.engine.runner import Runner
from rwkv_jax.engine.stops import last_bytes, stop_table


class SentBurst(NamedTuple):
    """A burst that the device is drawing, and whose tokens are yet to be received."""

    seats: dict[Decode, list[int]]
    results: tuple[Array, Array, Array]
    top: Any
    is_watched: bool


def _guarded(request: Decode, method: Callable[..., None], *arguments: Any) -> None:
    """Call one of a request's methods, whose failure is its own unless the device has failed."""
    try:
        if not request.cancelled:
            method(*arguments)
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:
        request.error, request.finished = error, True


class Batch:
    def __init__(self, runner: Runner, size: int) -> None:
        self._runner, self.size = runner, size
        self.rows, self._everything = programs.empty_rows(runner.empty, size, runner.lags(size))
        self.seats: dict[Decode, list[int]] = {}
        self.free = list(range(size))[::-1]
        # For the burst that is being ordered: its length, and what requests ask for beyond their orders.
        self.burst, self.wants_top = 1, False
        self.allowed: dict[int, Bool[np.ndarray, " V"]] = {}
        self.bias_from: Callable[[Array, Array], Array] | None = None  # Given the logits and the usual bias.

    @property
    def used(self) -> int:
        return self.size - len(self.free)

    def seat(self, requests: Sequence[tuple[Decode, list[int | Start]]], pool: Pool | None) -> None:
        """Each request has, for each of its rows, a slot of `pool` or a state to start from."""
        moves: list[tuple[Any, int]] = []
        alike: dict[Hashable, list[Decode]] = {}
        for request, sources in requests:
            self.seats[request] = [self.free.pop() for _ in sources]
            moves += zip(sources, self.seats[request], strict=True)
            s, counted = request.settings, len(request.sampler.seen) and id(request.sampler)
            key = tuple(s.bias.items()), s.end_ids, s.stop_ids, s.stop_strings, request.before, counted
            alike.setdefault(key, []).append(request)
        states, tables = Pool(*self.rows[:2]), self.rows.tables
        states = self._runner.put(states, (move for move in moves if isinstance(move[0], Start)))
        slots = {row: source for source, row in moves if not isinstance(source, Start)}
        states = self._runner.copy(states, list(slots), pool, list(slots.values()))
        for kind, group in alike.items():
            chosen = np.isin(np.arange(self.size), [row for request in group for row in self.seats[request]])
            # Counts are told apart by an `id`, which a later request may reuse.
            if (last := self._runner.last_tables)[0] != kind or len(group[0].sampler.seen):
                last = self._runner.last_tables = kind, self._tables(group[0])
            tables = programs.set_tables(tables, chosen, last[1])
        self.rows = Rows(states.state, states.logits, tables)
        self._free_ended()

    def send(self) -> SentBurst | None:
        """Start the next burst, if any row has something to do."""
        is_watched, size = any(request.is_watched for request in self.seats), self.size
        longest = self._runner.tuning.burst_for(size)
        self.burst, self.wants_top, self.allowed = 1 if is_watched else longest, False, {}
        orders = BurstInputs.resting(size, longest)
        for request, rows in self.seats.copy().items():
            for row in rows:
                orders.keys[row], orders.amounts[:, row] = request.sampler.key, request.settings.amounts
                orders.top_k[row] = min(request.settings.top_k, self._runner.vocab_size)
            _guarded(request, request.order, self, rows, orders)
        self._free_ended()
        orders.tokens[self.free] = 0
        if not orders.tokens.any():
            return None
        allowed = self._everything
        if self.allowed:
            allowed = np.full(allowed.shape, 255, np.uint8)
            allowed[list(self.allowed)] = np.packbits(list(self.allowed.values()), 1)
            allowed = self._runner.place(allowed)
        top = programs.likeliest(self.rows.logits) if self.wants_top else None
        bias = self.rows.tables.bias
        if self.bias_from is not None:
            self._set_bias(self.bias_from(self.rows.logits, bias))
        self.rows, results = self._runner.decode(self.rows, orders, allowed, self._owners())
        if self.bias_from is not None:
            self._set_bias(bias)
        for part in (*results, *(top or ())):
            part.copy_to_host_async()
        return SentBurst(self.seats.copy(), results, top, is_watched)

    def receive(self, burst: SentBurst) -> int:
        """Pass a burst's tokens to their requests, and return how many there were."""
        tokens, logprobs, halted = map(np.asarray, burst.results)
        counts, top = (tokens >= 0).sum(1), burst.top and Alternatives(*map(np.asarray, burst.top))
        drawn = Drawn(tokens, logprobs, counts.tolist(), halted.tolist(), top)
        for request, rows in burst.seats.items():
            if request in self.seats:
                _guarded(request, request.follow, self, rows, drawn)
        self._free_ended()
        return int(counts.sum())

    def take(self, rows: Sequence[int]) -> list[Start]:
        return list(map(self._runner.export, self._runner.take(Pool(*self.rows[:2]), rows)))

    def logits(self, row: int) -> Float[np.ndarray, " V"]:
        return np.asarray(choose_rows(self.rows.logits, np.array([row], np.int32)))[0]

    def reorder(self, parents: Int[Array, " B"], counts: Array) -> None:
        """Give each row its parent's state and logits, and these counts."""
        self.rows = Rows._make(
            [*choose_rows(self.rows[:2], parents), self.rows.tables._replace(counts=counts)]
        )

    def resized(self, size: int) -> "Batch":
        """Another with the same requests. No burst may be under way."""
        batch = Batch(self._runner, size)
        batch.seats = {request: [batch.free.pop() for _ in rows] for request, rows in self.seats.items()}
        new, old = ([row for rows in each.seats.values() for row in rows] for each in (batch, self))
        batch.rows = self._runner.copy(batch.rows, new, self.rows, old)
        return batch

    def _set_bias(self, bias: Array) -> None:
        self.rows = self.rows._replace(tables=self.rows.tables._replace(bias=bias))

    def _owners(self) -> Int[np.ndarray, "B 1"] | None:
        if not self._runner.has_owners:
            return None
        owners = np.zeros((self.size, 1), np.int32)
        for request, rows in self.seats.items():
            owners[rows] = request.owner
        return owners

    def _free_ended(self) -> None:
        ended = [request for request in self.seats if request.finished or request.cancelled]
        whole = [request for request in ended if not (request.error or request.cancelled)]
        kept = {request: self.seats[request] if request.keeps_states else [] for request in whole}
        states = iter(self.take([row for rows in kept.values() for row in rows]))
        for request, rows in kept.items():
            _guarded(request, request.on_end, [next(states) for _ in rows])
        for request in ended:
            self.free += self.seats.pop(request)[::-1]

    def _tables(self, request: Decode) -> Tables:
        settings = request.settings
        counts, bias = np.zeros((2, 1, self._runner.vocab_size), np.float32)
        ends, stops = np.zeros((2, 1, self._runner.vocab_size), bool)
        bias[0, list(settings.bias)] = list(settings.bias.values())
        ends[0, list(settings.end_ids)] = stops[0, list(settings.stop_ids)] = True
        counts[0, request.sampler.seen] = request.sampler.counts
        strings = stop_table(settings.stop_strings)[None], last_bytes(request.before)[None]
        sets = np.packbits([ends, stops], -1)
        return self._runner.place(Tables._make([counts, bias, *sets, *strings, np.zeros(1, bool)]))
