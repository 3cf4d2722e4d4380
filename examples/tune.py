"""Tunes an optimizer's own numbers on the digits.

`adam` tunes Adam's step size and betas, by gradient through 100 training steps. `schedule` tunes a
step size and its decay over 2,000 steps, in four ways.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from common import Classifier, digits, new_plot, save_plot
from matplotlib.colors import LogNorm
from tqdm import tqdm, trange

import minopt
from minopt import meta

INNER_STEPS = 100


def settings(meta_params):
    """Any real meta-parameters give a valid Adam."""
    log_step_size, logits = meta_params
    b1, b2 = jax.nn.sigmoid(logits)
    return {"step_size": jnp.exp(log_step_size), "b1": b1, "b2": b2}


def adam(meta_params):
    return minopt.adam(**settings(meta_params))


def tune_adam():
    images, labels = map(jnp.asarray, digits()[0])
    model = Classifier(32)

    def problem(key):
        init_key, data_key = jax.random.split(key)
        batches = jax.random.randint(data_key, (INNER_STEPS, 64), 0, len(labels))
        return model.init(init_key), lambda p, i: model.loss(
            p, images[batches[i]], labels[batches[i]]
        )

    start = jnp.log(1e-3), jax.scipy.special.logit(jnp.array([0.9, 0.999]))
    objective = meta.build_metaobj(problem, adam, INNER_STEPS, lambda c: jnp.log(c[-20:].mean()))
    tuned, _ = meta.outer_loop(
        jax.random.key(0),
        start,
        objective,
        minopt.adam(minopt.cosine_decay(0.15, 150)),
        trange(150),
        batch_size=4,
        clip_value=1.0,
        mode="forward",  # Three meta-parameters cost three tangents, and no past states.
    )

    axes = new_plot(xlabel="step", ylabel="training loss, mean of 32 unseen runs", yscale="log")
    for name, meta_params in (("default", start), ("tuned", tuned)):
        curve = np.mean(
            meta.evaluate(adam(meta_params), problem, INNER_STEPS, jax.random.key(1), 32), 0
        )
        label = f"{name}: " + ", ".join(f"{k}={v:.6g}" for k, v in settings(meta_params).items())
        print(f"{label}; loss over the last 20 steps {curve[-20:].mean():.3f}")
        axes.plot(curve, label=label)
    save_plot(axes, "tune_adam.png")


HORIZON, WINDOW, RUNS, ONLINE_STEPS, WHOLE_RUNS = 2000, 50, 32, 400, 100
PROBLEM = meta.tasks.mlp(*digits()[0], widths=[16], batch_size=8)
# Base-10 logarithms of the step size and of its decay: where to start, and the grid.
START = jnp.array([-1.25, 2.0])
SIZES, DECAYS = np.linspace(-1.4, 0, 8), np.linspace(-0.5, 2.5, 7)
KEY, TEST_KEYS = jax.random.key(0), jax.random.split(jax.random.key(1), 8)


def sgd(logs):
    """By the end of a run, the step size has fallen by a factor of `1 + decay`."""
    step_size, decay = 10**logs
    return minopt.sgd(minopt.inverse_time_decay(step_size, HORIZON, decay))


objective = meta.build_metaobj(PROBLEM, sgd, HORIZON, jnp.mean)
mean_loss = jax.jit(lambda logs, keys: objective(logs, keys)[0])


def true_loss(logs):
    """The mean loss of whole runs, on problems that no method tunes on."""
    return float(mean_loss(jnp.asarray(logs), TEST_KEYS))


def outer_adam(step_size, steps):
    return minopt.adam(minopt.cosine_decay(step_size, steps), b2=0.99)


def replay(outer, store):
    """The meta-parameters after each update, from the meta-gradients that the loop saved."""
    init, update, get_params = outer
    state, path = init(START), [START]
    for i, gradient in zip(store["step"], store["mgrad"], strict=True):
        if np.isfinite(gradient).all():
            state = update(i, meta.clip(gradient, 1.0), state)
        path.append(get_params(state))
    return np.array(path)


# Each method returns its path, and the inner steps that it had spent at each point.
def online(estimator):
    outer = outer_adam(0.02, ONLINE_STEPS)
    _, store = meta.online_loop(
        KEY,
        START,
        PROBLEM,
        sgd,
        outer,
        trange(ONLINE_STEPS, desc=estimator),
        horizon=HORIZON,
        window=WINDOW,
        estimator=estimator,
        batch_size=RUNS,
        sigma=0.05,
        save_every=1,
        clip_value=1.0,
    )
    # The warm-up, which gives the runs their different ages, counts as spent too.
    lanes = RUNS // 2 if estimator == "persistent" else RUNS
    warm_up = HORIZON // WINDOW * (lanes - 1) // lanes
    return replay(outer, store), RUNS * WINDOW * (warm_up + np.arange(ONLINE_STEPS + 1))


def whole_runs():
    outer, steps = outer_adam(0.05, WHOLE_RUNS), trange(WHOLE_RUNS, desc="outer_loop")
    _, store = meta.outer_loop(
        KEY, START, objective, outer, steps, save_every=1, clip_value=1.0, mode="forward"
    )
    return replay(outer, store), HORIZON * np.arange(WHOLE_RUNS + 1)


def random_search():
    """Tries points within the grid's bounds, with one run each, and keeps the best so far."""
    low, high = (SIZES[0], DECAYS[0]), (SIZES[-1], DECAYS[-1])
    points = np.random.default_rng(0).uniform(low, high, (WHOLE_RUNS, 2))
    losses = np.array([mean_loss(point, KEY) for point in tqdm(points, desc="random search")])
    counts = np.arange(1, WHOLE_RUNS + 1)
    return points[[np.nanargmin(losses[:count]) for count in counts]], HORIZON * counts


