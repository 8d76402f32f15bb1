"""Checks a zip member's CRC-32 on several cores, while its tensors are being read."""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rwkv_jax.errors import CheckpointError

_PART = 2 << 20
_THREADS = 8
# zlib keeps a polynomial's lowest power in the highest bit.
_ONE, _POLYNOMIAL = 0x80000000, 0xEDB88320


@dataclasses.dataclass
class Member:
    """Stored bytes in a zip file. `crc` is None if there is none, or once it has been checked."""

    path: Path
    start: int
    size: int
    crc: int | None

    @contextlib.contextmanager
    def checking(self, tensor: str) -> Iterator[None]:
        """Run the block meanwhile. DeepSpeed puts many tensors in one member, which is checked only once."""
        if (stated := self.crc) is None:
            yield
            return
        # Only the first part may be short.
        edges = [self.start, *reversed(range(self.start + self.size, self.start, -_PART))]
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = (pool.map if self.size > _PART else map)(self._crc_of, itertools.pairwise(edges))
            yield
            found = functools.reduce(_joined, parts, 0)
        if found != stated:
            raise CheckpointError(
                f"{self.path} is damaged: the data of {tensor} fails the file's own checksum. "
                "Download it again."
            )
        self.crc = None

    def _crc_of(self, part: tuple[int, int]) -> int:
        with self.path.open("rb") as file:
            file.seek(part[0])
            return zlib.crc32(file.read(part[1] - part[0]))


def _joined(crc: int, following: int) -> int:
    """The CRC of some bytes and then one whole part, from that of each. Python has this only from 3.15."""
    shift = _shift_by_a_part()
    for bit in reversed(range(crc and 32)):
        following ^= shift * (crc >> bit & 1)
        shift = shift >> 1 ^ _POLYNOMIAL * (shift & 1)
    return following


@functools.cache
def _shift_by_a_part() -> int:
    return zlib.crc32(bytes(_PART), _ONE) ^ zlib.crc32(bytes(_PART))
