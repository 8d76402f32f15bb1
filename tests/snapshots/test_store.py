"""A store behaves as a dict would, whatever befalls its writers."""

import shutil
import sqlite3
from contextlib import closing

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.errors import SnapshotError
from rwkv_jax.snapshots import batches
from rwkv_jax.snapshots.index import INDEX
from tests.snapshots.samples import FROZEN, assert_same, files_in, finish, only_layers, sample, start


def pairs(numbers, **options):
    return ((str(n), sample(n, **options)) for n in numbers)


def batch_count(store):
    return len(list(store.path.glob("batch-*")))


@pytest.fixture
def store(tmp_path):
    """Ten keys in a batch, and two that are loose in the index."""
    store = rj.SnapshotStore(tmp_path / "store")
    store.update(pairs(range(10)))
    store.update(pairs([10, 11]))
    assert batch_count(store) == 1
    return store


def test_a_store_equals_a_dict_under_random_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_LOOSE_ROWS", 5)
    store, wanted, random = rj.SnapshotStore(tmp_path), {}, np.random.default_rng(0)
    for step in range(40):
        keys = [str(n) for n in random.integers(20, size=12 if step % 10 == 0 else 1)]
        if step % 3 == 2:
            assert (store.pop(keys[0], None) is None) == (wanted.pop(keys[0], None) is None)
        else:
            # Two shapes, and some without logits, which cannot share a batch.
            kinds = [{"layers": 1}, {"layers": 1, "logits": None}, {"layers": 1, "heads": 1}]
            items = [(key, sample(100 * step + i, **kinds[(step + i) % 3])) for i, key in enumerate(keys)]
            store.update(items)
            wanted.update(items)
        assert list(store) == list(wanted) and len(store) == len(wanted)
    for key, snapshot in rj.SnapshotStore(tmp_path).items():
        assert_same(snapshot, wanted[key])


def test_keys_are_text_and_never_paths(tmp_path):
    keys = ["", "../x", "/", "a\0b", "a\0c", "\ud800", "A", "a", "1", "01", "é", "e\u0301", "x" * 5000]
    store = rj.SnapshotStore(tmp_path / "a b?#%20")
    store.update({key: sample(n) for n, key in enumerate(keys)})
    assert [(key, store[key].n_tokens) for key in store] == [(key, n) for n, key in enumerate(keys)]
    assert list(tmp_path.iterdir()) == [store.path]
    assert 1 not in store and "b" not in store
    with pytest.raises(KeyError, match="no key 'b'"):
        store["b"]
    with pytest.raises(SnapshotError, match="no key 'b'"):
        del store["b"]


def test_update_writes_as_it_goes_and_keeps_what_came_before_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 8)
    store = rj.SnapshotStore(tmp_path)

    def items():
        reused = sample(layers=1)
        for n in range(19):
            assert n - len(store) < 2 * 8  # One batch is being written, and one made.
            reused.logits[:] = n
            yield str(n), reused
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        store.update(items())
    assert [int(snapshot.logits[0]) for snapshot in store.values()] == list(range(19))


def test_chosen_layers_are_read_without_the_others_and_a_listing_without_any(store):
    (batch,) = store.path.glob("batch-*")
    for folder in [*batch.glob("layers.1.*"), batch / "logits"]:
        shutil.rmtree(folder)
    for numbers, keys in ((range(12), None), ([7, 11, 2, 7], ["7", "11", "2", "7"])):
        state = store.read_layers([0, -1], keys)
        assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(state))
        wanted = rj.State.stack(only_layers(sample(n), {0, 2}).state for n in numbers)
        jax.tree.map(np.testing.assert_array_equal, state, wanted)
    shutil.rmtree(batch)
    listed = [(item.key, item.n_tokens, item.metadata) for item in store.listing()]
    assert listed == [(str(n), n, sample(n).metadata) for n in range(12)]


def test_rows_come_back_from_every_chunk_of_a_long_batch(tmp_path):
    store = rj.SnapshotStore(tmp_path)
    store.update(pairs(range(600), layers=1, size=8))
    assert list(store) == [item.key for item in store.listing()] == [str(n) for n in range(600)]
    for n in (0, 127, 128, 599):
        assert_same(store[str(n)], sample(n, layers=1, size=8))


