"""What a set of scores looks like: their distribution, by group, and the rows at either end."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from rwkv_jax.data.durable import replacing
from rwkv_jax.data.ranges import RowFollower
from rwkv_jax.data.rows import read_rows
from rwkv_jax.data.writers import as_text, table_row
from rwkv_jax.display.words import printable, shortened
from rwkv_jax.errors import DataError, UsageError, how_to_install
from rwkv_jax.jobs.filtering.scored import Scored

_PERCENTILES = 1, 10, 25, 50, 75, 90, 99
_BINS, _MOST_GROUPS, _MOST_CURVES = 12, 30, 8


class Example(NamedTuple):
    cost: float  # Lower is better.
    place: int
    file: str
    row: int
    id: Any


@dataclasses.dataclass
class Report:
    """The values of one column, which are all held."""

    scored: Scored
    by: str
    highest: bool
    values: Float[np.ndarray, " N"]  # NaN for a row that failed, or has no value.
    groups: dict[str, np.ndarray]  # The values of the largest groups.
    group_count: int
    best: list[Example]
    worst: list[Example]

    def lines(self, width: int, inputs: Any = None) -> Iterator[str]:
        record, values = self.scored.record, _finite(self.values)
        failed = record["totals"]["failed"]
        yield printable(f"{self.scored}: {self.by} by {record['model']['name'] or 'an unnamed model'}")
        yield f"{len(self.values):,} rows, {failed:,} failed, {len(values):,} with a value"
        if not len(values):
            return
        marks = np.percentile(values, _PERCENTILES)
        yield f"mean {values.mean():.4g}, least {values.min():.4g}, most {values.max():.4g}"
        yield ", ".join(f"{p}% {mark:.4g}" for p, mark in zip(_PERCENTILES, marks, strict=True))
        yield ""
        yield from _histogram(values, width)
        if self.groups:
            yield "\n" + table_row("group", ["rows", "10%", "median", "90%"], {}, width).rstrip()
            for name, own in self.groups.items():
                known = _finite(own)
                spread = np.percentile(known, (10, 50, 90)).tolist() if len(known) else [None] * 3
                yield table_row(name, [len(own), *spread], {}, width).rstrip()
            if self.group_count > len(self.groups):
                yield f"and {self.group_count - len(self.groups):,} smaller groups"
        texts, problem = self._texts(inputs)
        for title, examples in (("Best", self.best), ("Worst", self.worst)) if self.best else ():
            yield f"\n{title}"
            for cost, place, file, row, id in examples:
                label = f"{file}:{row}" + ("" if id is None else f", id {as_text(id)}")
                yield shortened(printable(f"{-cost if self.highest else cost:10.4g}  {label}"), width)
                if place in texts:
                    yield shortened(printable(" " * 12 + texts[place][:width]), width)
        if problem:
            yield f"\nThe texts are not shown. {printable(problem)}"

    def plot(self, file: Path) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise UsageError(f"Plots need {how_to_install('plots')}") from error
        if not len(values := _finite(self.values)):
            raise UsageError(f"There is nothing to plot: no row has a value for {self.by!r}.")
        figure = Figure(figsize=(7, 4), layout="constrained")
        if (kind := file.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
            raise UsageError(f"Cannot draw {file}. End its name in .png, .svg or .pdf.")
        axes, edges = figure.subplots(), _edges(values, 60)
        curves = dict(itertools.islice(self.groups.items(), _MOST_CURVES)) or {"all": values}
        steps = [
            axes.stairs(np.histogram(_finite(own), edges)[0], edges, fill=not self.groups)
            for own in curves.values()
        ]
        axes.set_xlabel(printable(self.by), parse_math=False)
        axes.set_ylabel("rows")
        if self.groups:
            for text in axes.legend(steps, [" " + printable(name[-40:]) for name in curves]).get_texts():
                text.set_parse_math(False)
        with replacing(file) as draft:
            figure.savefig(draft, format=kind, dpi=120)

    def _texts(self, given: Any) -> tuple[dict[int, str], str | None]:
        """The examples' texts by their places, and why any are lacking."""
        texts: dict[int, str] = {}
        try:
            inputs = self.scored.inputs(given) if self.best else None
            for example in (*self.best, *self.worst) if inputs else ():
                assert inputs is not None
                file, _ = RowFollower([source.name for source in inputs.sources]).position(example.file, 0)
                self.scored.check(inputs, file)
                with closing(read_rows(inputs.sources[file], self.scored.fields, example.row)) as rows:
                    texts[example.place] = as_text(next(rows).text) or ""
        except DataError as error:
            return {}, str(error)
        return texts, None


def make_report(scored: Scored, by: str, highest: bool, group: str | None, count: int) -> Report:
    """`count` rows are shown from each end."""
    parts, codes, names = [np.zeros(0)], [np.zeros(0, np.int32)], dict[str, int]()
    ends: dict[int, list[Example]] = {1: [], -1: []}
    offset = 0
    for table in scored.tables("file", "row", "id", "error", by, *[group] if group else []):
        parts.append(values := scored.numbers(table, by))
        costs = -values if highest else values
        for sign, examples in ends.items():
            places = [
                i for i in np.argsort(sign * costs, kind="stable")[:count].tolist() if not np.isnan(costs[i])
            ]
            rows = table.select(["file", "row", "id"]).take(pa.array(places, pa.int64())).to_pylist()
            examples += [
                Example(costs[i], offset + i, r["file"], int(r["row"]), r["id"])
                for i, r in zip(places, rows, strict=True)
            ]
            examples[:] = sorted(examples, key=lambda example: (sign * example.cost, example.place))[:count]
        if group:
            labels = ("(none)" if x is None else as_text(x) or "" for x in table[group].to_pylist())
            codes.append(np.fromiter((names.setdefault(label, len(names)) for label in labels), np.int32))
        offset += len(table)
    values, code = np.concatenate(parts), np.concatenate(codes)
    largest, labelled = np.argsort(-np.bincount(code), kind="stable")[:_MOST_GROUPS], list(names)
    groups = {labelled[index]: values[code == index] for index in largest}
    return Report(scored, by, highest, values, groups, len(names), ends[1], ends[-1])


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _edges(values: np.ndarray, bins: int) -> np.ndarray:
    """They leave out the far ends, so that a few wild rows do not squeeze the rest into one bin."""
    return np.histogram_bin_edges(values, bins, tuple(np.percentile(values, (0.5, 99.5), method="nearest")))


def _histogram(values: np.ndarray, width: int) -> Iterator[str]:
    edges = _edges(values, _BINS)
    bars = [(f"below {edges[0]:.4g}", (values < edges[0]).sum())]
    bars += zip(
        (f"{a:.4g} to {b:.4g}" for a, b in itertools.pairwise(edges)),
        np.histogram(values, edges)[0],
        strict=True,
    )
    bars += [(f"above {edges[-1]:.4g}", (values > edges[-1]).sum())]
    room, most = min(max(width - 37, 1), 50), max(count for _, count in bars)
    for index, (label, count) in enumerate(bars):
        if count or 0 < index <= _BINS:
            yield f"{label:>22} {count:>12,} {'#' * -(-room * count // most)}".rstrip()
