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
def test_follows_its_peer(ours, theirs):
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


def test_make_schedule():
    assert minopt.make_schedule(abs) is abs
    assert minopt.make_schedule(np.float32(2))(None) == 2
    for bad in ("0.1", None, [0.1], jnp.ones(2)):
        with pytest.raises(TypeError, match="step_size"):
            minopt.make_schedule(bad)


def test_a_joined_schedule_is_called_only_in_its_turn():
    schedule = minopt.join_schedules([[3, 2].__getitem__, [1].__getitem__, 0.5], [2, 3])
    assert [schedule(i) for i in range(5)] == [3, 2, 1, 0.5, 0.5]
