"""`@optimizer`, bare and with keywords."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, gradients, heavy_ball, path, small_tree, train

import minopt

PARAMS = small_tree()
GRADS = [gradients(PARAMS, i) for i in range(4)]


def test_bare_rules_get_the_users_own_objects():
    calls = []

    @minopt.optimizer
    def record(*tags, **options):
        def update(i, g, state):
            calls.append((i, g, tags, options))
            return state + 1

        return lambda x: x, update, lambda state: state

    opaque = object()
    init, update, get_params = minopt.unfused(record("a", b=2))
    state = update(i="any", grad_tree=[opaque, opaque], opt_state=init([1, 2.5]))
    assert get_params(state) == [2, 3.5] and type(get_params(state)[0]) is int
    assert calls == [("any", opaque, ("a",), {"b": 2})] * 2


def test_a_bare_rule_finds_its_weights():
    opt = heavy_ball(0.1)
    assert_close(path(opt, PARAMS, GRADS), path(minopt.momentum(0.1, 0.5), PARAMS, GRADS))
    state = minopt.set_params(train(opt, PARAMS, 2), PARAMS)
    assert_close(opt.params_fn(state), PARAMS)
    assert minopt.slot_names(state) == ("params",)


def test_computed_weights_work_until_they_must_be_written():
    @minopt.optimizer
    def in_log_space():
        return jnp.log, lambda i, g, log: log - g, jnp.exp

    opt = minopt.accumulate(in_log_space(), 1)
    assert_close(path(opt, 1.0, [1.0]), [jnp.exp(-1.0)])
    for attempt in (
        lambda: minopt.set_params(opt.init_fn(1.0), 2.0),
        lambda: minopt.lookahead(opt).init_fn(1.0),
    ):
        with pytest.raises(TypeError, match="cannot find the weights of in_log_space"):
            attempt()


@pytest.mark.parametrize("lift", [minopt.optimizer, minopt.optimizer(elementwise=True)])
def test_a_state_or_gradient_of_another_structure_is_refused(lift):
    opt = lift(lambda: (lambda x: (x, x), lambda i, g, state: state[:1], lambda state: state[0]))()
    with pytest.raises(TypeError, match="changed the structure"):
        opt.update_fn(0, PARAMS, opt.init_fn(PARAMS))
    with pytest.raises(TypeError, match="tree structure"):
        opt.update_fn(0, [1.0], opt.init_fn(PARAMS))


class Ball(NamedTuple):
    x: jax.Array
    push: jax.Array
    steps: jax.Array


@pytest.mark.parametrize("elementwise", [False, True])
def test_keywords_give_names_and_shared_buffers(elementwise):
    @minopt.optimizer(elementwise=elementwise, slots=("params", "push", "steps"))
    def ball(step_size: minopt.kit.Rate, mass):
        def update(i, g, s):
            push = mass * s.push + g
            return Ball(s.x - step_size * push, push, s.steps + 1)

        return lambda x: Ball(x, jnp.zeros_like(x), 0), update, lambda s: s.x

    opt = ball(lambda i: 0.1, jnp.float32(0.5))
    assert_close(path(opt, PARAMS, GRADS), path(heavy_ball(0.1), PARAMS, GRADS))
    state = train(opt, PARAMS, 2)
    assert len(jax.tree.leaves(state)) == 1 + (3 if elementwise else 3 * len(PARAMS))
    assert minopt.unpack_optimizer_state(state)["w"].subtree[2] == 2


def test_an_elementwise_rule_shares_buffers_without_naming_its_slots():
    opt = minopt.optimizer(elementwise=True)(heavy_ball.__wrapped__)(0.1)
    assert_close(path(opt, PARAMS, GRADS), path(heavy_ball(0.1), PARAMS, GRADS))
    state = opt.init_fn(PARAMS)
    assert len(jax.tree.leaves(state)) == 3  # Two buffers, and the count.
    assert jax.tree.structure(minopt.OptimizerState(*state)) == jax.tree.structure(state)


def test_broken_promises_are_refused():
    with pytest.raises(ValueError, match="params"):
        minopt.optimizer(slots=("x", "m"))
    wide = minopt.optimizer(elementwise=True)(
        lambda: (lambda x: (x, jnp.zeros(5)), None, lambda s: s[0])
    )
    with pytest.raises(TypeError, match="parameter's shape"):
        wide().init_fn(PARAMS)

    @minopt.optimizer(slots=("params",))
    def unannotated(step_size, dtype=None, squash=jnp.tanh):
        return lambda x: x, lambda i, g, x: x - step_size * squash(g), lambda x: x

    for schedule in (lambda i: 0.1, minopt.warmup(0.1, 5), minopt.adjustable("rate", 0.1)):
        with pytest.raises(TypeError, match="step_size: kit.Rate"):
            unannotated(schedule)
    assert_close(path(unannotated(2.0, jnp.float32), 0.0, [1.0]), [-2 * np.tanh(1)])


def test_a_bare_rules_float64_state_survives_a_pickle():
    state = heavy_ball(0.1).init_fn(np.array([0.1]))
    assert heavy_ball(0.1).params_fn(pickle.loads(pickle.dumps(state))).item() == 0.1


def normalized(step_size):
    return lambda x: x, lambda i, g, x: x - step_size * g / jnp.linalg.norm(g), lambda x: x


def test_shared_buffers_are_refused_by_a_rule_that_is_no_longer_elementwise():
    before, now = (
        minopt.optimizer(elementwise=e, slots=("params",))(normalized)(0.1) for e in (True, False)
    )
    state = pickle.loads(pickle.dumps(before.init_fn(PARAMS)))
    with pytest.raises(TypeError, match="shares a buffer"):
        now.update_fn(0, GRADS[0], state)
    state = minopt.pack_optimizer_state(minopt.unpack_optimizer_state(state), now.init_fn(PARAMS))
    assert_close(now.params_fn(now.update_fn(0, GRADS[0], state)), path(now, PARAMS, GRADS)[0])


def test_a_scalar_slot_that_depends_on_gradients_is_refused():
    @minopt.optimizer(elementwise=True, slots=("params", "total"))
    def summing():
        return lambda x: (x, 0.0), lambda i, g, s: (s[0], s[1] + g.sum()), lambda s: s[0]

    with pytest.raises(TypeError, match="scalar slot.*total.*whole_tree"):
        train(minopt.unfused(summing()), PARAMS, 1)


def test_an_init_gets_its_schedules_value_at_step_0():
    @minopt.optimizer(slots=("params", "first"))
    def remembering(size: minopt.kit.Rate):
        return lambda x: (x, jnp.full_like(x, size)), lambda i, g, s: s, lambda s: s[0]

    assert minopt.get_slot(remembering(lambda i: 3.0 + i).init_fn(1.0), "first") == 3
    assert np.isnan(minopt.get_slot(remembering(lambda i: 1 / i).init_fn(1.0), "first"))


def test_slots_named_in_the_wrong_order_are_refused():
    @minopt.optimizer(slots=("m", "params"))
    def swapped():
        return lambda x: (x, 0 * x), lambda i, g, slots: slots, lambda slots: slots[0]

    with pytest.raises(TypeError, match="returns the slot 'm'"):
        swapped().init_fn(1.0)
