"""States by name. Each is written to a store. The most recently used also stay on the device."""

import contextlib
import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from rwkv_jax.errors import SnapshotError
from rwkv_jax.serving.refusals import Full, Missing, NotStored, Taken
from rwkv_jax.snapshots.index import Index
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore

_MOST_DELETED = 8


class Known(NamedTuple):
    """What is known of a state without reading its arrays."""

    n_tokens: int
    tail: bytes


class States:
    """Its methods may copy arrays or wait for the disk, so keep them off the loop.

    `restore` checks a state from `store`. With `evicts`, one past `limit` replaces the least recently used.
    """

    def __init__(
        self,
        on_device: int,
        limit: int,
        store: SnapshotStore | None = None,
        restore: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
        *,
        evicts: bool = False,
    ) -> None:
        self._room, self.limit = on_device, limit
        self._store, self._restore, self._evicts = store, restore, evicts
        self._known: OrderedDict[str, Known] = OrderedDict()
        self._held: dict[str, Snapshot] = {}  # After a restart, each is read when it is first used.
        self._resident: OrderedDict[str, None] = OrderedDict()
        self._deleted: OrderedDict[str, Snapshot] = OrderedDict()
        # Readers take only the first, so that they never wait for the disk.
        self._lock, self._writing = threading.Lock(), threading.RLock()
        self._claim: filelock.BaseFileLock | None = None
        if store is not None and store._exists():  # Otherwise nothing is made until there is a state to keep.
            self._take_store()

    def close(self) -> None:
        """Let another server have the store."""
        with self._writing:
            if self._claim is not None:
                self._claim.release()
            self._claim = None

    def __len__(self) -> int:
        return len(self._known)

    @property
    def on_device(self) -> int:
        return len(self._resident)

    def listing(self) -> dict[str, Known]:
        with self._lock:
            return dict(self._known)

    def check_room(self, name: str, *, replace: bool) -> None:
        if name in self._known:
            if not replace:
                raise Taken(f"The state {name!r} already exists. Delete it, or choose another id.")
        elif len(self._known) >= self.limit and not self._evicts:
            raise Full(f"There are {self.limit} states, which is the limit. Delete some.")

    def get(self, name: str) -> Snapshot:
        """One on the host stays there, so that requests that wait for a slot take no device memory."""
        with self._lock:
            self._check_exists(name)
            if self._evicts:
                self._known.move_to_end(name)
            if name in self._resident:
                self._resident.move_to_end(name)
            if name in self._held:
                return self._held[name]
        with self._writing:
            self._check_exists(name)
            assert self._store is not None
            snapshot = self._restore(self._store[name])
            self._keep(name, snapshot)
        return snapshot

    def put(self, name: str, snapshot: Snapshot, *, replace: bool = False) -> None:
        self.put_all({name: snapshot}, replace=replace)

    def put_all(self, snapshots: Mapping[str, Snapshot], *, replace: bool) -> None:
        """They are on disk when it returns."""
        for snapshot in snapshots.values():
            # Whatever follows it asks for its id, which would otherwise be worked out in the device loop.
            snapshot.id  # noqa: B018
        with self._writing:
            with _storing():
                self._take_store()
            for name in snapshots:
                self.check_room(name, replace=replace)
            if self._store is not None:
                with _storing():
                    self._store.update(snapshots)
            for name, snapshot in snapshots.items():
                self._keep(name, snapshot)
            while self._evicts and len(self._known) > self.limit:
                self.delete(next(iter(self.listing())))

    def delete(self, name: str, *, undoable: bool = False) -> None:
        with self._writing:
            self._check_exists(name)
            self._deleted.pop(name, None)
            if undoable:
                self._deleted[name] = _moved(self.get(name), _to_host)
                if len(self._deleted) > _MOST_DELETED:
                    self._deleted.popitem(last=False)
            if self._store is not None:
                with _storing(), contextlib.suppress(KeyError):
                    del self._store[name]
            with self._lock:
                for table in (self._known, self._held, self._resident):
                    table.pop(name, None)

    def undelete(self, name: str) -> Snapshot:
        with self._writing:
            if name not in self._deleted:
                raise Missing(f"The state {name!r} can no longer be brought back.")
            self.put(name, self._deleted[name])
            return self._deleted.pop(name)

    def _take_store(self) -> None:
        """Two servers with one store would replace, evict and read each other's states."""
        if self._store is None or self._claim is not None:
            return
        path = self._store.path
        claim = filelock.FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False)
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # It will hold clients' text.
            claim.acquire()
        except filelock.Timeout:
            raise SnapshotError(f"Another server is using {path}. Each needs its own --states.") from None
        except OSError as error:
            raise SnapshotError(f"Cannot write to the store {path}: {error.strerror}.") from error
        headers = {entry.key: entry.header for entry in self._store._paged(Index.entries)}
        with self._lock:
            self._known.update(
                {k: Known(h["n_tokens"], bytes.fromhex(h["tail"])) for k, h in headers.items()}
            )
        self._claim = claim

    def _check_exists(self, name: str) -> None:
        if name not in self._known:
            raise Missing(f"There is no state {name!r}.")

    def _keep(self, name: str, snapshot: Snapshot) -> None:
        if self._room and _is_on_host(snapshot):
            snapshot = _moved(snapshot, jax.device_put)
        with self._lock:
            self._known[name] = Known(snapshot.n_tokens, snapshot._tail)
            self._held[name], self._resident[name] = snapshot, None
            self._resident.move_to_end(name)
            oldest = self._resident.popitem(last=False)[0] if len(self._resident) > self._room else None
        if oldest is not None:
            self._held[oldest] = _moved(self._held[oldest], _to_host)


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except SnapshotError as error:
        raise NotStored(f"{error} To keep states elsewhere, serve with --states FOLDER.") from error


def _moved(snapshot: Snapshot, move: Callable[[Any], Any]) -> Snapshot:
    state, logits = move((snapshot.state, snapshot.logits))
    moved = dataclasses.replace(snapshot, state=state, logits=logits)
    vars(moved)["id"] = snapshot.id  # Where `cached_property` keeps it.
    return moved


def _is_on_host(snapshot: Snapshot) -> bool:
    return isinstance(jax.tree.leaves(snapshot._held)[0], np.ndarray)


def _to_host(arrays: Any) -> Any:
    return jax.tree.map(np.array, jax.device_get(arrays))
