"""States of token sequences that were read before."""

import hashlib
import threading
from collections import Counter, OrderedDict
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from rwkv_jax.errors import UsageError
from rwkv_jax.model.stacked import StackedState
from rwkv_jax.model.state import State
from rwkv_jax.model.texts import Ids, check_count


class Entry(NamedTuple):
    length: int
    state: State | StackedState
    logits: Float[Array, " V"]

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves((self.state, self.logits)))


class PrefixCache:
    """States by the text that made them. Pass it as `cache=`, and reading begins at the longest prefix.

    It takes the state at the end of each text and each generation, and after every `every` tokens read.
    Beyond `max_bytes` it drops the least recently used. Models and threads may share one.
    """

    def __init__(self, max_bytes: int, *, every: int | None = 1024) -> None:
        check_count("max_bytes", 0 if max_bytes is None else max_bytes)
        check_count("every", every)
        self.max_bytes, self.every = max_bytes, every
        self.nbytes = self.hits = self.misses = self.tokens_reused = 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._lengths: Counter[int] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return (
            f"PrefixCache({len(self)} states, {self.nbytes:,} of {self.max_bytes:,} bytes, "
            f"{self.hits} hits, {self.misses} misses)"
        )

    def clear(self) -> None:
        """Drop every state. The counts of hits and misses stay."""
        with self._lock:
            self._shrink(0)

    def _find(self, prefixes: "Prefixes") -> Entry | None:
        with self._lock:
            keys = [prefixes.key(length) for length in sorted(self._lengths) if length <= len(prefixes.ids)]
            for key in reversed(keys):
                if entry := self._entries.get(key):
                    self._entries.move_to_end(key)
                    return entry
            return None

    def _count(self, reused: int) -> None:
        with self._lock:
            self.hits, self.misses = self.hits + (reused > 0), self.misses + (not reused)
            self.tokens_reused += reused

    def _keep(self, prefixes: "Prefixes", entry: Entry) -> None:
        key, size = prefixes.key(entry.length), entry.nbytes
        with self._lock:
            if key not in self._entries and size <= self.max_bytes:
                self._shrink(self.max_bytes - size)
                self._entries[key] = entry
                self._lengths[entry.length] += 1
                self.nbytes += size

    def _shrink(self, room: int) -> None:
        while self.nbytes > room:
            _, entry = self._entries.popitem(last=False)
            self.nbytes -= entry.nbytes
            self._lengths[entry.length] -= 1
            if not self._lengths[entry.length]:
                del self._lengths[entry.length]


class Prefixes:
    """The keys of a sequence's prefixes. Asked for in rising order, they take one pass over it."""

    def __init__(self, origin: str, ids: Ids) -> None:
        self.ids = ids
        self._origin = hashlib.blake2b(origin.encode() + b"\0")
        self._length, self._digest = 0, self._origin.copy()

    def key(self, length: int) -> bytes:
        if length < self._length:
            self._length, self._digest = 0, self._origin.copy()
        self._digest.update(self.ids[self._length : length].astype("<i4").tobytes())
        self._length = length
        return self._digest.digest()


def check_cache(cache: Any) -> None:
    if not isinstance(cache, PrefixCache | None):
        raise UsageError(f"`cache` must be an rj.PrefixCache, and is a {type(cache).__name__}.")
