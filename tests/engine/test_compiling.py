"""Executables that are kept under the package's digest, as on a GPU."""

import types

import jax
import numpy as np
import pytest

from rwkv_jax import devices
from rwkv_jax.engine import compiling


@pytest.fixture
def stored(monkeypatch):
    stored = {}
    cache = types.SimpleNamespace(get=stored.get, put=stored.__setitem__)
    monkeypatch.setattr(compiling, "_cache", lambda device: cache)
    monkeypatch.setattr(compiling, "_name", lambda *call: repr(call))
    if devices.on_cpu():  # Only there, what JAX has loaded from its cache cannot be serialised again.
        monkeypatch.setattr(compiling.compilation_cache, "_get_cache", lambda _: None)
    return stored


def traces_in_a_new_process():
    """It runs two programs, of which the second takes the first's result and is called twice."""
    traces, x = [], np.arange(3, dtype=np.float32)

    @jax.jit
    def widen(x):
        traces.append("widen")
        return {"rows": x[:, None] * x}

    @jax.jit
    def double(tree):
        traces.append("double")
        return {"rows": 2 * tree["rows"]}

    def run(call):
        return call(double, call(double, call(widen, x)))

    executables = iter(compiling.begin_compiling("", run, None, True)())
    got = run(lambda _, argument: next(executables)(argument))
    np.testing.assert_array_equal(got["rows"], 4 * np.outer(x, x))
    return traces


def test_a_later_process_traces_only_what_it_cannot_load(stored, monkeypatch):
    assert traces_in_a_new_process() == ["widen", "double"]
    assert traces_in_a_new_process() == []
    (name,) = (name for name in stored if "widen" in name)
    stored[name] = stored[name][:-9]
    assert traces_in_a_new_process() == ["widen"]
    assert traces_in_a_new_process() == []
    monkeypatch.setattr(compiling.serialize_executable, "deserialize_and_load", lambda *_: 1 / 0)
    assert traces_in_a_new_process() == ["widen", "double"]
