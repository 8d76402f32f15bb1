"""`rwkv-jax generate`."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from rwkv_jax.cli.groups import Loading, Sampling
from rwkv_jax.cli.options import After
from rwkv_jax.cli.replies import show, show_stream, tolerate_any_text


def generate(
    prompt: Annotated[str, Argument(help="The text to continue, or - for standard input.")] = "",
    loading: Loading = Loading(),
    after: After = None,
    save: Annotated[
        str | None, Option(metavar="SNAPSHOT", help="Save the state at the end, to go on from with --after.")
    ] = None,
    sampling: Sampling = Sampling(),
    stop: Annotated[list[str] | None, Option(help="Text to stop at. May be repeated.")] = None,
    start_token: Annotated[bool, Option(help="Read the start token first.")] = True,
) -> None:
    """Continue a prompt, and print the new text as it comes."""
    from rwkv_jax.jobs.reading.document import only_document
    from rwkv_jax.snapshots.folder import check_target
    from rwkv_jax.tasks.generate.settings import check_numbers

    check_numbers(vars(sampling))
    if save is not None:
        check_target(save)
    if prompt == "-":
        _, prompt = only_document(["-"], "text", "txt", lines=False)
    stream = loading.load().stream(
        prompt, after=after, stop=stop, start_token=start_token, keep_state=save is not None, **vars(sampling)
    )
    tolerate_any_text()
    result, interrupted = show_stream(stream)
    # Only for a terminal, so that the outputs of a generation and of its continuation join exactly.
    if sys.stdout.isatty():
        show("\n")
    if save is not None and result.snapshot is not None:
        result.snapshot.save(save)
    if interrupted:
        raise Exit(130)
