"""The recipes of examples/recipes.py, beside float64 NumPy versions of the papers' formulas."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recipes
from catalog import assert_close, assert_same_bits

import minopt

X = np.random.default_rng(0).normal(size=(96, 96))
GRADS = np.random.default_rng(1).normal(size=(4, 96, 96)) + 3 * np.eye(96)
LOSSES = [900.0, 300.0, 2000.0, 100.0]


def cautious_momentum(x, grads, losses):
    velocity = 0
    for g in grads:
        velocity = 0.9 * velocity + g
        keep = velocity * g > 0
        x = x - 0.1 * velocity * keep / keep.mean()
    return x


def polyak(x, grads, losses):
    for g, loss in zip(grads, losses, strict=True):
        x = x - min(loss / np.sum(g**2), 0.15) * g
    return x


def shampoo(x, grads, losses):
    def root(gram):
        u, s, _ = np.linalg.svd(gram + np.eye(96))
        return u @ np.diag(s**-0.25) @ u.T

    left = right = 0
    for g in grads:
        left, right = left + g @ g.T, right + g.T @ g
        x = x - 0.1 * root(left) @ g @ root(right)
    return x


def descent(x, grads, losses):
    return x - 0.1 * np.sum(grads, 0)


RECIPES = {
    "cautious": (recipes.cautious(minopt.momentum(0.1, 0.9)), cautious_momentum),
    "polyak": (recipes.polyak(minopt.given("loss"), 0.15), polyak),
    "langevin": (recipes.langevin(0.1, temperature=1e-2, seed=3), descent),
    "shampoo": (recipes.shampoo(0.1, eps=1.0), shampoo),
}
each_recipe = pytest.mark.parametrize("name", RECIPES)


def run(name, opt, steps, state=None):
    state = opt.init_fn(X) if state is None else state
    for i in steps:
        given = {"loss": LOSSES[i]} if name == "polyak" else {}
        state = opt.update_fn(i, GRADS[i], state, **given)
    return state


def check(name, got, want, updates, tolerance=1e-4):
    error = np.asarray(got) - want
    if name == "langevin":  # What is left is the noise: normal, with a variance of 2ηT a step.
        z = error / np.sqrt(updates * 2 * 0.1 * 1e-2)
        assert_close([z.mean(), z.var(), np.mean(z**4) / 3], [0, 1, 1], 0.05)
    else:
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(want - X)


@each_recipe
def test_a_recipe_is_short_and_follows_its_paper_across_a_checkpoint(name, tmp_path):
    opt, reference = RECIPES[name]
    assert len(inspect.getsourcelines(getattr(recipes, name).__wrapped__)[0]) < 25
    whole = run(name, opt, range(4))
    check(name, opt.params_fn(whole), reference(X, GRADS, LOSSES), 4)
    minopt.save(tmp_path / "run", run(name, opt, range(2)), 2)
    state, start = minopt.load(tmp_path / "run", jax.eval_shape(opt.init_fn, X))
    assert_same_bits(run(name, opt, range(start, 4), state), whole)


@each_recipe
def test_a_recipe_follows_its_paper_inside_accumulate(name):
    opt = minopt.accumulate(RECIPES[name][0], 2)
    means = GRADS.reshape(2, 2, 96, 96).mean(1), np.reshape(LOSSES, (2, 2)).mean(1)
    check(name, opt.params_fn(run(name, opt, range(4))), RECIPES[name][1](X, *means), 2)


@each_recipe
def test_a_recipe_follows_its_paper_inside_compact(name):
    opt = minopt.compact(RECIPES[name][0], moments=8)
    got, tolerance = opt.params_fn(run(name, opt, range(4))), 0.15 if name == "cautious" else 1e-4
    check(name, got, RECIPES[name][1](X, GRADS, LOSSES), 4, tolerance)


def test_langevin_chains_under_vmap_sample_their_density():
    def chain(seed):
        opt = recipes.langevin(0.02, seed=seed)
        step = minopt.make_step(opt, lambda x: (x - 1) ** 2 / (2 * 0.25))
        return opt.params_fn(jax.lax.fori_loop(0, 150, lambda *a: step(*a)[1], opt.init_fn(0.0)))

    samples = np.asarray(jax.vmap(chain)(jnp.arange(4000)))
    assert_close([samples.mean(), samples.std()], [1, 0.5], 0.02)


def test_polyak_takes_no_step_below_its_least_loss():
    opt = recipes.polyak(minopt.given("loss"), least_loss=1.0)
    assert opt.params_fn(opt.update_fn(0, 1.0, opt.init_fn(0.0), loss=0.5)) == 0
