"""A source as text: decompressed, decoded as UTF-8, and metered."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from rwkv_jax.data.formats import NOT_UTF8, check_row_size
from rwkv_jax.data.sources import Source, open_stored
from rwkv_jax.errors import DataError

HEAD_BYTES = 1 << 18
# Neither can begin UTF-8 text, so they also settle what a pipe carries.
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_UTF16_OR_32 = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|(?:[^\0]\0){4}|(?:\0[^\0]){4}")


class _Counted(io.RawIOBase):
    """Serves `head` and then whatever `fetch` gives, counting the bytes."""

    def __init__(self, head: bytes, fetch: Callable[[int], bytes]) -> None:
        self.count = len(head)
        self._head, self._fetch = io.BytesIO(head), fetch

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (chunk := self._head.read(len(buffer))):
            chunk = self._fetch(len(buffer))
            self.count += len(chunk)
        buffer[: len(chunk)] = chunk
        return len(chunk)


class TextStream:
    """`text` to read, and a copy of its `head`. A reader passes all that it has finished with to `consume`.

    Bytes that are not UTF-8 arrive as surrogates, so that they spoil only their own row.
    """

    def __init__(self, source: Source, file: BinaryIO, newline: str) -> None:
        self._source = source
        self.consumed = 0
        magic = file.read(4)
        codec = source.compression or _MAGIC.get(magic) or _MAGIC.get(magic[:2])
        if codec and not magic:
            raise DataError(f"{source.name} is empty, which no whole {codec} file is. Copy it again.")
        # A decompressor fed in sips cannot run far ahead, so the stored position tells the progress.
        sip = max((source.size or 0) // 500, 512) if codec else HEAD_BYTES
        self._stored = _Counted(magic, lambda size: file.read(min(size, sip)))
        self._plain = (
            pa.CompressedInputStream(self._stored, codec) if codec else io.BufferedReader(self._stored)
        )
        self._codec = codec
        head = self._inflate(HEAD_BYTES)
        if _UTF16_OR_32.match(head):
            raise DataError(f"{source.name} looks like UTF-16 or UTF-32 text. Save it as UTF-8.")
        self.head = head.decode("utf-8-sig", "surrogateescape")
        self._raw = _Counted(head, self._fetch)
        self.text = io.TextIOWrapper(io.BufferedReader(self._raw), "utf-8-sig", "surrogateescape", newline)

    def consume(self, piece: str) -> str | None:
        """Count a piece as read. Returns its error, if it was not UTF-8."""
        error = None
        try:
            size = len(piece) if piece.isascii() else len(piece.encode())
        except UnicodeEncodeError:
            size, error = len(piece.encode(errors="surrogateescape")), NOT_UTF8
        check_row_size(size, self._source.name)
        self.consumed += size
        return error

    @property
    def held(self) -> int:
        """Bytes fetched but not yet consumed."""
        return self._raw.count - self.consumed

    @property
    def done(self) -> float:
        if not self._source.size or not self._raw.count:
            return 0.0
        return min(self.consumed / self._raw.count * self._stored.count / self._source.size, 1.0)

    def _fetch(self, size: int) -> bytes:
        # Checked on the way in, so that a row without end is never held. Buffers account for the margin.
        check_row_size(self.held - HEAD_BYTES, self._source.name)
        return self._inflate(size)

    def _inflate(self, size: int) -> bytes:
        try:
            return self._plain.read(size)
        except OSError as error:
            if not self._codec:
                raise
            raise DataError(
                f"{self._source.name} is truncated, corrupt or not {self._codec} ({error}). Copy it again."
            ) from error


@contextmanager
def open_text(source: Source, *, newline: str = "") -> Iterator[TextStream]:
    """Lines end at `newline` ("" for any of LF, CRLF and CR), and keep their endings."""
    with open_stored(source) as file:
        yield TextStream(source, file, newline)
