import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, small_tree
from jax.example_libraries import optimizers

import minopt

SCALES = [
    (1e20, "float32"),
    (100, "float16"),
    (1e-30, "float32"),
    (1e-17, "float32"),
    (1e3, "bfloat16"),
]


@pytest.mark.parametrize(("scale", "dtype"), SCALES)
def test_no_overflow_or_underflow(scale, dtype):
    x = jnp.array([3 * scale, 4 * scale], dtype)
    exact = np.linalg.norm(np.asarray(x, float))
    assert_close(minopt.l2_norm(x) / exact, 1, 1e-6)
    assert_close(jax.grad(minopt.l2_norm)(x), np.array([0.6, 0.8]), 1e-2)
    limit = min(1, scale)
    clipped = minopt.clip_grads([x], limit)[0]
    assert clipped.dtype == dtype
    assert_close(np.asarray(clipped, float) / limit, np.array([0.6, 0.8]), 1e-2)


def test_clips_even_when_the_norm_itself_overflows():
    assert_close(minopt.clip_grads(jnp.full(4, 3e38), 1.0), np.full(4, 0.5))


def test_float64(x64):
    assert_close(minopt.l2_norm([3e200, 4e200, jnp.float32(1)]) / 5e200, 1, 1e-14)
    assert minopt.clip_grads([3.0, jnp.float32(4)], 1)[1].dtype == jnp.float32


@pytest.mark.parametrize("limit", [0.5, 100])
def test_follows_jax_with_derivatives(limit):
    def score(module):
        def function(tree):
            return module.clip_grads(tree, limit)["w"].sum() + module.l2_norm(tree)

        return jax.jit(jax.value_and_grad(function))(small_tree())

    assert_close(score(minopt), score(optimizers))


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_zero_is_an_ordinary_input(derivative):
    assert derivative(lambda x: minopt.clip_grads(x, 1.0))(0.0) == 1
    assert derivative(lambda x: minopt.clip_grads(x, np.inf))(2.0) == 1
    assert derivative(minopt.l2_norm)(0.0) == 0
    assert minopt.clip_grads([0.0], 0) == [0] == minopt.clip_grads([2.0], 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_stays_so(bad):
    g = jnp.array([bad, 1])
    assert not np.isfinite(minopt.clip_grads(g, 1)).all()
    opt = minopt.accumulate(minopt.sgd(1.0), 1, skip=minopt.skip_not_finite)
    opt = minopt.clipped(opt, value=1, leaf_norm=1, global_norm=1)
    assert minopt.counters(opt.update_fn(0, g, opt.init_fn(jnp.zeros(2))))["should_skip"]


def test_other_leaves():
    assert minopt.l2_norm({}) == 0 and minopt.clip_grads({}, 1) == {}
    assert minopt.l2_norm([3 + 4j, jnp.zeros(0)]) == 5 == minopt.l2_norm([3, 4])
    grads = jax.grad(lambda p: 2 * p[0], allow_int=True)((1.0, 7))
    assert minopt.l2_norm(grads) == 2 and minopt.clip_grads(grads, 1)[0] == 1


def test_each_row_of_a_batch_has_its_own_scale():
    rows = jnp.array([[3e20, 4e20], [3, 4], [3e-30, 4e-30]])
    assert_close(jax.vmap(minopt.l2_norm)(rows) / np.array([5e20, 5, 5e-30]), np.ones(3))
