"""Draws the plot of the page on speed, from that page's tables."""

import math
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).with_name("speed.md")


def speedups() -> dict[str, float]:
    """The step time of optax's best setting over minopt's, for each kind of work."""
    ratios, work, compact = {}, "", {}
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip(" *") for cell in line.split("|")[1:-1]]
        if len(cells) == 6:  # A contender's row names its work only if it is the first.
            if cells[0]:
                work, compact = cells[0].replace("`", ""), {}
            if cells[1].startswith("`moments"):
                compact[f"{work}, {cells[1].strip('`')}"] = float(cells[3] or 1)
            elif cells[1].startswith("optax"):
                for name, ours in (compact or {work: 1}).items():
                    ratios[name] = min(ratios.get(name, math.inf), float(cells[3]) / ours)
    return ratios


if __name__ == "__main__":
    ratios = dict(sorted(speedups().items(), key=lambda pair: pair[1]))
    axes = Figure((9, 11), layout="constrained").add_subplot(xscale="log", xlim=(0.13, 250))
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xticks(
        [0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"]
    )
    axes.set_xlabel("minopt's speed over optax's best, on two CPU cores")
    axes.figure.savefig(PAGE.with_suffix(".png"), dpi=100)
