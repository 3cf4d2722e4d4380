import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import train
from jax.example_libraries import optimizers

import minopt as m

PARAMS = {"a": jnp.ones(2), "b": {"c": jnp.ones(3)}, "n": jnp.int32(1)}
GRADS = PARAMS | {"n": 0}
SGD = m.sgd(0.1)


@pytest.mark.parametrize("opt", [m.adam(0.1), m.lookahead(m.sm3(0.1))])
@pytest.mark.parametrize(
    ("i", "grads", "error", "message"),
    [
        (
            0,
            GRADS | {"b": {"d": jnp.ones(3)}},
            TypeError,
            r"\['b'\]\['c'\] is missing and \['b'\]\['d'\]",
        ),
        (0, GRADS | {"a": None}, TypeError, r"\['a'\] is missing"),
        (
            0,
            GRADS | {"a": jnp.ones((2, 1))},
            ValueError,
            r"\['a'\] must have shape \(2,\), got \(2, 1\)",
        ),
        (
            0,
            GRADS | {"a": jnp.ones(3), "b": {"c": jnp.ones(2)}},
            ValueError,
            r"\['a'\] must have shape",
        ),
        (0, GRADS | {"a": jnp.ones(2, complex)}, TypeError, r"\['a'\] has dtype complex64"),
        (0, GRADS | {"n": 1.0}, TypeError, r"\['n'\] has dtype float32.*int32"),
        (0, GRADS | {"a": abs}, TypeError, r"\['a'\] must be an array"),
        (GRADS, 0, TypeError, r"step i in opt_update\(i, grads, state\).*dict"),
        (-1, GRADS, ValueError, "0 or more, got -1"),
        (jnp.int32(-1), GRADS, ValueError, "0 or more"),
    ],
)
def test_bad_updates_leave_the_state_usable(opt, i, grads, error, message):
    state = opt.init_fn(PARAMS)
    with pytest.raises(error, match=message):
        opt.update_fn(i, grads, state)
    assert opt.params_fn(opt.update_fn(0, GRADS, state))["a"][0] < 1


