"""GGUF and rwkv.cpp files: their earlier architectures, quantised types and damage."""

import contextlib
import struct
import sys

import gguf
import numpy as np
import pytest

from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.checkpoints.sources import open_source
from rwkv_jax.errors import CheckpointError
from tests.checkpoints import layout_writers as writers
from tests.checkpoints.layout_writers import assert_same, read_all, stored, write_gguf, write_rwkv_cpp
from tests.checks import relative_error

HEADER = {"{}.wkv.head_size": 16, "{}.block_count": 2, "{}.attention.layer_norm_epsilon": 1e-5}
MATRIX = np.random.default_rng(0).standard_normal((4, 256), np.float32)
TYPES = gguf.GGMLQuantizationType


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture(scope="module")
def sixth(data):
    return stored(data / "models/v6-random.pth")


@pytest.mark.parametrize(("every", "fused"), [(0, False), (1, True), (2, True)])
def test_rwkv6_from_gguf(sixth, path, every, fused):
    header = HEADER | {
        "{}.rescale_every_n_layers": every,
        "tokenizer.ggml.tokens": ["a", "bc"],
        "x": [[1], [2]],
    }
    write_gguf(path, writers.gguf_rwkv6_tensors(sixth, every, fused), header)
    assert_same(read_all(open_source(path)), sixth)


@pytest.mark.parametrize(
    ("architecture", "change", "message"),
    [
        ("llama", {}, "architecture is 'llama'"),
        ("arwkv7", {}, "architecture is 'arwkv7'"),
        ("rwkv6", {"{}.block_count": 3}, "states 3 layers"),
        ("rwkv6", {"{}.wkv.head_size": 0}, "head_size = 0"),
        ("rwkv6", {"{}.attention.layer_norm_epsilon": 1e-3}, "layer_norm_epsilon"),
        ("rwkv6", {"split.count": 3}, "one of 3 parts"),
    ],
)
def test_gguf_headers_that_cannot_be_run(sixth, path, architecture, change, message):
    write_gguf(path, writers.gguf_rwkv6_tensors(sixth), HEADER | change, architecture)
    with pytest.raises(CheckpointError, match=message):
        open_source(path)


@pytest.mark.parametrize("name", ["v4-random", "v5.0-tiny", "v5.1-random", "v5.2-tiny", "v6-random"])
def test_earlier_versions_from_rwkv_cpp(data, path, name):
    tensors = stored(data / f"models/{name}.pth")
    found = read_all(open_source(write_rwkv_cpp(path, writers.rwkv_cpp_tensors(tensors))))
    # Undoing an exponential is exact only to rounding, and the fingerprint rounds to bfloat16.
    assert_same({name: x.astype(tensors[name].dtype) for name, x in found.items()}, tensors)


def test_decays_that_rwkv_cpp_rounded_to_0_or_1_stay_finite(data, path):
    tensors = writers.rwkv_cpp_tensors(stored(data / "models/v5.2-tiny.pth"))
    decay = tensors["blocks.0.att.time_decay"]
    decay[0, :2, 0] = 0, 1
    found = open_source(write_rwkv_cpp(path, tensors)).tensors["blocks.0.att.time_decay"].read()
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(np.exp(-np.exp(found[0, :2].astype("f8"))).astype("f"), [0, 1])


@pytest.mark.parametrize(
    ("kind", "loss"),
    [("F16", 1e-3), ("Q4_0", 0.1), ("Q4_1", 0.1), ("Q5_0", 0.05), ("Q5_1", 0.05), ("Q8_0", 0.01)],
)
def test_quantised_matrices_come_back(tmp_path, kind, loss):
    blocks = gguf.quantize(MATRIX, TYPES[kind])
    files = [
        write_gguf(
            tmp_path / "a", {"emb.weight": blocks, "next": MATRIX}, {}, quantised={"emb.weight": TYPES[kind]}
        ),
        write_rwkv_cpp(tmp_path / "b", {"emb.weight": MATRIX, "next": MATRIX}, {"emb.weight": kind}),
    ]
    for found in map(stored, files):
        assert_same(found, {"emb.weight": gguf.dequantize(blocks, TYPES[kind]), "next": MATRIX})
        assert relative_error(found["emb.weight"], MATRIX) < loss


