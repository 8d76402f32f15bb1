"""Plots of plain arrays. They take their background and text colours from matplotlib's current style."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from rwkv_jax.display.words import counted, shortened, visible
from rwkv_jax.errors import UsageError, how_to_install

_MOST_NUMBERS, _MOST_LABELS, _MOST_POINTS = 12, 48, 100


def by_head(
    values: Float[np.ndarray, "L H"],
    layers: Sequence[int],
    title: str,
    unit: str,
    ax: Any,
    *,
    log: bool = False,
) -> Any:
    """A map with a row for each layer, the first at the bottom, and a column for each head."""
    if not values.size:
        raise UsageError("There is nothing to plot: none of these layers has a recurrent state.")
    rows, columns = values.shape
    ax = _axes(ax, (min(2.6 + 0.5 * columns, 9), min(1.3 + 0.4 * rows, 7)))
    usable = values[np.isfinite(values) & (values > 0)]
    log = log and bool(usable.size)
    limits = {"vmin": usable.min() if log else 0, "vmax": usable.max() if usable.size else 1}
    shown = np.clip(values, limits["vmin"], limits["vmax"])  # An endless memory takes the strongest colour.
    image = ax.imshow(shown, "viridis", "log" if log else "linear", aspect="auto", origin="lower", **limits)
    bar = ax.figure.colorbar(image, ax=ax, label=unit)
    if log:
        from matplotlib.ticker import LogFormatter

        bar.ax.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    ax.set(title=title, xlabel="head", ylabel="layer")
    ax.set_xticks(range(0, columns, -(-columns // 16)))
    step = -(-rows // 16)
    ax.set_yticks(range(0, rows, step), map(str, layers[::step]))
    if max(rows, columns) <= _MOST_NUMBERS:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if image.norm(shown[row, column]) < 0.6 else "black"
            text = f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")
    return ax


def attention(weights: Float[np.ndarray, "T T"], tokens: Sequence[str], title: str, ax: Any) -> Any:
    side = float(np.clip(1.5 + 0.17 * len(tokens), 4, 8))
    ax = _axes(ax, (side + 1, side))
    # A head's output is normalised, so only the sizes within a row mean anything.
    shown = weights / np.maximum(np.abs(weights).max(1, keepdims=True), np.finfo(np.float32).tiny)
    future = ~np.tri(len(tokens), dtype=bool)
    image = ax.imshow(np.ma.array(shown, mask=future), "RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="weight, over the largest in its row", shrink=0.7)
    ax.set(title=title, xlabel="the token that is recalled", ylabel="the token that is being read")
    if len(tokens) <= _MOST_LABELS:
        labels = [shortened(visible(token), 14) for token in tokens]
        ax.set_xticks(range(len(tokens)), labels, rotation=90, **_PLAIN)
        ax.set_yticks(range(len(tokens)), labels, **_PLAIN)
    return ax


# A token is neither mathematics nor TeX, whatever it holds.
_PLAIN = {"parse_math": False, "usetex": False, "fontsize": "small"}


def loss_by_position(logprobs: Sequence[np.ndarray], ax: Any, label: str | None) -> Any:
    """The mean over the texts that reach each position, in bins where there are many positions."""
    if not (length := max(map(len, logprobs), default=0)):
        raise UsageError("There is nothing to plot: no token was scored.")
    width = -(-length // _MOST_POINTS)
    bins = np.concatenate([np.arange(len(row)) // width for row in logprobs])
    losses = -np.concatenate(logprobs)
    bins, losses = bins[np.isfinite(losses)], losses[np.isfinite(losses)]
    counts = np.bincount(bins)
    reached = np.flatnonzero(counts)
    means = np.bincount(bins, losses)[reached] / counts[reached]
    ax = _axes(ax, (7, 3))
    (line,) = ax.plot(reached * width + (width - 1) / 2, means, marker=".", linewidth=1.2)
    binned = f", in bins of {width}" * (width > 1)
    ax.set(title="Loss by position", xlabel=f"position{binned}", ylabel="nats a token")
    ax.grid(alpha=0.25)
    line.set_label(
        counted(len(logprobs), "text") if label is None else " " * str(label).startswith("_") + str(label)
    )
    for text in ax.legend().get_texts():
        text.set(**_PLAIN)
    return ax


def _axes(ax: Any, size: tuple[float, float]) -> Any:
    try:
        from matplotlib import axes
    except ImportError as error:
        raise UsageError(f"Plots need {how_to_install('plots')}") from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, axes.Axes):
        raise UsageError(f"`ax` must be one matplotlib Axes, and is a {type(ax).__name__}.")
    return ax
