"""One snapshot on disk: restored equals saved, and nothing else is ever read or lost."""

import asyncio
import copy
import json
import pickle
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.errors import SnapshotError
from rwkv_jax.snapshots import folder, orbax_writer
from rwkv_jax.text.world import WorldTokenizer
from tests.snapshots.samples import FROZEN, assert_same, essence, files_in, finish, only_layers, sample, start


@pytest.fixture
def path(tmp_path):
    sample().save(tmp_path / "doc")
    return tmp_path / "doc"


def awkward():
    snapshot = sample(tokenizer=WorldTokenizer("own", (b"", *(bytes([i]) for i in range(256)), b"ab")))
    first = snapshot.state.layers[0]
    first.wkv[0, 0, 0] = np.array([0x7FC00123, 0xFF800000, 1, 0x80000000], np.uint32).view(np.float32)
    first = first.replace(att_shift=np.full((1, 8), -0.0, np.float32), ffn_shift=np.array([7], np.int32))
    return sample(state=rj.State((first, *snapshot.state.layers[1:])), tokenizer=snapshot.tokenizer)


@pytest.mark.parametrize(
    "snapshot",
    [
        sample(),
        awkward(),
        only_layers(sample(), {1}),
        sample(logits=None, tokenizer=None, model_name=None, parent=None, metadata={}, _sampler=None),
        sample(state=jax.tree.map(np.zeros_like, sample().state), metadata={"\ud800": 2**80}),
    ],
)
def test_restored_equals_saved(snapshot, tmp_path):
    snapshot.save(tmp_path / "a" / "b")
    loaded = rj.Snapshot.load(tmp_path / "a" / "b")
    assert_same(loaded, snapshot)
    assert loaded.id == snapshot.id
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((loaded.state, loaded.logits)))


def test_snapshots_can_be_pickled_and_copied_and_print_briefly(path):
    loaded = rj.Snapshot.load(path)
    assert_same(pickle.loads(pickle.dumps(loaded)), sample())
    assert_same(copy.deepcopy(loaded), sample())
    assert len(repr(sample(metadata={"text": "x" * 1000}))) < 120


def test_orbax_itself_restores_the_arrays(path):
    import orbax.checkpoint as ocp

    (arrays,) = path.glob("arrays-*")
    restored = ocp.PyTreeCheckpointer().restore(arrays)
    np.testing.assert_array_equal(restored["layers.1.wkv"], sample().state.layers[1].wkv)


def test_relative_paths_event_loops_and_moved_folders(tmp_path, monkeypatch):
    async def cell():
        sample().save("a b?#%20é")
        return rj.Snapshot.load("a b?#%20é")

    monkeypatch.chdir(tmp_path)
    assert_same(asyncio.run(cell()), sample())
    shutil.copytree("a b?#%20é", "copy.orbax-checkpoint-tmp")
    shutil.move("a b?#%20é", "moved")
    sample(1).save("moved")
    assert_same(rj.Snapshot.load("copy.orbax-checkpoint-tmp"), sample())
    assert_same(rj.Snapshot.load("moved"), sample(1))


def test_saved_quietly_on_eight_devices_it_opens_on_one(tmp_path):
    save = """
import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("heads",)), PartitionSpec(None, "heads"))
state = jax.device_put(sample(heads=8).state, sharding)
assert len(state.layers[0].wkv.sharding.device_set) == 8
assert "orbax" not in sys.modules
sample(heads=8, state=state).save(args[0])
assert not logging.root.handlers
logging.basicConfig(level=logging.INFO)
sample(heads=8, state=state).save(args[0])
"""
    load = "assert jax.device_count() == 1; assert_same(rj.Snapshot.load(args[0]), sample(heads=8))"
    assert finish(start(save, tmp_path, XLA_FLAGS="--xla_force_host_platform_device_count=8")) == ""
    finish(start(load, tmp_path, XLA_FLAGS=""))


