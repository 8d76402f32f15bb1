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
from tests.checkpoints import layout_writers as writers
from tests.checkpoints.layout_writers import assert_same, read_all, save, stored, write_folder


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


def test_flas_other_epsilon_for_other_head_sizes_is_told(checkpoint, tensors, tmp_path):
    with pytest.warns(UserWarning, match="heads of 16"):
        convert(checkpoint, tmp_path, layout="fla")
    with pytest.warns(UserWarning, match="heads of 16"):
        assert_same(read_all(open_source(tmp_path)), tensors)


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
