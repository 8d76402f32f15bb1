"""`convert` writes what each tool's own converter does, and harms no other file."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import rwkv_jax as rj
from rwkv_jax import cli
from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.checkpoints.layouts import fla, web_rwkv
from rwkv_jax.checkpoints.sources import open_source
from tests import oracle
from tests.checkpoints import layout_writers as writers
from tests.checkpoints.layout_writers import assert_same, read_all, save, stored, write_folder
from tests.checks import assert_equal


@pytest.fixture
def small(data):
    return data / "layouts/v7-small.pth"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("out", "layout", "theirs"),
    [
        ("m.st", None, "v7-small.st"),
        ("m", "st", "v7-small.st"),
        ("m", "fla", "v7-small-fla/model.safetensors"),
    ],
)
def test_the_tensors_are_those_of_the_tools_own_converter(data, small, tmp_path, out, layout, theirs):
    for overwrite in (False, True):
        ours = stored(convert(small, tmp_path / out, layout=layout, overwrite=overwrite))
    expected = stored(data / "layouts" / theirs)
    assert {name: x.dtype for name, x in ours.items()} == {name: x.dtype for name, x in expected.items()}
    assert_same(ours, expected)
    assert_same(stored(convert(tmp_path / out, tmp_path / "back.pth")), stored(small))


def test_the_config_is_flas_own_but_for_its_leftover_defaults(data, small, tmp_path):
    result = CliRunner().invoke(cli.app, ["convert", str(small), str(tmp_path), "--layout", "fla"])
    assert result.exit_code == 0
    folders = tmp_path, data / "layouts/v7-small-fla"
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert {key: value for key, value in ours.items() if value != theirs[key]} == {
        "num_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    assert {key for key in theirs if key.endswith(("_dim", "_size"))} - ours.keys() == {"value_dim"}


@pytest.mark.parametrize(("out", "layout"), [("m.st", "st"), ("m", "fla")])
def test_the_tokenizer_goes_along(small, tmp_path, out, layout):
    written = convert(small, tmp_path / out, layout=layout, tokenizer="bytes")
    assert "rwkv_jax.tokenizer" in open_container(convert(written, tmp_path / "back")).metadata


@pytest.mark.parametrize("name", ["v4-random", "v5.1-random", "v5.2-tiny", "v6-random"])
def test_earlier_versions_are_written_for_web_rwkv_but_not_for_fla(data, name):
    container = open_container(data / f"models/{name}.pth")
    written = {name: x.read().astype("f2") for name, x in web_rwkv.from_official(container.tensors).items()}
    assert_same(written, writers.web_rwkv_tensors(read_all(container)))
    with pytest.raises(rj.RWKVError, match="only RWKV-7"):
        fla.from_official(container.tensors)


def test_rwkv_5_0_is_not_written_for_web_rwkv(data):
    with pytest.raises(rj.RWKVError, match=r"cannot run RWKV-5\.0"):
        web_rwkv.from_official(open_container(data / "models/v5.0-tiny.pth").tensors)


def test_what_float16_loses_is_told_and_what_it_cannot_hold_is_refused(small, tmp_path):
    tensors = stored(small)
    tensors["ln_out.bias"][:2] = 2**-30, -(2**-27)
    with pytest.warns(UserWarning, match=r"changes 2 of [\d,]+ weights, by at most 7.5e-09"):
        convert(save(tensors, tmp_path / "tiny.safetensors"), tmp_path / "tiny.st")
    tensors["ln_out.bias"][0] = 1e6
    with pytest.raises(rj.RWKVError, match=r"ln_out.bias reaches .* overflows"):
        convert(save(tensors, tmp_path / "huge.safetensors"), tmp_path / "huge.st")
    assert not (tmp_path / "huge.st").exists()


@pytest.mark.filterwarnings("error")
def test_flas_epsilon_follows_its_heads_in_and_out_of_that_layout(tensors, lm, tmp_path):
    tokens = [1, 2, 3]
    theirs, official = (oracle.forward(tensors, tokens, group_epsilon=e)[0] for e in (16e-5, 64e-5))
    assert abs(theirs - official).max() > 1e-3
    arrays = fla.from_official(open_source(source := save(tensors, tmp_path / "m.safetensors")).tensors)
    folder = write_folder(tmp_path / "fla", {name: x.read() for name, x in arrays.items()})
    loaded = rj.load(folder, dtype="float32")
    assert_equal(rj.forward(loaded.model, [tokens], mode="rnn")[0][0], theirs)
    loaded.save(tmp_path / "saved")
    copies = (
        tmp_path / "saved",
        convert(folder, tmp_path / "copy"),
        convert(folder, tmp_path / "again", layout="fla"),
    )
    assert {rj.load(copy).fingerprint for copy in copies} == {loaded.fingerprint} != {lm.fingerprint}
    # Each layout's own program, with its own epsilon, gives the results of the source.
    assert_equal(
        oracle.forward(read_all(open_source(convert(folder, tmp_path / "m.pth"))), tokens)[0], theirs
    )
    written = read_all(open_source(convert(source, tmp_path / "out", layout="fla")))
    assert_equal(oracle.forward(written, tokens, group_epsilon=16e-5)[0], official)


@pytest.mark.parametrize(
    ("source", "out", "options", "message"),
    [
        ("m.pth", "x", {"layout": "gguf"}, "no layout 'gguf'"),
        ("m.pth", "x.st", {"layout": "official"}, "has web-rwkv's layout"),
        ("m.pth", "x.st", {"dtype": "float32"}, "always float16"),
        ("m.pth", "x.pth", {"layout": "fla"}, "written to a folder"),
        ("m.pth", "x.safetensors", {"layout": "st"}, "written to a .st file"),
        ("m.pth", "m.pth/x.st", {}, "Cannot make the folder"),
        ("m.pth", "state.st", {}, "state.st exists. Pass --overwrite"),
        ("m.st", "m.pth", {}, "m.pth exists. Pass --overwrite"),
        ("m.pth", "official", {"quantize": "int8"}, "model.safetensors exists"),
        ("m.pth", "shards", {}, "index.json exists"),
        ("m.pth", "official", {"layout": "fla"}, "model.safetensors exists"),
        ("m.pth", "project", {"layout": "fla"}, "config.json exists"),
        ("m.st", "m.st", {}, "would replace the source"),
        ("official", "official", {"layout": "fla"}, "would replace the source"),
        ("fla", "fla", {}, "would replace the source"),
        ("shards", "shards", {}, "would replace the source"),
        ("shards", "shards/model-00002-of-00002.safetensors", {}, "would replace the source"),
    ],
)
def test_a_refused_conversion_changes_nothing(data, small, tmp_path, source, out, options, message):
    shutil.copyfile(small, tmp_path / "m.pth")
    shutil.copyfile(data / "layouts/v7-small.st", tmp_path / "m.st")
    theirs = stored(data / "layouts/v7-small-fla/model.safetensors")
    write_folder(tmp_path / "fla", theirs)
    write_folder(tmp_path / "shards", theirs, shards=2)
    write_folder(tmp_path / "official", stored(small))
    write_folder(tmp_path / "project", {}, {"port": 80}, shards=0)
    save({"blocks.0.att.time_state": np.ones((2, 64, 64), "f2")}, tmp_path / "state.st")
    before = contents(tmp_path)
    with pytest.raises(rj.RWKVError, match=message):
        convert(tmp_path / source, tmp_path / out, **options)
    assert contents(tmp_path) == before
