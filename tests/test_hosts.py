"""When a process joins others. JAX's own joining is replaced by a recorder, so nothing is contacted."""

import os
import socket

import jax
import pytest

import rwkv_jax as rj
from rwkv_jax import hosts
from tests.snapshots.samples import finish, start

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}


@pytest.fixture
def joined(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TPU_", "CUDA_VISIBLE", "JAX_LOCAL")):
            monkeypatch.delenv(name)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **settings: calls.append(settings))
    return calls


def slurm(devices):
    return [{"cluster_detection_method": "slurm", "local_device_ids": devices}]


@pytest.mark.parametrize(
    ("environment", "calls"),
    [
        ({}, []),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, []),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, []),
        ({"SLURM_STEP_NUM_TASKS": "1"}, []),
        (STEP | {"SLURM_PTY_PORT": "1"}, []),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, [{}]),
        (STEP | {"CUDA_VISIBLE_DEVICES": "0,1"}, slurm(None)),
        (STEP | {"CUDA_VISIBLE_DEVICES": "0"}, slurm([])),
        (STEP | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_NODES": "4"}, slurm([])),
    ],
)
def test_only_a_pod_or_a_step_of_several_tasks_joins(joined, monkeypatch, environment, calls):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    hosts.join(num_processes=1)
    assert joined == []
    hosts.join()
    assert joined == calls


def test_flags_turn_detection_off_and_keep_a_local_job_local(joined):
    hosts.join("127.0.0.1:1234", 2, 1)
    hosts.join("first:1234", 2, 1)
    assert [call["coordinator_bind_address"] for call in joined] == ["127.0.0.1:1234", None]
    assert {call["cluster_detection_method"] for call in joined} == {"deactivate"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2), "go together"),
        ((None, 2, 0), "go together"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:99999", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "from 0 to 1"),
    ],
)
def test_bad_flags_are_named(joined, arguments, message):
    with pytest.raises(rj.RWKVError, match=message):
        hosts.join(*arguments)
    assert joined == []


def test_tasks_with_outputs_of_their_own_stay_apart():
    code = (
        "import jax; from rwkv_jax import hosts\n"
        "hosts._from_environment = lambda: hosts._from_arguments(args[0], 2, int(args[1]))\n"
        "print(hosts.join(output=args[1]), jax.process_index(), jax.device_count(), hosts.exchange(args[1]))"
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    tasks = [start(code, address, index) for index in range(2)]
    assert [finish(task).strip() for task in tasks] == ["False 0 1 ['0']", "False 0 1 ['1']"]
