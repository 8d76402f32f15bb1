"""Stopping a job part of the way."""

import contextlib
import sys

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


_STALLING = """
import pkgutil, threading
from rwkv_jax import cli
from rwkv_jax.jobs.reading import corpus
from rwkv_jax.jobs.scoring import worker
corpus.SAVE_EVERY_SECONDS = worker.SAVE_EVERY_SECONDS = 0
owner, _, name = {method!r}.rpartition(".")
run, left = getattr(owner := pkgutil.resolve_name(owner), name), iter(range({calls}))
setattr(owner, name, lambda *given: threading.Event().wait() if next(left, None) is None else run(*given))
cli.main()
"""


def stalling_after(calls, method):
    """`rwkv-jax`, whose jobs save at every chance. It stalls in `method`, so it is there to be killed."""
    return sys.executable, "-c", _STALLING.format(calls=calls, method=method)
