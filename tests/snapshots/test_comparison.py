"""Comparing states, and the commands that show them."""

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import rwkv_jax as rj
from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.cli import app
from tests.snapshots.samples import assert_same, only_layers, sample

ESCAPE = "\x1b[2J\x9b\r"


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0
    assert result.stdout.replace("\n", "").replace("\t", "").isprintable()
    return result.stdout


def test_a_change_shows_in_its_own_layer_and_head():
    a, b = sample().state, sample().state
    b.layers[1].wkv[0, 1] *= -3
    b.layers[2].ffn_shift[:] = 0
    found, changed = rj.compare(a, b), np.array([[0, 0], [0, 1], [0, 0]])
    np.testing.assert_allclose(found.distance, changed * 4 * np.linalg.norm(a.layers[1].wkv[0, 1]), rtol=1e-6)
    np.testing.assert_allclose(found.relative, changed * 4 / 3, rtol=1e-6)
    np.testing.assert_allclose(found.cosine, 1 - 2 * changed, rtol=1e-6)
    np.testing.assert_array_equal(found.shift_relative, [[0, 0], [0, 0], [0, 1]])
    assert found.shift_distance[2, 1] == pytest.approx(np.linalg.norm(a.layers[2].ffn_shift))
    assert found.kl is None and len(str(found).splitlines()) == 4


def test_empty_states_give_no_nan():
    empty = jax.tree.map(np.zeros_like, sample().state)
    same, other = rj.compare(empty, empty), rj.compare(empty, sample())
    assert (same.relative == 0).all() and (same.cosine == 1).all()
    assert (other.relative == 1).all() and (other.cosine == 0).all()


def test_predictions_are_compared_as_distributions():
    p, q = np.full((2, 256), -np.inf, np.float32)
    p[[27, 65, 66]], q[[27, 65, 66]] = np.log([0.5, 0.3, 0.2]), 5 + np.log([0.1, 0.4, 0.5])
    found = rj.compare(sample(logits=p), sample(logits=q))
    assert found.kl == pytest.approx(0.5 * np.log(5) + 0.3 * np.log(0.75) + 0.2 * np.log(0.4), rel=1e-5)
    assert [change.text for change in found.rose] == ["B", "A"]
    assert str(found).endswith(r"fell: '\x1b' 0.5 -> 0.1")
    assert rj.compare(sample(), sample()).kl == 0


def test_only_the_layers_that_both_have_are_compared():
    found = rj.compare(only_layers(sample(1), {0, 2}), only_layers(sample(2), {1, 2}))
    assert found.layers == (2,)
    np.testing.assert_array_equal(found.distance, rj.compare(sample(1), sample(2)).distance[2:])


def test_what_cannot_be_compared_is_refused():
    for other, message in [
        (sample(fingerprint="another"), r"01234567.*another"),
        (sample(layers=2), "differ in their layers"),
        (sample(heads=3), "shapes"),
        (sample(logits=np.zeros(3)), "vocabularies"),
        (sample().state.fork(2), "batch of 2"),
        ("doc", "found a str"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            rj.compare(sample(), other)
    assert rj.compare(sample(), sample(fingerprint="another"), force=True).kl == 0


def test_the_commands_show_diff_and_export(tmp_path):
    one, store = tmp_path / "one", rj.SnapshotStore(tmp_path / "store")
    sample(5, metadata={"note": ESCAPE}, model_name=ESCAPE).save(one)
    store.update({ESCAPE: sample(1), "b": sample(2), "c": sample(3)})
    assert sample(5).id in run("state", "show", one)
    listing = run("state", "show", store.path, "--limit", 2)
    assert "\nb\t2\t" in listing and "and 1 more" in listing
    assert sample(2).id in run("state", "show", store.path, "--key", "b")
    assert run("state", "diff", one, store.path, "--key-b", "c") == f"{rj.compare(sample(5), sample(3))}\n"
    run("state", "export", store.path, "--key", "b", "-o", tmp_path / "b.pth")
    matrix = open_container(tmp_path / "b.pth").tensors["blocks.2.att.time_state"].read()
    np.testing.assert_array_equal(matrix, sample(2).state.layers[2].wkv[0])
    run("state", "export", store.path, "--key", "b", "-o", tmp_path / "b")
    assert_same(rj.Snapshot.load(tmp_path / "b"), sample(2))
    with pytest.raises(rj.RWKVError, match="--key-a"):
        run("state", "diff", store.path, one)
    with pytest.raises(rj.RWKVError, match="has no keys"):
        run("state", "show", one, "--key", "b")


def test_the_benchmark_runs(tmp_path):
    assert '"states": 9' in run("bench", "store", "--count", 9, "--folder", tmp_path)
    assert not list(tmp_path.iterdir())
