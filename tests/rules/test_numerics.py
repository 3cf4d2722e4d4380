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
def test_adam_takes_the_right_step_in_half_precision(dtype):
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
def test_adams_derivative_is_right_at_a_zero_gradient(derivative):
    def final(step_size):
        init, update, get_params = minopt.adam(step_size)
        state = init(jnp.array([1.0, 0.0]))
        for i in range(2):
            state = update(i, 2 * get_params(state), state)
        return jnp.sum(get_params(state) ** 2)

    assert_close(derivative(final)(0.1), -3.185796)


@each_rule
@pytest.mark.sampled(1)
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
@pytest.mark.sampled(4)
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
def test_the_step_may_be_any_kind_of_number(i):
    opt = minopt.adam(minopt.warmup(minopt.exponential_decay(0.1, 300, 0.5), 200))
    assert_close(after(opt, 1.0, 1.0, i), after(opt, 1.0, 1.0, 127))


def test_the_step_may_be_none_where_nothing_reads_it():
    assert after(minopt.momentum(0.5, 0.9), 0.0, 1.0, None) == -0.5
    assert_close(after(minopt.accumulate(minopt.adam(lambda i: 0.5 + i), 1), 0.0, 1.0, None), -0.5)


def test_sm3_takes_scalar_leaves_under_jit():
    opt = minopt.sm3(0.1)
    assert_close(scan(opt, [1.0, 1.0], [jnp.ones(1)] * 2)[1], [np.array([0.99])] * 2)


def test_an_integer_leaf_takes_an_integer_gradient():
    assert after(minopt.adam(0.1), jnp.int32(16777217), jnp.int32(5)) == 16777217


@each_rule
@pytest.mark.sampled(4)
def test_a_nan_gradient_is_not_hidden(name):
    assert np.isnan(after(RULES[name](0.1), jnp.ones(2), jnp.array([np.nan, 1]))[0])


def test_adam_takes_zero_eps_a_negative_step_size_and_numpy_scalars():
    opt = minopt.adam(np.float32(-0.5), b1=np.float64(0), eps=np.int64(0))
    assert_close(after(opt, jnp.zeros(2), jnp.array([0.0, 3.0])), np.array([0, 0.5]))


def test_a_schedule_is_ordinary_python_without_jit():
    sizes = {"late": 0.5}
    opt = minopt.accumulate(minopt.sgd(lambda i: 1.0 if i < 1 else sizes["late"]), 1)
    assert path(opt, 0.0, [1.0] * 2) == [-1, -1.5]
    sizes["late"] = 0.25
    assert path(opt, 0.0, [1.0] * 2) == [-1, -1.25]


@each_rule
@pytest.mark.sampled(4)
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


def test_muon_without_eps_survives_a_matrix_that_gets_no_gradient():
    opt, x = minopt.muon(0.01, eps=0), np.random.default_rng(0).normal(size=(4, 4))
    state = opt.update_fn(0, x, opt.init_fn(x))
    state = jax.lax.fori_loop(1, 2500, lambda i, state: opt.update_fn(i, 0 * x, state), state)
    assert np.isfinite(opt.params_fn(state)).all()


def long_run(opt, steps, x, gradient):
    def body(i, state):
        return opt.update_fn(0, gradient(i, state), state)

    return jax.lax.fori_loop(0, steps, body, opt.init_fn(x))


@pytest.mark.numerical
def test_a_tiny_decay_is_that_of_adamw_on_average():
    def noise(i, state):
        return jax.random.normal(jax.random.key(i), (1000,))

    opts = minopt.adam(1e-5), minopt.adamw(1e-5, weight_decay=1e-3)
    opts += (minopt.decayed(opts[0], 1e-8, coupled=False),)
    plain, own, wrapped = (o.params_fn(long_run(o, 2000, jnp.full(1000, 1.5), noise)) for o in opts)
    for decay in (np.mean(plain - own), np.mean(plain - wrapped)):
        assert decay == pytest.approx(2000 * 1.5e-8, rel=0.05)


@pytest.mark.numerical
def test_a_slow_average_arrives_at_its_own_pace():
    opt = minopt.average_params(minopt.sgd(1.0), 0.99999)
    for steps in (300_000, 1_500_000):
        state = long_run(opt, steps, 1.0, lambda i, state: opt.params_fn(state) - 1.05)
        assert minopt.eval_params(state) == pytest.approx(1.05 - 0.05 * 0.99999**steps, abs=2e-5)


@pytest.mark.numerical
def test_schedule_frees_weights_add_up_for_ten_million_steps():
    """The sum is started at 9.9 million steps. Rounded to nearest, it would grow 19% too fast."""
    opt, weight = minopt.schedule_free_adamw(0.0025), 0.0025**2
    arrays = minopt.state_dict(minopt.set_step(long_run(opt, 1, 0.0, lambda *_: 0.0), 9_900_000))
    arrays["counters/schedule_free_adamw/weight_sum"] = np.float32(9.9e6 * weight)
    state = minopt.load_state_dict(opt.init_fn(0.0), arrays)
    state = jax.lax.fori_loop(0, 100_000, lambda i, state: opt.update_fn(i, 0.0, state), state)
    added = minopt.counters(state)["weight_sum"] - 9.9e6 * weight
    assert added == pytest.approx(1e5 * weight, rel=1e-3)
