"""A store's index: which keys there are, their headers, and where their arrays are."""

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rwkv_jax.data.durable import checksum, replace_durably
from rwkv_jax.errors import SnapshotError
from rwkv_jax.snapshots.packing import Header, Packed

VERSION = 2  # Only a store that keeps bfloat16 has it.
INDEX, DRAFT = "snapshot-store.sqlite", "snapshot-store.draft"
_WAIT_SECONDS = 600

# The rollback journal, unlike WAL, leaves one file that can be copied, and read on a read-only disk.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA auto_vacuum = FULL;
PRAGMA user_version = 1;
CREATE TABLE settings (layers TEXT, checksum TEXT);
CREATE TABLE tokenizers (checksum TEXT PRIMARY KEY, text TEXT);
CREATE TABLE batches (name TEXT PRIMARY KEY, rows INTEGER, live INTEGER);
CREATE TABLE entries (id INTEGER PRIMARY KEY, key BLOB UNIQUE, batch TEXT, row INTEGER, header BLOB);
CREATE INDEX entries_by_batch ON entries (batch);
CREATE TABLE loose (key BLOB, name TEXT, data BLOB, PRIMARY KEY (key, name));
"""
_FOR_BFLOAT16 = """
PRAGMA user_version = 2;
CREATE TABLE storage (dtype TEXT);
INSERT INTO storage VALUES ('bfloat16');
"""


class Entry(NamedTuple):
    """With no `batch`, the arrays are loose: they wait in the index until there are enough for one."""

    key: str
    header: Header
    batch: str | None
    row: int


def create_index(folder: Path, layers: tuple[int, ...] | None, dtype: str) -> None:
    (draft := folder / DRAFT).unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(draft)) as connection, connection:
        connection.executescript(_SCHEMA + _FOR_BFLOAT16 * (dtype == "bfloat16"))
        connection.execute("INSERT INTO settings VALUES (?, ?)", (json.dumps(layers), checksum(layers)))
    replace_durably(draft, folder / INDEX)


@contextlib.contextmanager
def open_index(folder: Path) -> Iterator["Index"]:
    """One transaction, on a connection of its own, so that any thread may use a store and none closes it."""
    address = f"{(folder / INDEX).as_uri()}?mode=rw"
    with (
        contextlib.closing(sqlite3.connect(address, timeout=_WAIT_SECONDS, uri=True)) as connection,
        connection,
    ):
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise SnapshotError(
                f"{folder} has format version {version}, and this release reads {VERSION}. Upgrade rwkv-jax."
            )
        connection.execute("BEGIN")
        yield Index(connection)


class Index:
    """Damage shows as an OSError or a sqlite3.Error. Only the holder of the store's lock may write."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute

    def layers(self) -> tuple[int, ...] | None:
        for text, digest in self._run("SELECT layers, checksum FROM settings"):
            with contextlib.suppress(ValueError, TypeError):
                if checksum(layers := json.loads(text)) == digest:
                    return None if layers is None else tuple(layers)
        raise OSError("its settings do not match their checksum")

    def dtype(self) -> str:
        """That in which new states' matrices are kept."""
        if self._run("PRAGMA user_version").fetchone()[0] < 2:
            return "float32"
        if self._run("SELECT dtype FROM storage").fetchall() != [("bfloat16",)]:
            raise OSError("its dtype is not known")
        return "bfloat16"

    def count(self) -> int:
        return self._run("SELECT count(*) FROM entries").fetchone()[0]

    def newest(self) -> int:
        return self._run("SELECT max(id) FROM entries").fetchone()[0] or 0

    def find(self, key: str) -> Entry | None:
        found = self._entries("key = ?", _bytes(key))
        if found and found[0].key != key:
            raise OSError("a key leads to another's entry")
        return found[0] if found else None

    def keys(self, after: int) -> list[tuple[int, str]]:
        """The next few keys, in the order of their first writing, each with the `after` that follows it."""
        return [
            (id_, key.decode(errors="surrogatepass")) for id_, key in self._page("CAST(key AS BLOB)", after)
        ]

    def entries(self, after: int) -> Iterator[tuple[int, Entry]]:
        return ((id_, _entry(*columns)) for id_, *columns in self._page("header, batch, row", after))

    def in_batch(self, batch: str | None) -> list[Entry]:
        return self._entries("batch IS ?", batch)

    def batches(self) -> set[str]:
        """Those that either table names, so that damage to one does not get a batch swept away."""
        found = self._run("SELECT name FROM batches UNION ALL SELECT DISTINCT batch FROM entries")
        return {name for (name,) in found}

    def sparse_batches(self) -> list[str]:
        """Those in which at most half of the rows still belong to a key."""
        return [name for (name,) in self._run("SELECT name FROM batches WHERE 2 * live <= rows")]

    def loose_size(self) -> tuple[int, int]:
        """The number of loose entries, and their bytes."""
        count = self._run("SELECT count(*) FROM entries WHERE batch IS NULL").fetchone()[0]
        return count, self._run("SELECT total(length(data)) FROM loose").fetchone()[0]

    def loose_array(self, entry: Entry, name: str) -> np.ndarray:
        dtype, shape, _ = entry.header["arrays"][name]
        found = self._run("SELECT data FROM loose WHERE key = ? AND name = ?", (_bytes(entry.key), name))
        try:
            return np.frombuffer(found.fetchone()[0], dtype).reshape(shape)
        except (TypeError, ValueError) as error:
            raise OSError(f"{name} is missing or cut short") from error

    def tokenizer(self, entry: Entry) -> str | None:
        if (digest := entry.header["tokenizer"]) is None:
            return None
        for (text,) in self._run("SELECT text FROM tokenizers WHERE checksum = ?", (digest,)):
            if isinstance(text, str) and checksum(text) == digest:
                return text
        raise OSError("the tokenizer does not match its checksum")

    def put(self, items: dict[str, Packed]) -> None:
        """Record the headers. The arrays then need a place, from `keep_loose` or `move`."""
        tokenizers = {text: checksum(text) for text in {item.tokenizer for item in items.values()} if text}
        for text, digest in tokenizers.items():
            self._run("INSERT OR IGNORE INTO tokenizers VALUES (?, ?)", (digest, text))
        for key, item in items.items():
            header = item.header | {"tokenizer": item.tokenizer and tokenizers[item.tokenizer]}
            self._release(key)
            self._run(
                "INSERT INTO entries (key, row, header) VALUES (?, 0, ?) "
                "ON CONFLICT (key) DO UPDATE SET batch = NULL, header = excluded.header",
                (_bytes(key), zlib.compress(json.dumps([key, header]).encode(), 1)),
            )

    def keep_loose(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self._run("INSERT INTO loose VALUES (?, ?, ?)", (_bytes(key), name, array.tobytes()))

    def move(self, keys: list[str], batch: str) -> None:
        """Record that the arrays of `keys` are now the rows of `batch`."""
        for row, key in enumerate(keys):
            self._release(key)
            self._run("UPDATE entries SET batch = ?, row = ? WHERE key = ?", (batch, row, _bytes(key)))
        self._run("INSERT INTO batches VALUES (?, ?, ?)", (batch, len(keys), len(keys)))

    def delete(self, key: str) -> bool:
        self._release(key)
        return self._run("DELETE FROM entries WHERE key = ?", (_bytes(key),)).rowcount > 0

    def clear(self) -> None:
        for table in ("entries", "loose", "batches", "tokenizers"):
            self._run(f"DELETE FROM {table}")

    def set_layers(self, layers: tuple[int, ...] | None) -> None:
        self._run("UPDATE settings SET layers = ?, checksum = ?", (json.dumps(layers), checksum(layers)))

    def forget_batch(self, batch: str) -> None:
        self._run("DELETE FROM batches WHERE name = ?", (batch,))

    def _release(self, key: str) -> None:
        self._run("DELETE FROM loose WHERE key = ?", (_bytes(key),))
        self._run(
            "UPDATE batches SET live = live - 1 WHERE name = (SELECT batch FROM entries WHERE key = ?)",
            (_bytes(key),),
        )

    def _page(self, columns: str, after: int) -> sqlite3.Cursor:
        return self._run(f"SELECT id, {columns} FROM entries WHERE id > ? ORDER BY id LIMIT 512", (after,))

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        found = self._run(f"SELECT header, batch, row FROM entries WHERE {condition} ORDER BY id", values)
        return [_entry(*columns) for columns in found]


def _entry(header: bytes, batch: str | None, row: int) -> Entry:
    # A zlib stream ends in a checksum, which covers the key too.
    try:
        key, content = json.loads(zlib.decompress(header))
    except (zlib.error, TypeError, ValueError) as error:
        raise OSError("a header does not match its checksum") from error
    if not isinstance(batch, str | None) or not isinstance(row, int):
        raise OSError("an entry has no place")
    return Entry(key, content, batch, row)


def _bytes(key: str) -> bytes:
    # Any Python string is a key, even one that holds a NUL or a lone surrogate.
    return key.encode(errors="surrogatepass")
