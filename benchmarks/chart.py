"""Draw docs/speed.png from the tables in docs/performance.md that have a peer and a ratio.

python benchmarks/chart.py
"""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"fla": ("flash-linear-attention", "#0072b2"), "`rwkv`": ("the rwkv package", "#e69f00")}


def comparisons(page: str) -> Iterator[tuple[str, str, float]]:
    """Each row's label, peer and ratio."""
    for section in page.split("\n## ")[1:]:
        title, *lines = section.splitlines()
        for cells in ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines):
            if len(cells) > 2 and (peer := cells[-2].partition(":")[0]) in PEERS:
                yield f"{title}: {cells[0].replace('`', '')}", peer, float(cells[-1])


def main() -> None:
    rows = list(comparisons((DOCS / "performance.md").read_text(encoding="utf-8")))
    figure = Figure(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for peer, (name, colour) in PEERS.items():
        ratios = {place: ratio for place, (_, other, ratio) in enumerate(rows) if other == peer}
        bars = axes.barh(list(ratios), list(ratios.values()), color=colour, label=f"against {name}")
        axes.bar_label(bars, padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    axes.set_xlabel("Times as fast as the peer (on one H100, except on a CPU)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
