"""A stream of requests through the engine."""

import gc
import weakref

import numpy as np

from rwkv_jax.engine.request import Read
from rwkv_jax.tasks.running import InOrder


def in_order(lm, requests):
    replicas = lm._reader.replicas
    return InOrder(replicas, requests, lambda request: 1 / 8, replicas.tuning_for(3, 16))


def test_few_results_wait_behind_a_long_request(lm):
    requests = [Read(np.ones(length, np.int32)) for length in [300] + [2] * 30]
    run, found, most = in_order(lm, requests), [], 0
    for ended in run:
        found, most = found + ended, max(most, len(ended) + len(run.pending))
    assert found == requests and most == 8


def test_one_that_is_left_frees_its_engine_at_once(lm):
    run = in_order(lm, [Read(np.ones(300, np.int32)) for _ in range(9)])
    engine = weakref.ref(run.engine)
    gc.disable()
    try:
        next(iter(run))
        del run
        assert engine() is None
    finally:
        gc.enable()
