import contextlib
import json
import os
import pickle
import resource
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkv_jax.checkpoints.containers import open_container, write_safetensors
from rwkv_jax.errors import CheckpointError
from tests.checkpoints.pth_writer import STORAGES, Raw, call, dump, view, write_archive, write_pth

STORAGE = np.arange(24, dtype=np.float32)
WHOLE = view("0", STORAGE, 0, (24,), (1,))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


@pytest.fixture(params=["pth", "safetensors"])
def write(request):
    return write_pth if request.param == "pth" else lambda path, tensors: write_safetensors(path, tensors, {})


def read_all(path):
    return {name: tensor.read() for name, tensor in open_container(path).tensors.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        open_container(path)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def test_what_is_written_is_read_back(path, write):
    tensors = {name: STORAGE.reshape(2, 3, 4).astype(name) for name in STORAGES} | {
        "scalar": np.array(2.5, ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3), np.float32),
        "transposed": STORAGE.reshape(4, 6).T,
        "sliced": STORAGE[::-2],
    }
    write(path, tensors)
    assert_same(read_all(path), tensors)
    for name, tensor in open_container(path).tensors.items():
        assert (tensor.shape, tensor.dtype) == (tensors[name].shape, tensors[name].dtype)
        flags = tensor.read().flags
        assert flags.c_contiguous and flags.owndata and flags.writeable


def test_a_file_saved_by_torch_equals_its_conversion_by_rwkv_burn(data):
    tensors = read_all(data / "layouts/v7-small.pth")
    assert (tensors["emb.weight"].shape, tensors["emb.weight"].dtype) == ((256, 128), ml_dtypes.bfloat16)
    assert_same(tensors, read_all(data / "layouts/v7-small.pth.safetensors"))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory figures")
def test_resident_memory_does_not_grow_with_the_file(path, write):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    write(path, dict.fromkeys(map(str, range(64)), np.ones(2**20, np.uint8)))
    before = resident()
    container = open_container(path)
    assert sum(int(tensor.read().sum()) for tensor in container.tensors.values()) == 64 * 2**20
    assert resident() - before < 16 * 2**20


def test_views_share_a_storage(path):
    saved = {
        "offset": view("0", STORAGE, 20, (2, 2), (2, 1)),
        "transposed": view("0", STORAGE, 0, (6, 4), (1, 6)),
        "expanded": view("0", STORAGE, 1, (30, 2), (0, 5)),
        "parameter": call("torch._utils", "_rebuild_parameter", WHOLE, True, {}),
    }
    write_archive(path, saved, {"0": STORAGE})
    expected = {
        "offset": STORAGE[20:].reshape(2, 2),
        "transposed": STORAGE.reshape(4, 6).T,
        "expanded": np.tile(STORAGE[[1, 6]], (30, 1)),
        "parameter": STORAGE,
    }
    assert_same(read_all(path), expected)
    assert all(array.flags.c_contiguous for array in read_all(path).values())


def test_a_nested_state_dict_is_taken_alone(path):
    write_archive(path, {"epoch": 3, "state_dict": {"w": WHOLE}, "moments": {0: WHOLE}}, {"0": STORAGE})
    assert_same(read_all(path), {"w": STORAGE})


def test_zip64_offsets_are_followed(path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    write_pth(path, {"a": STORAGE, "b": -STORAGE})
    assert b"PK\x06\x06" in path.read_bytes()
    assert_same(read_all(path), {"a": STORAGE, "b": -STORAGE})


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"w": WHOLE, "_strategy": "cpu fp32"}, "not named tensors: '_strategy'"),
        ({"state_dict": {"w": WHOLE, "step": 1}}, "not named tensors: 'step'"),
        (WHOLE, "holds a tensor"),
        ({"w": view("0", STORAGE, 1, (24,), (1,))}, "w, of shape (24,), claims more"),
        ({"w": view("0", STORAGE, 0, (2, 2), (23, 1))}, "claims more"),
        ({"w": view("0", STORAGE, 0, (2**40,), (0,))}, "claims more"),
        ({"w": view("0", STORAGE, 0, (2,), (-1,))}, "negative"),
        ({"w": view("0", STORAGE, -1, (2,), (1,))}, "negative"),
        ({"w": view("7", STORAGE, 0, (2,), (1,))}, "archive/data/7"),
        (Raw(pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f"), "memo index"),
    ],
)
def test_a_bad_pickle_is_refused(path, saved, cause):
    write_archive(path, saved, {"0": STORAGE})
    assert cause in refusal(path)


def test_pickled_code_does_not_run(path, tmp_path):
    write_archive(path, {"w": call("os", "mkdir", str(tmp_path / "ran"))}, {})
    assert "os.mkdir" in refusal(path)
    assert not (tmp_path / "ran").exists()


