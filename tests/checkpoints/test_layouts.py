"""Every layout gives the official tensors, or is refused with the reason."""

import json

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.checkpoints.layouts import to_official
from rwkv_jax.checkpoints.sources import open_source
from rwkv_jax.errors import CheckpointError
from tests import oracle
from tests.checkpoints import layout_writers as writers
from tests.checkpoints.layout_writers import assert_same, read_all, save, stored, write_folder
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal

SMALL = ["v7-small.pth.safetensors", "v7-small.st", "v7-small-fla", "v7-small.gguf", "v7-small-rwkvcpp.bin"]


def official(source):
    return read_all(open_source(source))


@pytest.fixture(scope="module")
def small(data):
    return stored(data / "layouts/v7-small.pth")


@pytest.fixture
def fla(data):
    folder = data / "layouts/v7-small-fla"
    return stored(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", SMALL)
def test_each_converters_file_is_the_same_model(data, small, name):
    assert_same(official(data / "layouts" / name), small)
    lm = rj.load(data / "layouts" / name, dtype="float32")
    assert lm.fingerprint == rj.load(data / "layouts/v7-small.pth").fingerprint
    golden = np.load(data / "golden/v7-small.npz")
    assert_equal(logits_of(lm.model, golden["tokens"])[golden["logit_positions"]], golden["logits"])


def logits_of(model, tokens):
    return rj.forward(model, tokens[None], mode="rnn")[0][0]


@pytest.mark.parametrize("name", ["v4-tiny", "v4-random"])
def test_folders_saved_by_transformers(data, name):
    assert_same(official(data / f"layouts/{name}-transformers"), stored(data / f"models/{name}.pth"))


@pytest.mark.parametrize("name", ["v5.2-tiny", "v6-random"])
def test_folders_of_the_remote_code_models(data, tmp_path, name):
    tensors = stored(data / f"models/{name}.pth")
    renamed = {writers.transformers_name(name): x for name, x in tensors.items()}
    config = {"rescale_every": 1, "head_size_divisor": 8, "layer_norm_epsilon": 1e-5}
    assert_same(official(write_folder(tmp_path / "m", renamed, config, suffix="bin")), tensors)
    for key in ("head_size_divisor", "layer_norm_epsilon"):
        with pytest.raises(CheckpointError, match=f"{key} = 4"):
            open_source(write_folder(tmp_path / key, renamed, config | {key: 4}))


def test_rwkv7_under_a_prefix_with_a_tied_head(tensors, tmp_path):
    renamed = {f"rwkv7.{name}": x for name, x in tensors.items() if name != "head.weight"}
    whole = write_folder(tmp_path / "whole", renamed | {"head.weight": tensors["head.weight"]})
    assert_same(official(whole), tensors)
    tied = write_folder(tmp_path / "tied", renamed, {"tie_word_embeddings": True})
    assert_same(official(tied), tensors | {"head.weight": tensors["emb.weight"]})
    with pytest.raises(CheckpointError, match="hidden_act = 'gelu'"):
        open_source(write_folder(tmp_path / "gelu", renamed, {"hidden_act": "gelu"}))


@pytest.mark.parametrize("name", ["v4-random", "v5.1-random", "v5.2-tiny", "v6-random"])
def test_web_rwkv_files_of_earlier_versions(data, tmp_path, name):
    tensors = {n: x.astype("f2") for n, x in stored(data / f"models/{name}.pth").items()}
    assert_same(official(save(writers.web_rwkv_tensors(tensors), tmp_path / "m.st")), tensors)


def test_shapes_tell_web_rwkv_from_the_official_layout_whatever_the_suffix(tensors, tmp_path):
    halves = {name: x.astype("f2") for name, x in tensors.items()}
    assert_same(official(save(writers.web_rwkv_tensors(halves), tmp_path / "m.safetensors")), halves)
    assert_same(official(save(halves, tmp_path / "m.st")), halves)


def test_with_square_factors_the_suffix_and_dtype_tell(tensors, tmp_path):
    square = tensors["blocks.0.att.key.weight"]
    halves = {n: (square if writers.FACTOR.search(n) else x).astype("f2") for n, x in tensors.items()}
    assert_same(official(save(writers.web_rwkv_tensors(halves), tmp_path / "m.st")), halves)
    assert_same(official(save(halves, tmp_path / "m.safetensors")), halves)


def test_a_tuned_state_comes_back_to_the_axes_of_its_pth(tensors, tmp_path):
    state = {"blocks.0.att.time_state": np.arange(2 * 16 * 16, dtype="f2").reshape(2, 16, 16)}
    turned = {name: x.mT for name, x in state.items()}
    write_pth(tmp_path / "torch.state", state)
    merged = save(writers.web_rwkv_tensors(tensors | state), tmp_path / "merged.st")
    files = [save(turned, tmp_path / "s.state"), save(turned, tmp_path / "s.st"), merged]
    for file in [*files, tmp_path / "torch.state", save(state, tmp_path / "s.safetensors")]:
        found = read_all(to_official(open_container(file)))
        assert_same({name: found[name] for name in state}, state)


def test_early_fla_files_stack_their_mixes(fla, small, tmp_path):
    tensors, config = fla
    for prefix in ("model.layers.0.attn.x_", "model.layers.1.attn.x_"):
        tensors[prefix + "x"] = np.stack([tensors.pop(prefix + q).ravel() for q in "rwkvag"])
    assert_same(official(write_folder(tmp_path / "m", tensors, config)), small)
    with pytest.raises(CheckpointError, match=r"both stand for blocks\.1\.att\.x_r"):
        open_source(write_folder(tmp_path / "both", tensors | {prefix + "r": np.ones(128, "f")}))
    with pytest.raises(CheckpointError, match="expected 6 vectors"):
        open_source(write_folder(tmp_path / "five", tensors | {prefix + "x": np.ones((5, 128), "f")}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn": {"layers": [1]}}, "attn = {'layers'"),
        ({"value_dim": [128, 256]}, "value_dim = 256"),
        ({"value_dim": 256}, "value_dim = 256"),
        ({"hidden_act": "swish"}, "hidden_act = 'swish'"),
        ({"norm_first": False}, "norm_first = False"),
        ({"norm_bias": False}, "norm_bias = False"),
        ({"norm_eps": 1e-6}, "norm_eps = 1e-06"),
        ({"num_hidden_layers": 3}, "states 3 layers"),
    ],
)
def test_an_fla_model_that_computes_something_else_is_refused(fla, tmp_path, change, message):
    folder = write_folder(tmp_path / "m", fla[0], fla[1] | change)
    for source in (folder, folder / "model.safetensors"):
        with pytest.raises(CheckpointError, match=f"model.safetensors: its config.json .*{message}"):
            rj.load(source)


def test_no_layout_drops_a_tensor_that_it_does_not_know(data, fla, small, tmp_path):
    extra = np.ones(128, "f")
    gguf = open_container(data / "layouts/v7-small.gguf")
    header = {"{}.wkv.head_size": 64}
    cpp = {n: x.astype("f") for n, x in stored(data / "layouts/v7-small-rwkvcpp.bin").items()}
    for source in [
        write_folder(tmp_path / "fla", fla[0] | {"model.layers.0.attn.odd": extra}),
        write_folder(tmp_path / "hf", {f"rwkv7.{n}": x for n, x in (small | {"odd": extra}).items()}),
        save(writers.web_rwkv_tensors(small | {"blocks.0.odd": extra}), tmp_path / "m.st"),
        writers.write_gguf(
            tmp_path / "m.gguf", read_all(gguf) | {"blk.0.odd.weight": extra}, header, "rwkv7"
        ),
        writers.write_rwkv_cpp(tmp_path / "m.bin", cpp | {"blocks.0.att.odd": extra}),
    ]:
        with pytest.raises(CheckpointError, match="odd"):
            rj.load(source)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["transformer.wte.weight"], "layout is unknown, with tensors such as transformer.wte.weight"),
        (["model.embeddings.weight", "model.layers.0.attn.bonus"], "of fla's models only RWKV-7"),
    ],
)
def test_unknown_layouts_are_refused(tmp_path, names, message):
    with pytest.raises(CheckpointError, match=message):
        rj.load(write_folder(tmp_path / "m", dict.fromkeys(names, np.ones(4, "f"))))


def test_our_own_files_are_never_translated(tmp_path):
    tensors = writers.web_rwkv_tensors(oracle.random_tensors())
    container = open_source(save(tensors, tmp_path / "m.st", {"rwkv_jax.version": "1"}))
    assert container.metadata == {"rwkv_jax.version": "1"}
    assert_same(read_all(container), tensors)
