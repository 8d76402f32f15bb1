"""Running a job's tasks on Ray, in processes that each hold one worker."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar
from unittest import mock

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import JobError, RWKVError, UsageError, how_to_install

W = TypeVar("W")
T = TypeVar("T")

# Enough that the workers end at about the same time, and few since each may have rows to pass over.
_TASKS_A_WORKER = 8
_RETRIES = 3


class _Process:
    """Ray restarts it if it dies, so it makes its worker only when a task needs it."""

    def __init__(self, make_worker: Callable[[], Any], folder: Path) -> None:
        self._make_worker, self._worker = make_worker, None
        with contextlib.suppress(OSError):
            os.chdir(folder)  # Where machines share a disk, relative paths then mean what the user meant.

    def run(self, task: Callable[..., Any], *arguments: Any) -> tuple[Any, RWKVError | None]:
        """A user's error is returned, so that it is neither tried again nor wrapped in Ray's traceback."""
        try:
            if self._worker is None:
                self._worker = self._make_worker()
            return task(self._worker, *arguments), None
        except RWKVError as error:
            return None, error


class RayPool(Generic[W]):
    """With `accelerators` it has a worker for each, or else for each machine. Without, one for each core."""

    def __init__(self, address: str, make_worker: Callable[[], W], *, accelerators: bool) -> None:
        self._address, self._make_worker, self._accelerators = address, make_worker, accelerators

    def __enter__(self) -> "RayPool[W]":
        with contextlib.ExitStack() as stack:
            self._ray = ray = stack.enter_context(connected(self._address))
            process = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(_Process)
            self._processes = [
                process.options(**needs).remote(self._make_worker, Path.cwd()) for needs in self._needs()
            ]
            for each in self._processes:
                stack.callback(ray.kill, each)
            self.tasks = _TASKS_A_WORKER * len(self._processes)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call(self, task: Callable[[W], T]) -> T:
        return self._result(self._processes[0].run.remote(task))

    def map(
        self, task: Callable[[W, Any], int], items: Sequence[Any], label: str, unit: str = "tokens"
    ) -> int:
        """Give each item to the next free worker, and add up the counts of `unit` that they return."""
        shared, waiting, free = self._ray.put(task), list(reversed(items)), list(self._processes)
        running: dict[Any, Any] = {}
        total = 0
        with TokenBar(label, unit=unit) as bar:
            while waiting or running:
                while waiting and free:
                    running[free[-1].run.remote(shared, waiting.pop())] = free[-1]
                    free.pop()
                for finished in self._ray.wait(list(running), timeout=1)[0]:
                    total += self._result(finished)
                    free.append(running.pop(finished))
                bar.show(1 - (len(waiting) + len(running)) / len(items), total)
        return total

    def _result(self, reference: Any) -> Any:
        try:
            result, error = self._ray.get(reference)
        except self._ray.exceptions.RayError as failure:
            raise JobError(
                f"A task failed on Ray: {failure}\nEarlier work is intact: run the same command again."
            ) from failure
        if error is not None:
            raise error
        return result

    def _needs(self) -> list[dict[str, Any]]:
        """What each process asks of Ray."""
        total = self._ray.cluster_resources()
        cores = [int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]]
        if self._accelerators and total.get("GPU"):
            return [{"num_gpus": 1}] * int(total["GPU"])
        if self._accelerators and total.get("TPU"):
            return [{"resources": {"TPU": 1}}] * int(total["TPU"])
        if not any(cores):
            raise JobError("The Ray cluster has no machine with a core to run on. Start its workers first.")
        # On a CPU, one model uses all of its machine's cores.
        counts = [n for n in sorted(cores, reverse=True) if n] if self._accelerators else [1] * sum(cores)
        return [{"num_cpus": count} for count in counts]


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`, connected. "local" starts a Ray on loopback that contacts nothing else."""
    is_local = address == "local"
    # Ray reads these as it is imported, and so do the processes that it starts. Without the second, it
    # listens on the network, and finds its own address by routing to a public name server.
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, private if is_local else {}), contextlib.ExitStack() as stack:
        try:
            import ray
        except ImportError as error:
            raise UsageError(f"Running on Ray needs {how_to_install('ray')}") from error
        if not ray.is_initialized():
            options: dict[str, Any] = {"logging_level": logging.ERROR}
            if is_local:
                options["include_dashboard"] = False
                stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
                # With no dashboard, this server only gathers usage reports. Even when they are off, it asks
                # three clouds' metadata addresses where it is running.
                stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
            try:
                ray.init(address, **options)
            except (OSError, ValueError) as error:
                raise JobError(f"Cannot reach Ray at {address}: {error}") from error
            stack.callback(ray.shutdown)
        yield ray
