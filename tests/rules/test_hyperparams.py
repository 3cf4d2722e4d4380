"""Schedules, per_leaf, adjustable and product, on every hyperparameter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import (
    RULES,
    assert_close,
    assert_same_bits,
    by_hand,
    gradients,
    path,
    small_tree,
    train,
)
from clients import client

import minopt
from minopt import adjustable, per_leaf, product

optax = client("optax")

PARAMS = small_tree()
GRADS = [gradients(PARAMS, i) for i in range(4)]
SGD = minopt.sgd(0.1)

# Each maker, with values for the hyperparameters that are required or off by default.
MAKERS = {name: (rule, {"step_size": 0.1}) for name, rule in RULES.items()} | {
    "muon": (RULES["muon"], {"step_size": 0.1, "adam_learning_rate": 0.1, "consistent_rms": 0.2}),
    "adafactor": (
        RULES["adafactor"],
        {"step_size": 0.1, "momentum": 0.5, "weight_decay_rate": 0.1},
    ),
    "lookahead": (lambda **given: minopt.lookahead(heavy(), 2, **given), {}),
    "trace": (lambda **given: minopt.trace(heavy(), **given), {"decay": 0.5}),
    "ema": (lambda **given: minopt.ema(heavy(), **given), {"decay": 0.5}),
    "average_params": (lambda **given: minopt.average_params(heavy(), **given), {}),
    "clipped": (
        lambda **given: minopt.clipped(heavy(), **given),
        {"value": 1.0, "leaf_norm": 1.5, "global_norm": 2.0},
    ),
}
WHOLE_TREE = {"global_norm", "weight_lr_power"}


def heavy():
    """A bare rule has no hyperparameters to report."""
    return minopt.optimizer(lambda: (lambda x: x, lambda i, g, x: x - g / 8, lambda x: x))()


def defaults(name):
    make, given = MAKERS[name]
    opt = make(**given)
    return make, minopt.hyperparams(opt, 0, opt.init_fn(PARAMS))


def final(opt):
    return minopt.eval_params(train(opt, PARAMS, 3))


def optax_path(tx):
    init, update, get_params = by_hand(tx)
    return path((init, jax.jit(update), get_params), PARAMS, GRADS)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.sampled(1)
def test_every_hyperparameter_takes_a_product_of_a_schedule_and_an_adjustable(name):
    make, values = defaults(name)
    live = {k: product(lambda i: 0.5, adjustable(f"my_{k}", 2 * x)) for k, x in values.items()}
    assert_close(final(make(**live)), final(make(**values)), 1e-4)


@pytest.mark.parametrize("name", [name for name in MAKERS if name != "prodigy"])  # It sums leaves.
@pytest.mark.sampled(2)
def test_per_leaf_values_equal_one_optimizer_for_each_value(name):
    make, high = defaults(name)
    low = {k: x if k in WHOLE_TREE else 0.7 * x for k, x in high.items()}
    if "global_norm" in high:
        high["global_norm"] = low["global_norm"] = 1e9
    first = {key: key in ("w", "b") for key in PARAMS}
    mixed = {
        k: x if k in WHOLE_TREE else per_leaf({n: x if f else low[k] for n, f in first.items()})
        for k, x in high.items()
    }
    want = {True: final(make(**high)), False: final(make(**low))}
    assert_close(final(make(**mixed)), {key: want[first[key]][key] for key in PARAMS}, 1e-4)


def test_schedules_follow_optaxs_injected_ones():
    schedules = {
        "b1": minopt.polynomial_decay(0.5, 3, 0.9),
        "b2": minopt.polynomial_decay(0.99, 3, 0.8),
        "eps": minopt.exponential_decay(0.1, 1, 0.5),
        "weight_decay": minopt.cosine_decay(0.5, 4),
    }
    tx = optax.inject_hyperparams(optax.adamw)(0.1, **schedules)
    assert_close(path(minopt.adamw(0.1, **schedules), PARAMS, GRADS), optax_path(tx))


def test_per_leaf_follows_optaxs_partition():
    sizes = {"w": 0.1, "b": 0.2, "c": 0.0, "s": 0.4, "t": 0.5}
    tx = optax.partition({k: optax.adamw(x) for k, x in sizes.items()}, {k: k for k in sizes})
    assert_close(path(minopt.adamw(per_leaf(sizes)), PARAMS, GRADS), optax_path(tx))


def test_per_leaf_arrays_broadcast_and_keep_shared_buffers():
    params = {"stack": jnp.zeros((3, 2, 2)), "b": jnp.zeros(2)}
    opt = minopt.sgd(per_leaf({"stack": np.arange(3.0)[:, None, None], "b": 5}))
    state = opt.update_fn(0, jax.tree.map(jnp.ones_like, params), opt.init_fn(params))
    want = {"stack": -np.arange(3.0)[:, None, None] * np.ones((2, 2)), "b": np.full(2, -5)}
    assert_close(opt.params_fn(state), want)
    assert len(jax.tree.leaves(state)) == 1


@pytest.mark.parametrize("through_function", [False, True])
def test_per_leaf_entries_have_derivatives(through_function):
    def total(sizes):
        opt = minopt.sgd(per_leaf((lambda params: sizes) if through_function else sizes))
        return sum(jnp.sum(x) for x in path(opt, PARAMS, GRADS[:1])[0].values())

    assert_close(jax.jit(jax.grad(total))(PARAMS), jax.tree.map(np.negative, GRADS[0]))


def test_adjusting_compiles_nothing(compilations):
    rate = adjustable("rate", 1.0)
    opt = minopt.partition({"a": minopt.sgd(rate), "b": minopt.sgd(product(2, rate))}, ["a", "b"])
    state = opt.update_fn(0, [1.0, 1.0], minopt.adjust(opt.init_fn([0.0, 0.0]), rate=1.0))
    compilations.clear()
    state = opt.update_fn(1, [1.0, 1.0], minopt.adjust(state, rate=0.25))
    assert compilations == []
    assert opt.params_fn(state) == [-1.25, -2.5]


def test_an_adjusted_value_is_saved(tmp_path):
    opt = minopt.sgd(adjustable("rate", 1.0))
    state = jax.jit(lambda state: minopt.adjust(state, rate=0.25))(opt.init_fn(0.0))
    minopt.save(tmp_path / "run", state, 0)
    assert minopt.counters(minopt.load(tmp_path / "run", opt.init_fn(0.0))[0]) == {"rate": 0.25}


def test_hyperparams_reads_each_clock_and_names_as_counters_does():
    head = minopt.trace(minopt.ema(minopt.sgd(product(lambda i: i, per_leaf(2.0))), 0.25), 0.5)
    opt = minopt.accumulate(minopt.partition({"head": head, "body": SGD}, ["body", "head"]), 2)
    assert minopt.hyperparams(opt, 6, train(opt, [1.0, 1.0], 6)) == {
        "body/step_size": 0.1,
        "head/step_size": [None, 6.0],
        "head/decay_2": 0.25,
        "head/decay": 0.5,
    }


@pytest.mark.parametrize("value", [minopt.cosine_decay(0.9, 9), adjustable("x", 0.9)], ids=repr)
def test_a_changing_scalar_adds_no_pass_over_a_large_leaf(value):
    def large_results(opt):
        x = jnp.ones((300, 100))
        step = jax.jit(opt.update_fn, donate_argnums=2).lower(0, x, opt.init_fn(x)).compile()
        entry = step.as_text().split("ENTRY")[1].splitlines()
        return sum("= f32[300,100]" in line for line in entry)

    changing = minopt.adamw(value, value, value, value, weight_decay=value)
    assert large_results(changing) == large_results(minopt.adamw(0.1)) > 0


def test_a_users_declared_hyperparameters_arrive_as_numbers():
    @minopt.optimizer(elementwise=True, slots=("params", "first"))
    def descent(eta: minopt.kit.Number):
        def update(i, g, slots):
            return slots[0] - eta * g, slots[1]

        return lambda x: (x, jnp.zeros_like(x) + eta), update, lambda slots: slots[0]

    opt = descent(product(lambda i: 1.0 + i, per_leaf([1.0, 10.0])))
    assert path(opt, [0.0, 0.0], [[1.0, 1.0]] * 2)[-1] == [-3, -30]
    assert minopt.get_slot(opt.init_fn([0.0, 0.0]), "first") == [1, 10]


def test_a_schedule_that_starts_at_one_is_never_read_at_zero():
    opt = minopt.sgd(lambda i: 1 / i)
    assert opt.params_fn(opt.update_fn(2, 1.0, opt.init_fn(0.0))) == -0.5


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: minopt.clipped(SGD, global_norm=per_leaf(1.0)), TypeError, "global_norm.*whole"),
        (lambda: minopt.adam(0.1, b1=per_leaf([0.5, 1.5])), ValueError, "b1.*1.5"),
        (lambda: minopt.adam(0.1, b1=adjustable("x", 2.0)), ValueError, "b1.*2.0"),
        (lambda: minopt.adam(0.1, b1=product(0.9, 2)), ValueError, "b1.*1.8"),
        (lambda: final(minopt.adam(0.1, b2=lambda i: i / 2)), ValueError, "b2.*1.0"),
        (lambda: final(minopt.adam(0.1, per_leaf(lambda p: 2.0))), ValueError, r"b1 of \['b'\]"),
        (lambda: final(minopt.sgd(per_leaf({"z": 1.0}))), ValueError, "step_size does not fit"),
        (lambda: final(minopt.sgd(per_leaf(np.ones(7)))), ValueError, r"\['b'\].*broadcast"),
        (lambda: minopt.sgd(per_leaf("fast")), TypeError, "step_size.*'fast'"),
        (lambda: product(0.1, "2"), TypeError, "factor.*'2'"),
        (lambda: adjustable(0.1, "rate"), TypeError, "name"),
        (lambda: minopt.adjust(SGD.init_fn(1.0), rate=1), ValueError, r"'rate'.*\(\)"),
        (lambda: minopt.sgd(product(adjustable("a", 1), adjustable("a", 2))), ValueError, "both"),
        (lambda: final(minopt.ema(SGD, adjustable("count", 0.5))), ValueError, "'count'.*counter"),
        (lambda: final(minopt.sgd(minopt.warmup(per_leaf(1.0), 2))), TypeError, "product"),
        (lambda: minopt.hyperparams(minopt.adam(1), 0, SGD.init_fn(1.0)), TypeError, "another"),
        (lambda: minopt.optimizer(hyperparams=("eta",)), TypeError, "'hyperparams'"),
        (
            lambda: train(minopt.sgd(adjustable("a", 1)), 1.0, 1, SGD.init_fn(1.0)),
            TypeError,
            "no adjustable value 'a'",
        ),
    ],
)
def test_a_bad_hyperparameter_is_refused_with_the_cause(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize("name", ["params", "evaluated"])
def test_an_adjustable_may_have_the_name_of_a_slot(name, tmp_path):
    opt, params = minopt.sgd(minopt.adjustable(name, 0.1)), {"w": 1.0, "n": 3}
    state = minopt.set_params(minopt.adjust(opt.init_fn(params), **{name: 0.5}), params)
    minopt.save(tmp_path / "run", state, 0, frozen=False)
    assert_same_bits(minopt.load(tmp_path / "run", opt.init_fn(params))[0], state)
    assert minopt.counters(state) == {name: 0.5}
    assert jax.tree.structure(minopt.state_shardings(state, jax.P())) == jax.tree.structure(state)
