"""Jobs on a real Ray, which listens on loopback and contacts nothing else."""

import importlib.util
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.jobs import ray_pool
from rwkv_jax.jobs.scoring import job
from tests.integrations.test_batch_scorer import TEXTS, run_recipe
from tests.jobs.test_files import LANES, jsonl, read

SHAPE = "--batch-size=3", "--step-tokens=16"


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray keeps a token there.
        with ray_pool.connected("local") as ray:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            # That process would ask the clouds' metadata addresses where it is.
            assert "dashboard" not in ray._private.worker._global_node.all_processes
            yield ray


def test_ray_and_a_plain_run_resume_each_other_and_a_killed_worker_is_replaced(ray, lm, command, monkeypatch):
    rows = [{"id": i, "text": f"Row {i}. " * (i % 7)} for i in range(60)]
    source, log = jsonl(Path("in.jsonl"), rows), Path("workers").absolute()

    def mortal(table, worker, ranges):  # It runs in Ray's process, where `job` is not patched.
        with log.open("a") as file:
            print(os.getpid(), file=file)
        if (count := len(log.read_text().split())) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if count == 6:
            raise rj.RWKVError("Stopped")
        return job.score_ranges(table, worker, ranges)

    first = lm.score_files(source, "out", shard="3/4", **LANES).rows
    monkeypatch.setattr(job, "score_ranges", mortal)
    with pytest.raises(rj.RWKVError, match=r"^Stopped$"):
        command("score", source, "-o", "out", "--ray=local", *SHAPE)
    assert len(set(log.read_text().split())) == 2
    shutil.copytree("out", "copy")
    assert first < (resumed := lm.score_files(source, "copy", **LANES).resumed_rows) < 60
    assert f"resuming at row {resumed}" in command("score", source, "-o", "out", "--ray=local", *SHAPE).stderr
    lm.score_files(source, "plain", **LANES)
    for name in ("out", "copy"):
        assert sorted(os.listdir(name)) == sorted(os.listdir("plain"))  # noqa: PTH208
        found, wanted = read(Path(name)), read(Path("plain"))
        assert [row["id"] for row in found] == list(range(60))
        np.testing.assert_allclose(*([row["logprob"] for row in each] for each in (found, wanted)), rtol=1e-5)
    assert rj.filter_files("out", "a.jsonl", best=0.5, ray="local") == rj.filter_files(
        "out", "b.jsonl", best=0.5
    )
    assert Path("a.jsonl").read_bytes() == Path("b.jsonl").read_bytes()


def test_the_manuals_line_for_ray_data(ray, lm, checkpoint):
    dataset = importlib.import_module("ray.data").from_items(
        [{"text": t} for t in TEXTS], override_num_blocks=1
    )
    rows = run_recipe("map_batches", checkpoint, dataset=dataset).take_all()
    assert [row["text"] for row in rows] == TEXTS
    np.testing.assert_allclose([row["logprob"] for row in rows], lm.score(TEXTS).logprob, rtol=1e-5)
