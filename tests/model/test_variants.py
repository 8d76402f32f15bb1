"""Models whose parts were changed never pass for the stock one, or for each other."""

import dataclasses
import enum
import functools
import gc
import os
from typing import Any
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.model import fingerprint as fingerprints
from rwkv_jax.model.fingerprint import fingerprint
from rwkv_jax.model.init import random_model
from rwkv_jax.model.programs import gradient_digest
from rwkv_jax.model.projections import Dense
from rwkv_jax.model.rwkv7 import ChannelMix
from tests.checks import assert_equal, assert_identical
from tests.snapshots.samples import FROZEN, finish, start

TOKENS = np.array([[0, 104, 105]])


def with_ffn(model, change):
    return model.replace(layers=tuple(layer.replace(ffn=change(layer.ffn)) for layer in model.layers))


def with_att(model, **changes):
    *rest, last = model.layers
    return model.replace(layers=(*rest, last.replace(att=last.att.replace(**changes))))


def scaled(model, factor):
    """Each call makes another class of the same name."""

    class Scaled(ChannelMix):
        def __call__(self, x, *rest):
            y, state = super().__call__(x, *rest)
            return y * factor, state

    return with_ffn(model, lambda ffn: Scaled(ffn.mix, ffn.key, ffn.value))


class Shuffled(ChannelMix):
    order: jax.Array
    gain: float
    flip: bool = struct.field(pytree_node=False, default=True)

    def __call__(self, x, *rest):
        y, state = super().__call__(x, *rest)
        return y[..., self.order] * (-self.gain if self.flip else self.gain), state


def shuffled(model, gain=0.501):
    order = jnp.arange(model.config.width)[::-1]
    return with_ffn(model, lambda ffn: Shuffled(ffn.mix, ffn.key, ffn.value, order, gain))


def pruned(ffn):
    return ffn.replace(key=Dense(ffn.key.weight[:7]), value=Dense(ffn.value.weight[:, :7]))


VARIANTS = {
    "class Scaled at layers.0.ffn": lambda model: scaled(model, 2.0),
    "class Shuffled at layers.0.ffn": shuffled,
    "None at layers.1.att.residual": lambda model: with_att(model, residual=None),
    "0.5 at layers.1.att.epsilon": lambda model: with_att(model, epsilon=0.5),
    "1 items at layers": lambda model: model.replace(layers=model.layers[:1]),
    r"shape \(7, 32\) at layers.0.ffn.key": lambda model: with_ffn(model, pruned),
    r"layers.1.output \(patched\)": lambda model: rj.patch(model, {"layers.1.output": jnp.tanh}),
}


@pytest.mark.parametrize("words", VARIANTS)
def test_a_variant_comes_back_only_like_itself(lm, other_lm, checkpoint, tmp_path, words):
    variant, like = (VARIANTS[words](each.model) for each in (lm, other_lm))
    rj.save_model(variant, tmp_path)
    for load in (
        lambda: rj.load(tmp_path),
        lambda: rj.load_model(tmp_path, like=lm.model),
        lambda: rj.load_model(checkpoint, like=variant),
        lambda: convert(tmp_path, tmp_path / "copy"),
        lambda: rj.save_model(variant, tmp_path / "m.pth"),
    ):
        with pytest.raises(rj.RWKVError, match=words):
            load()
    loaded = rj.load(tmp_path, like=like, dtype="float32")
    assert type(loaded.model.layers[0].ffn) is type(like.layers[0].ffn)
    assert jax.tree.structure(loaded.model) == jax.tree.structure(like)
    assert_identical(loaded.model, jax.tree.map(jnp.asarray, variant))
    assert loaded.fingerprint == rj.LanguageModel(variant).fingerprint != lm.fingerprint


