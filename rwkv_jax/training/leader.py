"""On many hosts, the first alone writes the run's folder. An error on any host is raised on them all."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from rwkv_jax import errors, hosts


def is_leader() -> bool:
    return jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """No host goes on until all have come to the end of the block, which must hold no collective."""
    try:
        yield
    except Exception as error:
        hosts.exchange([type(error).__name__, str(error)])
        raise
    for index, failure in enumerate(hosts.exchange(None)):
        if failure:
            kind = getattr(errors, failure[0], errors.JobError)
            raise kind(f"Process {index} stopped: {failure[1]}")


def leaders_choice(flag: bool) -> bool:
    """For what depends on a clock, since every host must do the same."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.broadcast_one_to_all(np.int32(flag)))
