"""`rwkv-jax read`."""

import re
import sys
from typing import Annotated

from typer import Exit, Option

from rwkv_jax.cli.corpora import Follows, Format, IdField, Inputs, KeepField, Lines, TextField
from rwkv_jax.cli.groups import Loading
from rwkv_jax.errors import UsageError


def read(
    inputs: Inputs,
    out: Annotated[
        str | None,
        Option("-o", "--out", metavar="SNAPSHOT", help="The folder to save one document's state as."),
    ] = None,
    store: Annotated[
        str | None, Option(metavar="DIR", help="The store to put the state of each document in.")
    ] = None,
    loading: Loading = Loading(),
    after: Follows = None,
    start_token: Annotated[bool, Option(help="Read the start token first.")] = True,
    every: Annotated[int | None, Option(min=1, help="Also store the state after every N tokens.")] = None,
    layers: Annotated[
        str | None, Option(help="The layers to store, such as 0,11 or -1. [default: all]")
    ] = None,
    text_field: TextField = "text",
    id_field: IdField = None,
    keep_field: KeepField = None,
    id_keys: Annotated[bool, Option("--id-keys", help="Use the ids as keys, in place of FILE:ROW.")] = False,
    format: Format = None,
    lines: Lines = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start again. The old states stay until the new are whole.")
    ] = False,
) -> None:
    """Read a file into a snapshot, or a corpus into a store. Run the same command again to resume."""
    if (out is None) == (store is None):
        raise UsageError("Give either -o SNAPSHOT, for one document, or --store DIR, for many.")
    if out is not None and (every or layers or id_field or keep_field or id_keys):
        raise UsageError("--every, --layers, --id-field, --keep-field and --id-keys go with --store, not -o.")
    kept = None if layers is None else _numbers(layers)

    from rwkv_jax.data.rows import Fields
    from rwkv_jax.jobs.reading.document import only_document
    from rwkv_jax.jobs.reading.job import Choices, Job
    from rwkv_jax.snapshots.folder import check_target

    if out is not None:
        check_target(out)
        name, text = only_document(inputs, text_field, format, lines)
        lm = loading.load()
        (snapshot,) = lm.read([text], after=after, start_token=start_token, metadata={"file": name})
        snapshot.save(out)
        _say(f"Saved the state after {snapshot.n_tokens:,} tokens as {out}.")
    elif store is not None:
        fields = Fields(text_field, id_field or ("id" if id_keys else None), None, tuple(keep_field or ()))
        choices = Choices(fields, id_keys, every, kept, start_token)
        job = Job(inputs, store, choices, format=format, lines=lines, overwrite=overwrite)
        lm = loading.load(dtype=loading.dtype or job.earlier_dtype())
        if job.run(lm._reader, lm._snapshots.origin(after), _say).failed:
            raise Exit(3)


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"\s*-?\d{1,9}\s*(,\s*-?\d{1,9}\s*)*", text):
        raise UsageError(
            f"--layers is {text!r:.40}; give numbers with commas between them, such as 0,11 or -1."
        )
    return [int(part) for part in text.split(",")]


def _say(text: str) -> None:
    print(text, file=sys.stderr)
