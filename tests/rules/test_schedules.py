import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close
from clients import client
from jax.example_libraries import optimizers

import minopt

optax = client("optax")

STEPS = [0, 1, 3, 4, 5, 9, 10, 11, 41, 82]


def in_both(name, *args):
    return getattr(minopt, name)(*args), getattr(optimizers, name)(*args)


PAIRS = [
    in_both("constant", 0.3),
    in_both("exponential_decay", 0.3, 10, 0.5),
    in_both("inverse_time_decay", 0.3, 10, 0.5),
    in_both("inverse_time_decay", 0.3, 41, 0.5, True),
    in_both("polynomial_decay", 0.3, 10, 0.1),
    in_both("polynomial_decay", 0.3, 41, 0.1, 0.5),
    in_both("piecewise_constant", [4, 10], [3, 2, 0.5]),
    (minopt.cosine_decay(0.3, 10, final_step_size=0.03), optax.cosine_decay_schedule(0.3, 10, 0.1)),
    (
        minopt.warmup(minopt.cosine_decay(0.3, 6), 4),
        optax.warmup_cosine_decay_schedule(0, 0.3, 4, 10),
    ),
    (minopt.warmup(0.3, 0), lambda i: 0.3),
    (
        minopt.join_schedules(
            [0.5, minopt.polynomial_decay(1, 4, 0), minopt.warmup(2, 3)], [4, 10]
        ),
        optax.join_schedules(
            [lambda i: 0.5, optax.linear_schedule(1, 0, 4), optax.linear_schedule(0, 2, 3)], [4, 10]
        ),
    ),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_a_schedule_follows_jaxs_or_optaxs(ours, theirs):
    want = np.array([theirs(i) for i in STEPS])
    assert_close(np.array([ours(i) for i in STEPS]), want)
    assert_close(np.broadcast_to(ours(np.array(STEPS)), want.shape), want)
    for dtype in (jnp.int32, jnp.uint8, jnp.uint32, jnp.float32):
        assert_close(jax.jit(jax.vmap(ours))(jnp.array(STEPS, dtype)), want)
    assert pickle.loads(pickle.dumps(ours)) == ours == minopt.from_config(minopt.get_config(ours))


@pytest.mark.parametrize("schedule", [ours for ours, _ in PAIRS])
def test_no_overflow_at_the_largest_step(schedule):
    assert_close(schedule(jnp.int32(2**31 - 1)), schedule(2**31 - 1), 1e-7)


def test_large_steps_are_exact():
    assert minopt.inverse_time_decay(1, 1000, 5)(jnp.int32(500_000_000)) == pytest.approx(4e-7)
    stairs = minopt.piecewise_constant([2**24], [1.0, 2.0])
    assert [stairs(jnp.int32(2**24 + n)) for n in (0, 1)] == [1, 2]


def test_derivatives_past_the_end_are_finite():
    slopes = jax.grad(lambda a: minopt.polynomial_decay(*a)(20))((1.0, 10.0, 0.1, 0.5))
    assert slopes == (0, 0, 1, 0)


@pytest.mark.parametrize(
    "decay",
    [
        lambda steps: minopt.cosine_decay(0.5, steps, final_step_size=0.25),
        lambda steps: minopt.polynomial_decay(0.5, steps, 0.25, 2.0),
    ],
)
def test_a_decay_of_no_steps_gives_its_first_value_and_then_its_final_one(decay):
    steps, want = [0, 0.5, 1, 7], [0.5, 0.25, 0.25, 0.25]
    assert [decay(0)(i) for i in steps] == decay(0.0)(np.array(steps)).tolist() == want
    assert jax.jit(decay(0))(jnp.array(steps)).tolist() == want
    assert jax.jit(lambda n: decay(n)(jnp.array(steps)))(0).tolist() == want
    assert jax.grad(lambda n: decay(n)(jnp.array(steps)).sum())(0.0) == 0


def test_a_warmup_or_a_decay_may_be_left_out_by_giving_it_no_steps():
    only_warmup = minopt.warmup(minopt.cosine_decay(0.5, 0), 2)
    no_warmup = minopt.join_schedules([minopt.polynomial_decay(0.0, 0, 0.5), 0.5], [0])
    for schedule, want in ((only_warmup, [0, 0.25, 0.5]), (no_warmup, [0.5] * 3)):
        assert [schedule(i) for i in range(3)] == schedule(jnp.arange(3)).tolist() == want


@pytest.mark.parametrize("rest", [(0, 5000), (1e-5, 1), (0, 2, 5000), (0, 0.9, 5000)])
def test_polynomial_decay_refuses_the_order_of_optax(rest):
    with pytest.raises(ValueError, match="optax's order.*decay_steps=1"):
        minopt.polynomial_decay(0.1, *rest)
    schedule = minopt.polynomial_decay(0.5, 1, *rest[1:])
    assert [schedule(i) for i in range(3)] == pytest.approx([0.5, rest[1], rest[1]])


def test_make_schedule_takes_only_a_function_or_a_number():
    assert minopt.make_schedule(abs) is abs
    assert minopt.make_schedule(np.float32(2))(None) == 2
    for bad in ("0.1", None, [0.1], jnp.ones(2)):
        with pytest.raises(TypeError, match="step_size"):
            minopt.make_schedule(bad)


def test_a_joined_schedule_is_called_only_in_its_turn():
    schedule = minopt.join_schedules([[3, 2].__getitem__, [1].__getitem__, 0.5], [2, 3])
    assert [schedule(i) for i in range(5)] == [3, 2, 1, 0.5, 0.5]


def test_a_rate_near_one_keeps_its_digits_under_jit():
    schedule = minopt.exponential_decay(1.0, 1, 0.999999)
    assert jax.jit(schedule)(10**6) == pytest.approx(0.999999**10**6, rel=1e-6)