def test_zips_that_cannot_be_mapped_are_refused(path):
    write_archive(path, {"w": WHOLE}, {"0": STORAGE}, zipfile.ZIP_DEFLATED)
    assert "compressed" in refusal(path)
    write_pth(path, {"w": STORAGE})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/byteorder", "big")
    assert "big-endian" in refusal(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.pth", "")
    assert "Unpack" in refusal(path)


def test_a_compressed_pickle_is_not_expanded_past_the_limit(path):
    write_archive(path, Raw(bytes(17 << 20)), {}, zipfile.ZIP_DEFLATED)
    assert "more than 16 MiB" in refusal(path)


def safetensors_bytes(dtype, length, stored):
    header = json.dumps({"w": {"dtype": dtype, "shape": [length], "data_offsets": [0, length]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(stored)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "legacy"),
        (b"GGUF" + struct.pack("<IQ", 3, ord("{")), "GGUF"),
        (b"some notes about a model", "neither a .pth nor a safetensors"),
        (struct.pack("<Q", 2**60) + b"{}", "truncated or damaged"),
        (safetensors_bytes("U8", 2**40, 4), "truncated or damaged"),
        (safetensors_bytes("F8_E4M3", 4, 4), "stores w as F8_E4M3"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path)


def test_a_missing_file_or_a_folder_is_refused(path):
    assert "No such file" in refusal(path)
    assert "directory" in refusal(path.parent)


def test_every_truncation_is_refused(path, write):
    write(path, {"w": STORAGE})
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        assert "truncated" in refusal(path)


def test_truncation_after_opening_is_an_error(path, write):
    write(path, {"w": np.ones(10_000)})
    tensor = open_container(path).tensors["w"]
    os.truncate(path, 1000)
    with pytest.raises(CheckpointError, match="Cannot read"):
        tensor.read()


EDITS = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3)


def edited(content, edits):
    content = bytearray(content)
    for position, byte in edits:
        content[position % len(content)] = byte
    return bytes(content)


def assert_consistent_or_refused(path):
    with contextlib.suppress(CheckpointError):
        for tensor in open_container(path).tensors.values():
            array = tensor.read()
            assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)


@given(edits=EDITS)
def test_a_damaged_file_raises_only_our_error(path, write, edits):
    write(path, {"w": STORAGE[:4].reshape(2, 2)})
    path.write_bytes(edited(path.read_bytes(), edits))
    assert_consistent_or_refused(path)


@given(edits=EDITS)
def test_a_damaged_pickle_with_a_good_checksum_raises_only_our_error(path, edits):
    write_archive(path, Raw(edited(dump({"w": WHOLE}), edits)), {"0": STORAGE})
    assert_consistent_or_refused(path)


def test_writing_keeps_metadata_and_gives_ordinary_permissions(path, tmp_path):
    write_safetensors(path, {"w": STORAGE}, {"tokenizer": "wörld"})
    assert open_container(path).metadata == {"tokenizer": "wörld"}
    assert list(tmp_path.iterdir()) == [path]
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_write_leaves_the_older_file(path, tmp_path):
    write_safetensors(path, {"old": STORAGE}, {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write .*too large"):
            write_safetensors(path, {"new": np.ones(10_000)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(read_all(path), {"old": STORAGE})
    assert list(tmp_path.iterdir()) == [path]


def test_writing_into_a_missing_folder_is_an_error(path):
    with pytest.raises(CheckpointError, match="No such file or directory"):
        write_safetensors(path / "model.safetensors", {"w": STORAGE}, {})


@pytest.mark.parametrize("size", [5, 2048, 2051])
def test_a_pth_that_fails_its_checksum_is_refused(tmp_path, monkeypatch, size):
    monkeypatch.setattr("rwkv_jax.checkpoints.pth._WINDOW", 4096)
    storage = np.random.default_rng(0).random(size, np.float32)
    views = {"a": view("0", storage, 0, (2,), (1,)), "b": view("0", storage, 2, (size - 2,), (1,))}
    write_archive(path := tmp_path / "m.pth", views, {"0": storage})
    np.testing.assert_array_equal(open_container(path).tensors["b"].read(), storage[2:])
    whole = path.read_bytes()
    for place in (0, size * 2, size * 4 - 1):
        damaged = bytearray(whole)
        damaged[whole.index(storage[:4].tobytes()) + place] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="data of b fails the file's own checksum"):
            open_container(path).tensors["b"].read()


def test_a_pth_that_was_saved_without_checksums_opens(tmp_path):
    write_pth(path := tmp_path / "m.pth", {"w": np.arange(3.0)})
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            content = content.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    path.write_bytes(content)
    assert open_container(path).tensors["w"].read().tolist() == [0, 1, 2]
