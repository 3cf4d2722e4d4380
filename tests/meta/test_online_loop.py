"""`online_loop`'s estimates against exact gradients, and its handling of runs."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close
from clients import client
from jax.example_libraries import optimizers

import minopt
from minopt import meta

optax = client("optax")

KEY = jax.random.key(0)
ESTIMATORS = ["persistent", "truncated"]
STILL = minopt.sgd(0.0)
CURVATURES = np.array([0.1, 0.4, 1.0], np.float32)
START = {"log_size": np.log(np.float32([0.05])), "mass": np.float32(0.5)}


def bowl(key):
    """One problem for every key, whose loss depends on the step."""
    return jnp.ones(3), lambda x, step: jnp.sum(CURVATURES * (x - 0.01 * step) ** 2)


def heavy_ball(p):
    return minopt.momentum(minopt.inverse_time_decay(jnp.exp(p["log_size"][0]), 10, 1), p["mass"])


def exact(problem, horizon, rule=heavy_ball, at=START):
    """The plain mean loss and its gradient, through `unroll_scan`."""
    objective = meta.build_metaobj(problem, rule, horizon, jnp.mean)
    return jax.jit(jax.value_and_grad(lambda p: objective(p, KEY)[0]))(at)


def held_still(problem, steps, rule=heavy_ball, at=START, **options):
    params, store = meta.online_loop(
        KEY, at, problem, rule, STILL, range(steps), save_every=1, **options
    )
    assert_close(params, at, 1e-7)
    return store


def averages(store):
    return jax.tree.map(lambda x: x.mean(0), (store["mobj"], store["mgrad"]))


def assert_within(got, want, share):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, share), got, want)


@pytest.fixture(scope="module")
def truth():
    return exact(bowl, 23)


def test_the_persistent_estimate_averages_to_the_exact_gradient(truth):
    store = held_still(bowl, 100 * 5, horizon=23, window=5, batch_size=512)  # 25,600 pairs.
    assert_within(averages(store), truth, 0.04)


def test_each_run_has_its_own_problem_and_keeps_it():
    def problem(key):
        target = jax.random.uniform(key, minval=-1)
        return 0.0, lambda x, step: (x - target) ** 2

    # Over all targets, the loss at step t is (1 - 2 · size)^2t / 3.
    want = jax.value_and_grad(lambda size: jnp.mean((1 - 2 * size) ** (2 * np.arange(12))) / 3)
    store = held_still(problem, 400, minopt.sgd, 0.1, horizon=12, window=3, batch_size=512)
    assert_within(averages(store), jax.jit(want)(0.1), 0.04)


@pytest.mark.parametrize(
    ("kind", "estimator"), [("rbg", "persistent"), ("unsafe_rbg", "truncated")]
)
@pytest.mark.sampled(1)
def test_a_run_keeps_its_problem_with_any_kind_of_key(kind, estimator):
    def solved(key):
        target = jax.random.normal(key)
        return target, lambda x, step: (x - target) ** 2

    options = dict(horizon=4, window=1, batch_size=8, save_every=1, estimator=estimator)
    key = jax.random.key(0, impl=kind)
    _, store = meta.online_loop(key, 0.1, solved, minopt.sgd, STILL, range(6), **options)
    assert store["mobj"].tolist() == [0] * 6


def test_the_truncated_estimate_is_exact_for_a_whole_run_and_biased_for_a_window(truth):
    options = {"horizon": 23, "estimator": "truncated", "batch_size": 2}
    assert_within(averages(held_still(bowl, 2, window=23, **options)), truth, 1e-4)
    value, grads = averages(held_still(bowl, 12, window=2, **options))
    assert_within(value, truth[0], 1e-4)
    assert 0 < grads["log_size"] / truth[1]["log_size"] < 0.5


def test_the_truncated_estimate_reaches_meta_parameters_that_init_uses():
    def rule(scale):
        return lambda x: scale * x, lambda i, g, x: x - 0.1 * g, lambda x: x

    store = held_still(bowl, 1, rule, 2.0, horizon=5, window=5, estimator="truncated")
    assert_within(averages(store), exact(bowl, 5, rule, 2.0), 1e-4)


def dial(level):
    """Its parameter is `level` at every step, so a test can write the loss curve down."""
    return lambda x: level, lambda i, g, x: level, lambda x: x


def ramp(key):
    """The mean loss of 10 steps is `4.5 · level`. A step outside the run gives NaN."""
    return 0.0, lambda x, step: x * jnp.where((step >= 0) & (step < 10), step, jnp.nan)


@pytest.mark.parametrize(("window", "batch_size"), [(1, 10), (3, 4), (4, 6)])
@pytest.mark.sampled(1)
def test_ages_are_even_from_the_first_step(window, batch_size):
    options = {"window": window, "batch_size": batch_size, "estimator": "truncated"}
    store = held_still(ramp, 9, dial, 2.0, horizon=10, **options)
    assert_close((store["mobj"], store["mgrad"]), (np.full(9, 9.0), np.full(9, 4.5)))


def test_a_lone_run_visits_each_loss_once():
    store = held_still(
        ramp, 6, dial, 1.0, horizon=10, window=4, batch_size=1, estimator="truncated"
    )
    assert_close(store["mobj"], np.array([0 + 1 + 2 + 3 + 4, 5 + 6 + 7 + 8, 9] * 2) * 3 / 10)


@pytest.mark.parametrize(("estimator", "bad"), [("persistent", np.inf), ("truncated", np.nan)])
@pytest.mark.sampled(1)
def test_diverged_runs_are_replaced_and_leave_the_scale_alone(estimator, bad):
    def problem(key):
        factor = jnp.where(jax.random.uniform(key) < 0.25, bad, 1)
        return 0.0, lambda x, step: factor * ramp(key)[1](x, step)

    options = {"estimator": estimator, "batch_size": 256}
    with pytest.warns(RuntimeWarning, match=r"restarted \d+ diverged") as caught:
        store = held_still(problem, 300, dial, 2.0, horizon=10, window=4, **options)
    assert caught[0].filename == __file__ and store["skipped"] == 0
    assert_within(averages(store), (9.0, 4.5), 0.04)
    # One problem in four takes one window, and the others three: a tenth of all windows.
    lanes = 128 if estimator == "persistent" else 256
    assert store["restarts"] == pytest.approx(300 * lanes / 10, rel=0.06)


def test_nothing_moves_while_every_run_diverges():
    def problem(key):
        return 0.0, lambda x, step: x * jnp.nan

    with pytest.warns(RuntimeWarning) as caught:
        level, store = meta.online_loop(
            KEY, 2.0, problem, dial, minopt.adam(0.1), range(3), horizon=2, window=2, batch_size=4
        )
    assert (level, store["skipped"], store["restarts"]) == (2, 3, 6)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_step_size_that_overflows_comes_back():
    def rule(log_size):
        return minopt.sgd(jnp.exp(log_size))

    options = {"horizon": 100, "window": 5, "batch_size": 16, "clip_value": 1.0}
    with pytest.warns(RuntimeWarning, match="restarted|skipped"):
        log_size, _ = meta.online_loop(
            KEY, np.log(5), bowl, rule, minopt.adam(0.02), range(300), **options
        )
    assert 0.3 < np.exp(log_size) < 1  # The bowl is stable below 1.


def test_lions_beta_gets_a_slope_without_a_derivative():
    def rule(b1):
        return minopt.lion(0.1, b1, 0.9)

    def problem(key):
        return jax.random.uniform(key), lambda x, step: x**2

    objective = meta.build_metaobj(problem, rule, 30, jnp.mean)
    value = jax.jit(jax.value_and_grad(lambda b1: objective(b1, jax.random.split(KEY, 4096))[0]))
    assert value(0.7)[1] == 0
    store = held_still(problem, 120, rule, 0.7, horizon=30, window=10, batch_size=512, sigma=0.03)
    assert_within(store["mgrad"].mean(), (value(0.75)[0] - value(0.65)[0]) / 0.1, 0.1)


def with_a_key(size):
    """SGD whose state has a key, a count, an infinity and a weakly typed 0."""

    def update(i, g, state):
        x, key, count, bound, total = state
        return x - size * g, jax.random.split(key)[0], count + 1, bound, total + g.sum()

    return lambda x: (x, KEY, 0, jnp.inf, 0), update, lambda state: state[0]


TRIPLES = {
    "jax": lambda size: optimizers.momentum(size, 0.5),
    "optax": lambda size: minopt.interop.from_optax(optax.adam(size)),
    "plain": with_a_key,
    "wrapped": lambda size: minopt.accumulate(minopt.lookahead(minopt.adam(size), 2, 0.5), 3),
}


@pytest.mark.parametrize("name", TRIPLES)
@pytest.mark.sampled(1)
def test_any_triple_is_carried_across_windows_and_reset(name):
    rule = TRIPLES[name]
    options = {"horizon": 11, "window": 4, "batch_size": 6, "sigma": 1e-5, "save_every": 1}
    _, store = meta.online_loop(
        jax.random.PRNGKey(0), 0.1, bowl, rule, optimizers.sgd(0.0), range(5), **options
    )
    assert_within(store["mobj"], meta.unroll_scan(*bowl(KEY), rule(0.1), 11)[1].mean(), 1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.sampled(1)
def test_a_problem_may_hold_integers_and_keys_in_any_precision(estimator, x64):
    def problem(key):
        params = {"x": jnp.ones(3, jnp.float32), "n": jnp.int32(2), "key": key}
        return params, lambda p, step: jnp.sum((p["x"] - p["n"].astype(jnp.float32)) ** 2)

    def rule(p):
        return minopt.sgd(p[0] + p[1].astype(jnp.float32).sum())

    at = np.float32(0.1), np.zeros((2, 3))
    options = {"estimator": estimator, "batch_size": 4, "sigma": np.float64(1e-5)}
    store = held_still(problem, 3, rule, at, horizon=4, window=2, **options)
    assert_within(store["mobj"], np.mean(3 * 0.64 ** np.arange(4)), 1e-4)
    assert [(g.shape, g.dtype) for g in store["mgrad"]] == [((3,), "f4"), ((3, 2, 3), "f8")]


def test_the_outer_step_clips_schedules_and_saves_as_outer_loops_does():
    outer = minopt.sgd(lambda i: 0.1 * i)
    shared = {"save_every": 2, "clip_value": 0.5}
    options = {"horizon": 10, "window": 5, "batch_size": 2, "estimator": "truncated"}
    with jax.numpy_rank_promotion("raise"):
        level, store = meta.online_loop(
            KEY, 2.0, ramp, dial, outer, iter(range(3, 8)), **options, **shared
        )
    assert store.pop("restarts") == 0
    want = meta.outer_loop(KEY, 2.0, lambda p, keys: 4.5 * p, outer, range(3, 8), **shared)
    assert_close((level, store), want)


def test_the_online_loop_compiles_once_and_its_memory_ignores_the_horizon(compilations):
    def cost(horizon):
        gc.collect()
        live = []

        def steps():
            for i in range(4):
                live.append(sum(x.nbytes for x in jax.live_arrays()))
                yield i

        compilations.clear()
        meta.online_loop(KEY, 0.1, bowl, minopt.sgd, STILL, steps(), horizon=horizon, window=100)
        return len(compilations), max(live)

    cost(100)  # Compiles the small operations of the set-up, which later calls share.
    short, long = cost(1000), cost(100_000)
    assert short[0] == long[0] == 1 and long[1] <= short[1]


@pytest.mark.parametrize(
    ("error", "name", "bad"),
    [
        (ValueError, "estimator", "exact"),
        (ValueError, "horizon", 0),
        (TypeError, "horizon", "10"),
        (ValueError, "window", 0),
        (ValueError, "window", 11),
        (ValueError, "window", 2.5),
        (ValueError, "batch_size", 0),
        (ValueError, "batch_size", 3),
        (ValueError, "sigma", 0),
        (ValueError, "sigma", np.nan),
        (ValueError, "sigma", None),
        (ValueError, "save_every", 0),
        (ValueError, "clip_value", -1),
        (TypeError, "steps", 5),
        (TypeError, "initial_meta_params", {}),
        (TypeError, "initial_meta_params", (1.0, 1)),
        (TypeError, "initial_meta_params", (1.0, KEY)),
        (TypeError, "initial_meta_params", 1j),
        (TypeError, "initial_meta_params", jnp.bfloat16(1)),
    ],
)
def test_the_online_loop_names_bad_arguments(error, name, bad):
    good = {"initial_meta_params": 1.0, "steps": [0], "horizon": 10, "window": 5}
    with pytest.raises(error, match=f"^{name} must"):
        meta.online_loop(
            KEY, problem_fun=ramp, optimizer_fun=dial, meta_optimizer=STILL, **good | {name: bad}
        )
