"""Stores in bfloat16, and the nearest states in a store."""

import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from tests.checks import assert_equal, assert_identical, random_ids
from tests.snapshots.samples import FROZEN


def rounded(state):
    layers = (x.replace(wkv=x.wkv.astype(jnp.bfloat16).astype(jnp.float32)) for x in state.layers)
    return rj.State(tuple(layers))


@pytest.fixture(scope="module")
def snapshots(lm):
    return {str(n): each for n, each in enumerate(lm.read(random_ids([9] * 10)))}


def test_a_store_in_bfloat16_rounds_the_matrices_and_remembers(snapshots, tmp_path):
    rj.SnapshotStore(tmp_path, dtype="bfloat16").update(snapshots)
    store = rj.SnapshotStore(tmp_path)
    store["loose"] = original = snapshots["3"]
    for key in ("3", "loose"):
        assert_identical((store[key].state, store[key].logits), (rounded(original.state), original.logits))
        assert store[key].id != original.id
    assert_identical(store.read_layers([0, 1], "3"), rounded(original.state))
    assert store.dtype == "bfloat16"
    for dtype, message in (("float32", "keeps bfloat16"), ("int8", "a store keeps")):
        with pytest.raises(rj.RWKVError, match=message):
            rj.SnapshotStore(tmp_path, dtype=dtype)


def test_the_frozen_store_in_bfloat16_opens(tmp_path):
    store = rj.SnapshotStore(shutil.copytree(FROZEN / "store-v2", tmp_path / "store"))
    exact = rj.Snapshot.load(FROZEN / "snapshot-v1")
    assert list(store) == [*"01234567", "loose"]
    for each in store.values():
        assert_identical((each.state, each.logits), (rounded(exact.state), exact.logits))


@pytest.mark.parametrize("layers", [None, [-1]])
def test_the_nearest_states_are_those_that_compare_finds(snapshots, other_lm, tmp_path, monkeypatch, layers):
    store, query = rj.SnapshotStore(tmp_path, layers=layers), snapshots["4"]
    store.update(snapshots, other=other_lm.read("a"))
    monkeypatch.setattr("rwkv_jax.snapshots.batches.BATCH_ROWS", 3)
    cosines = {key: rj.compare(query, store[key]).cosine.mean() for key in snapshots}
    keys, found = zip(*store.nearest(query, 4), strict=True)
    assert list(keys) == sorted(cosines, key=cosines.get, reverse=True)[:4] and keys[0] == "4"
    assert_equal(np.array(found), np.array([cosines[key] for key in keys]))
    del store["other"]
    with pytest.raises(rj.RWKVError, match="no finite state of the model"):
        store.nearest(other_lm.read("a"))


def test_layers_with_unlike_states_are_each_measured_whole(snapshots, tmp_path):
    def with_one_large_head(snapshot):
        first, last = snapshot.state.layers
        state = rj.State((first, last.replace(wkv=np.tile(last.wkv[:, :1], (1, 1, 2, 2)))))
        return dataclasses.replace(snapshot, state=state)

    a, b = (with_one_large_head(snapshots[key]) for key in "01")
    pairs = [[np.ravel(x.state.layers[index].wkv) for x in (a, b)] for index in range(2)]
    cosines = np.array([x @ y / np.linalg.norm(x) / np.linalg.norm(y) for x, y in pairs])
    assert_equal(rj.compare(a, b).cosine, cosines[:, None])
    (store := rj.SnapshotStore(tmp_path))["b"] = b
    assert store.nearest(a) == [("b", pytest.approx(cosines.mean(), abs=1e-5))]