def test_a_store_can_keep_chosen_layers_and_remembers_them(tmp_path):
    rj.SnapshotStore(tmp_path, layers=[-1])["a"] = sample(1)
    store = rj.SnapshotStore(tmp_path)
    store["b"] = sample(2)
    assert_same(store["b"], only_layers(sample(2), {2}))
    assert store["a"].state.batch == 1
    with pytest.raises(rj.RWKVError, match="no layer 0; choose from 2"):
        store.read_layers(0)
    with pytest.raises(SnapshotError, match=r"keeps the layers \[-1\], not the layers \[0\]"):
        rj.SnapshotStore(tmp_path, layers=[0])


@pytest.mark.parametrize(("made", "same", "other"), [([-1], [2], [1]), ([0, 2], [-3, -1], [-2, 0])])
def test_a_layer_is_the_same_counted_from_either_end(tmp_path, made, same, other):
    (store := rj.SnapshotStore(tmp_path, layers=made))["a"] = sample(1)
    rj.SnapshotStore(tmp_path, layers=same)["b"] = sample(2)
    assert_same(store["b"], only_layers(sample(2), {layer % 3 for layer in made}))
    with pytest.raises(SnapshotError, match="keeps the layers"):
        rj.SnapshotStore(tmp_path, layers=other)
    store.clear()  # Now only a snapshot can tell how many layers there are.
    rj.SnapshotStore(tmp_path, layers=same)["c"] = sample(3)
    store.clear()
    with pytest.raises(SnapshotError, match="keeps the layers"):
        rj.SnapshotStore(tmp_path, layers=other)["d"] = sample(4)
    assert not store


def test_single_writes_are_gathered_into_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_LOOSE_ROWS", 6)
    store = rj.SnapshotStore(tmp_path)
    for n in range(7):
        store[str(n)] = sample(n)
        assert batch_count(store) == (n >= 5)
    assert_same(store["3"], sample(3))


def test_overwritten_and_deleted_rows_give_their_disk_back(tmp_path):
    def size():
        return sum(map(len, files_in(tmp_path).values()))

    store = rj.SnapshotStore(tmp_path)
    store.update(pairs(range(8), layers=1, size=128))
    full = size()
    store.update(pairs(range(8), layers=1, size=128))
    assert size() == full
    for n in range(4):
        del store[str(n)]
    assert size() < 0.6 * full
    assert_same(store["5"], sample(5, layers=1, size=128))
    store["loose"] = sample(layers=1, size=128)
    store.clear()
    assert size() < 0.05 * full and not store


def test_a_store_can_be_moved(store, tmp_path, monkeypatch):
    store.path.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    moved = rj.SnapshotStore("moved")
    monkeypatch.chdir(tmp_path.parent)
    for n in (3, 11):
        assert_same(moved[str(n)], sample(n))


@pytest.mark.parametrize(("key", "pattern"), [("3", "batch-*/layers.1.wkv/c.*"), ("11", INDEX)])
def test_a_flipped_bit_is_refused_and_costs_only_its_own_key(store, key, pattern):
    (file,) = (path for path in store.path.glob(pattern) if path.is_file())
    data = bytearray(file.read_bytes())
    data[data.index(sample(int(key)).state.layers[1].wkv.tobytes()[:16])] ^= 1
    file.write_bytes(data)
    for read in (lambda: store[key], lambda: store.get(key), lambda: store.read_layers(1)):
        with pytest.raises(SnapshotError, match=r"layers\.1\.wkv does not match"):
            read()
    assert_same(store["4"], sample(4))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("UPDATE entries SET header = substr(header, 1, length(header) - 1)", "checksum"),
        ("UPDATE entries SET row = row + 1", "checksum"),
        ("UPDATE entries SET header = (SELECT header FROM entries WHERE id = 1)", "another's entry"),
        ("UPDATE tokenizers SET text = '{}'", "tokenizer"),
        ("UPDATE settings SET layers = '[1]'", "settings"),
        ("PRAGMA user_version = 3", r"version 3.*Upgrade"),
    ],
)
def test_a_changed_index_is_refused(store, edit, message):
    with closing(sqlite3.connect(store.path / INDEX)) as connection, connection:
        connection.execute(edit)
    with pytest.raises(SnapshotError, match=message):
        rj.SnapshotStore(store.path)["3"]


@pytest.mark.parametrize("size", [None, 0, 5000])
def test_a_lost_or_truncated_index_is_not_taken_for_an_empty_store(store, size):
    index = store.path / INDEX
    index.unlink() if size is None else index.write_bytes(index.read_bytes()[:size])
    for use in (lambda: rj.SnapshotStore(store.path), lambda: store.update(pairs(range(8)))):
        with pytest.raises(SnapshotError, match=r"damaged|not a store"):
            use()
    assert batch_count(store) == 1


