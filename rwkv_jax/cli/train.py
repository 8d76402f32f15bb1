"""`rwkv-jax train`."""

import sys
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.options import keep_compilations


def train(
    config: Annotated[
        str, Argument(metavar="CONFIG.toml", help="The run's settings. configs/train has examples.")
    ],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Delete the earlier run, and start again.")
    ] = False,
) -> None:
    """Train a model, an adapter or a start state. Run the same command again to resume."""
    from rwkv_jax.training import run

    keep_compilations()
    print(run.train(config, overwrite=overwrite), file=sys.stderr)
