"""Many snapshots in one folder, by key."""

import contextlib
import heapq
import itertools
import math
import numbers
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import filelock
import numpy as np
from jax.typing import DTypeLike

from rwkv_jax.errors import SnapshotError, UsageError
from rwkv_jax.model.state import State
from rwkv_jax.model.texts import check_count
from rwkv_jax.snapshots import batches
from rwkv_jax.snapshots.arrays import names_in, remove_arrays
from rwkv_jax.snapshots.comparison import mean_cosines
from rwkv_jax.snapshots.index import DRAFT, INDEX, Entry, Index, create_index, open_index
from rwkv_jax.snapshots.packing import (
    Packed,
    as_folder,
    build_state,
    check_arrays,
    choose_layers,
    leaf_names,
    widened,
)
from rwkv_jax.snapshots.snapshot import Snapshot, pack, unpack

T = TypeVar("T")

LOCK = "snapshot-store.lock"


class Listed(NamedTuple):
    """What is known of a stored snapshot without reading its arrays."""

    key: str
    id: str
    n_tokens: int
    fingerprint: str
    model_name: str | None
    parent: str | None
    metadata: dict[str, Any]


class _NoSuchKey(SnapshotError, KeyError):
    __str__ = SnapshotError.__str__  # KeyError's would put the message in quotes.


