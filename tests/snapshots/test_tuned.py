"""Tuned-state files, in and out."""

import ml_dtypes
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.containers import write_safetensors
from rwkv_jax.snapshots.opening import open_state
from tests.checkpoints.pth_writer import write_pth
from tests.snapshots.samples import assert_same, only_layers, sample

SNAPSHOT = sample(layers=2, size=16)
MATRICES = {f"blocks.{i}.att.time_state": layer.wkv[0] for i, layer in enumerate(SNAPSHOT.state.layers)}


def assert_holds(state, matrices):
    for layer, matrix in zip(state.layers, matrices.values(), strict=True):
        np.testing.assert_array_equal(layer.wkv[0], matrix.astype(np.float32), strict=True)
        assert not layer.att_shift.any() and not layer.ffn_shift.any()


def test_a_tuned_state_opens_alone_or_merged(model, tensors, tmp_path):
    rounded = {name: matrix.astype(ml_dtypes.bfloat16) for name, matrix in MATRICES.items()}
    write_pth(tmp_path / "merged.pth", tensors | rounded)
    write_safetensors(tmp_path / "alone.safetensors", MATRICES, {})
    assert_holds(open_state(tmp_path / "merged.pth", model), rounded)
    assert_holds(open_state(tmp_path / "alone.safetensors", model), MATRICES)


def test_a_snapshot_opens_by_the_same_door(model, tmp_path):
    SNAPSHOT.save(tmp_path)
    assert_same(open_state(tmp_path, model), SNAPSHOT)


def test_what_is_exported_comes_back(model, tmp_path):
    sample().save_tuned(tmp_path / "state.pth")
    SNAPSHOT.save_tuned(tmp_path / "state.pth")
    assert_holds(open_state(tmp_path / "state.pth", model), MATRICES)


def test_torch_reads_what_is_exported(tmp_path):
    torch = pytest.importorskip("torch")
    SNAPSHOT.save_tuned(tmp_path / "state.pth")
    loaded = torch.load(tmp_path / "state.pth", weights_only=True)
    np.testing.assert_equal({name: tensor.numpy() for name, tensor in loaded.items()}, MATRICES)


def test_a_state_converted_for_web_rwkv_is_transposed_back(model, tmp_path):
    halves = {name: x.astype(np.float16) for name, x in MATRICES.items()}
    write_safetensors(tmp_path / "web.st", {name: x.mT for name, x in halves.items()}, {})
    state = open_state(tmp_path / "web.st", model)
    np.testing.assert_equal(rj.export_state(model, state, layout="tuned"), halves)


def test_mistakes_are_named(model, tensors, tmp_path):
    write_pth(tmp_path / "model.pth", tensors)
    sample(layers=2).save_tuned(tmp_path / "narrow.pth")
    for call, message in [
        (lambda: open_state(tmp_path / "model.pth", model), "load it as one"),
        (lambda: open_state(tmp_path / "narrow.pth", model), r"narrow\.pth.*has shape \(2, 4, 4\)"),
        (lambda: open_state(tmp_path / "absent", model), "no snapshot"),
        (lambda: SNAPSHOT.save_tuned(tmp_path / "model.pth"), "left alone"),
        (lambda: SNAPSHOT.save_tuned(tmp_path / "state.safetensors"), r"is a \.pth"),
        (lambda: only_layers(SNAPSHOT, {0}).save_tuned(tmp_path / "some.pth"), "every layer"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            call()
