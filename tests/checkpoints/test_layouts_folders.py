"""Hugging Face folders: shards and settings, on disk and on the hub."""

import json

import numpy as np
import pytest
from huggingface_hub import constants

from rwkv_jax.checkpoints.folders import open_weights
from rwkv_jax.checkpoints.sources import locate, open_source
from rwkv_jax.errors import CheckpointError
from tests.checkpoints.layout_writers import assert_same, read_all, save, write_folder
from tests.hub_mock import hub_fixture  # noqa: F401

INDEX, FIRST, SECOND = (
    "model.safetensors.index.json",
    *(f"model-0000{i}-of-00002.safetensors" for i in (1, 2)),
)
CONFIG = {"num_hidden_layers": 2}


@pytest.fixture
def prefixed(tensors):
    return {f"rwkv7.{name}": x for name, x in tensors.items()}


@pytest.fixture
def folder(prefixed, tmp_path):
    return write_folder(tmp_path / "m", prefixed, CONFIG, shards=2)


def contents(folder, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_folder_and_its_repo_give_the_model_and_its_settings(
    hub, prefixed, tensors, tmp_path, shards, suffix
):
    folder = write_folder(tmp_path / "m", prefixed, CONFIG, shards, suffix)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    (folder / "tokenizer.json").write_text("{}")
    hub.add("a/b", contents(folder) | {"README.md": b"", "training_args.bin": b""})
    for container in map(open_source, (folder, "a/b")):
        assert_same(read_all(container), tensors)
        assert container.settings == CONFIG | {"generation_config": {"eos_token_id": 2}}
        assert contents(container.path.parent) == contents(folder)


def test_shards_come_from_the_folder_and_revision_of_their_index(hub, folder, tensors):
    hub.add("a/b", {"config.json": b"damaged"})
    hub.add("a/b", contents(folder, "sub/") | {"config.json": b"damaged"}, revision="v1")
    for source in ("a/b@v1", f"a/b:sub/{INDEX}@v1"):
        container = open_source(source)
        assert container.settings == CONFIG
        assert_same(read_all(container), tensors)


@pytest.mark.parametrize("offline", [True, False])
def test_the_cache_serves_shards_without_the_hub(hub, folder, tensors, monkeypatch, offline):
    hub.add("a/b", contents(folder))
    locate("a/b")
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert_same(read_all(open_source("a/b")), tensors)


def test_an_official_file_ignores_the_files_beside_it(hub, tensors, tmp_path):
    folder = write_folder(tmp_path / "m", tensors, "not an object")
    hub.add("a/b", contents(folder))
    assert open_source(folder).settings == open_source("a/b").settings == {}
    assert not any("config" in path for _, path in hub.requests)


def test_a_qwen_model_keeps_its_names_and_metadata(tmp_path):
    tensors = {"model.embed_tokens.weight": np.eye(2), "model.layers.0.self_attn.w1": np.ones((2, 3))}
    folder = write_folder(tmp_path / "m", tensors, {"rope_theta": 1e6}, shards=2)
    save({"model.embed_tokens.weight": np.eye(2)}, folder / FIRST, {"heads": "2"})
    container = open_weights(locate(folder))
    assert (container.metadata, container.settings) == ({"heads": "2"}, {"rope_theta": 1e6})
    assert_same(read_all(container), tensors)


def test_a_missing_shard_is_named(hub, folder):
    (folder / SECOND).unlink()
    hub.add("a/b", contents(folder))
    for source in (folder, "a/b"):
        with pytest.raises(CheckpointError, match=f"{SECOND}, which is missing"):
            open_source(source)
    with pytest.raises(CheckpointError, match="one of 2 shards"):
        open_source(folder / FIRST)


@pytest.mark.parametrize(
    "place", ["../x.safetensors", "sub/../../x.safetensors", "..\\x", "C:x", "link/x", None]
)
def test_an_index_cannot_point_outside_its_folder(hub, folder, prefixed, tmp_path, place):
    outside = save(prefixed, tmp_path / "x.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(prefixed, place or str(outside))}))
    hub.add("a/b", contents(folder))
    (folder / "link").symlink_to(tmp_path)
    for source in [folder] if place == "link/x" else [folder, "a/b"]:
        with pytest.raises(CheckpointError, match="outside its folder"):
            open_source(source)
    assert not any(path.endswith(("x", "x.safetensors")) for _, path in hub.requests)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (INDEX, "{", "Cannot read .*index.json"),
        (INDEX, "[]", "no JSON object"),
        (INDEX, '{"weight_map": {"w": 1}}', "no weight_map"),
        (INDEX, json.dumps({"weight_map": {"w": FIRST}}), f"puts w in {FIRST}, which lacks it"),
        (INDEX, json.dumps({"weight_map": {"w": "x" * 300}}), "shard"),
        (INDEX, json.dumps({"weight_map": {"w": INDEX}}), "neither a .pth nor a safetensors"),
        (SECOND, "", f"{SECOND} is empty"),
        ("config.json", "{", "Cannot read .*config.json"),
    ],
)
def test_damage_to_a_folder_is_named(folder, file, text, message):
    (folder / file).write_text(text)
    with pytest.raises(CheckpointError, match=message):
        open_source(folder)


def test_a_tensor_in_two_shards_is_refused(folder, prefixed):
    save(prefixed, folder / FIRST)
    with pytest.raises(CheckpointError, match="and in another shard"):
        open_source(folder)