class SnapshotStore(MutableMapping[str, Snapshot]):
    """A mapping of text keys to snapshots, in a folder that the first write makes.

    A write is on disk once it returns; there is nothing to close. Threads and processes may share a store.
    With `layers` it keeps only those, and its states have None for the others; it remembers that choice.
    So it does `dtype`: "bfloat16" rounds the states' matrices, which about halves its size.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        layers: Iterable[int] | int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.path, self._asked_dtype = as_folder(path), None if dtype is None else _dtype_name(dtype)
        self._asked = None if layers is None else _layer_numbers(layers)
        self.layers, self.dtype = self._kept_layers(), self._kept_dtype()

    def __repr__(self) -> str:
        layers = "" if self.layers is None else f", layers={list(self.layers)}"
        dtype = "" if self.dtype == "float32" else f", dtype={self.dtype!r}"
        return f"SnapshotStore({str(self.path)!r}{layers}{dtype})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SnapshotStore) and self.path == other.path

    def __len__(self) -> int:
        if not self._exists():
            return 0
        with self._reading(), open_index(self.path) as index:
            return index.count()

    def __iter__(self) -> Iterator[str]:
        return self._paged(Index.keys)

    def __contains__(self, key: object) -> bool:
        try:
            with self._reading():
                return bool(self._find([key]))
        except _NoSuchKey:
            return False

    def __getitem__(self, key: str) -> Snapshot:
        def read(entries: list[Entry]) -> Snapshot:
            (entry,) = entries
            ((_, arrays),) = batches.read_rows(self.path, entries, list(entry.header["arrays"]))
            check_arrays(entry.header, arrays)
            with open_index(self.path) as index:
                tokenizer = index.tokenizer(entry)
            return unpack(Packed(entry.header, tokenizer, arrays))

        return self._read([key], read)

    def __setitem__(self, key: str, snapshot: Snapshot) -> None:
        self.update([(key, snapshot)])

    def __delitem__(self, key: str) -> None:
        if not (isinstance(key, str) and self._exists()):
            raise self._absent(key)
        with self._writing():
            with open_index(self.path) as index:
                if not index.delete(key):
                    raise self._absent(key)
            batches.tidy(self.path, sweep=False)

    def update(self, items: Any = (), /, **named: Snapshot) -> None:
        """Write a mapping or an iterable of (key, snapshot), which may be lazy, a batch at a time.

        As with a dict, what came before an error is kept.
        """
        held: dict[str, Packed] = {}
        size, writing = 0, list[Future[None]]()
        self.layers, self.dtype = self._kept_layers(), self._kept_dtype()

        def write() -> None:
            """One batch is written while the next is made."""
            nonlocal held, size
            full, held, size = held, {}, 0
            if writing:
                writing.pop().result()
            if full:
                writing.append(writer.submit(self._put, full))

        with ThreadPoolExecutor(1, "rwkv-jax store") as writer:
            try:
                for key, snapshot in _pairs(items, named):
                    packed = pack(snapshot, self.layers, self.dtype)
                    self._check_asked(self.layers, len(packed.header["layers"]))
                    held[key] = packed
                    del packed
                    size += batches.size_of(held[key].arrays)
                    if len(held) >= batches.BATCH_ROWS or size >= batches.BATCH_BYTES:
                        write()
            finally:
                write()
                write()  # It waits for the last.

    def clear(self) -> None:
        if self._exists():
            self._reset(self.layers)

    def listing(self) -> Iterator[Listed]:
        """Each key with its id, token count, model, parent and metadata. It reads no arrays."""

        def page(index: Index, after: int) -> Iterator[tuple[int, Listed]]:
            # Whole headers are large, so a page does not hold them.
            for number, entry in index.entries(after):
                yield number, Listed(entry.key, *(entry.header[name] for name in Listed._fields[1:]))

        return self._paged(page)

    def read_layers(self, layers: Iterable[int] | int, keys: Iterable[str] | None = None) -> State:
        """Only those layers, as a state of NumPy arrays with a row for each key (by default, all)."""
        chosen = _layer_numbers(layers)
        if isinstance(keys, str) or not isinstance(keys, Iterable | None):
            keys = [keys]
        if not (keys := list(self if keys is None else keys)):
            raise UsageError(f"There are no keys to read from {self.path}; give at least one.")
        return self._read(keys, lambda entries: self._stack(entries, chosen))

    def nearest(
        self, snapshot: Snapshot, k: int = 5, *, layers: Iterable[int] | int | None = None
    ) -> list[tuple[str, float]]:
        """The keys of the `k` states most like a snapshot's, nearest first, each with its similarity.

        That is the mean over `layers` and heads of `compare`'s cosine. It reads all of that model's states.
        """
        check_count("k", 0 if k is None else k)
        header, _, arrays = pack(snapshot, self.layers if layers is None else _layer_numbers(layers))
        query = build_state(header["layers"], {name: array[None] for name, array in arrays.items()})
        chosen = [index for index, kind in enumerate(header["layers"]) if kind not in (None, "cache")]
        if not chosen:
            raise UsageError("Those layers have only caches, and no memory to compare. Choose others.")
        keys = (item.key for item in self.listing() if item.fingerprint == snapshot.fingerprint)
        best: list[tuple[str, float]] = []
        rows = min(max(batches.BATCH_BYTES // batches.size_of(arrays), 1), batches.BATCH_ROWS)
        while some := list(itertools.islice(keys, rows)):
            found = zip(some, mean_cosines(query, self.read_layers(chosen, some)).tolist(), strict=True)
            best = heapq.nlargest(k, [*best, *(x for x in found if math.isfinite(x[1]))], key=lambda x: x[1])
        if not best and len(self):
            raise SnapshotError(f"{self.path} has no finite state of the model that made {snapshot}.")
        return best

    def _create(self) -> None:
        with self._writing():
            pass

    def _reset(self, layers: tuple[int, ...] | None) -> None:
        """Empty it, and keep `layers` from now on."""
        with self._writing():
            with open_index(self.path) as index:
                index.clear()
                index.set_layers(layers)
            self.layers = layers
            remove_arrays(self.path, batches.PREFIX, keep=())

    def _metadata(self, key: str) -> dict[str, Any] | None:
        with self._reading(), open_index(self.path) as index:
            return entry.header["metadata"] if (entry := index.find(key)) else None

    def _stack(self, entries: list[Entry], layers: Sequence[int]) -> State:
        first = entries[0].header
        kept = choose_layers(layers, first["layers"])
        kinds = [kind if index in kept else None for index, kind in enumerate(first["layers"])]
        names = [name for index, kind in enumerate(kinds) for name in leaf_names(index, kind).values()]
        outline = {name: first["arrays"][name][:2] for name in names}
        for key, header, *_ in entries:
            shapes = {name: header["arrays"].get(name, [])[:2] for name in names}
            if len(header["layers"]) != len(kinds) or shapes != outline:
                raise UsageError(
                    f"The states of {entries[0].key!r} and {key!r} differ in their layers or shapes, "
                    "so they cannot be stacked. Choose the keys of one model."
                )
        stacked = {name: np.empty((len(entries), *shape), dtype) for name, (dtype, shape) in outline.items()}
        for position, arrays in batches.read_rows(self.path, entries, names):
            check_arrays(entries[position].header, arrays)
            for name, array in arrays.items():
                stacked[name][position] = array
        return build_state(kinds, widened(first, stacked))

    def _read(self, keys: Sequence[Any], read: Callable[[list[Entry]], T]) -> T:
        with self._reading():
            entries = self._find(keys)
            while True:
                try:
                    return read(entries)
                except OSError:
                    # Readers take no lock, so a writer may have moved the arrays since they were looked up.
                    tried, entries = entries, self._find(keys)
                    if entries == tried:
                        raise

    def _find(self, keys: Sequence[Any]) -> list[Entry]:
        if not self._exists():
            raise self._absent(keys[0])
        entries = []
        with open_index(self.path) as index:
            for key in keys:
                if not isinstance(key, str) or (entry := index.find(key)) is None:
                    raise self._absent(key)
                entries.append(entry)
        return entries

    def _paged(self, read: Callable[[Index, int], Iterable[tuple[int, T]]]) -> Iterator[T]:
        # A page at a time, so that a slow reader keeps no writer waiting.
        after, newest = 0, None
        while self._exists():
            with self._reading(), open_index(self.path) as index:
                # Keys that are written meanwhile are left out, or a loop that writes would never end.
                newest = index.newest() if newest is None else newest
                page = [item for item in read(index, after) if item[0] <= newest]
            if not page:
                return
            after = page[-1][0]
            yield from (item for _, item in page)

    def _put(self, items: dict[str, Packed]) -> None:
        with self._writing():
            wrote_batch = batches.put(self.path, items)
            batches.tidy(self.path, sweep=wrote_batch)

    def _exists(self) -> bool:
        return (self.path / INDEX).exists()

    def _kept_layers(self) -> tuple[int, ...] | None:
        """Also checks that the folder is a store, or free to become one."""
        with self._reading():
            if not self._exists() and INDEX not in (names := names_in(self.path)):
                if others := names - {LOCK, DRAFT}:
                    raise SnapshotError(
                        f"{self.path} is not a store: it has {min(others)!r} and no {INDEX}. "
                        "Name a store, or a new folder."
                    )
                return self._asked
            with open_index(self.path) as index:
                kept = index.layers()
                first = list(index.entries(0))[:1] if self._asked not in (None, kept) else []
        self._check_asked(kept, len(first[0][1].header["layers"]) if first else None)
        return kept

    def _kept_dtype(self) -> str:
        if not self._exists():
            return self._asked_dtype or "float32"
        with self._reading(), open_index(self.path) as index:
            kept = index.dtype()
        if self._asked_dtype not in (None, kept):
            raise SnapshotError(
                f"{self.path} keeps {kept}, not {self._asked_dtype}. Leave out `dtype`, or name a new folder."
            )
        return kept

    def _check_asked(self, kept: tuple[int, ...] | None, depth: int | None) -> None:
        """Which layer -1 is depends on the model's `depth`, which an empty store does not know."""
        if (asked := self._asked) is None or asked == kept:
            return
        if kept is not None:
            depths = [depth] if depth else {a - b for a in (*asked, *kept) for b in (*asked, *kept) if b < 0}
            if any(_from_first(asked, each) == _from_first(kept, each) for each in depths):
                self._asked = kept if depth else asked
                return
        raise SnapshotError(
            f"{self.path} keeps {_named(kept)}, not {_named(asked)}. "
            "Leave `layers` out, or name another folder."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / LOCK):
                if not self._exists():
                    create_index(self.path, self._kept_layers(), self.dtype)
                if (kept := self._kept_layers()) != self.layers:
                    raise SnapshotError(f"Another writer has just made {self.path}, with {_named(kept)}.")
                if (dtype := self._kept_dtype()) != self.dtype:
                    raise SnapshotError(f"Another writer has just made {self.path}, in {dtype}.")
                yield
        except (OSError, sqlite3.Error) as error:
            raise SnapshotError(
                f"Cannot write to the store {self.path}: {error}. Check that there is room and permission."
            ) from error

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (NotADirectoryError, PermissionError) as error:
            raise SnapshotError(f"Cannot open the store {self.path}: {error.strerror}.") from error
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            raise SnapshotError(
                f"The store {self.path} is truncated or damaged ({error}). Copy or make it again."
            ) from error

    def _absent(self, key: Any) -> _NoSuchKey:
        where = f"in {self.path}" if self._exists() else f"and no store {self.path}"
        return _NoSuchKey(f"There is no key {key!r:.200} {where}.")


