"""Trains a small recurrent optimizer on quadratics, and compares it with tuned classics."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from common import new_plot, save_plot
from tqdm import trange

import minopt
from minopt import meta

HIDDEN, INNER_STEPS, OUTER_STEPS = 8, 50, 3000
PROBLEM = meta.tasks.quad(10, -2, 0)


@minopt.optimizer
def learned(weights):
    """Each coordinate has its own hidden state in one gated recurrent cell."""

    def init(x):
        return x, jnp.zeros((*x.shape, HIDDEN))

    def update(i, g, state):
        x, hidden = state
        inputs = jnp.concatenate([hidden, g[..., None]], axis=-1)
        keep = jax.nn.sigmoid(inputs @ weights["gate"] + weights["gate_bias"])
        hidden = keep * hidden + (1 - keep) * jnp.tanh(inputs @ weights["cell"])
        return x - hidden @ weights["readout"], hidden

    return init, update, lambda state: state[0]


def initial_weights(key):
    gate, cell = 0.1 * jax.random.normal(key, (2, HIDDEN + 1, HIDDEN))
    cell = cell.at[-1].set(0.5)  # It starts as a cautious descent with momentum.
    return {
        "gate": gate,
        "gate_bias": jnp.linspace(-2, 2, HIDDEN),
        "cell": cell,
        "readout": jnp.full(HIDDEN, 0.1),
    }


def score(curves):
    """The mean log loss, so that late steps count as much as early ones."""
    return jnp.log(curves + 1e-10).mean()


def best_on_grid(rule, grid, key):
    objective = meta.build_metaobj(PROBLEM, lambda values: rule(*values), INNER_STEPS, score)
    value = jax.jit(lambda values: objective(values, jax.random.split(key, 128))[0])
    settings = list(itertools.product(*grid))
    return settings[np.nanargmin([value(values) for values in settings])]


def main():
    init_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
    weights, store = meta.outer_loop(
        train_key,
        initial_weights(init_key),
        meta.build_metaobj(PROBLEM, learned, INNER_STEPS, score),
        minopt.adam(minopt.cosine_decay(1e-2, OUTER_STEPS)),
        trange(OUTER_STEPS),
        batch_size=32,
        clip_value=1.0,
    )
    print(f"Skipped {store['skipped']} updates")

    sizes, decays = np.geomspace(0.03, 4, 30), np.linspace(0.3, 0.95, 14)
    contenders = {"learned": learned(weights)}
    for rule, grid in (
        (minopt.momentum, (sizes, decays)),
        (minopt.adam, (sizes, decays, [0.9, 0.99, 0.999])),
    ):
        values = best_on_grid(rule, grid, train_key)
        contenders[f"{rule.__name__}({', '.join(f'{v:.3g}' for v in values)})"] = rule(*values)

    axes = new_plot(
        xlabel="step", ylabel="loss, geometric mean of 256 unseen problems", yscale="log"
    )
    for name, opt in contenders.items():
        curves = meta.evaluate(opt, PROBLEM, INNER_STEPS, test_key, 256)
        typical = np.exp(np.log(curves + 1e-10).mean(0))
        print(f"{name}: mean log loss {score(curves):.2f}, final loss {typical[-1]:.1e}")
        axes.plot(typical, label=name)
    save_plot(axes, "learned_optimizer.png")


if __name__ == "__main__":
    main()
