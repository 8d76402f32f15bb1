"""Loading, saving and converting whole models."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_identical
from tests.hub_mock import hub_fixture  # noqa: F401

FROZEN = Path(__file__).parents[1] / "frozen"


def assert_same(got, wanted):
    assert got.config == wanted.config
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(got), jax.tree.leaves(wanted))


def test_sizes_and_ranks_come_from_the_tensors(model):
    ranks = {"decay_rank": 8, "rate_rank": 6, "value_rank": 4, "gate_rank": 10}
    assert model.config == rj.Config(layers=2, width=32, vocab_size=256, head_size=16, ffn_width=96, **ranks)


def test_flat_vectors_and_no_first_value_residual(tmp_path, tensors, model):
    unread = {f"blocks.0.att.v{i}" for i in range(3)}
    write_pth(
        tmp_path / "m.pth",
        {n: x.ravel() if x.ndim == 3 else x for n, x in tensors.items() if n not in unread},
    )
    assert_same(rj.load_model(tmp_path / "m.pth", dtype="float32"), model)


def test_one_layer_of_one_head(tmp_path):
    tensors = oracle.random_tensors(layers=1, heads=1)
    write_pth(tmp_path / "m.pth", tensors)
    scores = rj.load(tmp_path / "m.pth", dtype="float32").score([5, 6, 7])
    np.testing.assert_allclose(scores.token_logprobs[0], oracle.logprobs(tensors, [0, 5, 6, 7]), atol=1e-4)


def test_rwkv_burn_safetensors_equal_the_pth(data):
    assert_same(
        *(rj.load_model(data / "layouts" / name) for name in ("v7-small.pth.safetensors", "v7-small.pth"))
    )


@pytest.mark.parametrize("name", ["m.safetensors", "new/folder-0.1b"])
def test_saved_equals_loaded(tmp_path, model, name):
    rj.save_model(model, tmp_path / name)
    assert_same(rj.load_model(tmp_path / name, dtype="float32"), model)


def test_the_tokenizer_is_saved_with_the_model(tmp_path):
    write_pth(tmp_path / "m.pth", oracle.random_tensors(layers=1, vocab=300))
    lm = rj.load(tmp_path / "m.pth")
    assert lm.tokenizer is None
    rj.save_model(lm.model, tmp_path / "m.safetensors", tokenizer="bytes")
    assert rj.load(tmp_path / "m.safetensors").tokenizer.encode("hi") == [104, 105]


def test_convert_changes_no_tensor(tmp_path, tensors, checkpoint):
    written = load_file(convert(checkpoint, tmp_path / "m.safetensors"))
    assert written.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (written[name].dtype, written[name].shape) == (tensor.dtype, tensor.shape)
        assert written[name].tobytes() == tensor.tobytes()


def test_an_alias_and_a_repo_load_through_the_hub(hub, checkpoint, model):
    repo, filename = rj.list_models()["rwkv7-world-0.1b"].split(":")
    hub.add(repo, {filename: checkpoint.read_bytes()})
    for source in ("rwkv7-world-0.1b", repo):
        assert_same(rj.load_model(source, dtype="float32"), model)


def test_the_fingerprint_follows_the_weights_alone(tmp_path, lm, checkpoint):
    assert (
        rj.load(convert(checkpoint, tmp_path / "other", dtype="float32"), dtype="bfloat16").fingerprint
        == lm.fingerprint
    )
    assert rj.LanguageModel(lm.model).fingerprint == lm.fingerprint
    changed = lm.model.replace(embedding=lm.model.embedding.at[3, 4].add(1))
    assert rj.LanguageModel(changed).fingerprint != lm.fingerprint


def test_a_model_saved_in_format_1_opens():
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32")
    assert (lm.tokenizer.name, lm.fingerprint) == ("bytes", "c3879aa17b944a520342fa51b43c4aa6")
    tensors = load_file(FROZEN / "model-v1.safetensors")
    np.testing.assert_allclose(
        lm.score("hi").token_logprobs[0], oracle.logprobs(tensors, [0, 104, 105]), atol=1e-4
    )


def test_a_later_format_is_refused(tmp_path, tensors):
    save_file(tensors, tmp_path / "m.safetensors", {"rwkv_jax.version": "5"})
    with pytest.raises(rj.RWKVError, match="format version 5"):
        rj.load_model(tmp_path / "m.safetensors")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("blocks.1.att.k_a", None, "lacks blocks.1.att.k_a"),
        ("blocks.0.att.r_k", None, "lacks the RWKV tensor blocks.0.att.r_k"),
        ("blocks.0.ffn.s_emb.weight", np.zeros((2, 2), "f"), "lacks blocks.0.ffn.s0"),
        ("blocks.0.att.time_state", np.zeros((2, 16, 16), "f"), "lacks blocks.1.att.time_state"),
        ("blocks.1.att.extra", np.zeros(2, "f"), "blocks.1.att.extra, which RWKV-7 does not use"),
        ("blocks.999999999.ln1.bias", np.zeros(32, "f"), "lacks blocks.2"),
        ("blocks.1.att.g2", np.zeros((32, 10), "f"), r"blocks.1.att.g2 has shape \(32, 10\).*\(10, 32\)"),
        ("head.weight", np.zeros((256, 32), np.int8), "head.weight holds int8"),
    ],
)
def test_a_model_that_would_be_misread_is_refused_by_name(tmp_path, tensors, name, value, message):
    changed = {n: x for n, x in (tensors | {name: value}).items() if x is not None}
    save_file(changed, tmp_path / "m.safetensors")
    with pytest.raises(rj.RWKVError, match=f"m.safetensors.*{message}"):
        rj.load_model(tmp_path / "m.safetensors")


@pytest.mark.parametrize("name", ["v4-random", "v4-tiny"])
def test_a_transformers_folder_is_the_model_of_its_golden(data, name):
    folder, official = (
        rj.load_model(data / x) for x in (f"layouts/{name}-transformers", f"models/{name}.pth")
    )
    assert folder.config == official.config
    assert_identical(folder, official)


def test_dtypes(checkpoint, model, tmp_path):
    with pytest.warns(UserWarning, match="overflows float16"):
        assert rj.load_model(checkpoint, dtype=np.float16).dtype == "bfloat16"
    with pytest.raises(rj.RWKVError, match="dtype is int8"):
        rj.load_model(checkpoint, dtype="int8")
    with pytest.raises(rj.RWKVError, match=r"Cannot write a \.gguf"):
        rj.save_model(model, tmp_path / "m.gguf")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_little_more_than_the_weights(tmp_path):
    small = oracle.random_tensors(layers=8, heads=1, size=64)
    grown = {64: 1024, 192: 4096}

    def grow(name, x):
        return np.ones((16, 64) if name.endswith("r_k") else [grown.get(n, n) for n in x.shape], x.dtype)

    write_pth(tmp_path / "m.pth", ((name, grow(name, x)) for name, x in small.items()))
    script = """
import re, sys, jax, rwkv_jax as rj
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
load, _ = rj.load_model, jax.numpy.zeros(1)
before = peak()
model = load(sys.argv[1], dtype="float32")
print((peak() - before) / sum(x.nbytes for x in jax.tree.leaves(model)), "torch" in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "m.pth"], capture_output=True, check=True
    )
    ratio, torch_was_imported = result.stdout.split()
    assert float(ratio) < 1.3
    assert torch_was_imported == b"False"
