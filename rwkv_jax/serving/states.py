"""Named states. The most recently used stay on the device, and the rest move to host memory."""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rwkv_jax.serving.refusals import Full, Missing, Taken
from rwkv_jax.snapshots.snapshot import Snapshot


class States:
    """`put` may copy between host and device, and the others may wait for it, so keep them off the loop."""

    def __init__(self, on_device: int, on_host: int, most: int) -> None:
        self._room, self.limit = on_device, min(on_device + on_host, most)
        self._all: dict[str, Snapshot] = {}
        self._resident: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._all)

    @property
    def on_device(self) -> int:
        return len(self._resident)

    def listing(self) -> dict[str, Snapshot]:
        return self._all.copy()

    def check_room(self, name: str, *, replace: bool) -> None:
        if name in self._all:
            if not replace:
                raise Taken(f"The state {name!r} already exists. Delete it, or choose another id.")
        elif len(self._all) >= self.limit:
            raise Full(f"There are {self.limit} states, which is the limit. Delete some.")

    def get(self, name: str) -> Snapshot:
        """One on the host stays there, so that requests that wait for a slot take no device memory."""
        with self._lock:
            if name in self._resident:
                self._resident.move_to_end(name)
            return self._existing(name)

    def put(self, name: str, snapshot: Snapshot, *, replace: bool = False) -> None:
        # Whatever follows it asks for its id, which would otherwise be worked out in the device loop.
        snapshot.id  # noqa: B018
        with self._lock:
            self.check_room(name, replace=replace)
            self._keep(name, _moved(snapshot, jax.device_put) if _is_on_host(snapshot) else snapshot)

    def delete(self, name: str) -> None:
        with self._lock:
            self._existing(name)
            del self._all[name]
            self._resident.pop(name, None)

    def _existing(self, name: str) -> Snapshot:
        if name not in self._all:
            raise Missing(f"There is no state {name!r}.")
        return self._all[name]

    def _keep(self, name: str, snapshot: Snapshot) -> None:
        self._all[name], self._resident[name] = snapshot, None
        self._resident.move_to_end(name)
        while len(self._resident) > self._room:
            oldest, _ = self._resident.popitem(last=False)
            self._all[oldest] = _moved(self._all[oldest], _to_host)


def _moved(snapshot: Snapshot, move: Callable[[Any], Any]) -> Snapshot:
    state, logits = move((snapshot.state, snapshot.logits))
    moved = dataclasses.replace(snapshot, state=state, logits=logits)
    vars(moved)["id"] = snapshot.id  # Where `cached_property` keeps it.
    return moved


def _is_on_host(snapshot: Snapshot) -> bool:
    return isinstance(jax.tree.leaves(snapshot.state)[0], np.ndarray)


def _to_host(arrays: Any) -> Any:
    return jax.tree.map(np.array, jax.device_get(arrays))
