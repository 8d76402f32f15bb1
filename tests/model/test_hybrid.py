import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.model.model import named_weights
from tests import hybrid_oracle as oracle
from tests.checks import assert_equal, assert_identical, random_ids

TENSORS = oracle.random_tensors("ra")
FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return oracle.write_folder(tmp_path_factory.mktemp("hybrid"), TENSORS)


@pytest.fixture(scope="module")
def small(folder):
    return rj.load(folder, dtype="float32", cache_size=12)


@pytest.mark.parametrize(
    ("kinds", "gate", "norm", "capacity"),
    [("rar", True, True, 300), ("arr", False, False, 21), ("r", False, True, 1)],
)
def test_any_mix_matches_the_oracle(tmp_path, kinds, gate, norm, capacity):
    tensors, (tokens,) = oracle.random_tensors(kinds, gate, norm), random_ids([290])
    oracle.write_folder(tmp_path, tensors)
    model = rj.load_model(tmp_path, dtype="float32", cache_size=capacity, cache_overflow="halve")
    wanted, keys = oracle.forward(tensors, tokens, capacity)
    logits, state = rj.forward(model, [tokens])
    assert_equal(logits[0], wanted)
    assert_equal(
        {i: cache.contents()[0] for i, cache in state.caches.items()},
        {i: np.array(x) for i, x in keys.items()},
    )
    assert not state.overflowed.any()


def test_halving_is_the_same_for_any_cuts_and_packing(folder):
    lm, texts = (
        rj.load(folder, dtype="float32", cache_size=9, cache_overflow="halve"),
        random_ids([40, 5, 23]),
    )
    scores = lm.score(texts, batch_size=2, step_tokens=16)
    for text, got in zip(texts, scores.token_logprobs, strict=True):
        logits, _ = oracle.forward(TENSORS, [7, *text[:-1]], 9)
        assert_equal(got, jax.nn.log_softmax(logits)[np.arange(len(text)), np.array(text)])


def test_overflow_sets_the_flag_of_its_row_alone(small):
    tokens, starts = np.array(random_ids([16] * 3)), np.zeros((3, 16), bool)
    starts[2, 8] = True
    state = rj.init_state(small.model, 3, cache_size=13)
    _, state = rj.forward(small.model, tokens, state, lengths=np.array([13, 14, 16]), starts=starts)
    assert state.overflowed.tolist() == [False, True, False]
    assert state.caches[1].position.tolist() == [13, 14, 8]


def test_overflow_is_an_error_for_text(small, folder, command):
    doc = small.read("abcdefgh")
    assert len(small.generate("", after=doc, max_tokens=3, end_ids=[]).tokens) == 3
    for too_long in (
        lambda: small.read("abcd", after=doc),
        lambda: small.score(["a", "a" * 13]),
        lambda: small.score("abcde", after=doc),
        lambda: small.generate("", after=doc, max_tokens=4, end_ids=[]),
    ):
        with pytest.raises(rj.RWKVError, match=r"cache holds 12.*cache_size"):
            too_long()
    Path("in.jsonl").write_text("".join(json.dumps({"text": "a" * n}) + "\n" for n in (12, 13, 2)))
    command("score", "in.jsonl", "-o", "out.jsonl", "--cache-size=12", model=folder, status=3)
    errors = [json.loads(line)["error"] for line in Path("out.jsonl").read_text().splitlines()]
    assert errors[::2] == [None, None] and "13 tokens" in errors[1]
    with pytest.raises(rj.RWKVError, match=r"cache \(was 12 error, now 20 error"):
        command("score", "in.jsonl", "-o", "out.jsonl", "--cache-size=20", model=folder)


def test_a_snapshot_moves_to_any_cache_that_holds_it(small, folder):
    doc = small.read("abcdefgh")
    larger = rj.load(folder, dtype="float32", cache_size=30).restore(doc).state.caches[1]
    assert larger.capacity == 30
    assert_identical(larger.contents(), doc.state.caches[1].contents())
    with pytest.raises(rj.RWKVError, match="cache_size=12"):
        rj.load(folder, cache_size=8).restore(doc)