def test_a_quantised_variant_with_an_adapter_stands_for_its_plain_self(model, tmp_path):
    rj.save_model(variant := shuffled(model), tmp_path / "plain")
    small = rj.load_model(tmp_path / "plain", like=variant, quantize="int8", dtype="bfloat16")
    rj.save_model(small, tmp_path / "small")
    like = rj.add_lora(small, jax.random.key(0), rank=1, alpha=1)
    assert_identical(rj.load_model(tmp_path / "small", like=like, dtype="bfloat16"), small)
    assert fingerprint(small) == fingerprint(variant)


def test_a_released_variant_opens():
    stock = rj.load_model(FROZEN / "model-v1.safetensors", dtype="float32")
    loaded = rj.load_model(FROZEN / "variant-v3.safetensors", like=shuffled(stock, 0.0), dtype="float32")
    assert_equal(rj.forward(loaded, TOKENS)[0], rj.forward(shuffled(stock), TOKENS)[0])


def test_code_is_told_apart_by_what_it_computes(model):
    vector = np.ones(32, np.float32)
    nearly = np.where(np.arange(32) == 17, 1.0001, vector)
    variants = [scaled(model, x) for x in (2.0, 2.0001, vector, nearly)]
    prints = list(map(fingerprint, [*variants, shuffled(model), shuffled(model, 0.5011)]))
    assert len(set(prints)) == len(prints)
    assert fingerprint(scaled(model, nearly.copy())) == prints[3]


def test_rules_for_derivatives_are_told_apart(model):
    def rounding(slope):
        rounded = jax.custom_jvp(lambda x: jnp.round(x))
        rounded.defjvps(lambda change, *_: slope * change)
        return rj.patch(model.replace(layers=model.layers[:1]), {"embedding": rounded})

    first, second, again = (gradient_digest(rounding(slope)) for slope in (1.0, 0.5, 1.0))
    assert first == again != second and gradient_digest(model) is None


def test_variants_of_one_name_or_config_each_give_their_own_results(lm, tmp_path):
    (tmp_path / "in.txt").write_text("hi")
    lm.score_files(tmp_path / "in.txt", tmp_path / "out.jsonl")
    cache, seen = rj.PrefixCache(10**6), []
    for variant in (scaled(lm.model, 2.0), scaled(lm.model, 3.0), VARIANTS["1 items at layers"](lm.model)):
        seen.append((own := rj.LanguageModel(variant)).read("hi", cache=cache).logits)
        assert_equal(seen[-1], rj.forward(variant, TOKENS)[0][0, -1])
        with pytest.raises(rj.RWKVError, match="another job"):
            own.score_files(tmp_path / "in.txt", tmp_path / "out.jsonl")
    assert not np.allclose(seen[0], seen[1], atol=0.01)


def test_a_layer_without_a_way_back_hands_on_the_first_ones_values(model):
    deep = random_model(dataclasses.replace(model.config, layers=3), jax.random.key(0), dtype="float32")

    def with_residual(residual):
        first, middle, last = deep.layers
        return deep.replace(layers=(first, middle.replace(att=middle.att.replace(residual=residual)), last))

    shut = deep.layers[1].att.residual.replace(bias=jnp.full(32, -1e4))
    wanted = rj.forward(with_residual(shut), TOKENS)[0]
    assert_equal(rj.forward(with_residual(None), TOKENS)[0], wanted)
    assert_equal(rj.LanguageModel(with_residual(None)).read("hi").logits, wanted[0, -1])


def test_code_that_reads_a_changed_variable_is_refused(model):
    class Gained(ChannelMix):
        gain = 2.0

        def __call__(self, x, *rest):
            return super().__call__(x * self.gain, *rest)

    mask = np.ones(32, np.float32)
    variants = (
        with_ffn(model, lambda ffn: Gained(**vars(ffn))),
        rj.patch(model, {"*.ffn": lambda x: x * mask}),
    )
    earlier = [rj.LanguageModel(variant) for variant in variants * 2]
    Gained.gain, mask[0] = 3.0, 0
    for variant, lm in zip(variants, earlier, strict=False):
        with pytest.raises(rj.RWKVError, match="has changed"):
            rj.LanguageModel(variant)
        with pytest.raises(rj.RWKVError, match="has changed"):
            lm.read("a")


