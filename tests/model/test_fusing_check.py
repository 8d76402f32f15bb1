"""The check of the fused blocks before their first use. Plain blocks stand in for the kernels."""

import types

import jax
import jax.numpy as jnp
import pytest

import rwkv_jax as rj
from rwkv_jax.engine import compiling, programs, runner
from rwkv_jax.model import fusing, fusing_check
from rwkv_jax.model.forward import run_block
from rwkv_jax.model.init import random_model

IDS = [1, 2, 3]


@pytest.fixture(scope="module")
def small():
    return random_model(rj.Config(layers=1, width=64, vocab_size=256), jax.random.key(0), dtype="bfloat16")


@pytest.fixture
def stand_in(monkeypatch):
    """Its `tries` are the trials that were made, and its `gain` multiplies the state in their results."""
    blocks = types.SimpleNamespace(
        LONG_STEP=2048,
        prepare=lambda layers: layers,
        run_block=lambda *arguments: run_block(*arguments, "rnn"),
        summarise=lambda *_: None,
        tries=[],
        gain=1.0,
    )
    compare, stored = fusing_check.compare, {}

    def spoilt(layer, fused, plain):
        blocks.tries.append(fused)
        compare(layer, fused | {"wkv": fused["wkv"] * blocks.gain}, plain)

    def start_afresh():
        monkeypatch.setattr(compiling, "_passed", set())
        runner._kind.cache_clear()
        monkeypatch.setattr(runner, "faults", {})

    for module in (runner, programs, fusing_check):
        monkeypatch.setattr(module, "fused_blocks", lambda: blocks)
    monkeypatch.setattr(runner, "fusing_obstacle", lambda model: None)
    monkeypatch.setattr(fusing_check, "compare", spoilt)
    # As on a GPU, verdicts are kept. Executables are not, since a CPU's cannot all be loaded again.
    cache = types.SimpleNamespace(
        get=stored.get, put=lambda name, value: value == b"passed" and stored.update({name: value})
    )
    monkeypatch.setattr(compiling, "_cache", lambda device: cache)
    monkeypatch.setattr(compiling, "_name", lambda *call: repr(call))
    blocks.start_afresh = start_afresh
    start_afresh()
    return blocks


def test_a_pass_is_remembered_by_the_next_process(stand_in, small):
    for _ in range(2):
        rj.LanguageModel(small).score(IDS)
        assert (len(stand_in.tries), runner.faults) == (1, {})
        stand_in.start_afresh()


def test_if_skipping_zeros_fails_one_row_goes_on_without_it(stand_in, small, monkeypatch):
    lm, tried = rj.LanguageModel(small), []

    def begin_with_trials(*arguments):
        skips = arguments[-1].skips
        tried.append(skips)
        return lambda: [1 / (not skips)]

    stand_in.skipping_bytes, stand_in.skipping = lambda _: 0, lambda layers: layers
    monkeypatch.setattr(runner, "begin_with_trials", begin_with_trials)
    own = lm._reader.replicas.runner()
    with pytest.warns(UserWarning, match="decoding one row is slower") as said:
        modes = [own._run("decoding", "", rows, (rows, 1), lambda *call: call[2]) for rows in (1, 1, 2)]
    assert (modes, tried, len(said)) == (["fused"] * 3, [True, False, False], 1)


def test_each_kind_of_layer_is_tried(stand_in):
    config = rj.Config(layers=3, width=64, vocab_size=256)
    model = random_model(config, jax.random.key(0), dtype="bfloat16")
    assert list(fusing_check.kinds_of_layer(model.layers).values()) == [model.layers[2]]
    rj.LanguageModel(rj.add_lora(model, jax.random.key(1), rank=2, alpha=2, layers=[0])).score(IDS)
    assert (len(stand_in.tries), runner.faults) == (2, {})


def test_a_batch_is_tried_at_its_own_size_unless_it_is_large(stand_in):
    sizes = [1, 2, 16, 24, 100, 256]
    assert [fusing_check.trial_shape(rows, 1)[0] for rows in (*sizes, 1024)] == [*sizes, 256]


@pytest.mark.parametrize("gain", [1.1, jnp.nan])
def test_wrong_results_warn_and_leave_the_plain_blocks_in_every_process(stand_in, small, gain):
    stand_in.gain = gain
    for _ in range(2):
        with pytest.warns(UserWarning, match="so reading is slower.*wkv differs from the plain one's"):
            got = rj.LanguageModel(small).score(IDS).logprob
        assert [mode == fusing.FUSED for *_, mode in runner.kind_of(small).compiled] == [False]
        stand_in.start_afresh()
    assert got == pytest.approx(rj.LanguageModel(small, mode="rnn").score(IDS).logprob, rel=0.02)
