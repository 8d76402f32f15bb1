"""Tuned-state files, in and out."""

import ml_dtypes
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.containers import write_safetensors
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.snapshots.opening import open_state
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal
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


@pytest.mark.parametrize("name", ["web.st", "ai00.state", "renamed.pth", "renamed.safetensors"])
def test_a_state_converted_for_web_rwkv_is_transposed_back_under_any_name(model, tmp_path, name):
    halves = {name: x.astype(np.float16) for name, x in MATRICES.items()}
    write_safetensors(tmp_path / name, {name: x.mT for name, x in halves.items()}, {"format": "pt"})
    assert_holds(open_state(tmp_path / name, model), halves)
    write_pth(tmp_path / name, halves)  # A trainer's own file is not.
    assert_holds(open_state(tmp_path / name, model), halves)


def test_a_full_states_shifts_are_used(lm, tensors, checkpoint, tmp_path):
    _, state = oracle.forward(tensors, [5, 6, 7])
    parts = "att.ts_state", "att.time_state", "ffn.ts_state"
    full = {f"_orig_mod.blocks.{i // 3}.{parts[i % 3]}": np.float32(x) for i, x in enumerate(state)}
    write_pth(path := tmp_path / "full.pth", full)
    assert_equal(lm.read([9], after=path).logits, oracle.forward(tensors, [0, 9], state)[0][-1])
    with pytest.raises(rj.RWKVError, match=r"has blocks\.0\.att\.ts_state.*Leave the state apart"):
        convert(checkpoint, tmp_path / "merged.pth", after=path)


@pytest.mark.parametrize("name", ["blocks.0.att.time_offset", "blocks.2.ffn.ts_state"])
def test_a_tensor_that_would_be_dropped_is_named(model, tensors, tmp_path, name):
    more = {name: np.ones(32, np.float32)}
    for beside in ({}, tensors):
        write_pth(tmp_path / "odd.pth", beside | MATRICES | more)
        with pytest.raises(rj.RWKVError, match=name):
            open_state(tmp_path / "odd.pth", model)
    with pytest.raises(rj.RWKVError, match=name):
        rj.import_state(model, MATRICES | more, layout="tuned")


def test_the_command_replaces_a_state_only_when_told_to(model, invoke, tmp_path):
    SNAPSHOT.save("new")
    sample().save("old")
    sample().save_tuned("old.pth")
    for out in ("old", "old.pth"):
        with pytest.raises(rj.RWKVError, match="--overwrite"):
            invoke("state", "export", "new", "-o", out)
        invoke("state", "export", "new", "-o", out, "--overwrite")
    assert_same(rj.Snapshot.load("old"), SNAPSHOT)
    assert_holds(open_state("old.pth", model), MATRICES)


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
