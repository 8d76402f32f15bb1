"""The options that the commands over a corpus share."""

from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Files, folders, globs, URLs, or - for standard input.")
]
TextField = Annotated[str, Option(help="The field that holds the text, or its token ids.")]
IdField = Annotated[str | None, Option(help="The field to copy to `id`. [default: id, if there is one]")]
KeepField = Annotated[list[str] | None, Option(help="A field to copy to the output. May be repeated.")]
Follows = Annotated[
    str | None,
    Option("--after", metavar="SNAPSHOT", help="A snapshot or tuned state that every text follows."),
]
Format = Annotated[
    str | None, Option(help="jsonl, json, parquet, arrow, csv, tsv or txt. [default: by suffix]")
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on Ray: local, auto, or a cluster's HOST:PORT.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Start again, whatever the output holds.")]
Lines = Annotated[bool, Option("--lines", help="Make each line of a text file a document.")]
