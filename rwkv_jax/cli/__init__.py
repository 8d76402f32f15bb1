"""The `rwkv-jax` command. Its modules import JAX only once a command runs, so that `--help` is quick."""

import atexit
import gc
import sys
import warnings
from typing import Any

import typer

from rwkv_jax.cli import (
    bench,
    chat,
    check,
    convert,
    export,
    filter,
    generate,
    info,
    read,
    score,
    serve,
    state,
    train,
)
from rwkv_jax.cli.groups import with_groups
from rwkv_jax.cli.options import Version
from rwkv_jax.errors import RWKVError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    score.score, filter.report, filter.filter, read.read, generate.generate, chat.chat, serve.serve,
    train.train, info.info, check.check, convert.convert, export.export,
):  # fmt: skip
    app.command()(with_groups(command))
app.add_typer(state.app, name="state")
app.add_typer(bench.app, name="bench")


@app.callback()
def _root(version: Version = False) -> None:
    """RWKV language models in JAX."""


def _note(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Note: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _note
    atexit.register(gc.freeze)  # Python would otherwise search all of JAX's objects for cycles as it exits.
    try:
        app(prog_name="rwkv-jax")
    except (RWKVError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