class Chosen(ChannelMix):
    setting: Any = struct.field(pytree_node=False)


Options = dataclasses.make_dataclass("Options", ["size"], frozen=True)


@pytest.mark.parametrize(
    "settings",
    [
        enum.Enum("Activation", "GELU SILU"),
        np.arange(2),
        [Options(1), Options(2)],
        [(abs,), (min,)],
        [functools.partial(jax.nn.gelu, approximate=choice) for choice in (False, True)],
    ],
)
def test_a_file_records_settings_of_any_usual_kind(model, tmp_path, settings):
    saved, other = (with_ffn(model, lambda ffn, x=x: Chosen(**vars(ffn), setting=x)) for x in settings)
    rj.save_model(saved, tmp_path)
    rj.load_model(tmp_path, like=saved)
    with pytest.raises(rj.RWKVError, match=r"at layers\.0\.ffn\.setting, where `like` has"):
        rj.load_model(tmp_path, like=other)


def test_the_arrays_of_a_saved_patch_are_not_rounded(model, tmp_path):
    vector = np.linspace(0, 1, 32, dtype=np.float32)
    rj.save_model(steered := rj.patch(model, {"embedding": jax.tree_util.Partial(jnp.add, vector)}), tmp_path)
    assert_identical(rj.load_model(tmp_path, like=steered, dtype="bfloat16").hooks, vector)


def test_another_process_finds_the_same_fingerprint(model, checkpoint):
    code = (
        "import rwkv_jax as rj; from tests.model.test_variants import shuffled\n"
        "lm = rj.LanguageModel(shuffled(rj.load_model(args[0], dtype='float32')))\n"
        "print(lm.patch({'layers.0.output': abs}).fingerprint)"
    )
    other = start(code, checkpoint, JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", ""))  # The same device.
    twin = rj.LanguageModel(shuffled(model)).patch({"layers.0.output": abs})
    assert finish(other).strip() == twin.fingerprint


def test_patches_share_snapshots_and_nothing_else(lm, tmp_path):
    twins = []
    for strength in (1.0, 2.0, 1.0):
        twins.append(lm.patch({"layers.0.output": lambda x: x + strength}))  # noqa: B023
    first, second, again = twins
    assert first.fingerprint == again.fingerprint
    assert len({lm.fingerprint, first.fingerprint, second.fingerprint}) == 3
    assert second.restore(lm.read("a")).fingerprint == lm.fingerprint

    (tmp_path / "in.txt").write_text("some text")
    first.score_files(tmp_path / "in.txt", tmp_path / "out.jsonl")
    with pytest.raises(rj.RWKVError, match="another job"):
        second.score_files(tmp_path / "in.txt", tmp_path / "out.jsonl")


def test_a_patch_that_cannot_be_seen_into_is_like_no_other(lm):
    def opaque(x):
        return jax.pure_callback(np.tanh, x, x, vmap_method="expand_dims")

    assert len({lm.patch({"layers.0.output": opaque}).fingerprint for _ in range(2)}) == 2


def test_a_new_adapter_hashes_only_itself(checkpoint, monkeypatch):
    model = rj.add_lora(rj.load_model(checkpoint), jax.random.key(0), rank=2, alpha=2)
    monkeypatch.setattr(fingerprints, "weight_digest", hashed := Mock(wraps=fingerprints.weight_digest))
    tuned = rj.set_lora(model, jax.tree.map(lambda x: x + 1, adapter := rj.get_lora(model)))
    found = rj.LanguageModel(tuned).fingerprint
    assert hashed.call_count == len(adapter)
    on_host = jax.tree.map(np.array, tuned)
    assert found == fingerprint(on_host) != fingerprint(model)
    on_host.embedding[0] += 1  # NumPy's arrays can change.
    assert fingerprint(on_host) != found

    known = {id(leaf) for leaf in jax.tree.leaves(model)}
    assert known <= fingerprints._digests.keys()
    del model, tuned, adapter
    hashed.reset_mock()
    gc.collect()
    assert not known & fingerprints._digests.keys()
