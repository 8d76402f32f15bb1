"""Adapters: apart, merged, saved and converted."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal, assert_identical
from tests.snapshots.samples import FROZEN

TOKENS = np.random.default_rng(0).integers(256, size=(1, 9))


def with_random_adapter(model, alpha=6):
    random, model = np.random.RandomState(0), rj.add_lora(model, jax.random.key(0), rank=3, alpha=alpha)
    weights = sorted(rj.get_lora(model).items())
    return rj.set_lora(model, {name: random.normal(0, 0.1, x.shape).astype("f") for name, x in weights})


def logits(model):
    return rj.forward(model, TOKENS)[0]


@pytest.fixture(scope="module")
def adapted(model):
    return with_random_adapter(model)


@pytest.fixture
def saved(adapted, tmp_path):
    rj.save_lora(adapted, tmp_path / "mine.safetensors")
    return tmp_path / "mine.safetensors"


def test_a_new_adapter_changes_nothing(model):
    assert_equal(logits(rj.add_lora(model, jax.random.key(0), rank=3, alpha=6)), logits(model))


def test_apart_merged_and_converted_it_equals_the_changed_matrices(
    adapted, saved, tensors, checkpoint, tmp_path
):
    changed, factors = {name: np.array(x, "f") for name, x in tensors.items()}, load_file(saved)
    for name in (name.removesuffix(".lora_A") for name in factors if name.endswith("A")):
        changed[f"{name}.weight"] += 6 / 3 * factors[f"{name}.lora_B"] @ factors[f"{name}.lora_A"]
    write_pth(tmp_path / "changed.pth", changed)
    wanted = logits(rj.load_model(tmp_path / "changed.pth", dtype="float32"))
    converted = convert(checkpoint, tmp_path / "out.pth", lora=saved, dtype="float32")
    assert len(factors) == 2 * 6 * 2
    for model in (adapted, rj.merge_lora(adapted), rj.load_model(converted, dtype="float32")):
        assert_equal(logits(model), wanted)


def test_writing_a_model_replaces_neither_an_adapter_nor_its_base(model, saved, tmp_path):
    rj.save_model(model, base := tmp_path / "base.safetensors")
    before = base.read_bytes(), saved.read_bytes()
    with pytest.raises(rj.RWKVError, match="would lose the adapter's base"):
        convert(base, base, lora=saved)
    with pytest.raises(rj.RWKVError, match="is an adapter"):
        convert(base, saved, lora=saved)
    with pytest.raises(rj.RWKVError, match="is an adapter"):
        rj.save_model(model, saved)
    assert (base.read_bytes(), saved.read_bytes()) == before


def test_it_is_part_of_the_models_identity(adapted, saved, lm, checkpoint, command):
    loaded = rj.load(checkpoint, dtype="float32", lora=saved)
    assert_identical(loaded.model, adapted)
    assert loaded.fingerprint == rj.LanguageModel(adapted).fingerprint
    loaded.read("x").save("s")
    for other in (lm, rj.LanguageModel(with_random_adapter(lm.model, alpha=7))):
        with pytest.raises(rj.RWKVError, match=rf"random.pth \+ mine.safetensors.*{other.fingerprint}"):
            other.restore("s")
    printed = command("generate", "--after=s", "--lora", saved, "-t0", "--max-tokens=9").stdout_bytes.decode()
    assert printed == loaded.generate("x", temperature=0, max_tokens=9).text


def test_an_adapter_that_does_not_fit_is_refused_by_name(saved, checkpoint, tmp_path):
    factors, ours = load_file(saved), {"rwkv_jax.adapter_version": "1", "rwkv_jax.alpha": "6"}
    key = "blocks.0.att.key.lora_A"
    for tensors, metadata, message in (
        (factors, {}, "does not state its alpha"),
        (factors, ours | {"rwkv_jax.alpha": "x"}, "not a positive number"),
        (factors, ours | {"rwkv_jax.adapter_version": "2"}, "Upgrade"),
        (factors | {"blocks.9.att.key.lora_A": factors[key]}, ours, "no place for blocks.9"),
        ({key: factors[key]}, ours, "blocks.0.att.key.*None"),
    ):
        save_file(tensors, tmp_path / "bad.safetensors", metadata)
        with pytest.raises(rj.RWKVError, match=message):
            rj.load(checkpoint, lora=tmp_path / "bad.safetensors")
    write_pth(tmp_path / "wide.pth", oracle.random_tensors(layers=1))
    with pytest.raises(rj.RWKVError, match="no place for blocks.1.att.key.lora_A"):
        rj.load(tmp_path / "wide.pth", lora=saved)


def test_mistakes_are_named(model, adapted, tmp_path):
    rj.save_model(model, file := tmp_path / "model.safetensors")
    for mistake, message in (
        (lambda: rj.save_lora(adapted, file), "left alone"),
        (lambda: rj.save_model(adapted, file), "merge_lora"),
        (lambda: rj.get_lora(model), "no adapter"),
        (lambda: rj.set_lora(adapted, {}), "is missing"),
        (lambda: rj.add_lora(adapted, jax.random.key(0), rank=1, alpha=1), "already has"),
        (lambda: rj.add_lora(model, jax.random.key(0), rank=0, alpha=1), "rank is 0"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            mistake()


def test_the_first_format_still_opens():
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32", lora=FROZEN / "adapter-v1.safetensors")
    assert_identical(
        lm.model, with_random_adapter(rj.load_model(FROZEN / "model-v1.safetensors", dtype="float32"))
    )
    assert lm.fingerprint == "4c2942fd0546a6bddd89d43b7ee317f9"
