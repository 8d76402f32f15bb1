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

    Call it before anything touches a device. Deciding reads environment variables and nothing else.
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
        raise JobError(
            f"Cannot join the other hosts: {error} "
            "Give --coordinator, --num-processes and --process-id, or --num-processes 1 to run alone."
        ) from error
    if is_found and len(set(exchange(output if "://" in output else os.path.realpath(output)))) > 1:
        jax.distributed.shutdown()
        _service().process_id, _service().num_processes = (
            0,
            1,
        )  # JAX leaves these, and would wait for the rest.
        return False
    return True


def exchange(value: Any) -> list[Any]:
    """Wait for every joined process to call this, and return their values, which JSON must hold, in order.

    It goes through the coordinator, so devices take no part.
    """
    return together(lambda: value)


def together(work: Callable[[], T]) -> list[T]:
    """`exchange` the results of `work`. If it raises an RWKVError anywhere, every process raises one."""
    client, prefix = _service().client, f"rwkv-jax/{next(_rounds)}"
    if client is None:
        return [work()]
    key, values = f"{prefix}/{_service().process_id}", []
    try:
        client.key_value_set(key, json.dumps({"value": work()}))
    except RWKVError as error:
        client.key_value_set(key, json.dumps({"error": str(error)}))
        raise
    for index in range(_service().num_processes):
        outcome = json.loads(client.blocking_key_value_get(f"{prefix}/{index}", _WAIT_MILLISECONDS))
        if "error" in outcome:
            raise JobError(f"Process {index} stopped: {outcome['error']}")
        values.append(outcome["value"])
    return values


def _service() -> Any:
    # JAX has no public way to reach the coordinator's store, or to count processes before devices start.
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
    if any("," in get(name, "") for name in ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES")):
        return {}
    # Only the tasks of an `srun` step run together. A batch script or an interactive shell is one process.
    tasks = get("SLURM_STEP_NUM_TASKS", "1")
    if tasks == "1" or "SLURM_PTY_PORT" in os.environ:
        return None
    # JAX gives each task the GPU of its own number, which is right only where tasks see each other's.
    has_own = tasks == get("SLURM_STEP_NUM_NODES") or "," not in get("CUDA_VISIBLE_DEVICES", ",")
    devices: list[int] | None = [] if has_own and not get("JAX_LOCAL_DEVICE_IDS") else None
    return {"cluster_detection_method": "slurm", "local_device_ids": devices}
