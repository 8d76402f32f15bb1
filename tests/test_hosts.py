"""When a process joins others. JAX's own joining is replaced by a recorder, so nothing is contacted."""

import os
import socket
from unittest.mock import Mock

import jax
import pytest

import rwkv_jax as rj
from rwkv_jax import hosts
from tests.snapshots.samples import finish, start

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}
TPU_VM = {"TPU_ML_PLATFORM": "JAX"}
PAIR = STEP | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_LOCALID": "1"}


@pytest.fixture
def joined(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TPU_", "CUDA_VISIBLE", "JAX_LOCAL", "JAX_PLATFORMS")):
            monkeypatch.delenv(name)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **settings: calls.append(settings))
    monkeypatch.setattr(hosts, "_gather", lambda work, *_: [work(), work()])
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
        (TPU_VM, [{"cluster_detection_method": "gcetpu"}]),
        (TPU_VM | {"TPU_WORKER_HOSTNAMES": "localhost"}, []),
        (TPU_VM | {"TPU_SKIP_MDS_QUERY": "1"}, []),
        (TPU_VM | {"TPU_PROCESS_BOUNDS": "1,1,1"}, []),
        (TPU_VM | {"JAX_PLATFORMS": "cpu"}, []),
        (STEP, slurm(None)),
        (PAIR, slurm([1])),
        (PAIR | {"SLURM_LOCALID": "3"}, slurm([1])),
        (PAIR | {"SLURM_LOCALID": "3", "SLURM_GPUS_PER_TASK": "2"}, slurm([])),
        (PAIR | {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=2"}, slurm([])),
        (PAIR | {"SLURM_GPUS_ON_NODE": "8"}, slurm([])),
        (PAIR | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, slurm([1])),
        (PAIR | {"JAX_LOCAL_DEVICE_IDS": "0"}, slurm(None)),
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


def test_a_tpu_vm_that_is_no_pod_stays_alone(joined, monkeypatch):
    monkeypatch.setenv(*next(iter(TPU_VM.items())))
    monkeypatch.setattr(hosts, "_gather", lambda work, *_: [work()])
    assert not hosts.join()
    monkeypatch.setattr(jax.distributed, "initialize", Mock(side_effect=ValueError("no coordinator")))
    assert not hosts.join()


def test_values_come_in_the_order_of_a_pods_own_numbers(monkeypatch):
    """The coordinator's process 0 is the pod's process 1, and the leader has already spoken."""
    store = {"rwkv-jax/0/0": '{"value": "leader"}'}
    client = Mock(key_value_set=store.__setitem__, blocking_key_value_get=lambda key, _: store[key])
    monkeypatch.setattr(hosts, "_service", lambda: Mock(client=client, process_id=0, num_processes=2))
    monkeypatch.setattr(hosts, "_rounds", iter([0]))
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(rj.RWKVError, match="one of 2 hosts that have not joined"):
        rj.train({})
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert hosts.exchange("follower") == ["leader", "follower"]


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
