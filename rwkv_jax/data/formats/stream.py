"""A source as text: decompressed, decoded as UTF-8, and metered."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from xopen import xopen

from rwkv_jax.data import formats
from rwkv_jax.data.formats import NOT_UTF8, too_large
from rwkv_jax.data.sources import Source, open_stored
from rwkv_jax.data.urls import explained
from rwkv_jax.errors import DataError

HEAD_BYTES = 1 << 18
# Stands for a line past the limit. Decoding never yields it.
TOO_LONG = "\ud801\n"
# xopen goes by "BZh" alone, which is also text. In bzip2 a level follows, and a block's mark or the end's.
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")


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
        self._source, self._ends = source, ("\n",) if newline else ("\n", "\r")
        self.consumed = 0
        # A decompressor fed in sips cannot run far ahead, so the stored position tells the progress.
        sip = max((source.size or 0) // 500, 512) if source.compression and source.size else HEAD_BYTES
        self._stored = _Counted(b"", lambda size: file.read(min(size, sip)))
        if source.compression and source.size == 0:
            raise self._broken("it is empty")
        # With no suffix to go by, xopen peeks at the first bytes, which needs a buffer.
        peeked = None if source.compression else io.BufferedReader(self._stored)
        self._input = cast(BinaryIO, peeked or self._stored)
        is_text = peeked and _NOT_BZIP2.match(peeked.peek())
        self._plain = (
            self._input if is_text else xopen(self._input, "rb", threads=0, format=source.compression)
        )
        head = self._inflate(HEAD_BYTES)
        if not json.detect_encoding(head).startswith("utf-8"):
            raise DataError(f"{source.name} looks like UTF-16 or UTF-32 text. Save it as UTF-8.")
        self.head = head.decode("utf-8-sig", "surrogateescape")
        self._raw = _Counted(head, self._inflate)
        buffer = io.BufferedReader(self._raw, 1 << 16)
        self.text = io.TextIOWrapper(buffer, "utf-8-sig", "surrogateescape", newline)

    def lines(self) -> Iterator[str]:
        """Each line with its ending, or TOO_LONG for one that is passed over without being held."""
        read, limit, ends = self.text.readline, formats.ROW_LIMIT + 2, self._ends
        while line := read(limit):
            if len(line) == limit:
                while line and not line.endswith(ends):
                    self.consumed += len(line)
                    line = read(HEAD_BYTES)
                line = TOO_LONG
            yield line

    def consume(self, piece: str) -> str | None:
        """Count a piece as read. Returns its error, if it is too large or not UTF-8."""
        error = None
        try:
            size = len(piece) if piece.isascii() else len(piece.encode())
        except UnicodeEncodeError:
            size, error = len(piece), too_large() if TOO_LONG in piece else NOT_UTF8
        self.consumed += size
        return too_large() if size > formats.ROW_LIMIT else error

    @property
    def held(self) -> int:
        """Bytes fetched but not yet consumed."""
        return self._raw.count - self.consumed

    @property
    def done(self) -> float:
        if not self._source.size or not self._raw.count:
            return 0.0
        return min(self.consumed / self._raw.count * self._stored.count / self._source.size, 1.0)

    def _inflate(self, size: int) -> bytes:
        try:
            chunk = self._plain.read(size)
        except Exception as error:  # Each decompressor has exceptions of its own.
            if self._plain is self._input or isinstance(error, MemoryError):
                raise
            raise self._broken(explained(error, self._source.location)) from None
        # The readers of xz and bzip2 stop in silence at a later stream whose header is damaged.
        if not chunk and self._input.read(1):
            raise self._broken("more follows its end")
        return chunk

    def _broken(self, cause: str) -> DataError:
        kind = f" or not {self._source.compression}" if self._source.compression else ""
        return DataError(f"{self._source.name} is truncated, corrupt{kind} ({cause}). Copy it again.")


@contextmanager
def open_text(source: Source, *, newline: str = "") -> Iterator[TextStream]:
    """Lines end at `newline` ("" for any of LF, CRLF and CR), and keep their endings."""
    with open_stored(source) as file:
        yield TextStream(source, file, newline)
