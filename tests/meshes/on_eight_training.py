"""A run on any mesh equals the run on one device."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import rwkv_jax as rj
from rwkv_jax.devices import make_mesh
from rwkv_jax.model.placing import shard_model
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.placing import fetch
from rwkv_jax.training.step import Stepper
from tests.checks import assert_equal, random_ids
from tests.meshes.samples import bytes_on_fullest_device, make_model
from tests.snapshots.samples import FROZEN
from tests.training.test_run import losses


@pytest.mark.parametrize(
    ("method", "layout", "rows", "accumulate"), [("full", "model=2", 6, 2), ("state", "data=2,model=4", 2, 1)]
)
def test_a_step_is_the_same_with_everything_split(method, layout, rows, accumulate):
    tokens = np.array(random_ids([8] * rows))
    batch = Batch(tokens, tokens[::-1] + 3, tokens % 7 == 0, tokens % 5 > 0)
    results, sizes = [], []
    for mesh in (None, make_mesh(layout)):
        model = shard_model(make_model(layers=1), mesh, over_data=True)
        # With momentum alone, the optimiser's state is the gradient itself.
        stepper = Stepper(
            model,
            optax.sgd(0.1, 0.9),
            method=method,
            accumulate=accumulate,
            logit_penalty=0.1,
            over_data=True,
        )
        learning, *_ = stepper.step(stepper.begin(model, rows if method == "full" else 0), batch)
        learning, *figures = stepper.step(learning, batch)
        results.append((fetch(learning, 259), figures))
        sizes.append([bytes_on_fullest_device(part) for part in learning[:2]])
    assert_equal(*results)
    if method == "full":
        assert (np.array(sizes[1]) < np.array(sizes[0]) / 5).all()


def test_a_released_run_resumes_on_every_device(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v1", tmp_path / "frozen"))
    shutil.copy(FROZEN / "model-v1.safetensors", tmp_path)
    devices, step = [], Stepper.step

    def counting(self, learning, batch):
        devices.append(len(jax.tree.leaves(learning)[0].devices()))
        return step(self, learning, batch)

    monkeypatch.setattr(Stepper, "step", counting)
    rj.train("run.toml")
    assert devices == [8] * 3
    assert_equal(list(losses("run").loss), json.loads(Path("unbroken-losses.json").read_text()))
    assert all(np.isfinite(x).all() for x in load_file("run/adapter.safetensors").values())
