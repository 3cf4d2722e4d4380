"""Lookahead's slow weights on a noisy quadratic, beside the formula of Zhang et al. (2019).

The gradient is a(x - c), with c drawn anew at each step from a normal distribution.
"""

import jax
import jax.numpy as jnp
import pytest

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


def simulated_variance(gamma, alpha, chains=20_000, steps=200):
    """Each element is an independent run."""
    opt_init, opt_update, get_params = minopt.lookahead(minopt.sgd(gamma), K, alpha)

    def step(i, state):
        c = SIGMA * jax.random.normal(jax.random.key(i), (chains,))
        return opt_update(i, A * (get_params(state) - c), state)

    state = jax.lax.fori_loop(0, steps, step, opt_init(jnp.zeros(chains)))
    return float(minopt.eval_params(state).var())


@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_the_slow_weights_have_the_papers_variance(alpha):
    assert simulated_variance(0.5, alpha) == pytest.approx(predicted_variance(0.5, alpha), rel=0.04)
