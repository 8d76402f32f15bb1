"""`rwkv-jax filter` and `rwkv-jax report`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.corpora import Overwrite, Ray

Scores = Annotated[str, Argument(metavar="SCORES", help="The output of `rwkv-jax score`.")]
By = Annotated[str, Option(metavar="COLUMN", help="A column of the scores, or a field that they kept.")]
Highest = Annotated[
    bool | None, Option("--highest/--lowest", help="Which are best. [default: lowest, except of logprob]")
]
Moved = Annotated[
    list[str] | None,
    Option("--inputs", help="The files that were scored, if they are elsewhere now. May be repeated."),
]


def filter(
    scores: Scores,
    out: Annotated[
        str, Option("-o", "--out", help="A .parquet, .jsonl[.gz|.zst] or .csv file, or a folder or its URL.")
    ],
    best: Annotated[
        float | None, Option(metavar="FRACTION", help="Keep this share of the rows, such as 0.25.")
    ] = None,
    min: Annotated[float | None, Option(help="Keep only rows whose value is at least this.")] = None,
    max: Annotated[float | None, Option(help="Keep only rows whose value is at most this.")] = None,
    by: By = "bits_per_byte",
    highest: Highest = None,
    against: Annotated[
        str | None, Option(metavar="OTHER_SCORES", help="Subtract another model's scores of the same rows.")
    ] = None,
    inputs: Moved = None,
    overwrite: Overwrite = False,
    ray: Ray = None,
) -> None:
    """Write the rows of a corpus that its scores favour. Run the same command again to resume."""
    from rwkv_jax.jobs.filtering.job import filter_files

    rule = {"best": best, "min": min, "max": max}
    done = filter_files(
        scores,
        out,
        **rule,
        by=by,
        highest=highest,
        against=against,
        inputs=inputs or None,
        overwrite=overwrite,
        ray=ray,
    )
    print(done, file=sys.stderr)


def report(
    scores: Scores,
    by: By = "bits_per_byte",
    highest: Highest = None,
    group: Annotated[
        str | None,
        Option(metavar="FIELD", help="Also show each file, or each value of a kept field. [default: file]"),
    ] = None,
    rows: Annotated[int, Option(min=0, help="How many of the best and of the worst rows to show.")] = 3,
    plot: Annotated[Path | None, Option(metavar="PICTURE", help="A .png, .svg or .pdf file to draw.")] = None,
    inputs: Moved = None,
) -> None:
    """Show how a corpus's scores are distributed, with its best and worst rows."""
    from rwkv_jax.jobs.filtering.choice import is_highest_best
    from rwkv_jax.jobs.filtering.report import make_report
    from rwkv_jax.jobs.filtering.scored import Scored

    scored = Scored(scores)
    group = group or ("file" if len(scored.record["inputs"]) > 1 else None)
    found = make_report(scored, by, is_highest_best(by, highest), group, rows)
    if plot:
        found.plot(plot)
    # The terminal may not have every character that the corpus has.
    text, encoding = (
        "\n".join(found.lines(shutil.get_terminal_size().columns, inputs or None)),
        sys.stdout.encoding,
    )
    print(text.encode(encoding, "backslashreplace").decode(encoding))