def steps_needed(path, spent, target):
    """The inner steps from which the path stays under `target`, judged at up to 20 points."""
    needed = None
    for i in np.unique(np.geomspace(1, len(path) - 1, 20).round().astype(int))[::-1]:
        if not true_loss(path[i]) <= target:
            break
        needed = spent[i]
    return needed


def tune_schedule():
    grid = np.array([[true_loss([x, y]) for x in SIZES] for y in tqdm(DECAYS, desc="grid")])
    row, column = np.unravel_index(np.nanargmin(grid), grid.shape)
    best = grid[row, column]
    axes = new_plot(xlabel="log10 of the step size", ylabel="log10 of the decay")
    levels = best * np.geomspace(1, np.nanmax(grid) / best, 30)
    shading = axes.contourf(SIZES, DECAYS, grid, levels, norm=LogNorm(), cmap="Greys")
    axes.figure.colorbar(shading, label="mean loss of a run", ticks=[0.2, 0.5, 1, 2], format="%g")
    axes.plot(SIZES[column], DECAYS[row], "r*", markersize=12, label=f"grid's best: {best:.3f}")

    results = {name: online(name) for name in ("persistent", "truncated")}
    results |= {"outer_loop": whole_runs(), "random search": random_search()}
    for name, (path, spent) in results.items():
        needed = steps_needed(path, spent, 1.05 * best)
        final, (step_size, decay) = true_loss(path[-1]), 10 ** path[-1]
        print(
            f"{name}: step size {step_size:.3g}, decay {decay:.3g}, loss {final:.4f} "
            f"({final / best - 1:+.1%} from the grid's best) after {spent[-1]:,} inner steps; "
            + ("not within 5%" if needed is None else f"stays within 5% from {needed:,}")
        )
        style = "x" if name == "random search" else "-o"
        axes.plot(*path.T, style, markevery=[-1], label=f"{name}: {final:.3f}")
    axes.plot(*START, "wo", markeredgecolor="black", label="start")
    save_plot(axes, "tune_schedule.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["adam", "schedule"], default="adam")
    {"adam": tune_adam, "schedule": tune_schedule}[parser.parse_args().what]()
