"""`train` in two real processes on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import rwkv_jax as rj
from rwkv_jax.training.step import Stepper
from tests.checks import assert_equal
from tests.snapshots.samples import FROZEN
from tests.training.test_run import NEW, config, corpus, losses, write_toml  # noqa: F401


def on_two_hosts(*arguments, folders=(".", ".")):
    """Each process's exit status and standard error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "rwkv_jax", "train", *arguments, "--coordinator", address]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, folder in enumerate(folders):
            process = subprocess.Popen(
                [*command, "--num-processes=2", f"--process-id={index}"],
                cwd=folder,
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        said = [process.communicate(timeout=600)[1] for process in processes]
        return [process.returncode for process in processes], said


def test_two_processes_finish_a_run_as_one_would(monkeypatch):
    tables = {"model": NEW | {"vocab_size": 301}, "train": {"steps": 12, "save_seconds": 0}}
    step = Stepper.step

    def copying(self, learning, batch):
        if len(Path("alone/metrics.csv").read_text().splitlines()) == 5:
            shutil.copytree("alone", "run")  # What a kill here would leave.
        return step(self, learning, batch)

    monkeypatch.setattr(Stepper, "step", copying)
    alone = rj.train(config("alone", **tables))
    assert len(losses("run")) == 4
    tables["train"] |= {"shard_weights": True, "mesh": "data=2"}
    statuses, said = on_two_hosts(write_toml(config(**tables)))
    assert statuses == [0, 0], said
    assert_equal(
        losses("run").fillna(0).to_numpy().T.tolist(), losses("alone").fillna(0).to_numpy().T.tolist()
    )
    assert_equal(rj.load_model("run", dtype="float32"), rj.load_model(alone.path, dtype="float32"))


def test_an_output_that_is_not_shared_stops_every_process_with_the_reason():
    file = write_toml(config(model={"source": str(FROZEN / "model-v1.safetensors")}))
    Path("other").mkdir()
    for name in (file, "in.jsonl"):
        shutil.copy(name, "other")
    statuses, said = on_two_hosts(file, folders=(".", "other"))
    assert statuses == [2, 2]
    assert all("an output that all hosts share" in text and "Traceback" not in text for text in said)
