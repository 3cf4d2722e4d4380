"""The nine classic rules against float64 NumPy and JAX's module, step by step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalog import CLASSIC, assert_close, gradients, path, scan, stack
from jax.example_libraries import optimizers

import minopt

PARAMS = {"w": np.linspace(-1, 1, 6).reshape(2, 3), "b": np.ones(3), "s": np.array(0.5)}
PARAMS = jax.tree.map(lambda x: x.astype("float32"), PARAMS | {"large": np.ones((65, 128))})
GRADS = [gradients(PARAMS, i) for i in range(5)]

pytestmark = [pytest.mark.numerical, pytest.mark.parametrize("name", CLASSIC)]
either_layout = pytest.mark.parametrize(
    "layout", [lambda opt: opt, minopt.unfused], ids=["shared", "unfused"]
)


def make(module, name, step_size):
    return getattr(module, name)(module.inverse_time_decay(step_size, 2, 0.5), **CLASSIC[name])


@functools.cache
def expected(name, step_size=0.1):
    def run(x, *grads):
        grads = [g.astype(float) for g in grads]
        rule = getattr(reference, name)
        return np.stack(
            list(rule(x.astype(float), grads, lambda i: step_size / (1 + i / 4), **CLASSIC[name]))
        )

    return jax.tree.map(run, PARAMS, *GRADS)


def test_a_rule_follows_jax_and_keeps_its_state_order(name):
    ours, theirs = make(minopt, name, 0.1), make(optimizers, name, 0.1)
    mine, other = ours.init_fn(PARAMS), theirs.init_fn(PARAMS)
    for i, g in enumerate(GRADS):
        mine, other = ours.update_fn(i, g, mine), theirs.update_fn(i, g, other)
        assert_close(ours.params_fn(mine), theirs.params_fn(other))
    got, want = (
        m.unpack_optimizer_state(s)["w"].subtree for m, s in [(minopt, mine), (optimizers, other)]
    )
    assert_close(got, want[:3] if name == "sm3" else want)


@either_layout
def test_a_rule_follows_numpy_eagerly_and_under_jit(name, layout):
    opt, want = layout(make(minopt, name, 0.1)), expected(name)
    assert_close(stack(path(opt, PARAMS, GRADS)), want)
    assert_close(stack(path(map(jax.jit, opt), PARAMS, GRADS)), want)


@either_layout
@pytest.mark.sampled(1)
def test_a_rule_follows_numpy_under_scan_vmap_and_grad(name, layout):
    def score(step_size):
        weights = scan(layout(make(minopt, name, step_size)), PARAMS, stack(GRADS))[1]
        return jnp.sum(weights["w"] ** 2), weights

    slopes, weights = jax.jit(jax.vmap(jax.grad(score, has_aux=True)))(jnp.array([0.1, 0.2]))
    assert_close(weights, stack([expected(name, 0.1), expected(name, 0.2)]))
    above, below = (np.sum(expected(name, 0.1 + d)["w"] ** 2) for d in (1e-5, -1e-5))
    assert_close(slopes[0], (above - below) / 2e-5, 1e-4)
