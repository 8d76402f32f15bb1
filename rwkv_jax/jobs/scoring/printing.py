"""Scores on standard output: a table on a terminal, and JSON Lines elsewhere."""

import collections
import shutil
import sys
from typing import Any

from tqdm import tqdm

from rwkv_jax.data.ranges import Span
from rwkv_jax.data.sources import Source
from rwkv_jax.data.writers import Rows, json_lines, table_row
from rwkv_jax.jobs.journal import Record
from rwkv_jax.jobs.scoring.corpus import Scorer
from rwkv_jax.jobs.scoring.summary import totals_of

# A terminal's columns, and their headings.
_SHOWN = {
    "n_tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "bits_per_byte": "bits/byte",
}
_UNSAID = {"file", "row", "id", "n_bytes", "greedy", *_SHOWN}


def print_scores(scorer: Scorer, sources: list[Source], span: Span) -> Record:
    """Returns the totals."""
    for_people, width = sys.stdout.isatty(), shutil.get_terminal_size().columns
    totals: collections.Counter[str] = collections.Counter()
    if for_people:
        print(table_row("id or row", list(_SHOWN.values()), {}, width), end="")

    def shown(row: dict[str, Any]) -> str:
        place = f"{row['file']}:{row['row']}" if len(sources) > 1 else row["row"]
        notes = {name: value for name, value in row.items() if name not in _UNSAID}
        return table_row(
            place if row["id"] is None else row["id"], [row[name] for name in _SHOWN], notes, width
        )

    def write(rows: Rows, *_: object) -> None:
        if rows:
            totals.update(totals_of(rows))
            tqdm.write("".join(map(shown, rows)) if for_people else json_lines(rows), end="")
            sys.stdout.flush()

    scorer.score(sources, span, write, interval=0)
    return dict(totals)
