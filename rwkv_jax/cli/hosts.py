"""The options of a command that runs on many hosts. They are the arguments of `hosts.join`."""

from typing import Annotated

from typer import Option

Coordinator = Annotated[
    str | None,
    Option(
        "--coordinator",
        metavar="HOST:PORT",
        help="Process 0's address, or auto to let JAX find it. [default: from Slurm or a TPU pod, else none]",
    ),
]
NumProcesses = Annotated[
    int | None, Option("--num-processes", min=1, help="The processes in the job; 1 never joins any other.")
]
ProcessId = Annotated[int | None, Option("--process-id", min=0, help="This process's number, from 0.")]
