"""Inputs that go silently wrong in other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import RULES, assert_close, each_rule, path, scan

import minopt


def after(opt, x, g, i=0):
    return opt.params_fn(opt.update_fn(i, g, opt.init_fn(x)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_adam(dtype):
    got = after(minopt.adam(0.1), jnp.ones(4, dtype), jnp.array([1, 1e-3, 0, 300], dtype))
    assert got.dtype == dtype
    np.testing.assert_array_equal(got, jnp.array([0.9, 0.9, 1, 0.9], dtype))


@pytest.mark.parametrize("project", [False, True])
def test_small_half_precision_steps_add_up(project):
    init, update, get_params = minopt.sgd(1e-3)
    state = init(jnp.bfloat16(1))
    for i in range(100):
        state = update(i, 1.0, state)
        if project:
            state = minopt.set_params(state, get_params(state).clip(min=0))
    assert get_params(state) == jnp.bfloat16(0.9)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_adams_derivative_at_a_zero_gradient(derivative):
    def final(step_size):
        init, update, get_params = minopt.adam(step_size)
        state = init(jnp.array([1.0, 0.0]))
        for i in range(2):
            state = update(i, 2 * get_params(state), state)
        return jnp.sum(get_params(state) ** 2)

    assert_close(derivative(final)(0.1), -3.185796)


@each_rule
@pytest.mark.sampled(4)
def test_derivatives_are_finite_where_gradients_are_zero(name):
    params = {
        "some": jnp.array([[1.0, 2.0], [0.0, 0.0]]),
        "all": jnp.zeros((2, 2)),
        "none": jnp.zeros(0),
    }

    def final(step_size):
        def loss(p, i):
            return sum(jnp.sum(x**2) for x in p.values())

        return minopt.meta.unroll_scan(params, loss, RULES[name](step_size), 4, lambda f: f)[1][-1]

    reverse, forward = jax.jit(lambda s: (jax.grad(final)(s), jax.jacfwd(final)(s)))(0.05)
    assert reverse < 0
    assert_close(reverse, forward, 1e-3)


def test_complex_weights_use_the_modulus():
    assert_close(after(minopt.adam(0.1), 0j, 3 + 4j), -0.06 - 0.08j)


@each_rule
def test_turning_the_complex_plane_turns_the_path(name):
    x, grads = jnp.ones((2, 2)), np.random.default_rng(0).normal(size=(4, 2, 2)).astype("float32")
    turn, opt = np.complex64(0.6 + 0.8j), RULES[name](0.1)
    assert_close(path(opt, x * turn, grads * turn)[-1], path(opt, x, grads)[-1] * turn, 1e-4)


def test_make_step_descends_on_complex_weights():
    opt = minopt.sgd(0.5)
    step = minopt.make_step(opt, lambda p: (jnp.abs(p["z"] - 2j) ** 2, p["n"]), has_aux=True)
    (loss, aux), state = step(0, opt.init_fn({"z": 1 + 0j, "n": 3}))
    assert_close((loss, aux, opt.params_fn(state)), (5, 3, {"z": 2j, "n": 3}))


def test_bias_correction_is_accurate():
    assert_close(after(minopt.adam(1.0, b2=0.99999), 0.0, 1.0), -1.0, 1e-6)
    traced = jax.jit(lambda b2: after(minopt.adam(1.0, b2=b2), 0.0, 1.0))
    assert_close([traced(0.99999), traced(0.0)], [-1.0, -1.0], 1e-6)


@pytest.mark.parametrize(
    "i", [jnp.int32(2**31 - 1), np.int32(2**31 - 1), 2**40, jnp.uint32(2**32 - 1)]
)
def test_a_huge_step_still_updates(i):
    opt = minopt.adam(0.1)
    from_elsewhere = minopt.set_slot(opt.init_fn(1.0), "v", 1e-20)  # It takes its count from i.
    assert_close(opt.params_fn(opt.update_fn(i, 1.0, from_elsewhere)), 0.683772)


@pytest.mark.parametrize(
    "i", [127.0, np.int8(127), jnp.int8(127), np.array([127]), jnp.array([127.0])]
)
def test_any_kind_of_step(i):
    opt = minopt.adam(minopt.warmup(minopt.exponential_decay(0.1, 300, 0.5), 200))
    assert_close(after(opt, 1.0, 1.0, i), after(opt, 1.0, 1.0, 127))


def test_the_step_may_be_none_where_nothing_reads_it():
    assert after(minopt.momentum(0.5, 0.9), 0.0, 1.0, None) == -0.5
    assert_close(after(minopt.accumulate(minopt.adam(lambda i: 0.5 + i), 1), 0.0, 1.0, None), -0.5)


def test_sm3_under_jit():
    opt = minopt.sm3(0.1)
    assert_close(scan(opt, [1.0, 1.0], [jnp.ones(1)] * 2)[1], [np.array([0.99])] * 2)


def test_an_integer_leaf_takes_an_integer_gradient():
    assert after(minopt.adam(0.1), jnp.int32(16777217), jnp.int32(5)) == 16777217


@each_rule
def test_a_nan_gradient_is_not_hidden(name):
    assert np.isnan(after(RULES[name](0.1), jnp.ones(2), jnp.array([np.nan, 1]))[0])


def test_zero_eps_negative_step_size_and_numpy_scalars():
    opt = minopt.adam(np.float32(-0.5), b1=np.float64(0), eps=np.int64(0))
    assert_close(after(opt, jnp.zeros(2), jnp.array([0.0, 3.0])), np.array([0, 0.5]))


def test_a_schedule_is_ordinary_python_without_jit():
    sizes = {"late": 0.5}
    opt = minopt.accumulate(minopt.sgd(lambda i: 1.0 if i < 1 else sizes["late"]), 1)
    assert path(opt, 0.0, [1.0] * 2) == [-1, -1.5]
    sizes["late"] = 0.25
    assert path(opt, 0.0, [1.0] * 2) == [-1, -1.25]


@each_rule
def test_a_schedule_may_index_with_the_step(name):
    table = jnp.full(3, 0.1)
    got = after(RULES[name](lambda i: table[i]), 1.0, 1.0, jnp.int32(1))
    assert_close(got, after(RULES[name](0.1), 1.0, 1.0, 1))


def test_an_inner_clock_is_a_python_integer_without_jit():
    opt = minopt.accumulate(minopt.sgd(lambda i: 1 / 2 ** (i // 10)), 1)
    assert_close(path(opt, 0.0, [1.0] * 330)[-1], -20.0)


def test_schedule_free_weights_a_step_by_its_own_size():
    opt = minopt.schedule_free_adamw(lambda i: [0.25, 0.5, 0.75, 1][i])
    assert_close(path((*opt[:2], minopt.eval_params), 0.0, [1.0] * 4)[-1], -1.891667)


def test_a_rounded_offset_goes_on_decaying():
    opt = minopt.schedule_free_adamw(0.01, state_dtype=jnp.bfloat16)
    _, weights = scan(opt, 0.0, (jnp.arange(100_050) < 50).astype(float))
    assert weights[-1] == pytest.approx(-0.5, abs=0.03)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("make", "slot"),
    [
        (lambda dtype: minopt.adamw(0.0, b1=0.9995, mu_dtype=dtype), "m"),
        (lambda dtype: minopt.ema(minopt.sgd(0.0), 0.9995, accumulator_dtype=dtype), "ema"),
    ],
)
def test_a_rounded_average_does_not_stall(make, slot, dtype):
    state, _ = scan(make(dtype), 0.0, jnp.ones(6000))
    assert float(minopt.get_slot(state, slot)) == pytest.approx(1 - 0.9995**6000, rel=0.01)


def test_a_rounded_accumulator_does_not_stall():
    opt = minopt.accumulate(minopt.sgd(1.0), 1000, mean=False, accumulator_dtype="bfloat16")
    assert scan(opt, 0.0, jnp.ones(1000))[1][-1] == pytest.approx(-1000, rel=0.03)
