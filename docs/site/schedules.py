"""Plots each schedule, under the call that makes it."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import minopt

CALLS = [
    "constant(0.5)",
    "exponential_decay(1.0, 25, 0.5)",
    "inverse_time_decay(1.0, 20, 1.0, staircase=True)",
    "polynomial_decay(1.0, 80, 0.1)",
    "cosine_decay(1.0, 80)",
    "piecewise_constant([40, 70], [1.0, 0.5, 0.1])",
    "warmup(cosine_decay(1.0, 80), 20)",
    "join_schedules(\n[warmup(1.0, 10), polynomial_decay(1.0, 25, 0.0)], [75])",
]

PAGE = f"""# The schedules, plotted

![Each schedule's value over its first 100 steps](schedules.png)

Their formulas are in [the reference](/docs/reference.md), and on their own pages:
{", ".join(f"`{call.partition('(')[0]}`" for call in CALLS)}.
"""


def plot(path: Path) -> None:
    figure, steps = Figure(figsize=(9, 9), layout="constrained"), np.arange(101)
    panels = figure.subplots(len(CALLS) // 2, 2, sharex=True, sharey=True)
    for panel, call in zip(panels.flat, CALLS, strict=True):
        schedule = eval(call, dict(vars(minopt)))  # So a title cannot differ from its curve.
        panel.plot(steps, [schedule(i) for i in steps])
        panel.set_title(call, family="monospace", fontsize=9)
        panel.grid(alpha=0.3)
    figure.supxlabel("Step")
    figure.supylabel("Value")
    figure.savefig(path, dpi=150)
