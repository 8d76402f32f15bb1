"""Running out of memory says what to lower. A real allocation that fails is put in the work's way."""

import pickle

import jax
import jax.numpy as jnp
import pytest

import rwkv_jax as rj
from rwkv_jax.memory import explaining_memory


def too_much(*_, **__):
    jnp.zeros(2**46).block_until_ready()


@pytest.mark.parametrize(
    ("place", "work", "setting"),
    [
        ("engine.engine.Engine.step", lambda lm: lm.score("a"), "`step_tokens`"),
        ("engine.engine.Engine.step", lambda lm: rj.BatchScorer()(["a"]), "`step_tokens`"),
        ("tasks.prompts.Reader.snapshot", lambda lm: lm.read("a"), "fewer texts"),
        ("tasks.prompts.Reader.snapshot", lambda lm: list(lm.read_iter(["a"])), "fewer texts"),
        ("engine.batch.Batch.send", lambda lm: lm.generate("a"), "`batch_size`"),
        ("engine.batch.Batch.send", lambda lm: list(lm.stream("a")), "`cache_size`"),
        ("checkpoints.files.place_weight", lambda lm: rj.load(), "`quantize`"),
        ("checkpoints.files.place_weight", lambda lm: rj.load_model("demo"), "`quantize`"),
    ],
)
def test_in_python(lm, monkeypatch, place, work, setting):
    monkeypatch.setattr(f"rwkv_jax.{place}", too_much)
    with pytest.raises(rj.RWKVError, match=f"The device ran out of memory.*{setting}") as caught:
        work(lm)
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(caught.value.__cause__)[:40] in str(error)


@pytest.mark.parametrize(
    ("place", "words", "flag"),
    [
        ("engine.engine.Engine.step", ["score", "a.txt", "-o", "a.csv"], "--step-tokens"),
        ("tasks.prompts.Reader.snapshot", ["read", "a.txt", "--store", "store"], "--quantize"),
    ],
)
def test_a_job_says_so_and_then_resumes(command, tmp_path, monkeypatch, place, words, flag):
    (tmp_path / "a.txt").write_text("a")
    with monkeypatch.context() as patch, pytest.raises(rj.RWKVError, match=f"out of memory.*{flag}"):
        patch.setattr(f"rwkv_jax.{place}", too_much)
        command(*words)
    assert "1 rows (0 failed)" in command(*words).stderr


def test_training(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a" * 9000)
    monkeypatch.setattr("rwkv_jax.training.step.Stepper.begin", too_much)
    tables = {"model": {"source": checkpoint}, "data": {"train": tmp_path / "a.txt"}, "train": {"steps": 20}}
    with pytest.raises(rj.RWKVError, match=r"out of memory.*train\.accumulate"):
        rj.train({"output": tmp_path / "run", **tables})


def test_the_host_is_told_from_the_device_and_other_errors_pass():
    with pytest.raises(rj.RWKVError, match="The host ran out") as caught, explaining_memory("scoring"):
        bytearray(2**60)
    assert isinstance(caught.value.__cause__, MemoryError)
    with pytest.raises(jax.errors.JaxRuntimeError), explaining_memory("scoring"):
        raise jax.errors.JaxRuntimeError("INTERNAL: something else")