def is_store(path: str | os.PathLike[str]) -> bool:
    return (as_folder(path) / INDEX).exists()


def _pairs(items: Any, named: dict[str, Snapshot]) -> Iterator[tuple[str, Snapshot]]:
    if hasattr(items, "keys"):
        mapping = items
        items = ((key, mapping[key]) for key in mapping.keys())  # noqa: SIM118
    if not isinstance(items, Iterable):
        raise UsageError(f"Expected a mapping or pairs of key and snapshot; found a {type(items).__name__}.")
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UsageError(f"Expected pairs of key and snapshot, and found {item!r:.60}.")
        if not isinstance(item[0], str):
            raise UsageError(f"A store's keys are text, and found {item[0]!r:.60}. Convert it with `str`.")
        yield item[0], item[1]
    yield from named.items()


def _dtype_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):
        if (name := np.dtype(dtype).name) in ("float32", "bfloat16"):
            return name
    raise UsageError(f'dtype is {dtype!r:.40}; a store keeps "float32" or "bfloat16".')


def _layer_numbers(layers: Any) -> tuple[int, ...]:
    found = list(layers) if isinstance(layers, Iterable) else [layers]
    if not found or not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in found):
        raise UsageError(f"The layers are {layers!r:.60}; give one or more integers, such as [0, -1].")
    return tuple(sorted(set(map(int, found))))


def _from_first(layers: tuple[int, ...], depth: int) -> set[int]:
    return {layer + depth if layer < 0 else layer for layer in layers}


def _named(layers: tuple[int, ...] | None) -> str:
    return "every layer" if layers is None else f"the layers {list(layers)}"
