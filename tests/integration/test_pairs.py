"""Pairs of features that each work alone, with the values that they must give together."""

import functools
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recipes
from catalog import assert_close, assert_same_bits, path
from clients import client

import minopt
from minopt import given, kit, meta, rows
from minopt.interop import to_numpyro, to_optax

numpyro = client("numpyro")
distributions, infer = client("numpyro.distributions"), client("numpyro.infer")

SGD = minopt.sgd(1.0)
# A table with a buffer of its own, and one that shares a buffer.
each_length = pytest.mark.parametrize("length", [2000, 20], ids=["alone", "shared"])


def table_with_a_large_last_row(length):
    return {"table": jnp.ones((length, 8)).at[-1].set(100), "other": jnp.zeros(2)}


def row_gradient(ids, value):
    return {"table": rows(ids, jnp.full((len(ids), 8), value)), "other": jnp.zeros(2)}


@each_length
def test_padding_and_unnamed_rows_stay_out_of_a_norm_inside_decayed(length):
    opt = minopt.decayed(minopt.monitored(minopt.clipped(SGD, global_norm=1)), 0.1, coupled=True)
    state = opt.init_fn(table_with_a_large_last_row(length))
    state = opt.update_fn(0, row_gradient([0, 0], 0.05), state)
    assert_close(opt.params_fn(state)["table"][:2, 0], np.array([0.8, 1]))
    assert_close(minopt.counters(state)["grad_norm"], 0.2 * 8**0.5)


@each_length
def test_and_out_of_one_inside_trace(length):
    opt = minopt.trace(minopt.monitored(SGD), 0.5)
    state = opt.init_fn(table_with_a_large_last_row(length))
    state = opt.update_fn(0, row_gradient([length - 1], 100.0), state)
    state = opt.update_fn(1, row_gradient([0, -1], 1.0), state)
    assert_close(minopt.counters(state)["grad_norm"], 8**0.5)


@each_length
def test_the_weights_norm_survives_a_row_that_held_nearly_all_of_it(length):
    opt = minopt.monitored(SGD)
    params = {"table": jnp.full((length, 8), 1e-3).at[3].set(1e4), "other": jnp.zeros(2)}
    state = opt.update_fn(0, row_gradient([3], 1e4), opt.init_fn(params))
    assert_close(minopt.counters(state)["param_norm"], 1e-3 * (8 * (length - 1)) ** 0.5)


@pytest.mark.parametrize("form", [np.array, list, lambda ids: np.array(ids, "uint64")])
def test_an_id_beyond_32_bits_is_padding(form):
    grads = rows(form([2**32 + 3, 1]), jnp.ones(2))
    assert path(SGD, jnp.zeros(5), [grads])[0].tolist() == [0, -1, 0, 0, 0]


TOO_LARGE = functools.partial(minopt.skip_large_updates, max_squared_norm=9.0)
each_guard = pytest.mark.parametrize(
    "guard",
    [minopt.guarded, functools.partial(minopt.accumulate, every=1)],
    ids=["guarded", "accumulate"],
)


@each_guard
@pytest.mark.parametrize("skip", [minopt.skip_not_finite, TOO_LARGE], ids=["not_finite", "large"])
def test_a_bad_given_value_skips_the_step(guard, skip):
    rule = minopt.clipped(minopt.sgd(minopt.product(0.1, given("loss"))), value=given("limit"))
    opt = guard(rule, skip=skip)
    for loss, limit, moved in [(np.inf, 1, 0), (np.nan, 1, 0), (1, np.nan, 0), (1, np.inf, -0.2)]:
        state = opt.update_fn(0, 2.0, opt.init_fn(0.0), loss=loss, limit=limit)
        assert_close(opt.params_fn(state), moved)
        assert minopt.counters(state)["should_skip"] == (moved == 0)


def test_the_mean_of_infinite_limits_is_infinite():
    opt = minopt.accumulate(minopt.clipped(SGD, global_norm=given("limit")), 2)
    state = opt.init_fn(0.0)
    for i in range(2):
        state = opt.update_fn(i, 3.0, state, limit=np.inf)
    assert opt.params_fn(state) == -3


def test_monitored_refuses_16_bit_weights_that_make_its_update_norm_noise():
    rule, x = minopt.adam(1e-6), jnp.ones(9000, jnp.bfloat16)
    with pytest.raises(TypeError, match="put compact outside monitored"):
        path(minopt.monitored(minopt.compact(rule, weights=16)), x, [x])
    opt = minopt.compact(minopt.monitored(rule), weights=16)
    with warnings.catch_warnings(action="error"):
        state = opt.update_fn(0, x, opt.init_fn(x))
    assert minopt.counters(state)["update_norm"] == pytest.approx(1e-6 * 9000**0.5, rel=0.05)


