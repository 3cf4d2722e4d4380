"""The fewest steps and seconds in which each rule reaches tuned Muon's held-out loss.

It reads the settings that tune_rules.py has stored, and draws time_to_loss.png.
"""

import math
import statistics
import time
from pathlib import Path

import harness
import jax
from matplotlib.figure import Figure
from training import STRIDE, Run

from examples import tuned

SEEDS = (1, 2, 3, 4)
MOST_STEPS = 1200
# Each rule's title, and the length of schedule at which its search begins.
RULES = {
    "muon": ("Muon", tuned.STEPS),
    "record": ("The record", 300),
    "soap_muon": ("SOAP before Muon", 300),
    "soap": ("SOAP", 400),
    "normuon": ("NorMuon", 320),
    "hyperball": ("Hyperball", 320),
    "outer_nesterov": ("Outer Nesterov step", 340),
    "optax_muon": ("optax's Muon", 320),
    "optax_adamw": ("optax's AdamW", 600),
}


def time_in_turn(runs: dict[str, Run]) -> list[dict[str, float]]:
    """Takes the runs' first steps in rounds, and gives the seconds of a step in each round."""
    rounds = []
    for count in range(STRIDE, min(steps for _, steps in RULES.values()) + 1, STRIDE):
        rounds.append({})
        for name, run in runs.items():
            start = time.perf_counter()
            run.state(count, RULES[name][1])
            rounds[-1][name] = (time.perf_counter() - start) / STRIDE
    return rounds


def fewest_steps(run: Run, target: float) -> tuple[float, int]:
    """The length of schedule that ends at `target`, and the shortest one run that ends below it.

    The first is interpolated between a run that reaches the target and one that does not. It is
    infinite if no run reaches it.
    """
    steps = RULES[run.name][1]
    gap, excess = STRIDE * round(steps / 8 / STRIDE), run.loss(steps, steps) - target
    while excess:
        other = steps + gap if excess > 0 else steps - gap
        if other > MOST_STEPS or math.isnan(excess):
            return math.inf, steps
        other_excess = run.loss(other, other) - target
        if excess * other_excess < 0:
            return steps + (other - steps) * excess / (excess - other_excess), max(steps, other)
        steps, excess = other, other_excess
    return steps, steps


def spread(values: list[float], digits: int) -> str:
    mean, low, high = (f"{f(values):.{digits}f}" for f in (statistics.mean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"


def plot(curves: dict[str, dict[int, float]], step_seconds: dict[str, float]) -> None:
    figure = Figure((10, 4.5), layout="constrained")
    whole, end = figure.subplots(1, 2)
    target, seconds = curves["muon"][tuned.STEPS], tuned.STEPS * step_seconds["muon"]
    for axes in (whole, end):
        for name, curve in curves.items():
            times = [count * step_seconds[name] for count in curve]
            style = {"linestyle": "--" if name.startswith("optax") else "-", "marker": "o"}
            axes.plot(times, list(curve.values()), label=RULES[name][0], markevery=[-1], **style)
        axes.axhline(target, color="black", linewidth=0.8)
        axes.set_xlabel("seconds on two CPU cores")
        axes.grid(alpha=0.3)
    whole.set(title=f"Seed {SEEDS[0]}", ylabel="held-out loss", ylim=(target - 0.1, 2.6))
    end.set(title="The ends of the runs", xlim=(0.7 * seconds, 1.65 * seconds))
    end.set_ylim(target - 0.08, target + 0.16)
    whole.legend()
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)


def main() -> None:
    harness.print_machine("optax")
    harness.header("Seed", "Muon's loss", *(title for title, _ in RULES.values()))
    start, rounds, curves = time.perf_counter(), [], {}
    steps: dict[str, list[float]] = {name: [] for name in RULES}
    for seed in SEEDS:
        runs = {name: Run(name, tuned.settings(name), seed) for name in RULES}
        rounds += time_in_turn(runs)
        target = runs["muon"].loss(tuned.STEPS, tuned.STEPS)
        for name, run in runs.items():
            fewest, length = fewest_steps(run, target)
            steps[name].append(fewest)
            if seed == SEEDS[0]:
                curves[name] = {n: run.loss(n, length) for n in range(STRIDE, length + 1, STRIDE)}
        harness.row([seed, f"{target:.3f}", *(f"{steps[name][-1]:.0f}" for name in RULES)])

    muons_step = statistics.median(times["muon"] for times in rounds)
    costs = {name: statistics.median(t[name] / t["muon"] for t in rounds) for name in RULES}
    titles = "Steps", "Steps over Muon's", "Cost of a step", "Seconds", "Seconds over Muon's"
    harness.header("Rule", *titles, "Bytes for each weight")
    for name, (title, _) in RULES.items():
        mean, shares = statistics.mean(steps[name]), [n / tuned.STEPS for n in steps[name]]
        cells = [f"{mean:.0f}", spread(shares, 2), f"{costs[name]:.2f}"]
        cells += [f"{mean * costs[name] * muons_step:.1f}"]
        cells += [spread([share * costs[name] for share in shares], 2)]
        params, state = (sum(x.nbytes for x in jax.tree.leaves(t)) for t in runs[name].state(0, 0))
        harness.row([title, *cells, f"{4 * (state / params - 1):.1f}"])
    plot(curves, {name: cost * muons_step for name, cost in costs.items()})
    print(f"\nMuon's step takes {harness.seconds(muons_step)}.")
    print(f"This took {(time.perf_counter() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
