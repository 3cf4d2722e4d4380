"""Steps and seconds to tuned AdamW's final held-out loss, on the example's transformer.

Each rule runs at the example's step size, at a third of it and at three times it on one seed,
and the best of these runs on three. Give names of rules to run only those, beside AdamW.
"""

import functools
import statistics
import sys
from typing import Any

import harness
import jax
import numpy as np

import minopt
from examples import char_model

STEPS, BATCH, SEEDS = 800, 16, (0, 1, 2)
SWEEP = (1 / 3, 1, 3)
TRAINING, HELD_OUT = char_model.load_text()
HELD_OUT = char_model.windows(HELD_OUT, 128, seed=0)
gradient, loss = jax.jit(jax.grad(char_model.loss)), jax.jit(char_model.loss)


@functools.cache
def curve(name: str, step_size: float, seed: int) -> dict[int, float]:
    """The held-out loss after every 20 steps."""
    init, update, get_params = char_model.make_optimizer(name, step_size, STEPS)
    state, losses = init(char_model.init(seed)), {}
    for i in range(STEPS):
        batch = char_model.windows(TRAINING, BATCH, (seed, i))
        state = update(i, gradient(get_params(state), batch), state)
        if (i + 1) % 20 == 0:
            losses[i + 1] = float(loss(minopt.eval_params(state), HELD_OUT))
    return losses


def contender(name: str, layers: int, whole: bool = True) -> harness.Contender:
    opt, params = char_model.make_optimizer(name, 1e-3, STEPS), char_model.init(0, layers)
    if not whole:
        update = jax.jit(lambda i, state, grads: opt.update_fn(i, grads, state), donate_argnums=1)
        return harness.Contender(update, opt.init_fn(params), (params,))
    step = minopt.make_step(opt, char_model.loss)
    batch = char_model.windows(TRAINING, BATCH, 0)
    return harness.Contender(lambda *args: step(*args)[1], opt.init_fn(params), (batch,))


def size(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def main(chosen: list[str]) -> None:
    if unknown := set(chosen) - set(char_model.STEP_SIZES):
        sys.exit(f"unknown rules {sorted(unknown)}; choose from {list(char_model.STEP_SIZES)}")
    harness.print_machine()
    names = [name for name in char_model.STEP_SIZES if name in {"adamw", *(chosen or [name])}]
    params, best = char_model.init(0), {}
    print(f"{size(params) // 4:,} weights, {len(TRAINING):,} training characters")
    harness.header("Final loss at", "Step size", "A third of it", "It", "Three times it")
    for name in names:
        middle = char_model.STEP_SIZES[name]
        finals = [curve(name, factor * middle, 0)[STEPS] for factor in SWEEP]
        best[name] = SWEEP[np.nanargmin(finals)] * middle
        harness.row([name, f"{middle:.3g}", *(f"{value:.3f}" for value in finals)])

    times = harness.race({n: functools.partial(contender, n, 2) for n in names}, 10, first_calls=1)
    harness.header("Rule", "Final loss", "Steps to target", "Seconds to target", "Bytes per weight")
    for name in names:
        runs = [curve(name, best[name], seed) for seed in SEEDS]
        targets = [curve("adamw", best["adamw"], seed)[STEPS] for seed in SEEDS]
        steps = [
            next((step for step, value in run.items() if value <= target), None)
            for run, target in zip(runs, targets, strict=True)
        ]
        mean = None if None in steps else statistics.mean(steps)
        state = char_model.make_optimizer(name, 1e-3, STEPS).init_fn(params)
        cells = [
            f"{statistics.mean(run[STEPS] for run in runs):.3f}",
            f"{mean:.0f}" if mean else f"Not reached on {steps.count(None)} of {len(steps)} seeds",
            f"{mean * times[name].step:.1f}" if mean else "",
            f"{4 * (size(state) / size(params) - 1):.1f}",
        ]
        harness.row([name, *cells])

    harness.race_header()
    for work, whole in (("Whole step, 12 layers", True), ("Update, 12 layers", False)):
        makers = {n: functools.partial(contender, n, 12, whole) for n in ("adamw", "muon", "soap")}
        harness.report(work, harness.race(makers, 10, first_calls=1, rounds=3))


if __name__ == "__main__":
    main(sys.argv[1:])