def test_settings_come_from_metadata_or_config_and_survive_converting(small, folder, tmp_path):
    metadata = {key: str(value) for key, value in oracle.SETTINGS.items()} | {
        "block_types": '["rwkv", "qwen"]'
    }
    save_file(TENSORS, tmp_path / "one.safetensors", metadata)
    for source in (tmp_path / "one.safetensors", convert(folder, tmp_path / "out")):
        lm = rj.load(source, dtype="float32", cache_size=12)
        assert (lm.model.config, lm.fingerprint) == (small.model.config, small.fingerprint)
    quantized = rj.load(convert(folder, tmp_path / "int8", quantize="int8"), cache_size=12)
    assert (quantized.model.config, quantized.fingerprint) == (small.model.config, small.fingerprint)
    assert (
        rj.load(oracle.write_folder(tmp_path / "b", TENSORS, rope_theta=5)).fingerprint != small.fingerprint
    )
    with pytest.raises(rj.RWKVError, match="cannot hold a hybrid"):
        rj.save_model(small.model, tmp_path / "out.pth")


def test_the_frozen_model_opens(small):
    frozen = rj.load(FROZEN / "hybrid-v2.safetensors", cache_size=12)
    assert (frozen.fingerprint, frozen.model.config) == (
        "03d7f5f46ca8754afabc491924db2786",
        small.model.config,
    )


def test_the_folders_tokenizer_gets_the_models_ids(tmp_path):
    oracle.write_folder(tmp_path, TENSORS)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"!": 0, "a": 5}, "!")).save(
        str(tmp_path / "tokenizer.json")
    )
    tokenizer = pickle.loads(pickle.dumps(rj.load(tmp_path).tokenizer))
    assert (tokenizer.encode("a"), tokenizer.start_id, tokenizer.end_ids) == ([5], 7, (3, 4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wkv_version": 6}, "wkv_version"),
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"wkv_layers": [1]}, r"attention in the layers \[0\]"),
        ({"num_attention_heads": None}, "config.json beside it"),
        ({"num_attention_heads": 32}, "Attention cannot have"),
        ({"num_hidden_layers": 3}, "3 layers"),
        ({"eos_token_id": 256}, "within the vocabulary"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, settings, message):
    with pytest.raises(rj.RWKVError, match=message):
        rj.load(oracle.write_folder(tmp_path, TENSORS, **settings))


def test_functions_run_before_and_after_a_block(small):
    seen, tokens = [], [[1, 2, 3]]
    patches = {
        "layers.1.input": lambda x: jax.debug.callback(seen.append, x),
        "layers.0.output": lambda x: 0 * x + 2,
    }
    logits, _ = rj.forward(rj.patch(small.model, patches), tokens)
    jax.effects_barrier()
    assert_equal((seen, logits[0, 2]), ([np.full((1, 3, 32), 2)], logits[0, 0]))
    with pytest.raises(rj.RWKVError, match=r"nearest is 'layers.1.output'"):
        rj.patch(small.model, {"layer.1.output": abs})
    with pytest.raises(rj.RWKVError, match="must keep the shape"):
        rj.forward(rj.patch(small.model, {"*.input": lambda x: x[0]}), tokens)


def test_training_can_change_the_attention_blocks_alone(small, folder, tmp_path):
    (tmp_path / "in.txt").write_text("abc " * 100)
    config = {
        "output": tmp_path / "run",
        "model": {"source": folder, "dtype": "float32"},
        "data": {"train": tmp_path / "in.txt", "context": 16, "carry_state": True},
        "train": {"method": "attention", "steps": 3, "batch_size": 2, "remat": False},
        "optimizer": {"learning_rate": 1e-2, "warmup_steps": 0},
    }
    before, after = (
        named_weights(small.model),
        named_weights(rj.load_model(rj.train(config).path, dtype="float32")),
    )
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {name for name in before if name.startswith("layers.1.")}
