"""Lookahead's slow weights on a noisy quadratic, beside the formula of Zhang et al. (2019).

The gradient is a(x - c), with c drawn anew at each step from a normal distribution.
"""

import jax
import jax.numpy as jnp
import numpy as np
from common import new_plot, save_plot

import minopt

A, SIGMA, K = 1.0, 1.0, 5


def predicted_variance(gamma, alpha):
    """With `alpha = 1` this is plain SGD's."""
    q = 1 - gamma * A
    fresh = alpha**2 * (1 - q ** (2 * K))
    return (
        (gamma * A * SIGMA) ** 2
        / (1 - q**2)
        * fresh
        / (fresh + 2 * alpha * (1 - alpha) * (1 - q**K))
    )


def simulated_variance(gamma, alpha=None, chains=20_000, steps=1000):
    """Each element is an independent run. Without `alpha`, of plain SGD."""
    sgd = minopt.sgd(gamma)
    opt_init, opt_update, get_params = sgd if alpha is None else minopt.lookahead(sgd, K, alpha)

    def step(i, state):
        c = SIGMA * jax.random.normal(jax.random.key(i), (chains,))
        return opt_update(i, A * (get_params(state) - c), state)

    state = jax.lax.fori_loop(0, steps, step, opt_init(jnp.zeros(chains)))
    return float(minopt.eval_params(state).var())


def main():
    axes = new_plot(xlabel="step size", ylabel="steady variance", yscale="log")
    axes.set_title("Lines: the formula. Dots: measured.")
    sizes, dense = np.linspace(0.1, 1.7, 6), np.linspace(0.1, 1.7, 100)
    for alpha in (None, 0.5, 0.2):
        label = f"lookahead, k={K}, α={alpha}" if alpha else "SGD"
        (line,) = axes.plot(dense, predicted_variance(dense, alpha or 1), label=label)
        measured = [simulated_variance(gamma, alpha) for gamma in sizes]
        axes.plot(sizes, measured, "o", color=line.get_color())
        error = np.abs(measured / predicted_variance(sizes, alpha or 1) - 1).max()
        print(f"{label}: within {error:.1%} of the formula")
    save_plot(axes, "lookahead_variance.png")


if __name__ == "__main__":
    main()