def test_mistakes_are_named(store, tmp_path):
    store["wide"] = sample(heads=3)
    sample().save(tmp_path / "one")
    for call, message in [
        (lambda: rj.SnapshotStore(tmp_path / "one"), "not a store"),
        (lambda: rj.SnapshotStore(store.path / INDEX), "Cannot open"),
        (lambda: rj.Snapshot.load(store.path), "is a store"),
        (lambda: sample().save(store.path), "not a snapshot"),
        (lambda: rj.SnapshotStore(tmp_path / "typo")["a"], "no store"),
        (lambda: rj.SnapshotStore(tmp_path / "typo", layers=[]), "one or more integers"),
        (lambda: rj.SnapshotStore(tmp_path / "typo", layers=[3]).update(a=sample()), "no layer 3"),
        (lambda: store.update({1: sample()}), "keys are text"),
        (lambda: store.update([sample()]), "pairs"),
        (lambda: store.update(a=sample().state), "lm.snapshot"),
        (lambda: store.update(a=sample(state=sample().state.fork(2))), "batch of 2"),
        (lambda: store.read_layers(0), "'0' and 'wide' differ"),
        (lambda: store.read_layers(0, []), "no keys"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            call()
    assert not (tmp_path / "typo").exists()


def test_two_writers_and_a_reader_lose_nothing_even_when_one_is_killed(tmp_path):
    code = """
from rwkv_jax.snapshots import batches
batches._LOOSE_ROWS = 4
store = rj.SnapshotStore(args[0])
for n in range(int(args[2])):
    store.update({f"{args[1]} {n} {i}": sample(n + i, layers=1) for i in range(8 if n % 3 == 2 else 1)})
    print(n, flush=True)
"""
    steady, doomed = start(code, tmp_path, "steady", 15), start(code, tmp_path, "doomed", 10**6)
    try:
        for n in range(15):
            assert doomed.stdout.readline() == f"{n}\n"
            assert_same(rj.SnapshotStore(tmp_path)[f"doomed {n} 0"], sample(n, layers=1))
    finally:
        doomed.kill()
        done = 15 + len(doomed.communicate()[0].split())
        finish(steady)
    store = rj.SnapshotStore(tmp_path)
    assert {f"steady {n} 0" for n in range(15)} | {f"doomed {n} 0" for n in range(done)} <= set(store)
    store.update({f"later 0 {i}": sample(i, layers=1) for i in range(8)})
    wanted = [sample(sum(map(int, key.split()[1:])), layers=1).state.layers[0].wkv[0] for key in store]
    np.testing.assert_array_equal(store.read_layers(0).layers[0].wkv, wanted)


def test_a_batch_that_was_never_committed_is_swept_away(store):
    (batch,) = store.path.glob("batch-*")
    shutil.copytree(batch, store.path / f"batch-{'0' * 32}")
    (store.path / "batch-notes").mkdir()
    store.update(pairs(range(20, 28)))
    assert not (store.path / f"batch-{'0' * 32}").exists()
    assert batch.exists() and (store.path / "batch-notes").exists()


def test_a_snapshot_keeps_its_id_where_layers_are_dropped(tmp_path):
    (store := rj.SnapshotStore(tmp_path / "a", layers=[1]))["key"] = sample(3)
    (again := rj.SnapshotStore(tmp_path / "b"))["key"] = store["key"]
    assert {store["key"].id, again["key"].id, next(store.listing()).id} == {sample(3).id}


def test_a_loop_that_writes_ends_and_stores_are_equal_by_path(store):
    for key in store:
        store[f"{key}+"] = sample()
    assert len(store) == 24
    assert store == rj.SnapshotStore(store.path) != rj.SnapshotStore(store.path.parent / "other")
    with pytest.raises(rj.RWKVError, match="no key 5"):
        store.read_layers(0, keys=5)


def test_the_first_format_still_opens(tmp_path):
    store = rj.SnapshotStore(shutil.copytree(FROZEN / "store-v1", tmp_path / "store"))
    store["new"] = sample(9, layers=2)
    assert list(store) == [*map(str, range(9)), "new"]
    for n, snapshot in enumerate(store.values()):
        assert_same(snapshot, only_layers(sample(n, layers=2), {1}))
