"""Folders of named arrays with one row a snapshot. Each is an orbax checkpoint that is written once."""

import contextlib
import logging
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rwkv_jax.data.durable import sync

_SYNCS_AT_ONCE = 32


def write_arrays(parent: Path, prefix: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Write a new folder in `parent`, and return its name. A failure is an OSError."""
    folder = parent / f"{prefix}-{uuid.uuid4().hex}"
    folder.mkdir()
    try:
        with _quiet():
            from rwkv_jax.snapshots.orbax_writer import write_checkpoint

            write_checkpoint(folder, arrays)
        # Together, once all are written, they share the file system's commits.
        with ThreadPoolExecutor(_SYNCS_AT_ONCE, "rwkv-jax sync") as threads:
            list(threads.map(sync, [*folder.rglob("*"), folder, parent]))
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, ValueError):
            raise OSError(_reason(error)) from error
        raise
    return folder.name


def read_arrays(folder: Path, names: Sequence[str], rows: Sequence[int]) -> dict[str, np.ndarray]:
    """Some rows of some arrays, unchecked. A failure is an OSError."""
    # Orbax restores only whole arrays. Tensorstore, through which it keeps them, reads parts.
    import tensorstore as ts

    spec = {"driver": "zarr3", "fill_missing_data_reads": False}
    # A list of indices makes tensorstore visit every element, which a slice does not.
    first, end = rows[0], rows[0] + len(rows)
    index = slice(first, end) if list(rows) == list(range(first, end)) else list(rows)
    try:
        opening = [
            ts.open(spec | {"kvstore": {"driver": "file", "path": f"{folder / name}/"}}, read=True)
            for name in names
        ]
        reading = [array.result()[index].read() for array in opening]
        return {name: array.result() for name, array in zip(names, reading, strict=True)}
    except (ValueError, IndexError) as error:
        raise OSError(_reason(error)) from error


def array_folders(names: Iterable[str], prefix: str) -> list[str]:
    """Those of `names` that `write_arrays` could have made."""
    return [name for name in names if re.fullmatch(rf"{prefix}-[0-9a-f]{{32}}", name)]


def remove_arrays(parent: Path, prefix: str, *, keep: Collection[str]) -> None:
    """Remove the folders that nothing refers to. The caller must be the only writer."""
    for name in array_folders(names_in(parent), prefix):
        if name not in keep:
            shutil.rmtree(parent / name, ignore_errors=True)


def names_in(folder: Path) -> set[str]:
    try:
        return {entry.name for entry in folder.iterdir()}
    except FileNotFoundError:
        return set()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax logs each step through absl, which also sets up the root logger if that has no handler."""
    from absl.logging import get_absl_logger

    def is_not_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    absl, stand_in = get_absl_logger(), logging.NullHandler()
    absl.addFilter(is_not_orbax)
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
        absl.removeFilter(is_not_orbax)


def _reason(error: Exception) -> str:
    # Tensorstore appends its source lines and the whole spec.
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