def test_a_second_host_saves_without_the_first(tmp_path):
    code = """
jax.config.update("jax_cpu_collectives_implementation", None)
address = f"127.0.0.1:{args[0]}"
jax.distributed.initialize(
    address, 2, int(args[1]), cluster_detection_method="deactivate", coordinator_bind_address=address
)
if jax.process_index() == 1:
    sample().save(args[2])
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hosts = [start(code, port, index, tmp_path) for index in range(2)]
    try:
        for host in hosts:
            finish(host)
    finally:
        for host in hosts:
            host.kill()
    assert_same(rj.Snapshot.load(tmp_path), sample())


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"span": (1, 2)}, r"metadata\['span'\] is the tuple"),
        ({"a": [{"loss": float("nan")}]}, r"metadata\['a'\]\[0\]\['loss'\]"),
        ({"by_layer": {3: "x"}}, r"metadata\['by_layer'\] has the key 3"),
        ({"x": np.zeros(2)}, "ndarray"),
        (None, "must be a dict"),
    ],
)
def test_metadata_that_would_change_is_refused_by_name(metadata, message, tmp_path):
    with pytest.raises(SnapshotError, match=message):
        sample(metadata=metadata).save(tmp_path / "doc")
    assert not (tmp_path / "doc").exists()


def test_damage_to_any_file_that_is_read_is_refused(tmp_path):
    sample(layers=1).save(tmp_path)
    read = {p: data for p, data in files_in(tmp_path).items() if data and p.name != "_METADATA"}
    assert len(read) == 9
    for file, data in read.items():
        flipped = bytearray(data)
        flipped[len(data) // 3] ^= 4
        for damaged in (data[: len(data) // 2], b"", flipped, None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(SnapshotError, match=r"damaged|has no snapshot\.json"):
                rj.Snapshot.load(tmp_path)
        file.write_bytes(data)
    assert_same(rj.Snapshot.load(tmp_path), sample(layers=1))


def test_an_edited_header_and_a_newer_format_are_refused_but_can_be_replaced(path):
    header = path / "snapshot.json"
    text = header.read_text()
    for edited, message in [
        (text.replace('"n_tokens": 0', '"n_tokens": 1'), "checksum"),
        (json.dumps(json.loads(text) | {"version": 2}), r"version 2.*Upgrade"),
        (text[:50], "damaged"),
    ]:
        header.write_text(edited)
        with pytest.raises(SnapshotError, match=message):
            rj.Snapshot.load(path)
    sample(1).save(path)
    assert_same(rj.Snapshot.load(path), sample(1))


@pytest.mark.parametrize("name", ["thesis.tex", "snapshot.json", "arrays-old"])
def test_other_folders_and_files_are_left_alone(name, tmp_path):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(SnapshotError, match="Name a new folder"):
            sample().save(target)
        with pytest.raises(SnapshotError):
            rj.Snapshot.load(target)
    assert files_in(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("place", ["", None, "gs://bucket/doc"])
def test_what_is_no_local_path_is_refused(place):
    with pytest.raises(rj.RWKVError, match=r"path|URL"):
        sample().save(place)


def test_overwriting_frees_the_old_arrays_and_keeps_the_users_files(path):
    (path / "notes.txt").write_text("mine")
    sample(1).save(path)
    assert len(list(path.glob("arrays-*"))) == 1
    assert (path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("module", "step", "error"),
    [(orbax_writer, "_write", ValueError), (folder, "replace_durably", OSError)],
)
def test_a_failed_overwrite_leaves_the_old_snapshot(module, step, error, path, monkeypatch):
    def fail(*_):
        raise error("No space left")

    with monkeypatch.context() as patch, pytest.raises(SnapshotError, match="No space left"):
        patch.setattr(module, step, fail)
        sample(1).save(path)
    assert_same(rj.Snapshot.load(path), sample())


def test_a_writer_that_is_racing_or_killed_leaves_a_whole_snapshot(path):
    writer = start("for n in range(1, 10**6):\n    sample(n).save(args[0])", path)
    seen = set()
    try:
        while len(seen) < 8 and writer.poll() is None:
            loaded = rj.Snapshot.load(path)
            assert_same(loaded, sample(loaded.n_tokens))
            seen.add(loaded.n_tokens)
        while len(list(path.glob("arrays-*"))) < 2 and writer.poll() is None:
            pass
    finally:
        writer.kill()
        writer.communicate()
    loaded = rj.Snapshot.load(path)
    assert len(seen) == 8 and loaded.n_tokens >= max(seen)
    assert_same(loaded, sample(loaded.n_tokens))
    sample().save(path)
    assert len(list(path.glob("arrays-*"))) == 1


def test_of_writers_at_once_one_wins(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: sample(n).save(tmp_path), range(4)))
    assert essence(rj.Snapshot.load(tmp_path)) in [essence(sample(n)) for n in range(4)]


def test_the_first_format_still_opens():
    loaded = rj.Snapshot.load(FROZEN / "snapshot-v1")
    assert_same(loaded, sample(7, layers=2))
    assert loaded.id == sample(7, layers=2).id == "f2cc6acf3a37749b85d06571ca5be7d4"
