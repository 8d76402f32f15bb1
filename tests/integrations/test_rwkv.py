"""The `rwkv` interface by its own laws. `test_rwkv_peer.py` compares it with the real package."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.integrations.rwkv import PIPELINE, PIPELINE_ARGS, RWKV
from tests.checks import assert_equal

TOKENS = np.random.default_rng(0).integers(256, size=600).tolist()


@pytest.fixture(scope="module")
def rwkv(checkpoint):
    return RWKV(model=str(checkpoint.with_suffix("")), strategy="cpu fp32")


@pytest.fixture(scope="module")
def pipeline():
    return PIPELINE(None, "rwkv_vocab_v20230424")


def test_forward_equals_the_pure_function(rwkv, model):
    logits, state = rj.forward(model, [TOKENS])
    for full_output, wanted in ((True, logits[0]), (False, logits[0, -1])):
        assert_equal(rwkv.forward(TOKENS, None, full_output), (wanted, rj.export_state(model, state)))
    assert_equal(rwkv(TOKENS[0], rwkv.generate_zero_state(), full_output=True)[0], logits[0, 0])


def test_a_state_is_left_alone_and_can_be_copied_and_edited(rwkv):
    _, state = rwkv.forward(TOKENS[:5], None)
    wanted, after = rwkv.forward([7], state)
    assert after is not state
    for same in (state, copy.deepcopy(state), pickle.loads(pickle.dumps(state)), [x.clone() for x in state]):
        np.testing.assert_array_equal(rwkv.forward([7], same)[0], wanted)
    for index in range(0, len(state), 2):
        state[index][:] = 0
        state[index + 1] = np.zeros(state[index + 1].shape)
    assert_equal(rwkv.forward([7], state), rwkv.forward([7], None))


def test_logits_are_edited_in_place(rwkv):
    out, _ = rwkv.forward([1], None)
    before = out.clone()
    out[3] -= 2
    out.float().detach().cpu().numpy()[4] = -float("inf")
    assert (out[3].item(), out[4].item()) == (before[3] - 2, -np.inf)
    assert type(out.numpy()) is np.ndarray and np.isfinite(before).all()


def test_new_lengths_compile_nothing(rwkv, caplog):
    def read(lengths):
        for length in lengths:
            _, state = rwkv.forward(TOKENS[:length], None)
            rwkv.forward(TOKENS[:length], state, full_output=True)

    read([*(2**power for power in range(10)), 513])
    with jax.log_compiles():
        read([3, 19, 45, 100, 257, 300, 599])
    assert "Compiling" not in caplog.text


def test_what_a_strategy_cannot_have_is_said_once(checkpoint):
    with pytest.warns(UserWarning, match="no such device; .*fp16; i8 .*; layers are not split") as notes:
        other = RWKV(checkpoint, "cuda:99 fp16i8 *1+ -> cpu fp32", verbose=False)
    assert len(notes) == 1 and "in bfloat16" in str(notes[0].message)
    wanted, _ = rj.forward(rj.load_model(checkpoint, dtype="bfloat16"), [[1]])
    assert_equal(other.forward([1], None)[0], wanted[0, 0])


@pytest.mark.parametrize("strategy", ["cpu", "cpu fp64", "tpu fp32", "cpu fp32 ->", None])
def test_a_bad_strategy_is_refused_before_the_model_is_looked_for(strategy):
    with pytest.raises(rj.RWKVError, match="Cannot read the strategy"):
        RWKV("absent", strategy)


@pytest.mark.parametrize(
    ("tokens", "state", "message"),
    [
        ([], None, "at least one token"),
        ([[1, 2]], None, "flat list"),
        ([256], None, "id 256"),
        ("text", None, "must be integers"),
        ([1], [np.zeros(32)], "has 1 arrays"),
        ([1], [None] * 6, "shape"),
    ],
)
def test_bad_arguments_are_explained(rwkv, tokens, state, message):
    with pytest.raises(rj.RWKVError, match=message):
        rwkv.forward(tokens, state)


def test_top_p_of_one_samples_from_everything(pipeline):
    np.random.seed(0)
    # In float32 the running sum of these probabilities stays below 1, which makes the package greedy.
    logits = np.linspace(0, 0.1, 10, dtype=np.float32)
    assert {pipeline.sample_logits(logits, top_p=1) for _ in range(200)} == set(range(10))


def test_an_invalid_byte_does_not_hide_the_rest_of_the_text(pipeline):
    ids = iter([*(byte + 1 for byte in b"a\xc3b\xffc\xc3\xa9"), 0, 98])
    scripted = copy.copy(pipeline)
    scripted.model = SimpleNamespace(forward=lambda *_: (99.0 * (np.arange(300) == next(ids)), None))
    assert scripted.generate("?", 9) == "a\ufffdb\ufffdcé"


def test_a_tiny_temperature_is_greedy(pipeline):
    assert pipeline.sample_logits([0.0, 0.1, 0.0], temperature=1e-6, top_p=1) == 1


def test_impossible_sampling_is_explained(pipeline):
    with pytest.raises(rj.RWKVError, match="temperature is -1"):
        pipeline.generate("a", args=PIPELINE_ARGS(temperature=-1))
    with pytest.raises(rj.RWKVError, match="unbanned"):
        pipeline.sample_logits([-np.inf] * 3)
    with pytest.raises(rj.RWKVError, match="one position"):
        pipeline.sample_logits(np.zeros((2, 3)))


def test_a_tokenizer_json_reads_special_tokens_as_the_package_does(tmp_path):
    (tmp_path / "t.json").write_text(
        """{"version": "1.0", "pre_tokenizer": {"type": "Whitespace"},
        "added_tokens": [{"id": 0, "content": "<|end|>", "special": true, "single_word": false,
                          "lstrip": false, "rstrip": false, "normalized": false}],
        "model": {"type": "WordLevel", "vocab": {"<|end|>": 0, "a": 1, "b": 2}, "unk_token": "b"}}"""
    )
    pipeline = PIPELINE(None, str(tmp_path / "t.json"))
    assert pipeline.encode("<|end|>a b") == pipeline.tokenizer.encode("<|end|>a b").ids == [0, 1, 2]
    assert pipeline.decode(np.array([0, 1, 2])) == "a b"
    with pytest.raises(rj.RWKVError, match="rwkv_vocab_v20230424"):
        PIPELINE(None, "cl100k_base")


def test_torch_is_not_imported():
    code = "import sys, rwkv_jax.integrations.rwkv.model; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