@pytest.mark.parametrize("score", [meta.losses.mean, meta.losses.final, meta.losses.nanmin])
def test_a_negative_first_loss_does_not_turn_a_score_around(score):
    def problem(key):
        return jnp.ones(()), lambda x, step: x**2 / 2 - 10

    objective = meta.build_metaobj(problem, minopt.sgd, 3, score)
    sizes = jnp.array([0.0025, 0.5, 1.0, 1.5])
    scores, _ = jax.vmap(objective, (0, None))(sizes, jax.random.key(0))
    assert sizes[scores.argmin()] == 1


@pytest.mark.parametrize(("scale", "eps"), [(1e-20, 1e-30), (1e-30, 0), (1e25, 0.0)])
def test_orthogonalize_takes_a_matrix_whose_squares_are_out_of_range(scale, eps):
    want = kit.ops.orthogonalize(jnp.eye(2))
    assert_close(kit.ops.orthogonalize(scale * jnp.eye(2), eps=eps), want, 1e-4)


def test_muon_without_eps_survives_a_matrix_that_gets_no_gradient():
    opt, x = minopt.muon(0.01, eps=0), np.random.default_rng(0).normal(size=(4, 4))
    state = opt.update_fn(0, x, opt.init_fn(x))
    state = jax.lax.fori_loop(1, 2500, lambda i, state: opt.update_fn(i, 0 * x, state), state)
    assert np.isfinite(opt.params_fn(state)).all()


@pytest.mark.parametrize("name", ["params", "evaluated"])
def test_an_adjustable_may_have_the_name_of_a_slot(name, tmp_path):
    opt, params = minopt.sgd(minopt.adjustable(name, 0.1)), {"w": 1.0, "n": 3}
    state = minopt.set_params(minopt.adjust(opt.init_fn(params), **{name: 0.5}), params)
    minopt.save(tmp_path / "run", state, 0, frozen=False)
    assert_same_bits(minopt.load(tmp_path / "run", opt.init_fn(params))[0], state)
    assert minopt.counters(state) == {name: 0.5}
    assert jax.tree.structure(minopt.state_shardings(state, jax.P())) == jax.tree.structure(state)


def test_carry_over_refuses_a_given_that_joins_in_mid_window():
    old, new = (minopt.accumulate(minopt.sgd(size), 4) for size in (0.1, given("lr")))
    with warnings.catch_warnings(action="error"):
        minopt.carry_over(old.init_fn(0.0), new.init_fn(0.0))
    with pytest.raises(ValueError, match="middle of a window.*'lr'"):
        minopt.carry_over(old.update_fn(0, 1.0, old.init_fn(0.0)), new.init_fn(0.0))


def test_labels_that_freeze_every_leaf_are_refused():
    groups, params = {"train": SGD, "keep": minopt.frozen()}, {"a": 1.0, "b": 1.0, "n": 1}
    with pytest.raises(ValueError, match=r"freeze every leaf.*frozen\(\)"):
        path(minopt.partition(groups, "keep"), params, [params])
    nested = groups | {"inner": minopt.partition(groups, "keep")}
    opt = minopt.partition(nested, {"a": "train", "b": "inner", "n": "keep"})
    assert path(opt, params, [params]) == [{"a": 0, "b": 1, "n": 1}]


def test_minimize_refuses_a_python_int():
    with pytest.raises(TypeError, match=r"\['a'\] is a Python int"):
        minopt.minimize(lambda p: (p["a"] - 3) ** 2 + p["b"] ** 2, {"a": 1, "b": 1.0})


@pytest.mark.parametrize("method", ["update", "stable_update"])
def test_svi_gives_the_loss(method):
    def model():
        numpyro.sample("x", distributions.Normal(3.0))

    optim = pickle.loads(pickle.dumps(to_numpyro(minopt.sgd(minopt.product(0.01, given("loss"))))))
    svi = infer.SVI(model, infer.autoguide.AutoDelta(model), optim, infer.Trace_ELBO())
    state = svi.init(jax.random.key(0))
    x = svi.get_params(state)["x_auto_loc"]
    state, loss = getattr(svi, method)(state)
    assert_close(svi.get_params(state)["x_auto_loc"], x - 0.01 * loss * (x - 3))


def test_to_optax_takes_rows_and_none_without_params():
    labels = {"table": "train", "base": "keep"}
    tx = to_optax(
        minopt.partition({"train": SGD, "keep": minopt.frozen()}, labels), like_params=False
    )
    params = {"table": jnp.ones(3), "base": [jnp.ones(2), jnp.ones(2)]}
    want = {"table": np.array([0, -2, 0]), "base": [np.zeros(2)] * 2}
    for base in (None, params["base"]):
        grads = {"table": rows([1], [2.0]), "base": base}
        assert_close(tx.update(grads, tx.init(params))[0], want)


def test_the_polyak_example_takes_no_step_below_its_least_loss():
    opt = recipes.polyak(given("loss"), least_loss=1.0)
    assert opt.params_fn(opt.update_fn(0, 1.0, opt.init_fn(0.0), loss=0.5)) == 0
