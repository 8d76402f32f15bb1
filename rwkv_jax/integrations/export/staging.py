"""Replacing a file and its companions together."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rwkv_jax.data.durable import replace_durably
from rwkv_jax.errors import CheckpointError


@contextlib.contextmanager
def staged(target: Path, companion: str) -> Iterator[tuple[Path, list[Path]]]:
    """Yield a draft's path, and a list that will name the files. All that lies beside the draft goes too.

    An older file whose name adds `companion` to the target's is removed, even if there is no new one.
    """
    written: list[Path] = []
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new / target.name, written
            drafts = sorted(new.iterdir())
            _publish(drafts, target.parent, old, target.name + companion)
            written += [target.parent / draft.name for draft in drafts]
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Check that its folder is writable and has room."
        ) from error


def _publish(drafts: list[Path], folder: Path, old: Path, companion: str) -> None:
    """The graph, which is first, leaves first and arrives last, so it never meets another's weights."""
    for draft in drafts:
        if (folder / draft.name).is_dir():
            raise CheckpointError(f"{folder / draft.name} is a folder. Move it, or name another file.")
    names = dict.fromkeys([*(draft.name for draft in drafts), companion])
    leaving = [name for name in names if os.path.lexists(folder / name) and not (folder / name).is_dir()]
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(draft, folder / draft.name) for draft in reversed(drafts)]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            (replace_durably if source in drafts else Path.replace)(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                destination.replace(source)
        raise
