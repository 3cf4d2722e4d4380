"""Draws the plot of the manual's page on speed, from that page's tables."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "measurements" / "speed.md"


def speedups() -> dict[str, float]:
    """optax's step time over minopt's, for each kind of work."""
    rows = re.findall(r"^\| (.*?) \|.*(?:\| |<br>)optax \*\*([\d.]+)", PAGE.read_text(), re.M)
    return {work.replace("`", ""): float(ratio) for work, ratio in rows}


if __name__ == "__main__":
    ratios = dict(sorted(speedups().items(), key=lambda pair: pair[1]))
    axes = Figure((8, 6.5), layout="constrained").add_subplot(xscale="log", xlim=(0.45, 250))
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_xlabel("minopt's speed over optax's, on two CPU cores")
    axes.figure.savefig(PAGE.with_suffix(".png"), dpi=100)
