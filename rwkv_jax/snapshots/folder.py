"""One snapshot in a folder. The arrays are written first; replacing the header then commits them."""

import contextlib
import json
import os
from pathlib import Path

import filelock

from rwkv_jax.data.durable import checksum, replace_durably
from rwkv_jax.errors import SnapshotError
from rwkv_jax.snapshots.arrays import (
    array_folders,
    names_in,
    read_arrays,
    remove_arrays,
    write_arrays,
)
from rwkv_jax.snapshots.index import INDEX
from rwkv_jax.snapshots.packing import Header, Packed, as_folder, check_arrays

FORMAT, VERSION = "rwkv-jax snapshot", 1
HEADER, _DRAFT, _LOCK, _ARRAYS = "snapshot.json", "snapshot.json.draft", "snapshot.lock", "arrays"


def save_packed(packed: Packed, folder: Path) -> None:
    """`folder` must have passed `check_target`."""
    header, tokenizer, arrays = packed
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / _LOCK):
            name = write_arrays(folder, _ARRAYS, {name: array[None] for name, array in arrays.items()})
            content = {"folder": name, **header, "tokenizer": tokenizer}
            record = {"format": FORMAT, "version": VERSION, "checksum": checksum(content), "content": content}
            (folder / _DRAFT).write_text(json.dumps(record), encoding="ascii")
            replace_durably(folder / _DRAFT, folder / HEADER)
            remove_arrays(folder, _ARRAYS, keep=[name])
    except OSError as error:
        raise SnapshotError(
            f"Cannot write the snapshot {folder}: {error}. Check that there is room and permission."
        ) from error


def load_packed(path: str | os.PathLike[str]) -> Packed:
    folder = as_folder(path)
    content = _content(folder)
    while True:
        try:
            rows = read_arrays(folder / content["folder"], list(content["arrays"]), [0])
            arrays = {name: array[0] for name, array in rows.items()}
            check_arrays(content, arrays)
            return Packed(content, content["tokenizer"], arrays)
        except OSError as error:
            # Another process may have saved over it since the header was read.
            tried, content = content, _content(folder)
            if content["folder"] == tried["folder"]:
                raise _damaged(folder, error) from error


def check_target(path: str | os.PathLike[str]) -> Path:
    """Refuse any place but a new folder, an empty one or a snapshot's, even a damaged or unfinished one."""
    folder = as_folder(path)
    try:
        names = names_in(folder)
        if names <= {_LOCK} or array_folders(names, _ARRAYS) or (HEADER in names and _record(folder)):
            return folder
    except OSError as error:
        raise SnapshotError(
            f"Cannot save a snapshot as {folder}: {error.strerror}. "
            "Name a new folder, or a snapshot to replace."
        ) from error
    raise SnapshotError(
        f"{folder} is not a snapshot (it has {min(names)!r}), so it is left alone. "
        "Name a new folder, or a snapshot to replace."
    )


def _record(folder: Path) -> Header | None:
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads((folder / HEADER).read_bytes())
        if isinstance(record, dict) and record.get("format") == FORMAT:
            return record
    return None


def _content(folder: Path) -> Header:
    try:
        if not (folder / HEADER).is_file():
            raise SnapshotError(_what_is_there(folder))
        record = _record(folder)
    except OSError as error:
        raise SnapshotError(f"Cannot read the snapshot {folder}: {error.strerror}.") from error
    if record is None or "version" not in record:
        raise _damaged(folder, f"{HEADER} is not a snapshot's header")
    if record["version"] != VERSION:
        raise SnapshotError(
            f"{folder} has format version {record['version']!r}, and this release reads {VERSION}. "
            "Upgrade rwkv-jax."
        )
    if record.get("checksum") != checksum(record.get("content")):
        raise _damaged(folder, f"{HEADER} does not match its checksum")
    return record["content"]


def _what_is_there(folder: Path) -> str:
    if not folder.exists():
        return f"There is no snapshot {folder}. Check the path."
    if not folder.is_dir():
        return f"{folder} is a file, but a snapshot is a folder. `lm.restore` opens a tuned state's file."
    if (folder / INDEX).exists():
        return (
            f"{folder} is a store of many snapshots. Take one out with `SnapshotStore(path)[key]`, "
            "or `rwkv-jax state export STORE --key KEY -o SNAPSHOT`."
        )
    return f"{folder} has no {HEADER}: it is not a snapshot, or its first save did not finish."


def _damaged(folder: Path, how: object) -> SnapshotError:
    return SnapshotError(f"The snapshot {folder} is truncated or damaged ({how}). Copy or make it again.")
