"""The check of a kernel before its first use, on the TPU kernel as it is and with faults put in."""

import json
import types
import warnings

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import rwkv_jax as rj
from rwkv_jax import cli, devices
from rwkv_jax.ops.wkv7 import check, modes
from tests.ops.cases import tpu_kernel

SCAN = check.outcomes


@pytest.fixture
def tries(monkeypatch):
    """A device that has checked nothing yet, and the list of its tries of the kernel."""
    made, outcomes = [], check.outcomes

    def counted(x, state, starts, mode, backward):
        made.extend([backward] * (mode == "pallas"))
        return outcomes(x, state, starts, mode, backward)

    monkeypatch.setattr(check, "_passed", set())
    monkeypatch.setattr(modes, "faults", {})
    monkeypatch.setattr(check, "outcomes", counted)
    with tpu_kernel(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Using XLA")
        yield made


@pytest.fixture(scope="module")
def small():
    config = rj.Config(layers=1, width=64, vocab_size=256)
    outline = jax.eval_shape(lambda: rj.init_model(config, jax.random.key(0), dtype="bfloat16"))
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), outline)


def spoil(monkeypatch, name, change):
    """Put the scan, with one result changed, in the kernel's place. Returns the list of its tries."""
    made = []

    def spoilt(x, state, starts, mode, backward):
        found = SCAN(x, state, starts, "rnn", backward)
        made.extend([backward] * (mode == "pallas"))
        return found | {name: change(found[name])} if mode == "pallas" else found

    monkeypatch.setattr(check, "outcomes", spoilt)
    return made


def test_a_sound_kernel_is_tried_once_even_from_inside_a_trace(tries, small):
    rj.LanguageModel(small, mode="rnn")
    assert tries == []
    jax.jit(lambda: rj.LanguageModel(small) and None)()
    assert (rj.LanguageModel(small).mode, tries) == ("pallas", [False])


def refuse(_):
    raise RuntimeError("Mosaic failed to compile")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y: y * 1.0625, "y differs.* by 0.06"),
        (lambda y: y * float("nan"), "by nan"),
        (refuse, "Mosaic"),
    ],
)
def test_after_a_failure_auto_warns_and_pallas_raises(tries, small, monkeypatch, change, reason):
    tries = spoil(monkeypatch, "y", change)
    with pytest.warns(UserWarning, match=f"Using XLA.*{reason}"):
        assert rj.LanguageModel(small).mode != "pallas"
    with pytest.raises(rj.RWKVError, match=f"failed its check.*{reason}"):
        rj.LanguageModel(small, mode="pallas")
    assert (rj.resolve_mode(small) != "pallas", tries) == (True, [False])


def test_the_trainer_checks_gradients(tries, monkeypatch, tmp_path):
    spoil(monkeypatch, "d_b", lambda gradient: -gradient)
    (tmp_path / "in.txt").write_text("Some text.")
    config = {
        "output": str(tmp_path / "run"),
        "model": {"layers": 1, "width": 64, "vocab_size": 256, "dtype": "bfloat16", "mode": "pallas"},
        "data": {"train": [str(tmp_path / "in.txt")]},
        "train": {"steps": 1},
    }
    with pytest.raises(rj.RWKVError, match="its d_b differs from the scan's by 2"):
        rj.train(config)


@pytest.fixture
def chunks(monkeypatch):
    """An accelerator with no kernel, which has checked nothing yet."""
    monkeypatch.setattr(check, "_passed", set())
    monkeypatch.setattr(modes, "faults", {})
    monkeypatch.setattr(modes, "kernels_here", lambda: None)
    monkeypatch.setattr(modes, "devices", types.SimpleNamespace(**vars(devices) | {"on_cpu": lambda: False}))


@pytest.mark.parametrize(
    ("heads", "name"), [(16, "outcomes"), (modes.Wkv6Heads(16), "_wkv6_outcomes"), (None, "_wkv4_outcomes")]
)
def test_training_checks_the_chunked_form_of_each_recurrence(chunks, monkeypatch, heads, name):
    check.check_kernel("auto", "bfloat16", heads)
    assert not check._passed
    check.check_kernel("auto", "bfloat16", heads, backward=True)
    assert (len(check._passed), modes.choose_mode("auto", "bfloat16", heads, 4096)) == (1, "parallel")

    def spoilt(x, state, starts, mode, backward):
        found = sound(x, state, starts, mode, backward)
        return found | {"d_log_w": found["d_log_w"] * (1 if mode == "rnn" else 3)}

    sound = getattr(check, name)
    monkeypatch.setattr(check, name, spoilt)
    check._passed.clear()
    with pytest.warns(UserWarning, match='"rnn".*chunked form failed.*d_log_w differs.* by 2'):
        check.check_kernel("auto", "bfloat16", heads, backward=True)
    assert modes.choose_mode("auto", "bfloat16", heads, 4096) == "rnn"
    with pytest.raises(rj.RWKVError, match=r'"parallel" cannot run.*d_log_w'):
        modes.choose_mode("parallel", "bfloat16", heads, 99)


def test_the_benchmark_gives_a_verdict_and_both_times(tries, monkeypatch):
    monkeypatch.setattr("rwkv_jax.bench.timing._ROUND_SECONDS", 0)
    monkeypatch.setattr("rwkv_jax.bench.timing._ROUNDS", 1)
    options = "--batch-size=2", "--length=150", "--heads=8", "--dtype=bfloat16"
    figures = json.loads(
        CliRunner().invoke(cli.app, ["bench", "wkv7", *options], catch_exceptions=False).stdout
    )
    assert (figures["mode"], figures["correct"], len(check._passed)) == ("pallas", True, 1)
    assert min(figures["milliseconds"], figures["parallel_milliseconds"], figures["y_error"]) > 0
