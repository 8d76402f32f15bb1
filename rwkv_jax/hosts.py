"""Joining the other processes of a job, and passing them short messages."""

import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from rwkv_jax.errors import JobError, RWKVError, UsageError

_ADDRESS = re.compile(r"(?P<host>[^\s/]+):(?P<port>\d{1,5})", re.ASCII)
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
# A host may have weeks of work left when another is done. A dead one is noticed by its heartbeat instead.
_WAIT_MILLISECONDS = 365 * 24 * 3600 * 1000
_COMPUTE_ENGINE = {"cluster_detection_method": "gcetpu"}
_TPU_HOSTS = ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES")
_rounds = itertools.count()

T = TypeVar("T")


def join(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    output: str = "",
) -> bool:
    """Join `jax.distributed`, if the arguments or the environment say that there are other processes.

    Call it before anything touches a device. Deciding reads environment variables; on a Compute Engine TPU
    VM, JAX then asks the metadata server for the other hosts.
    `coordinator="auto"` leaves the search to JAX, and `num_processes=1` stays alone in any environment.
    Tasks that only the environment links stay apart unless they name the same `output`: each has its own job.
    Returns whether there are others.
    """
    if is_found := (coordinator, num_processes, process_id) == (None, None, None):
        settings = _from_environment()
    else:
        settings = _from_arguments(coordinator, num_processes, process_id)
    if settings is None or jax.distributed.is_initialized():
        return settings is not None
    # That service swallows SIGTERM, for programs that poll it. Ours stop at once, and resume.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**settings)
    except (RuntimeError, ValueError, OSError) as error:
        if settings == _COMPUTE_ENGINE and isinstance(error, ValueError):  # The metadata names no hosts.
            return False
        raise JobError(
            f"Cannot join the other hosts: {error} "
            "Give --coordinator, --num-processes and --process-id, or --num-processes 1 to run alone."
        ) from error
    if is_found:
        outputs = _gather(lambda: output if "://" in output else os.path.realpath(output), *_place())
        if len(outputs) == 1 or len(set(outputs)) > 1:
            jax.distributed.shutdown()
            _service().process_id, _service().num_processes = 0, 1  # JAX would go on waiting for the rest.
            return False
    return True


def check_joined() -> None:
    """For work that spans all of JAX's processes. A TPU pod has several even if nothing has joined them."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise JobError(
            f"This is one of {jax.process_count()} hosts that have not joined each other. Pass --coordinator "
            "auto, or in Python call jax.distributed.initialize() first, on every host."
        )


def exchange(value: Any) -> list[Any]:
    """Wait for every joined process to call this, and return their values, which JSON must hold.

    They are in the order of `jax.process_index`. It goes through the coordinator, so devices take no part.
    """
    return together(lambda: value)


def together(work: Callable[[], T]) -> list[T]:
    """`exchange` the results of `work`. If it raises an RWKVError anywhere, every process raises one."""
    if not jax.distributed.is_initialized():
        return [work()]
    # On a TPU pod the hardware numbers the processes, in another order than the coordinator does.
    return _gather(work, jax.process_index(), jax.process_count())


def _gather(work: Callable[[], T], own: int, count: int) -> list[T]:
    client, prefix, values = _service().client, f"rwkv-jax/{next(_rounds)}", []
    try:
        client.key_value_set(f"{prefix}/{own}", json.dumps({"value": work()}))
    except RWKVError as error:
        client.key_value_set(f"{prefix}/{own}", json.dumps({"error": str(error)}))
        raise
    for index in range(count):
        outcome = json.loads(client.blocking_key_value_get(f"{prefix}/{index}", _WAIT_MILLISECONDS))
        if "error" in outcome:
            raise JobError(f"Process {index} stopped: {outcome['error']}")
        values.append(outcome["value"])
    return values


def _place() -> tuple[int, int]:
    """This process's number at the coordinator, and their count. The public ones would start the devices."""
    return _service().process_id, _service().num_processes


def _service() -> Any:
    # JAX has no public way to the coordinator's store, and `multihost_utils` runs collectives on the devices.
    return jax._src.distributed.global_state


def _from_arguments(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any] | None:
    if count == 1 and not index:
        return None
    if coordinator == "auto":
        return {"num_processes": count, "process_id": index}
    if coordinator is None or count is None or index is None:
        raise UsageError("--coordinator, --num-processes and --process-id go together. Give all three.")
    address = _ADDRESS.fullmatch(coordinator)
    if not address or not 0 < int(address["port"]) < 2**16:
        raise UsageError(f"The coordinator is {coordinator!r}; expected process 0's HOST:PORT, or auto.")
    if not 0 <= index < count:
        raise UsageError(f"The process id is {index}; with {count} processes it is from 0 to {count - 1}.")
    return {
        "coordinator_address": coordinator,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, even for a job that stays on this machine.
        "coordinator_bind_address": coordinator if _LOOPBACK.fullmatch(address["host"]) else None,
    }


def _from_environment() -> dict[str, Any] | None:
    get = os.environ.get
    if any("," in get(name, "") for name in _TPU_HOSTS) or get("TPU_PROCESS_ADDRESSES_PATH"):
        return {}
    # Only the tasks of an `srun` step run together. A batch script or an interactive shell is one process.
    if get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ:
        return {"cluster_detection_method": "slurm", "local_device_ids": _slurm_devices()}
    return _COMPUTE_ENGINE if _may_be_in_a_pod() else None


def _may_be_in_a_pod() -> bool:
    """Importing JAX sets the first variable where it finds TPU chips. The others say what to use."""
    get = os.environ.get
    told = *_TPU_HOSTS, "TPU_SKIP_MDS_QUERY", "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"
    return (
        "TPU_ML_PLATFORM" in os.environ
        and "tpu" in (get("JAX_PLATFORMS") or "tpu")
        and not any(name in os.environ for name in told)
        and "1,1,1" not in (get("TPU_PROCESS_BOUNDS"), get("TPU_HOST_BOUNDS"))
    )


def _slurm_devices() -> list[int] | None:
    """The GPUs that this task takes. An empty list is all that it sees, and None leaves the choice to JAX.

    JAX takes the GPU of the task's number on its node, which is right only where tasks see each other's.
    """
    get = os.environ.get
    if get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if get("SLURM_STEP_NUM_TASKS") == get("SLURM_STEP_NUM_NODES"):
        return []
    if (visible := get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    seen, binding = visible.count(",") + 1, get("SLURM_GPU_BIND") or get("SLURM_TRES_BIND") or ""
    # --gpus-per-task implies a binding, unless --gpu-bind=none lifts it.
    is_bound = binding or get("SLURM_GPUS_PER_TASK") or "gpu" in get("SLURM_TRES_PER_TASK", "")
    if seen == 1 or seen < int(get("SLURM_GPUS_ON_NODE") or 0) or (is_bound and "none" not in binding):
        return []
    return [int(get("SLURM_LOCALID") or 0) % seen]
