"""The pure functions on a mesh equal those on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.model.init import random_model
from rwkv_jax.model.placing import place_rows, shard_model
from tests import hybrid_oracle, own_architecture
from tests.checks import assert_equal, assert_identical, random_ids
from tests.meshes.samples import bytes_on_fullest_device, collectives, make_model
from tests.ops.cases import tpu_kernel

TOKENS = np.array(random_ids([12] * 4))
TOKENS[:, 3] = 255
LENGTHS, STARTS = np.array([12, 5, 0, 9]), np.arange(48).reshape(4, 12) % 17 == 7


def used_state(model, rows=4):
    random = np.random.default_rng(1)

    def draw(like):
        if like.dtype != np.float32:  # A cache's counters.
            return np.full(like.shape, 3 * (like.dtype == np.int32), like.dtype)
        return random.uniform(0.1, 1, like.shape).astype(np.float32)

    return jax.tree.map(draw, jax.eval_shape(lambda: rj.init_state(model, rows)))


def everything(model, state):
    starts = STARTS if model.start is None else None
    hidden, state = rj.hidden_states(model, TOKENS, state, lengths=LENGTHS, starts=starts)
    return rj.head(model, hidden), rj.token_logprobs(model, hidden, TOKENS[::-1]), state


def check(source, mesh, **options):
    """Equal results; no device holds it all; the only traffic is sums of activations."""
    plain, split = (rj.load(source, dtype="float32", mesh=layout, **options) for layout in (None, mesh))
    state, parts = used_state(plain.model), split.model.mesh.shape["model"]
    placed = place_rows(state, split.model.mesh)
    program = jax.jit(lambda *both: everything(*both)[1:]).lower(split.model, placed).compile()
    assert_equal(
        program(split.model, placed), jax.jit(lambda *both: everything(*both)[1:])(plain.model, state)
    )
    rows = len(TOKENS) // split.model.mesh.shape["data"]
    assert {(kind, shape[:2]) for kind, shape in collectives(program.as_text())} == {
        ("all-reduce", (rows, 12))
    }
    for part in (lambda m: m.head, lambda m: m.embedding, lambda m: m.layers[0].ffn.key):
        assert bytes_on_fullest_device(part(split.model)) < 1.5 / parts * bytes_on_fullest_device(
            part(plain.model)
        )
    assert split.fingerprint == plain.fingerprint == rj.LanguageModel(split.model).fingerprint
    return plain, split


def assert_saved_alike(plain, split, folder):
    for name, lm in (("plain", plain), ("split", split)):
        rj.save_model(lm.model, folder / f"{name}.safetensors")
    assert_identical(*(rj.load_model(folder / f"{name}.safetensors") for name in ("plain", "split")))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    rj.save_model(make_model(), path)
    return path


@pytest.mark.parametrize("architecture", ["rwkv4", "rwkv5.0", "rwkv5.2", "rwkv6", "rwkv7"])
def test_every_architecture_splits(architecture, tmp_path):
    layers = 2 if architecture == "rwkv7" else 1
    rj.save_model(make_model(architecture, layers=layers, tuned=architecture == "rwkv5.2"), tmp_path / "in")
    assert_saved_alike(*check(tmp_path / "in", "data=2,model=4"), tmp_path)


def test_the_hybrid_splits(tmp_path):
    hybrid_oracle.write_folder(tmp_path, hybrid_oracle.random_tensors("ra"))
    check(tmp_path, "model=2", cache_size=20, quantize="21")
    with pytest.raises(rj.RWKVError, match="model=4, which does not divide the model's 2 heads"):
        rj.load(tmp_path, mesh="model=4")


@pytest.mark.parametrize("quantize", ["int8", "int8-activations", "nf4"])
def test_quantised_weights_split_under_an_adapter(quantize, tmp_path):
    rj.save_model(model := make_model(layers=1), tmp_path / "in")
    adapted = rj.add_lora(model, jax.random.key(0), rank=2, alpha=4)
    random = np.random.default_rng(2)
    factors = {
        name: random.normal(0, 0.2, x.shape).astype("float32") for name, x in rj.get_lora(adapted).items()
    }
    rj.save_lora(rj.set_lora(adapted, factors), tmp_path / "adapter.safetensors")
    if quantize != "int8-activations":
        check(tmp_path / "in", "model=2", quantize=quantize, lora=tmp_path / "adapter.safetensors")
        assert_saved_alike(
            *(rj.load(tmp_path / "in", quantize=quantize, mesh=m) for m in (None, "model=4")), tmp_path
        )
        return
    plain, split = (
        rj.load_model(tmp_path / "in", quantize=quantize, lora=tmp_path / "adapter.safetensors", mesh=mesh)
        for mesh in (None, "model=2")
    )
    assert_equal(rj.forward(split, TOKENS), rj.forward(plain, TOKENS))


def test_any_batch_and_patches_and_bad_ids(saved):
    plain, split = rj.load_model(saved), rj.load_model(saved, mesh={"model": 2})
    # It mixes heads and rows, so it must see them all.
    patches = {"layers.1.y": lambda y: jnp.roll(y, (1, 8), (0, 2))}
    plain, split = rj.patch(plain, patches), rj.patch(split, patches)
    assert_equal(rj.forward(split, TOKENS[:3]), rj.forward(plain, TOKENS[:3]))
    hidden = jnp.ones((3, 32))
    assert_equal(split.head(hidden), plain.head(hidden))
    found = jax.jit(rj.token_logprobs)(split, hidden, jnp.array([258, 259, -1]))
    assert np.isnan(found).tolist() == [False, True, True]


def test_the_tpu_kernel_runs_inside_shard_map():
    plain = make_model(layers=1, width=128, head_size=64)
    split, state = shard_model(plain, devices.make_mesh("data=4,model=2")), used_state(plain)
    with tpu_kernel():
        got = jax.block_until_ready(
            rj.hidden_states(split, TOKENS, state, lengths=LENGTHS, starts=STARTS, mode="pallas")
        )
    wanted = rj.hidden_states(plain, TOKENS, state, lengths=LENGTHS, starts=STARTS, mode="rnn")
    real = np.arange(TOKENS.shape[1]) < LENGTHS[:, None]
    assert_equal(*((np.asarray(hidden)[real], after) for hidden, after in (got, wanted)))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernel needs a newer JAX")
def test_auto_lowers_the_gpu_kernel_for_each_devices_rows_and_heads(monkeypatch):
    monkeypatch.setattr(devices, "is_hopper", lambda _: True)
    model = make_model(dtype="bfloat16", layers=1, width=256, head_size=64)
    model = shard_model(model, devices.make_mesh("data=4,model=2"))
    traced = jax.jit(rj.forward).trace(model, np.ones((12, 64), np.int32))
    (call,) = (
        line
        for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "@mosaic_gpu" in line
    )
    assert "tensor<3x2x64x64xf32>" in call


def test_weights_go_straight_to_their_shards(saved, monkeypatch):
    sent, device_put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, to=None: sent.append(to) or device_put(x, to))
    model = rj.load_model(saved, quantize="20", mesh="data=2,model=4")
    assert sent
    assert all(to is not None and len(to.device_set) == 8 for to in sent)
    assert model.layers[1].att.output.weight.addressable_shards[0].data.shape == (32, 8)


def test_a_mesh_of_ones_own_and_moving_between_meshes(saved):
    own = jax.make_mesh((2, 2), ("model", "data"), devices=jax.devices()[4:])
    plain, split = rj.load_model(saved, quantize="nf4"), rj.load_model(saved, quantize="nf4", mesh=own)
    assert (split.mesh.devices == own.devices.T).all()
    assert_identical(rj.LanguageModel(split, mesh="data=1").model, plain)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("model=8", "model=8, which does not divide the model's 4 heads. Choose model from 1, 2, 4."),
        ("data=4,model=4", "needs 16 devices, and JAX finds 8"),
        *((bad, "Give a positive size") for bad in ("", "4x2", "data=0", "rows=2", "data=2,data=2", 8)),
        ({"data": 2.0}, "Give a positive size"),
    ],
)
def test_bad_meshes_are_refused(saved, mesh, message):
    with pytest.raises(rj.RWKVError, match=message):
        rj.load(saved, mesh=mesh)


@pytest.mark.parametrize("mesh", ["data=2", "data=2,model=2"])
@pytest.mark.parametrize("architecture", ["rwkv7a", "gated-mean"])
def test_blocks_with_parts_of_their_own_split_too(architecture, mesh, tmp_path):
    own_architecture.register()
    rj.save_model(plain := make_model(architecture), tmp_path, tokenizer="bytes")
    split = rj.load(tmp_path, dtype="float32", mesh=mesh)
    state = used_state(plain)
    assert_equal(everything(split.model, place_rows(state, split.model.mesh)), everything(plain, state))
    assert split.fingerprint == rj.LanguageModel(plain).fingerprint


class Centred(rj.blocks.Dense):
    def __call__(self, x, out=None):
        return (logits := super().__call__(x, out)) - logits.mean(-1, keepdims=True)


def test_a_head_of_ones_own_sees_all_the_logits():
    def centred(vocab_size):
        config = rj.Config(layers=1, width=32, head_size=16, vocab_size=vocab_size)
        model = random_model(config, jax.random.key(0))
        return model.replace(head=Centred(model.head.weight))

    plain, mesh = centred(256), devices.make_mesh("data=2,model=2")
    assert_equal(everything(shard_model(plain, mesh), None), everything(plain, None))
    with pytest.raises(rj.RWKVError, match="Centred cannot be padded"):
        shard_model(centred(257), mesh)
