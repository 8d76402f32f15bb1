"""Replacing a file in one step, so that a failure or a power cut leaves any older one as it was."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, in a folder of its own. If `target` is a link, what it points to is spared."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
        yield (draft := Path(folder, "draft"))
        replace_durably(draft, target)


def replace_durably(draft: Path, target: Path) -> None:
    """Rename `draft` so that it outlasts a power cut, and what `target` referred to can then be removed."""
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def checksum(*values: Any) -> str:
    """Of values that JSON can hold. Stored files have these, so the recipe must not change."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    elif os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network disks cannot sync a folder.
                raise
        finally:
            os.close(descriptor)
