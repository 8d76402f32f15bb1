"""Replacing a file in one step, so that a failure leaves any older one as it was."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, in a folder of its own. If `target` is a link, what it points to is spared."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
        yield (draft := Path(folder, "draft"))
        replace_durably(draft, target)


def replace_durably(draft: Path, target: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(target)
