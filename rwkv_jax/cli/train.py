"""`rwkv-jax train`."""

import sys
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.hosts import Coordinator, NumProcesses, ProcessId
from rwkv_jax.cli.options import Mesh


def train(
    config: Annotated[
        str, Argument(metavar="CONFIG.toml", help="The run's settings. configs/train has examples.")
    ],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start again. The earlier run stays until this one is done.")
    ] = False,
    mesh: Mesh = None,
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
) -> None:
    """Train a model, an adapter or a start state. Run the same command again to resume."""
    from rwkv_jax import hosts
    from rwkv_jax.program_cache import keep_compiled_programs
    from rwkv_jax.training import run
    from rwkv_jax.training.settings import read_settings

    keep_compiled_programs()
    hosts.join(coordinator, num_processes, process_id, output=read_settings(config).output)
    print(run.train(config, overwrite=overwrite, mesh=mesh), file=sys.stderr)
