"""What every resumable job says when it cannot write."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from rwkv_jax.errors import CheckpointError, JobError


@contextlib.contextmanager
def explaining_writes(target: Path, noun: str) -> Iterator[None]:
    """Report a lock that is taken, or a write that fails, as a JobError."""
    try:
        yield
    except filelock.Timeout:
        raise JobError(
            f"Another job is already writing {target}. Wait for it, or name another {noun}."
        ) from None
    except (OSError, CheckpointError) as error:
        raise JobError(
            f"Cannot write {target}: {error.__cause__ or error}. "
            "Earlier work is intact: once there is room and permission, run the same command again."
        ) from error
