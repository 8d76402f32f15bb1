"""The loop that moves requests forward, on one copy of the model for each device or row of a mesh."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from rwkv_jax import devices
from rwkv_jax.engine.request import Read, Request, Start
from rwkv_jax.engine.runner import Runner
from rwkv_jax.engine.tuning import Tuning, tune
from rwkv_jax.engine.worker import Worker
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.state import state_outline
from rwkv_jax.model.texts import check_count
from rwkv_jax.text import Tokenizer


class Replicas:
    """A model's runners. Each is made, and gets its copy of the weights, when there is first work for it."""

    def __init__(self, model: Model, mode: str, tokenizer: Tokenizer | None) -> None:
        self.model, self.mode, self._tokenizer = model, mode, tokenizer
        self._runners: dict[Any, Runner] = {}

    @functools.cached_property
    def state_bytes(self) -> int:
        """The size of one row's state and logits."""
        leaves = jax.tree.leaves(state_outline(self.model, 1))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) + 4 * self.model.config.vocab_size

    def places(self, spread: bool = True) -> list[Any]:
        """A row of devices for each runner. None is wherever the model is.

        With `spread`, a model that nobody has placed is also copied to the other devices.
        """
        if self.model.mesh is not None:
            return list(self.model.mesh.devices)
        if not spread or (mesh := devices.default_mesh()) is None or self._must_stay:
            return [None]
        return [None, *mesh.devices[1:]]

    def runner(self, place: Any = None) -> Runner:
        key = devices.default_device(), None if place is None else tuple(place)
        if key not in self._runners:
            tuning = tune(self.model, self.state_bytes)
            with jax.set_mesh(None):
                self._runners[key] = Runner(self.model, self.mode, self._tokenizer, tuning, place)
        return self._runners[key]

    @property
    def tuning(self) -> Tuning:
        return self.runner(self.places(spread=False)[0]).tuning

    def tuning_for(self, batch_size: int | None, step_tokens: int | None) -> Tuning:
        """A step on all the devices together has `batch_size` segments of `step_tokens`, where given."""
        check_count("batch_size", batch_size)
        check_count("step_tokens", step_tokens)
        return self.tuning.with_steps(batch_size and -(-batch_size // len(self.places())), step_tokens)

    @functools.cached_property
    def _must_stay(self) -> bool:
        """A patch may hold arrays that are on one device."""
        leaves = jax.tree.leaves(self.model)
        return bool(patched_points(self.model)) or any(getattr(x, "committed", False) for x in leaves)


class Engine:
    """It belongs to one thread. Requests are submitted, or are taken from `source` as there is room.

    `source` gives None when it has nothing just now. An interactive engine begins each request at once,
    and lets neither reading nor decoding stall the other; any other is after the most work in the least time.
    """

    def __init__(
        self,
        replicas: Replicas,
        source: Iterator[Request | None] = iter(()),  # noqa: B008
        *,
        places: Sequence[Any] | None = None,
        tuning: Tuning | None = None,
        batch_sizes: Sequence[int] = (1,),
        is_interactive: bool = False,
    ) -> None:
        self._replicas, self._source, self.tuning = replicas, source, tuning or replicas.tuning
        self._places = replicas.places() if places is None else places
        self._batch_sizes, self._is_interactive = batch_sizes, is_interactive
        self._workers: list[Worker] = []
        self._waiting: deque[Request] = deque()

    @property
    def tokens_read(self) -> int:
        return sum(worker.tokens_read for worker in self._workers)

    @property
    def tokens_drawn(self) -> int:
        return sum(worker.tokens_drawn for worker in self._workers)

    @property
    def bursts(self) -> int:
        return sum(worker.bursts for worker in self._workers)

    def submit(self, request: Request) -> None:
        """Whatever it follows is submitted too, and whatever follows those."""
        while isinstance(request.after, Read):
            request = request.after
        if not request.is_submitted and not (isinstance(request, Read) and request.finished):
            request.is_submitted = True
            self._waiting.append(request)

    def step(self) -> bool:
        """Move the requests forward, and say whether there was anything to do.

        Each device is sent its next step before its last is awaited, so that it never waits for the host.
        """
        with jax.set_mesh(None):
            due, share = [], self._share()
            for index, place in enumerate(self._places):
                if index == len(self._workers):
                    if not self._has_waiting():
                        break
                    runner, is_alone = self._replicas.runner(place), len(self._places) == 1
                    self._workers.append(
                        Worker(runner, self.tuning, self._batch_sizes, self._is_interactive, is_alone)
                    )
                due.append(self._send(self._workers[index], share))
            was_busy = any(due) or bool(self._waiting) or not all(w.is_idle for w in self._workers)
            for worker, count in zip(self._workers, due, strict=True):
                worker.receive(count)
        return was_busy

    def checkpoint(self, requests: Sequence[Read]) -> dict[Read, Start]:
        """Wait for all that was sent, and copy out the states of those of `requests` that are under way."""
        with jax.set_mesh(None):
            for worker in self._workers:
                worker.receive()
            found = ((request, worker.state_of(request)) for worker in self._workers for request in requests)
            return {request: start for request, start in found if start}

    def _share(self) -> int:
        """The most rows for a worker. If interactive, what is only read counts as one, and is spread too."""
        if not self._is_interactive:
            return self._batch_sizes[-1]
        loads = [each.rows(1) for each in self._workers] + [each.rows or 1 for each in self._waiting]
        return -(-sum(loads) // len(self._places))

    def _send(self, worker: Worker, share: int) -> int:
        load = worker.rows(least := int(self._is_interactive))

        def take() -> Request | None:
            nonlocal load
            if not self._has_waiting() or ((rows := self._waiting[0].rows or least) and load >= share):
                return None
            load += rows
            return self._waiting.popleft()

        while self._is_interactive and (request := take()):
            worker.add(request)
        return worker.send(take, lambda requests: self._waiting.extendleft(reversed(requests)))

    def _has_waiting(self) -> bool:
        while not self._waiting and (request := next(self._source, None)):
            self.submit(request)
        return bool(self._waiting)
