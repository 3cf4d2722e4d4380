"""What slots hold: rounding, moving the weights, and resets go by it."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recipes
from catalog import ALL, assert_close, assert_same_bits, gradients, path, small_tree, train

import minopt
from minopt import kit

ADAM, ONES = minopt.adam(0.1), jnp.ones((128, 128), jnp.bfloat16)


def descend(opt, x, gradient, steps):
    def step(i, state):
        return opt.update_fn(i, gradient(opt.params_fn(state)), state)

    return jax.lax.fori_loop(0, steps, step, opt.init_fn(x))


def summing(**roles):
    @kit.optimizer(slots=("params", "gram", "m"), roles=roles)
    def grams():
        def update(i, g, slots):
            return slots[0], slots[1] + g @ g.T, slots[2] + g

        return lambda x: (x, jnp.zeros((len(x),) * 2), 0 * x), update, kit.first_slot

    return minopt.compact(grams(), moments=8)


def test_an_exact_slot_is_not_rounded_and_one_rounded_by_chance_is_refused():
    g = np.random.default_rng(0).normal(size=(96, 96)).astype("float32")
    opt = summing(gram="exact", m="moment")
    with warnings.catch_warnings(action="error"):
        state = opt.update_fn(0, g, opt.init_fn(g))
    assert_close(minopt.get_slot(state, "gram"), g @ g.T, 1e-4)
    assert minopt.state_dict(state)["./compact/grams/m.codes"].dtype == np.uint8
    with pytest.raises(TypeError, match="slot 'gram' of grams.*\"exact\""):
        summing().update_fn(0, g, summing().init_fn(g))


def test_a_wrapper_that_would_see_a_rounded_step_is_refused():
    adam = minopt.adam(1e-4)
    opt = minopt.compact(recipes.cautious(adam), weights=16)
    moved = 1 - opt.params_fn(descend(opt, ONES, jnp.ones_like, 100)).astype(float).mean()
    assert moved == pytest.approx(0.01, rel=0.05)
    with pytest.raises(TypeError, match="put compact outside cautious"):
        train(recipes.cautious(minopt.compact(adam, weights=16)), ONES, 1)


@pytest.mark.parametrize(
    ("opt", "slot"),
    [
        (minopt.compact(minopt.momentum(0.1, 0.9), moments=16), "velocity"),
        (minopt.compact(minopt.momentum(0.1, 0.9), moments=8), "velocity"),
        (minopt.compact(minopt.sgd(0.1), weights=16), "params"),
        (minopt.lion(0.1, mu_dtype=jnp.bfloat16), "m"),
    ],
)
@pytest.mark.sampled(1)
def test_set_slot_rounds_without_bias(opt, slot):
    def shrink(i, state):
        return minopt.set_slot(state, slot, 0.999 * minopt.get_slot(state, slot).astype(float))

    state = jax.lax.fori_loop(0, 200, shrink, minopt.set_slot(opt.init_fn(ONES), slot, ONES))
    assert minopt.get_slot(state, slot).astype(float).mean() == pytest.approx(0.819, abs=0.01)


@kit.wrapper(elementwise=True)
def clamped(inner):
    """A projection of the live weights alone."""

    def update(i, grads, state, own):
        state = inner.update(i, grads, state)
        return inner.set_params(state, jax.tree.map(to_box, inner.params(state))), own

    return lambda params: (inner.init(params), {}), update


def to_box(x):
    return x.clip(-1, 1)


def test_prodigy_survives_every_way_of_moving_its_weights():
    prodigy = minopt.prodigy()

    def by_hand(i, g, state):
        state = prodigy.update_fn(i, g, state)
        return minopt.set_params(state, to_box(prodigy.params_fn(state)))

    for opt in (
        clamped(prodigy),
        minopt.projected(prodigy, to_box),
        prodigy._replace(update_fn=by_hand),
    ):
        state = descend(opt, 0.0, lambda x: x - 3, 200)
        assert opt.params_fn(state) == 1 and minopt.counters(state)["estim_lr"] < 2
    assert minopt.get_slot(minopt.set_params(prodigy.init_fn(0.0), 5.0), "moved") == 0


def test_prodigys_estimate_outlives_a_reset():
    opt = minopt.lookahead(minopt.prodigy(), reset_state=True)
    assert opt.params_fn(descend(opt, 0.0, lambda x: x - 100, 1000)) == pytest.approx(100, abs=0.5)


FREE = minopt.schedule_free_adamw(0.1)


@pytest.mark.parametrize(
    "inner",
    [
        FREE,
        minopt.lookahead(ADAM),
        minopt.average_params(ADAM, 0.99),
        minopt.accumulate(minopt.partition({0: minopt.lookahead(FREE), 1: ADAM}, [0, 1]), 2),
    ],
    ids=["schedule_free", "lookahead", "average", "nested"],
)
@pytest.mark.sampled(1)
def test_a_projection_keeps_every_point_in_a_box_and_finds_its_minimum(inner):
    opt = minopt.projected(inner, lambda params: [x.clip(0, 1) for x in params])

    def step(state, i):
        grads = [2 * (x - best) for x, best in zip(opt.params_fn(state), (-1, 2), strict=True)]
        state = opt.update_fn(i, grads, state)
        return state, jnp.array([opt.params_fn(state), minopt.eval_params(state)])

    seen = jax.lax.scan(step, opt.init_fn([0.5, 0.5]), jnp.arange(2000))[1]
    assert seen.min() > -1e-6 and seen.max() < 1 + 1e-6
    assert_close(seen[-1], np.array([[0, 1], [0, 1]]), 5e-3)


def test_a_projection_reaches_into_a_compact_state():
    opt = minopt.projected(minopt.compact(FREE, moments=8, weights=16), lambda x: x.clip(0, 1))
    state = descend(opt, ONES / 2, lambda x: 2 * (x + 1), 60)
    assert opt.params_fn(state).max() == 0 and abs(minopt.eval_params(state)).max() < 0.01


def test_sgd_reaches_the_minimum_on_a_ball():
    curvatures, target = np.array([1.0, 10.0]), np.array([3.0, 1.0])
    opt = minopt.projected(minopt.sgd(0.05), lambda x: minopt.clip_grads(x, 1.0))
    x = opt.params_fn(descend(opt, np.zeros(2), lambda x: curvatures * (x - target), 500))
    multipliers = curvatures * (target - x) / x  # At the minimum, the gradient points along -x.
    assert_close([np.linalg.norm(x), multipliers[0]], [1, multipliers[1]], 1e-4)


def test_a_projection_refuses_lbfgs_and_a_result_of_another_shape():
    with pytest.raises(TypeError, match="projected cannot move the weights of lookahead.lbfgs"):
        minopt.projected(minopt.lookahead(minopt.lbfgs(jnp.sum)), to_box).init_fn(1.0)
    with pytest.raises(TypeError, match=r"what projected makes of the weights of \[0\]"):
        minopt.projected(ADAM, lambda params: [params[0].sum()]).init_fn([np.ones(2)])


def test_decayed_adam_is_adamw_and_coupled_decay_joins_the_gradient():
    params, rate = small_tree(), minopt.cosine_decay(0.1, 5)
    grads, mask = [gradients(params, i) for i in range(3)], {k: k != "b" for k in params}
    ours = minopt.decayed(minopt.adam(rate), minopt.product(rate, 0.3), mask, coupled=False)
    want = path(minopt.adamw(rate, weight_decay=0.3, mask=mask), params, grads)
    assert_close(path(ours, params, grads), want)
    x, velocity = np.asarray(params["w"], float), 0
    for g in grads:
        velocity = 0.9 * velocity + g["w"] + 0.3 * x
        x = x - 0.1 * velocity
    ours = minopt.decayed(minopt.momentum(0.1, 0.9), 0.3, coupled=True)
    assert_close(path(ours, params, grads)[-1]["w"], x)


def test_a_decay_too_small_for_sixteen_bits_adds_up():
    opt = minopt.decayed(minopt.compact(minopt.sgd(0.0), weights=16), 1e-3, coupled=False)
    with warnings.catch_warnings(action="error"):
        x = opt.params_fn(descend(opt, ONES, jnp.ones_like, 200))
    assert x.astype(float).mean() == pytest.approx(0.819, abs=3e-3)


@pytest.mark.parametrize("elementwise", [False, True])
def test_a_wrapper_reads_a_slot_inside(elementwise):
    def peeking(name):
        @kit.wrapper(elementwise=elementwise, slots=("seen",))
        def peek(inner):
            def update(i, grads, state, own):
                state = inner.update(i, grads, state)
                return state, {"seen": jax.tree.map(lambda g, m: m, grads, inner.slot(state, name))}

            return lambda params: (inner.init(params), {"seen": params}), update

        return peek(minopt.partition({0: minopt.compact(ADAM), 1: minopt.frozen()}, [0, 0, 1]))

    params = [ONES, 1.0, 1.0]
    state = train(peeking("m"), params, 1)
    assert_close(minopt.get_slot(state, "seen"), [*minopt.get_slot(state, "m")[:2], 0])
    with pytest.raises(ValueError, match="peek reads the slot 'mu'.*'m', 'v'"):
        train(peeking("mu"), params, 1)


def test_a_rule_may_be_evaluated_at_a_point_of_its_own():
    @kit.optimizer(slots=("params", "mean"), roles={"mean": "point"}, evaluate="mean")
    def averaging():
        return lambda x: (x, x), lambda i, g, s: (s[0] - g, s[1] - g / 2), kit.first_slot

    opt = minopt.projected(averaging(), to_box)
    assert minopt.eval_params(opt.update_fn(0, 1.0, opt.init_fn(0.0))) == -0.5
    assert minopt.eval_params(opt.update_fn(0, 6.0, opt.init_fn(0.0))) == -1


def test_roles_survive_a_pickle_and_change_no_structure():
    state = train(ALL["prodigy"](0.1), 1.0, 2)
    again = pickle.loads(pickle.dumps(state))
    assert_same_bits(minopt.set_params(again, 3.0), minopt.set_params(state, 3.0))
    assert minopt.get_slot(minopt.set_params(state, 3.0), "moved") == pytest.approx(2)


@pytest.mark.parametrize("name", ["lookahead", "monitored", "average_params"])
@pytest.mark.sampled(1)
def test_lbfgs_needs_no_gradient_inside_a_wrapper(name):
    opt = getattr(minopt, name)(minopt.lbfgs(lambda x: (x - 3) ** 2))
    assert path(opt, 0.0, [None] * 2)[-1] == pytest.approx(3)
