"""The benchmarks run, at a tiny size. Nothing here depends on a time."""

import json

import numpy as np
import pytest

from rwkv_jax.bench import journeys, timing
from rwkv_jax.bench.models import random_lm


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(timing, "_ROUNDS", 1)


def test_bench(invoke, tmp_path):
    figures = json.loads(invoke("bench", "wkv7", "--length=70", "--mode=parallel", "--dtype=float32").stdout)
    assert (figures["mode"], figures["shape"][1]) == ("parallel", 70)
    assert 0 < figures["y_error"] < 1e-5
    (tmp_path / "c.toml").write_text("[model]\nlayers = 1\nwidth = 64\nvocab_size = 256\n")
    (tmp_path / "in.txt").write_text("x" * 100)
    options = (
        "--config",
        tmp_path / "c.toml",
        "--input",
        tmp_path / "in.txt",
        "--batch-size=2",
        "--step-tokens=8",
    )
    figures = json.loads(invoke("bench", "score", *options).stdout)
    assert (figures["shape"], figures["jobs"][0]["tokens"]) == ([2, 8], 100)
    figures = json.loads(invoke("bench", "decode", *options[:2], "--batch-size=2", "--tokens=3").stdout)
    assert (figures["batch"], figures["tokens"]) == (2, 3)
    assert figures["share_of_limit"] == pytest.approx(
        figures["tokens_per_second"] / figures["memory_limit"], abs=1e-3
    )


def test_journeys(invoke, checkpoint, monkeypatch):
    monkeypatch.setattr(journeys, "_SMALLER_ON_CPU", 256)
    figures = json.loads(invoke("bench", "journeys", "-m", checkpoint).stdout)["journeys"]
    assert list(figures) == journeys.NAMES
    assert all(each["tokens_per_second"] > 0 for each in figures.values())


def test_bench_of_gradients_and_training(invoke, tmp_path):
    options = "--batch-size=1", "--length=8", "--dtype=float32"
    figures = json.loads(invoke("bench", "wkv7", "--backward", "--mode=parallel", *options).stdout)
    assert all(0 < figures[f"d_{name}_error"] < 1e-5 for name in ("r", "log_w", "k", "v", "a", "b", "state"))
    (tmp_path / "c.toml").write_text("[model]\nlayers = 1\nwidth = 64\nvocab_size = 256\n")
    figures = json.loads(invoke("bench", "train", "--config", tmp_path / "c.toml", *options).stdout)
    assert (figures["method"], figures["shape"]) == ("full", [1, 8])
    assert 4 < figures["first_loss"] < 9  # Guessing among 256 ids costs 5.5.


def test_random_weights_zero_as_many_neurons_as_trained_ones(tmp_path):
    (tmp_path / "shape.toml").write_text("[model]\nlayers = 2\nwidth = 128\nvocab_size = 256\n")
    traced = random_lm(tmp_path / "shape.toml").trace(list(range(64)), "layers.1.neurons")
    assert 0.82 < (np.asarray(traced["layers.1.neurons"]) == 0).mean() < 0.9
