"""One module a format. Each has `read(source, fields)`, which checks the fields and then yields records."""

from collections.abc import Generator
from typing import Any

# A row's values by name (None if unknown), an error, the line, and the share of the source that is read.
Record = tuple[dict[str, Any] | None, str | None, int | None, float]
Records = Generator[Record, None, None]

ROW_LIMIT = 256 << 20
NOT_UTF8 = "not valid UTF-8; save the file as UTF-8"


def too_large() -> str:
    return f"more than {ROW_LIMIT >> 20} MiB, which is the limit for a row; split it"
