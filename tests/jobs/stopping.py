"""Stopping a job between two of the engine's steps."""

import contextlib

import pytest

from rwkv_jax.engine.worker import Worker


class Stopped(Exception):
    pass


@contextlib.contextmanager
def stopping_after(steps, job):
    """Within it, the module `job` saves at every chance, and fails at the step after `steps`."""
    run, left = Worker._read, iter(range(steps))

    def step(*arguments):
        if next(left, None) is None:
            raise Stopped
        return run(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(job, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(Worker, "_read", step)
        yield patch