@pytest.mark.parametrize(
    ("kind", "code"), [("Q2_K", 11), ("Q3_K", 12), ("Q4_K", 13), ("Q5_K", 14), ("Q6_K", 15)]
)
def test_k_quants_come_back(tmp_path, kind, code):
    # The package cannot make these. Bytes below 64 keep every block's scale finite.
    blocks = np.random.default_rng(0).integers(
        64, size=(4, gguf.GGML_QUANT_SIZES[TYPES[kind]][1]), dtype="u1"
    )
    (tmp_path / "b").write_bytes(rwkv_cpp(writers.rwkv_cpp_record("w", code, (4, 256), blocks.tobytes())))
    for file in (write_gguf(tmp_path / "a", {"w": blocks}, {}, quantised={"w": TYPES[kind]}), tmp_path / "b"):
        assert_same(stored(file), {"w": gguf.dequantize(blocks, TYPES[kind])})


def test_bfloat16_in_gguf(path):
    write_gguf(path, {"w": gguf.quantize(MATRIX, TYPES.BF16)}, {}, quantised={"w": TYPES.BF16})
    assert_same(stored(path), {"w": MATRIX.astype("bfloat16")})


def rwkv_cpp(*records, version=101):
    return struct.pack("<6i", 0x67676D66, version, 4, 32, 0, 0) + b"".join(records)


def gguf_bytes(tensors, keys, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + struct.pack("<Q", 1) + b"w" + rest + bytes(64)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rwkv_cpp(version=1), "version 1"),
        (rwkv_cpp()[:20], "ends inside a header"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 0, (2**31 - 1,) * 3)), "claims more data"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 0, (-1, -1), bytes(4))), "cannot have shape"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 9, (33,), bytes(68))), "cannot have shape"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 99, (1,))), "type 99"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 5, (32,))), "as Q4_2"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 16, (256,))), "as Q8_K"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 2, (32,), bytes(20)), version=100), "obsolete"),
        (rwkv_cpp(writers.rwkv_cpp_record("w", 0, (1,), bytes(4)) * 2), "has w twice"),
        (rwkv_cpp(writers.rwkv_cpp_record("emb.weight", 0, (1, 1), bytes(4))), r"embedding of \(4, 32\)"),
        (rwkv_cpp(struct.pack("<3i", 2**30, 2**30, 0)), "axes"),
        (gguf_bytes(1, 0, struct.pack("<IQQIQ", 2, 2**20, 2**20, 0, 0)), "claims more data"),
        (gguf_bytes(1, 0, struct.pack("<IQQIQ", 2, 2**32, 2**32, 0, 0)), "damaged"),
        (gguf_bytes(0, 1, struct.pack("<IIQ", 9, 0, 2**60)), "claims more data"),
        (gguf_bytes(0, 1, struct.pack("<IIQ", 9, 8, 2**60)), "claims more data"),
        (gguf_bytes(2**60, 0, b""), "claims more data"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers_are_refused_before_any_data_is_read(path, content, message):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        open_source(path)


@pytest.mark.parametrize("write", [write_rwkv_cpp, lambda *a: write_gguf(*a, HEADER | {"t": ["a", "b"]})])
def test_damage_anywhere_is_read_or_refused(path, write):
    whole = write(path, {"emb.weight": MATRIX[:1, :8]}).read_bytes()
    tensor = open_container(path).tensors["emb.weight"]
    for length in range(25, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            open_container(path)
    with pytest.raises(CheckpointError, match="ends too soon"):
        tensor.read()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        with contextlib.suppress(CheckpointError):
            read_all(open_source(path))


def test_only_gguf_and_quantised_files_need_the_extra(tmp_path, monkeypatch):
    tensors = {"emb.weight": MATRIX}
    plain = write_rwkv_cpp(tmp_path / "plain", tensors)
    files = [
        write_gguf(tmp_path / "a", tensors, {}),
        write_rwkv_cpp(tmp_path / "b", tensors, {"emb.weight": "Q8_0"}),
    ]
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_same(stored(plain), tensors)
    for file in files:
        with pytest.raises(CheckpointError, match=r"\.\[gguf\]"):
            open_source(file)
