"""The `rwkv-jax` command. Its modules import JAX only once a command runs, so that `--help` is quick."""

import sys
import warnings
from typing import Annotated, Any

import typer

import rwkv_jax
from rwkv_jax.cli import bench, chat, convert, export, generate, info, read, score, serve, state, train
from rwkv_jax.errors import RWKVError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(score.score)
app.command()(read.read)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(train.train)
app.command()(info.info)
app.command()(convert.convert)
app.command()(export.export)
app.add_typer(state.app, name="state")
app.add_typer(bench.app, name="bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rwkv-jax {rwkv_jax.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """RWKV language models in JAX."""


def _note(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Note: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _note
    try:
        app(prog_name="rwkv-jax")
    except (RWKVError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
