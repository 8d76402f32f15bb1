"""A run's figures: a CSV row a step, and a plot of the loss."""

import csv
import os
import warnings
from pathlib import Path
from typing import TextIO

from rwkv_jax.errors import how_to_install

COLUMNS = "step", "tokens", "loss", "valid_loss", "learning_rate", "gradient_norm", "tokens_per_second"


class Metrics:
    def __init__(self, file: TextIO, size: int) -> None:
        """`file` is open for appending. Beyond `size` are steps that the checkpoint does not have."""
        file.truncate(min(size, file.tell()))
        self._file, self._rows = file, csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.seek(0, os.SEEK_END):
            self._rows.writeheader()

    def add(self, **figures: float | None) -> None:
        self._rows.writerow({name: f"{x:.9g}" if isinstance(x, float) else x for name, x in figures.items()})
        self._file.flush()

    def synced_size(self) -> int:
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()


def plot_loss(metrics: Path, picture: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        warnings.warn(f"A loss plot needs {how_to_install('plots')}", stacklevel=1)
        return
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for column, label, marker in (("loss", "training", ""), ("valid_loss", "validation", "o")):
        with metrics.open(newline="", encoding="utf-8") as file:
            points = [(int(row["step"]), float(row[column])) for row in csv.DictReader(file) if row[column]]
        if points:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker, linewidth=1)
    axes.set(xlabel="step", ylabel="loss, in nats a token")
    axes.legend()
    figure.savefig(picture, dpi=120)
