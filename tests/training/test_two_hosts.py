"""`train` in two real processes on loopback, each with two devices."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np

import rwkv_jax as rj
from tests.checks import assert_equal
from tests.snapshots.samples import FROZEN
from tests.training.test_run import config, corpus, losses, write_toml  # noqa: F401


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
                env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        said = [process.communicate(timeout=600)[1] for process in processes]
        return [process.returncode for process in processes], said


def test_two_processes_finish_a_released_run_as_one_would(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v1", tmp_path / "frozen"))
    shutil.copy(FROZEN / "model-v1.safetensors", tmp_path)
    tables = tomllib.loads(Path("run.toml").read_text())
    tables["train"] |= {"shard_weights": True, "mesh": "model=2"}
    statuses, said = on_two_hosts(write_toml(tables))
    assert statuses == [0, 0], said
    assert_equal(list(losses("run").loss), json.loads(Path("unbroken-losses.json").read_text()))
    adapter = rj.get_lora(rj.load_model("../model-v1.safetensors", lora="run"))
    assert all(np.asarray(factor).any() for factor in adapter.values())


def test_an_output_that_is_not_shared_stops_every_process_with_the_reason():
    file = write_toml(config(model={"source": str(FROZEN / "model-v1.safetensors")}))
    Path("other").mkdir()
    for name in (file, "in.jsonl"):
        shutil.copy(name, "other")
    statuses, said = on_two_hosts(file, folders=(".", "other"))
    assert statuses == [2, 2]
    assert all("an output that all hosts share" in text and "Traceback" not in text for text in said)
