"""A store's arrays: many snapshots to a checkpoint, since each checkpoint has a fixed cost."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rwkv_jax.snapshots.arrays import read_arrays, remove_arrays, write_arrays
from rwkv_jax.snapshots.index import Entry, open_index
from rwkv_jax.snapshots.packing import Packed

Arrays = dict[str, np.ndarray]

PREFIX = "batch"
# The most that is held in memory for one batch.
BATCH_ROWS, BATCH_BYTES = 1024, 256 << 20
# A write of few rows is left loose in the index, which is as durable and far quicker, until there are many.
_FEW_ROWS, _LOOSE_ROWS, _LOOSE_BYTES = 8, 128, 32 << 20


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def put(folder: Path, items: dict[str, Packed]) -> bool:
    """Write `items` in one step, and say whether that made a batch. This and `tidy` need the lock."""
    rows = {key: item.arrays for key, item in items.items()}
    loose = len(rows) < _FEW_ROWS and sum(map(size_of, rows.values())) < _LOOSE_BYTES
    runs = [] if loose else list(_write_batches(folder, rows))
    with open_index(folder) as index:
        index.put(items)
        for key in rows if loose else ():
            index.keep_loose(key, rows[key])
        for keys, batch in runs:
            index.move(keys, batch)
    return not loose


def tidy(folder: Path, *, sweep: bool) -> None:
    """Gather loose entries, and give back the disk of rows and batches that no key has."""
    with open_index(folder) as index:
        count, size = index.loose_size()
        places = [*index.sparse_batches(), *([None] if count >= _LOOSE_ROWS or size >= _LOOSE_BYTES else [])]
    for place in places:
        # The caller's own write is safe already. Whatever cannot be moved, for damage or lack of room, stays.
        with contextlib.suppress(OSError, sqlite3.Error):
            _repack(folder, place)
    if sweep or places:
        with open_index(folder) as index:
            keep = index.batches()
        remove_arrays(folder, PREFIX, keep=keep)


def read_rows(folder: Path, entries: Sequence[Entry], names: Sequence[str]) -> Iterator[tuple[int, Arrays]]:
    """Each entry's position and its arrays, unchecked, a batch at a time."""
    places = defaultdict(list)
    for position, entry in sorted(enumerate(entries), key=lambda pair: pair[1].row):
        places[entry.batch].append(position)
    for position in places.pop(None, []):
        with open_index(folder) as index:
            arrays = {name: index.loose_array(entries[position], name) for name in names}
        yield position, arrays
    for batch, positions in places.items():
        stacked = read_arrays(folder / str(batch), names, [entries[position].row for position in positions])
        for row, position in enumerate(positions):
            yield position, {name: array[row] for name, array in stacked.items()}


def _repack(folder: Path, place: str | None) -> None:
    with open_index(folder) as index:
        entries = index.in_batch(place)
    rows: dict[str, Arrays] = {}
    for names in {tuple(entry.header["arrays"]) for entry in entries}:
        alike = [entry for entry in entries if tuple(entry.header["arrays"]) == names]
        rows |= {alike[position].key: arrays for position, arrays in read_rows(folder, alike, names)}
    runs = list(_write_batches(folder, rows))
    with open_index(folder) as index:
        for keys, batch in runs:
            index.move(keys, batch)
        if place is not None:
            index.forget_batch(place)


def _write_batches(folder: Path, rows: Mapping[str, Arrays]) -> Iterator[tuple[list[str], str]]:
    """One batch for each set of shapes: its keys and its name."""
    groups = defaultdict(list)
    for key, arrays in rows.items():
        groups[tuple((name, array.dtype, array.shape) for name, array in arrays.items())].append(key)
    for keys in groups.values():
        names = rows[keys[0]]
        with ThreadPoolExecutor(4, "rwkv-jax stack") as threads:
            # Unlike `np.stack`, this runs no Python for each row.
            stacked = threads.map(np.array, ([rows[key][name] for key in keys] for name in names))
        yield keys, write_arrays(folder, PREFIX, dict(zip(names, stacked, strict=True)))
