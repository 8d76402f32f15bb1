"""One module a format. Each has `read(source, fields)`, which checks the fields and then yields records."""

from collections.abc import Generator, Sequence
from typing import Any

from rwkv_jax.errors import DataError

# The values in the order of `Fields.locate` (None if unknown), an error, the line, and the share read.
Record = tuple[Sequence[Any] | None, str | None, int | None, float]
Records = Generator[Record, None, None]

ROW_LIMIT = 256 << 20
NOT_UTF8 = "not valid UTF-8; save the file as UTF-8"


def check_row_size(size: int, file: str) -> None:
    if size > ROW_LIMIT:
        raise DataError(
            f"{file} holds a row or document of more than {ROW_LIMIT >> 20} MiB, which is the limit. "
            "Split it, or look for a quote that is never closed."
        )
