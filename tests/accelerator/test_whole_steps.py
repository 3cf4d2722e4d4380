"""Whole training steps of a model that mixes precisions, as an accelerator runs them.

One `jit` holds the gradient, the update, and the `set_params` or `apply_updates` after it, so a
compiler can remove casts between them. The reference runs each part in a `jit` of its own, on the
CPU, where every cast must happen.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, ROOT, each_optimizer
from clients import client

import minopt
from minopt.interop import to_optax

optax = client("optax")

pytestmark = pytest.mark.numerical

DTYPES = ("float32", "bfloat16", "float16")
# The matrix has a buffer of its own, and is large enough for `compact`. The vectors share one.
SHAPES = {"w": (4, 2080), "b": (5,), "c": (3,)}
STEP_SIZE = 1e-4  # Less than half the spacing of these weights in either half precision.
STEPS = 6


def random_tree(seed):
    """Numbers between 1 and 1.5 that every dtype holds exactly."""
    rng = np.random.default_rng(seed)
    return {
        dtype: {k: (rng.integers(128, 192, s) / 128).astype(dtype) for k, s in SHAPES.items()}
        for dtype in DTYPES
    }


def loss(params):
    """Each leaf is widened for the loss, so its gradient is narrowed on the way back."""
    wide, slopes = (
        jnp.concatenate([x.astype(jnp.float32).ravel() for x in jax.tree.leaves(tree)])
        for tree in (params, random_tree(1))
    )
    return jnp.sum(jnp.where(slopes > 1.25, slopes, -slopes) * (wide + wide**2 / 64))


def through_triple(opt, jit):
    def step(i, state):
        grads = jit(jax.grad(loss))(jit(opt.params_fn)(state))
        state = jit(opt.update_fn)(i, grads, state)
        params = jax.tree.map(lambda x: x.clip(-9, 9), jit(opt.params_fn)(state))
        return jit(minopt.set_params)(state, params)

    return opt.init_fn, step, lambda state: minopt.get_slot(state, "params")


def through_optax(opt, jit, like_params):
    tx = to_optax(opt, like_params=like_params)

    def step(i, both):
        params, state = both
        updates, state = jit(tx.update)(jit(jax.grad(loss))(params), state, params)
        return jit(optax.apply_updates)(params, updates), state

    def master_copies(both):
        params, state = both
        if not like_params:
            return minopt.get_slot(state.state, "params")
        masters = state["slots"]["master"]
        return jax.tree.map(lambda x, master: x if master is None else master, params, masters)

    return lambda params: (params, tx.init(params)), step, master_copies


FORMS = {
    "triple": through_triple,
    "to_optax": functools.partial(through_optax, like_params=False),
    "like_params": functools.partial(through_optax, like_params=True),
}


def movements(init, step, master_copies):
    """How far each weight of each dtype has moved after some steps."""
    start = random_tree(0)
    state = init(jax.tree.map(jnp.asarray, start))
    for i in range(STEPS):
        state = step(np.int32(i), state)
    moved = jax.tree.map(
        lambda x, old: np.float64(x) - np.float64(old), master_copies(state), start
    )
    return {(dtype, name): x for dtype, layer in moved.items() for name, x in layer.items()}


def optimizer(name):
    if name == "prodigy":  # It multiplies its step size by an estimate that starts at 0.5.
        return ALL[name](4 * STEP_SIZE)
    # These divide a step by the norm of the whole tree, or clip it to that.
    by_norm = name in ("clipped", "users_tree_rule")
    return ALL[name](10 * STEP_SIZE if by_norm else STEP_SIZE)


@functools.cache
def in_separate_programs(name):
    with jax.default_device(jax.devices("cpu")[0]):
        return movements(*through_triple(optimizer(name), functools.cache(jax.jit)))


@each_optimizer
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(3)
def test_small_steps_add_up_as_on_a_cpu(name, form, accelerator_jit):
    init, step, master_copies = FORMS[form](optimizer(name), jit=lambda function: function)
    got = movements(init, accelerator_jit(step), master_copies)
    for leaf, want in in_separate_programs(name).items():
        assert np.any(want != 0), leaf
        if name == "compact":  # Each weight is rounded at random, so only sums agree.
            assert np.abs(got[leaf]).sum() == pytest.approx(np.abs(want).sum(), rel=0.1), leaf
        else:
            assert np.linalg.norm(got[leaf] - want) < 0.03 * np.linalg.norm(want), leaf


def test_the_manuals_loss_scaling_works_on_an_accelerator(accelerator_jit):
    page = (ROOT / "docs" / "guide" / "models.md").read_text()
    [recipe] = [
        block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "2.0**45" in block
    ]
    training, _, _ = recipe.partition("\nfor weight, limit")
    assert "@jax.jit" in training and "assert jnp.allclose" in training
    names = {"jax": jax, "jnp": jnp, "minopt": minopt, "accelerator_jit": accelerator_jit}
    exec(training.replace("@jax.jit", "@accelerator_jit"), names)