def relabelled(before, after):
    groups = {"x": SGD, "y": m.adam(0.1), "keep": m.frozen()}
    state = m.partition(groups, before).init_fn([1.0, 2.0])
    return train(m.partition(groups, after), [1.0, 2.0], 1, state)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: SGD.init_fn({"f": abs}), TypeError, r"\['f'\] must be an array"),
        (lambda: SGD.update_fn(0, GRADS, PARAMS), TypeError, "OptimizerState.*dict"),
        (lambda: SGD.init_fn({"n": np.int64(2**40)}), ValueError, r"\['n'\] needs 64-bit"),
        (lambda: SGD.params_fn(PARAMS), TypeError, "OptimizerState"),
        (
            lambda: m.adam(m.warmup(0.1, 2)).update_fn(None, 1.0, m.adam(0.1).init_fn(1.0)),
            TypeError,
            "i is None, but a schedule",
        ),
        (lambda: m.adam(np.nan), ValueError, "step_size.*nan"),
        (lambda: train(m.sgd(lambda i: np.nan), 1.0, 1), ValueError, "step_size.*nan"),
        (lambda: train(m.sgd(lambda i: np.ones(2)), 1.0, 1), TypeError, "schedule step_size"),
        (lambda: m.adam(0.1, b1=1), ValueError, r"b1.*\[0, 1\).*1"),
        (lambda: m.adamw(0.1, b2=-0.1), ValueError, "b2"),
        (lambda: m.adam(0.1, b1="0.9"), TypeError, "b1.*'0.9'"),
        (lambda: m.adam(learning_rate=0.1), TypeError, r"step_size, b1, b2, eps.*'learning_rate'"),
        (lambda: m.clipped(SGD, 1.0), TypeError, r"inner, \*, value"),
        (lambda: m.clipped(m.adam), TypeError, r"inner must be a triple.*adam\(\.\.\.\)"),
        (lambda: m.accumulate(4, SGD), TypeError, "inner must be a triple.*got 4"),
        (lambda: m.make_step(abs, SGD), TypeError, "opt must be three functions"),
        (lambda: m.adamw(0.1, mask=m.per_leaf(1)), TypeError, "mask takes a tree"),
        (lambda: m.warmup(m.adjustable("a", 1), 10), TypeError, "no function of the step"),
        (lambda: m.rmsprop(0.1, gamma=1.5), ValueError, "gamma"),
        (lambda: m.adamax(0.1, eps=-1), ValueError, "eps"),
        (lambda: m.lion(0.1, mu_dtype=jnp.int8), TypeError, "mu_dtype"),
        (lambda: m.adamw(0.1, mask={"z": True}).init_fn(PARAMS), ValueError, "mask does not fit"),
        (lambda: m.muon(0.1, ns_coeffs=(1, 2)).init_fn(jnp.ones((2, 2))), ValueError, "ns_coeffs"),
        (lambda: m.soap(0.1, precondition_frequency=0), ValueError, "precondition_frequency"),
        (
            lambda: train(m.adafactor(momentum=0.5), 1.0, 1, m.adafactor().init_fn(1.0)),
            TypeError,
            "other arguments",
        ),
        (lambda: m.clip_grads(GRADS, -1), ValueError, "max_norm"),
        (lambda: m.cosine_decay(0.1, -1), ValueError, "decay_steps"),
        (lambda: m.warmup(0.1, -1), ValueError, "warmup_steps"),
        (lambda: m.piecewise_constant([2, 1], [1, 2, 3]), ValueError, "sorted"),
        (lambda: m.piecewise_constant([1], [1]), ValueError, "need 2 values"),
        (lambda: m.join_schedules([0.1], 3), ValueError, "boundaries must be a sequence"),
        (lambda: m.trace(SGD, 1.0), ValueError, "decay"),
        (lambda: m.ema(SGD, -1), ValueError, "decay"),
        (lambda: m.average_params(SGD, 1), ValueError, "decay"),
        (lambda: m.lookahead(SGD, 0), ValueError, "sync_period"),
        (lambda: m.accumulate(SGD, 2.5), ValueError, "every"),
        (lambda: train(m.accumulate(SGD, lambda n: 0), 1.0, 1), ValueError, "every"),
        (lambda: m.accumulate(SGD, 2, mean="false"), TypeError, "mean must be True or False"),
        (
            lambda: m.accumulate(SGD, 2, skip=lambda *a: (1.0, ())).init_fn(1.0),
            TypeError,
            "one boolean",
        ),
        (lambda: m.clipped(SGD, leaf_norm=-1), ValueError, "leaf_norm"),
        (
            lambda: m.partition({"x": SGD}, {"a": "x", "b": "y", "n": "x"}).init_fn(PARAMS),
            ValueError,
            r"\['b'\]\['c'\].*'y'.*\['x'\]",
        ),
        (lambda: relabelled(["x", "y"], ["y", "x"]), TypeError, "other labels"),
        (lambda: relabelled(["x", "keep"], ["x", "y"]), TypeError, "other labels"),
        (lambda: relabelled(["x", "x"], ["x", "keep"]), TypeError, "other labels"),
        (lambda: m.lookahead(optimizers.sgd(0.1)), TypeError, "@minopt.optimizer"),
        (lambda: m.lookahead(SGD._replace(update_fn=abs)), TypeError, "made by minopt"),
        (lambda: m.has_updated(SGD.init_fn(1.0)), TypeError, "accumulate"),
        (lambda: m.get_slot(SGD.init_fn(1.0), "m"), ValueError, "'m'.*'params'"),
        (
            lambda: m.set_params(SGD.init_fn(PARAMS), PARAMS | {"a": 1.0}),
            ValueError,
            r"\['a'\] must have shape",
        ),
    ],
)
def test_errors_name_the_cause(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@m.optimizer(slots=("params",))
def seeded(seed: m.kit.Seed = 0):
    return lambda x: x, lambda i, g, x: x, lambda x: x


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: m.adam(learning_rate=0.1), "it is called step_size"),
        (lambda: SGD.update_fn(0, jnp.ones(2), SGD.init_fn(1.0)), "the gradient of params must"),
        (
            lambda: m.sm3(1).update_fn(0, m.rows([0], [1.0]), m.sm3(1).init_fn(jnp.ones(2))),
            r"\) of params:",
        ),
        (
            lambda: m.sgd(m.per_leaf([m.constant(1)])),
            r"got constant\(step_size=1\).*product\(schedule, per_leaf",
        ),
        (
            lambda: m.sgd(m.per_leaf(m.constant(1))),
            r"got constant\(step_size=1\).*product\(schedule, per_leaf",
        ),
        (
            lambda: seeded(m.adjustable("seed", 1)),
            r"got adjustable\(name='seed'.*pass a plain value",
        ),
        (
            lambda: jax.grad(lambda a: m.minimize(lambda x: (x - a) ** 2, 0.0).params)(1.0),
            "custom_root",
        ),
    ],
)
def test_a_new_users_mistake_names_the_way_out(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.parametrize(
    ("wrong", "message", "right"),
    [
        (
            lambda: m.cosine_decay(3e-4, 1000, 0.1),
            r"final_step_size=\.\.\.",
            lambda: m.cosine_decay(3e-4, 1000, final_step_size=3e-5),
        ),
        (
            lambda: m.polynomial_decay(0.1, 0.01, 2, 1000),
            "looks like optax's order.*decay_steps=1",
            lambda: m.polynomial_decay(0.1, 1, 0.01),
        ),
        (
            lambda: m.decayed(m.momentum(0.1, 0.9), 5e-4),
            "torch's weight_decay.*coupled=True",
            lambda: m.decayed(m.momentum(0.1, 0.9), 5e-4, coupled=True),
        ),
        *(
            (
                lambda name=name: m.clipped(m.sgd(1.0), **{name: 0}),
                f"write {name}=None",
                lambda name=name: m.clipped(m.sgd(1.0), **{name: m.warmup(1.0, 5)}),
            )
            for name in ("value", "leaf_norm", "global_norm")
        ),
        (
            lambda: m.from_config(json.loads('{"name": "sgd", "args": {"step_size": 1e999}}')),
            "step_size must be a finite",
            lambda: m.clipped(m.sgd(1.0), global_norm=np.inf),
        ),
        (
            lambda: m.sgd(m.product(np.inf, m.given("x"))),
            "finite",
            lambda: m.sgd(-1),
        ),
        (lambda: m.warmup(np.inf, 3), "finite", lambda: m.constant(np.inf)),
        (
            lambda: m.by_path({"bias|scael": 0}, default=1)({"bias": 0, "scale": 0}),
            r"'scael'.*matches no leaf.*\(\?:bias\|scael\)",
            lambda: m.by_path({r"(?:bias|x)": 0, r"(?i)SCALE|[|a]\|?": 1})({"bias": 0, "scale": 0}),
        ),
    ],
)
def test_a_refusal_shows_the_line_and_spares_its_neighbour(wrong, message, right):
    with pytest.raises((TypeError, ValueError), match=message):
        wrong()
    assert right() is not None
