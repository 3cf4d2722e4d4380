"""Tunes the rules of time_to_loss.py on seed 0, and writes examples/tuned.json.

Each rule gets the same number of runs of a search that changes one setting at a time. Results are
kept in out/tuning.json, so a second call goes on from the first. Delete that to start afresh.
"""

import argparse
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path

from training import Run, Settings

from examples import tuned

SEED, RUNS, FACTOR = 0, 20, 1.5
LOG = Path("out/tuning.json")
MOMENTA = {"b1", "b2", "first_b1", "adam_b2", "average", "mass"}  # Their distance from 1 is scaled.

# Where each search begins. It takes the settings in this order.
SCHEDULE = dict(cooldown=0.5, final=0.15, average=0.92, first_b1=0.7, adam_b2=0.97, warmup=3)
STARTS = {
    "muon": dict(step_size=0.042, adam_step_size=0.02, b1=0.8, weight_decay=0.1),
    "record": dict(step_size=0.03, adam_step_size=0.028, b1=0.85, floor=1.1, weight_decay=0.025),
    "soap_muon": dict(step_size=0.042, adam_step_size=0.028, b1=0.8, weight_decay=0.1),
    "soap": dict(step_size=0.015, adam_step_size=0.028, warmup=30, b1=0.85, weight_decay=0.2),
    "normuon": dict(step_size=0.042, adam_step_size=0.02, b1=0.8, weight_decay=0.1),
    "hyperball": dict(step_size=0.03, adam_step_size=0.04, b1=0.9),
    "outer_nesterov": dict(
        step_size=0.021, adam_step_size=0.04, b1=0.9, size=0.7, mass=0.5, weight_decay=0.1
    ),
    "optax_adamw": dict(
        step_size=0.006, adam_step_size=0.02, warmup=100, b1=0.85, weight_decay=0.1
    ),
}
STARTS = {name: s | SCHEDULE | s for name, s in STARTS.items()}
for name in ("record", "soap_muon", "soap", "normuon"):
    STARTS[name]["b2"] = 0.975
STARTS["record"]["first_b1"] = 0.85
del STARTS["optax_adamw"]["first_b1"]


def scaled(s: Settings, key: str, factor: float) -> Settings:
    value = max(1 - (1 - s[key]) / factor, 0) if key in MOMENTA else s[key] * factor
    return s | {key: float(f"{min(value, 1) if key == 'cooldown' else value:.3g}")}


def candidates(losses: dict[str, float], start: Settings) -> Iterator[Settings]:
    """Scales each setting up for as long as that helps, or else down. The caller fills `losses`."""
    yield (best := start)
    for key in itertools.cycle(start):
        for factor in (FACTOR, 1 / FACTOR):
            before = best
            while True:
                yield (new := scaled(best, key, factor))
                if not losses[json.dumps(new)] < losses[json.dumps(best)]:
                    break
                best = new
            if best is not before:
                break


def tune(name: str, runs: int) -> Settings:
    """The best settings of `runs` runs, or of fewer if no single change helps any more."""
    steps = 2 * tuned.STEPS if name == "optax_adamw" else tuned.STEPS
    log = json.loads(LOG.read_text()) if LOG.exists() else {}
    known, losses = log.setdefault(name, {}), {}
    for s in itertools.islice(candidates(losses, STARTS[name]), 10 * runs):
        if (text := json.dumps(s)) not in known:
            loss = Run(name, s, SEED).loss(steps, steps)
            known[text] = loss if math.isfinite(loss) else math.inf
            LOG.write_text(json.dumps(log, indent=1))
            print(f"{name}, run {len(losses) + 1}: {loss:.4f} with {text}", flush=True)
        losses[text] = known[text]
        if len(losses) == runs:
            break
    return json.loads(min(losses, key=losses.__getitem__))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", default=list(STARTS))
    parser.add_argument("--runs", type=int, default=RUNS)
    args = parser.parse_args()
    if unknown := set(args.rules) - set(STARTS):
        parser.error(f"unknown rules {sorted(unknown)}; choose from {list(STARTS)}")
    LOG.parent.mkdir(exist_ok=True)
    for name in args.rules:
        tuned.SETTINGS[name] = tune(name, args.runs)
        tuned.FILE.write_text(json.dumps(tuned.SETTINGS, indent=2) + "\n")
