import dataclasses
import importlib
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.engine import engine
from rwkv_jax.engine.tuning import Tuning


def assert_equal(got, wanted):
    """The library's meaning of equal in float32: within 1e-4, relative to the largest value above 1."""
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-4 * np.abs(y).max(initial=1), equal_nan=False)


def relative_error(got, wanted):
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def assert_identical(got, wanted):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def numbers(snapshot):
    return snapshot.state, snapshot.logits


def tokens_in(steps):
    return sum(segment.end - segment.begin for step in steps for segment in step.segments)


def as_on_a_gpu(lm, **changes):
    """A twin whose engine cuts work as it does for an accelerator, at small sizes."""
    twin = rj.LanguageModel(lm.model, lm.tokenizer, mode=lm._mode)
    tuning = dataclasses.replace(Tuning((32, 256), 16, 4, 8, (1, 4), 4, True), **changes)
    with mock.patch.object(engine, "tune", lambda *_: tuning):
        for place in twin._reader.replicas.places():
            twin._reader.replicas.runner(place)
    return twin


def random_ids(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(1, 256, size=n).tolist() for n in lengths]


def import_onnxruntime():
    """The `test` extra leaves it out on Pythons for which it has no wheels."""
    return (importlib.import_module if sys.version_info < (3, 15) else pytest.importorskip)("onnxruntime")
