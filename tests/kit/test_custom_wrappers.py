"""`@wrapper` and `@optimizer(whole_tree=True)`. The matrix runs examples of both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, gradients, normalized, path, small_tree, train
from recipes import bounded, sharpness_aware

import minopt

PARAMS = small_tree()
GRADS = [gradients(PARAMS, i) for i in range(4)]
SGD = minopt.sgd(0.5)


def norm(tree):
    return np.sqrt(sum(np.sum(np.square(x)) for x in jax.tree.leaves(tree)))


def test_sharpness_aware_minimization_follows_its_formula_on_its_own_clock():
    def loss(params):
        return sum(jnp.sum(jnp.cosh(x)) for x in params.values())

    opt = sharpness_aware(minopt.sgd(lambda n: 0.1 / (n + 1)), 0.3)
    step, state, x = minopt.make_step(opt, loss), opt.init_fn(PARAMS), PARAMS
    for i in range(6):
        _, state = step(i, state)
    for n in range(3):
        g = jax.tree.map(np.sinh, x)
        x = {k: x[k] - 0.1 / (n + 1) * np.sinh(x[k] + 0.3 * g[k] / norm(g)) for k in x}
    assert_close(opt.params_fn(state), x)


def test_bounds_may_differ_by_leaf_and_leave_frozen_ones_alone():
    groups = minopt.partition({0: SGD, 1: minopt.frozen()}, [0, 0, 1])
    opt = bounded(groups, lower=minopt.per_leaf([-1.0, -2.0, 5.0]))
    assert path(opt, [0.0] * 3, [[9.0] * 3]) == [[-1, -2, 0]]


def test_a_reduction_sees_each_leaf_although_buffers_are_shared():
    @minopt.wrapper
    def centred(inner):
        def update(i, grads, state, own):
            return inner.update(i, jax.tree.map(lambda g: g - g.mean(), grads), state), own

        return lambda params: (inner.init(params), {}), update

    want = jax.tree.map(lambda x, g: x - 0.5 * (g - g.mean()), PARAMS, GRADS[0])
    assert_close(path(centred(SGD), PARAMS, GRADS[:1]), [want])
    assert len(jax.tree.leaves(centred(SGD).init_fn(PARAMS))) == 1


def test_a_whole_tree_rule_sums_over_its_own_group():
    opt = minopt.partition({0: normalized(1.0), 1: SGD}, [0, 0, 1])
    state = opt.update_fn(0, [3.0, 4.0, 100.0], opt.init_fn([0.0] * 3))
    assert_close(opt.params_fn(state), [-0.6, -0.8, -50])
    assert_close(minopt.counters(state), {"0/longest": 5.0, "0/update_count": 1})


def wrapper_with(own, later=None, **keywords):
    def maker(inner):
        def update(i, grads, state, old):
            return state, old if later is None else later

        return lambda params: (inner.init(params), own(params)), update

    return minopt.wrapper(**keywords)(maker)(SGD)


@pytest.mark.parametrize("elementwise", [False, True])
@pytest.mark.parametrize(
    ("own", "later", "message"),
    [
        (lambda x: {"other": x}, None, r"its slots \('a',\), got \['other'\]"),
        (lambda x: {"a": 0.0}, None, "slot a must be a tree like"),
        (lambda x: {"a": jax.tree.map(jnp.sum, x)}, None, "slot a of .* in a counter"),
        (lambda x: {"a": x}, [], "must return a dict"),
    ],
)
def test_entries_that_break_the_declaration_are_refused(own, later, message, elementwise):
    with pytest.raises(TypeError, match=message):
        train(wrapper_with(own, later, slots=("a",), elementwise=elementwise), PARAMS, 1)


def test_a_slot_that_is_not_declared_is_refused():
    with pytest.raises(TypeError, match=r"'last' is a tree like the parameters: name it in slots"):
        wrapper_with(lambda x: {"last": x}, elementwise=True).init_fn(PARAMS)


def test_a_float_in_a_counter_that_starts_at_an_integer_is_refused():
    with pytest.raises(TypeError, match="start the entry at 0.0"):
        train(wrapper_with(lambda x: {"n": 0}, {"n": 0.5}), PARAMS, 1)


@pytest.mark.parametrize(
    "swapped",
    [lambda inner, g, s: inner.update(0, s, g), lambda inner, g, s: inner.set_params(g, s)],
)
def test_swapped_arguments_are_refused(swapped):
    @minopt.wrapper
    def wrong(inner):
        return lambda x: (inner.init(x), {}), lambda i, g, s, own: (swapped(inner, g, s), own)

    with pytest.raises(TypeError, match="the arguments' order"):
        train(wrong(SGD), PARAMS, 1)


def test_a_lost_counter_is_refused():
    with pytest.raises(TypeError, match="changed the structure"):
        train(wrapper_with(lambda x: {"n": 0}, {}), PARAMS, 1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: minopt.wrapper(slots="slow"), "slots must be a tuple"),
        (lambda: minopt.wrapper(slots=("params",)), "belongs to the rule"),
        (lambda: minopt.wrapper(evaluate="slow"), "evaluate must be one of"),
        (lambda: train(wrapper_with(lambda x: {}, clock="n"), PARAMS, 1), "clock 'n'"),
        (lambda: wrapper_with(lambda x: {"n": 0}, lasting=("m",)).init_fn(1.0), "lasting has 'm'"),
        (lambda: minopt.optimizer(whole_tree=True, counters=("n",)), '"params"'),
        (lambda: minopt.optimizer(slots=("params",), counters=("n",)), "whole_tree=True"),
    ],
)
def test_bad_declarations_are_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_the_tools_read_a_wrappers_declarations_and_not_its_names():
    @minopt.wrapper(clock="ticks", period=2, roles={"held": "window", "dropped": "verdict"})
    def pairs(inner):
        def update(i, grads, state, own):
            held = 1 - own["held"]
            return state, {"ticks": i + (held == 0), "held": held, "dropped": False}

        return lambda x: (inner.init(x), {"ticks": 0, "held": 0, "dropped": False}), update

    opt = pairs(minopt.sgd(1.0))
    first = opt.update_fn(0, [1.0], opt.init_fn([0.0]))
    assert not minopt.has_updated(first) and minopt.has_updated(opt.update_fn(1, [1.0], first))
    with pytest.raises(ValueError, match="middle of a window"):
        minopt.carry_over(first, opt.init_fn([0.0, 0.0]))
    with pytest.raises(TypeError, match=r"write pairs\(trace"):
        train(minopt.trace(opt, 0.9), [0.0], 1)
