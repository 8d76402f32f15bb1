"""A tuned state inside a model's file."""

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.model.init import random_model
from tests.checks import assert_equal, assert_identical, numbers


def test_a_merged_model_equals_its_base_after_the_state(lm, checkpoint, tmp_path):
    lm.read("A state to tune.").save_tuned(state := tmp_path / "state.pth")
    merged = rj.load(convert(checkpoint, tmp_path / "merged.pth", after=state), dtype="float32")
    assert merged.fingerprint != lm.fingerprint
    assert_identical(rj.merge_state(lm.model, lm.restore(state).state), merged.model)
    assert_identical(rj.init_state(merged.model, 2), lm.restore(state).state.fork(2))
    texts = ["one", "and two"]
    assert_equal(merged.score(texts).token_logprobs, lm.score(texts, after=state).token_logprobs)
    assert_equal(numbers(merged.read("one")), numbers(lm.read("one", after=state)))
    tokens, starts = np.arange(1, 11).reshape(2, 5), np.array([[0, 0, 1, 0, 0], [0, 0, 1, 0, 0]], bool)
    first, second = (rj.forward(merged.model, part) for part in (tokens[:, :2], tokens[:, 2:]))
    packed = rj.forward(merged.model, tokens, starts=starts, mode="parallel")
    assert_equal(packed, (np.concatenate([first[0], second[0]], 1), second[1]))
    assert_equal(rj.trace(merged.model, tokens, "layers.0.state", starts=starts)[1], second[1])
    with pytest.raises(rj.RWKVError, match="lose one of its two sources"):
        convert(checkpoint, state, after=state)


def test_an_rwkv6_state_is_stored_by_value_and_key(tmp_path):
    config = rj.Config(architecture="rwkv6", layers=1, width=32, head_size=16, vocab_size=256)
    model = random_model(config, jax.random.key(0), dtype="float32")
    matrix = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
    state = rj.import_state(model, {"blocks.0.att.time_state": matrix}, layout="tuned")
    rj.save_model(rj.merge_state(model, state), tmp_path / "merged.pth")
    loaded = rj.load_model(tmp_path / "merged.pth", dtype="float32")
    assert_identical(rj.export_state(loaded, rj.init_state(loaded, 1))[1], matrix.mT.copy())
