import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import RULES, WRAPPERS, assert_close
from clients import client
from jax.example_libraries import optimizers
from sklearn.datasets import load_digits

import minopt
from minopt import meta

optax = client("optax")

KEY = jax.random.key(0)
QUAD = meta.tasks.quad(4, -1, 0)

HYPERPARAMETERS = {
    "sgd": {},
    "momentum": {"mass": 0.8},
    "nesterov": {"mass": 0.8},
    "adagrad": {"momentum": 0.8},
    "rmsprop": {"gamma": 0.8, "eps": 1e-2},
    "rmsprop_momentum": {"gamma": 0.8, "momentum": 0.7},
    "adam": {"b1": 0.4, "b2": 0.9, "eps": 1e-2},
    "adamax": {"b1": 0.8, "b2": 0.9},
    "sm3": {"momentum": 0.8},
    "adamw": {"b1": 0.8, "b2": 0.9, "weight_decay": 0.1},
    "radam": {"b1": 0.8, "b2": 0.9},
    "lamb": {"b1": 0.8, "weight_decay": 0.1},
    "ademamix": {"b3": 0.9, "alpha": 2.0},
    "prodigy": {"b1": 0.8, "b2": 0.9},
    "lion": {"weight_decay": 0.1},
    "adafactor": {"decay_rate": 0.7, "momentum": 0.5, "weight_decay_rate": 0.01},
    "muon": {"beta": 0.8, "adam_b2": 0.9},
    "schedule_free_adamw": {"b1": 0.8, "b2": 0.9},
    "soap": {"b1": 0.8, "b2": 0.9, "eps": 1e-2},
}


def wrapped(name, step_size, b2):
    return WRAPPERS[name](minopt.adam(step_size, b2=b2))


def wrapper_settings(step_size, alpha, decay, limit):
    inner = minopt.ema(minopt.trace(minopt.sgd(step_size), decay), decay)
    return minopt.clipped(minopt.lookahead(inner, 2, alpha), global_norm=limit)


def schedule_settings(step_size, steps, final, rate):
    first, then = (
        minopt.exponential_decay(step_size, steps, rate),
        minopt.cosine_decay(step_size, steps, final_step_size=final),
    )
    return minopt.adam(minopt.join_schedules([first, then], [3]))


# Differences need a smooth function: no momentum rounded to float32, and no basis for the
# pixels' axis, whose Gram matrix is singular, so that any basis of its null space would do.
SMOOTH = {"adafactor": {"dtype_momentum": "float64"}, "soap": {"max_precond_dim": 10}}
CASES = (
    {
        name: (functools.partial(make, **SMOOTH.get(name, {})), HYPERPARAMETERS[name])
        for name, make in RULES.items()
    }
    | {name: (functools.partial(wrapped, name), {"b2": 0.9}) for name in WRAPPERS}
    | {
        "wrapper_settings": (wrapper_settings, {"alpha": 0.6, "decay": 0.5, "limit": 0.1}),
        "schedule_settings": (schedule_settings, {"steps": 5.5, "final": 0.01, "rate": 0.5}),
    }
)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(1)
def test_meta_gradients_match_finite_differences_on_digits(name, x64):
    images, labels = load_digits(return_X_y=True)
    images, targets = images[:100] / 16, np.eye(10)[labels[:100]]
    assert not images[:, 0].any()  # So some gradients are exactly 0.
    params = {"w": np.random.default_rng(0).normal(size=(64, 10)) / 10, "b": np.zeros(10)}
    make, settings = CASES[name]
    point = {k: jnp.float64(v) for k, v in ({"step_size": 0.03} | settings).items()}

    def loss(p, step):
        return jnp.mean((jnp.tanh(images @ p["w"] + p["b"]) - targets) ** 2)

    def final(point):
        return meta.unroll_scan(params, loss, make(**point), 6)[1][-1]

    forward = jax.jit(lambda point, direction: jax.jvp(final, (point,), (direction,)))
    reverse = jax.jit(jax.grad(final))(point)
    for key in point:
        direction = {k: jnp.float64(k == key) for k in point}
        above, below = (forward(point | {key: point[key] + h}, direction)[0] for h in (1e-7, -1e-7))
        slopes = reverse[key], forward(point, direction)[1]
        assert slopes[0] != 0
        np.testing.assert_allclose(slopes, (above - below) / 2e-7, 1e-4, 1e-8, err_msg=key)


@pytest.mark.parametrize("steps", [0, 1, 7, 9])
def test_unrolls_agree_for_any_triple_and_count(steps):
    def loss(x, step):
        return jnp.sum((x["w"] - step) ** 2)

    x = {"w": jnp.ones(2)}
    store = meta.unroll_for(
        x, loss, minopt.momentum(0.1, 0.5), lambda s: s[1], iter(range(steps + 1))
    )
    assert isinstance(store["params"][0]["w"], np.ndarray)
    assert_close(store["gradient"][0], {"w": np.full(2, 2)})
    assert steps == 0 or np.all(store["state"][1][0] == 2)
    for opt in (
        minopt.momentum(0.1, 0.5),
        optimizers.momentum(0.1, 0.5),
        minopt.interop.from_optax(optax.sgd(0.1, 0.5)),
    ):
        assert_close(
            meta.unroll_scan(x, loss, opt, steps),
            (store["params"][-1], np.array(store["loss"][:-1])),
        )
        assert_close(meta.unroll_for(x, loss, opt, len, range(steps))["loss"], store["loss"][:-1])


def test_memory_grows_as_the_root_and_the_program_not_at_all():
    def cost(derivative, steps):
        def final(size):
            return meta.unroll_scan(
                jnp.ones(4000), lambda x, i: jnp.sum(jnp.cos(x)), minopt.adam(size), steps
            )[1][-1]

        lowered = jax.jit(derivative(final)).lower(0.1)
        return lowered.compile().memory_analysis().temp_size_in_bytes, lowered.as_text().count("\n")

    (small, lines), (large, more_lines) = cost(jax.grad, 107), cost(jax.grad, 10_007)  # Primes.
    assert large < 12 * small and more_lines == lines
    assert cost(jax.jacfwd, 10_007)[0] < 20 * 16_000 + 16 * 10_007


def late_rate(opt):
    curvatures = jnp.linspace(1, 10, 5)
    curve = meta.unroll_scan(1 / curvatures, lambda x, i: jnp.sum(curvatures * x**2) / 2, opt, 100)[
        1
    ]
    return jnp.log(curve[-10:].mean()) / 100


def test_the_outer_loop_finds_the_best_step_size_and_polyaks_settings(x64):
    def tune(rule, start):
        outer = minopt.adam(minopt.cosine_decay(0.05, 1000), b2=0.9)
        logs, _ = meta.outer_loop(
            KEY,
            np.log(start),
            lambda p, keys: late_rate(rule(*jnp.exp(p))),
            outer,
            range(1000),
            mode="forward",
        )
        return np.exp(logs)

    np.testing.assert_allclose(tune(minopt.sgd, [0.02]), 2 / 11, 0.01)
    root = np.sqrt(10)
    polyak = 4 / (root + 1) ** 2, ((root - 1) / (root + 1)) ** 2
    step_size, mass = tune(minopt.momentum, [0.02, 0.1])
    # Polyak's settings are best in the limit. A finite run wants a little more momentum, and has
    # many minima nearby, among which the last bits of the arithmetic choose.
    assert step_size == pytest.approx(polyak[0], 0.08) and mass == pytest.approx(polyak[1], 0.3)
    assert late_rate(minopt.momentum(step_size, mass)) < 0.9 * late_rate(minopt.momentum(*polyak))


def test_the_objective_and_the_outer_loop_fit_together():
    traces = []

    def sgd(p):
        traces.append(p)
        return minopt.sgd(0.1 * jnp.exp(p["log"] + p["more"][0].sum()))

    start = {"log": 0.0, "more": (jnp.zeros(2), jnp.zeros((1, 3)))}
    objective = meta.build_metaobj(QUAD, sgd, 4, l2_penalty=0.01)
    runs = [
        meta.outer_loop(KEY, start, objective, minopt.sgd(1.0), iter(range(5)), 3, 2, 0.01, mode)
        for mode in ("reverse", "forward")
    ]
    assert len(traces) == 2
    assert_close(*runs)
    params, store = runs[0]
    assert_close((params["log"], store["step"], store["skipped"]), (0.05, np.array([0, 2, 4]), 0))
    assert store["mgrad"]["more"][1].shape == (3, 1, 3) and store["mgrad"]["log"][0] < -0.01
    keys = jax.random.split(jax.random.fold_in(KEY, 0), 3)
    value, curves = jax.jit(objective)(start, jax.random.key_data(keys))
    assert_close([value, store["mobj"][0]], [np.mean(curves / curves[:, :1])] * 2)
    single, curve = jax.jit(objective)(params, keys[1])
    assert_close(single, curve.mean() / curve[0] + 0.01 * minopt.l2_norm(params))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_diverged_run_is_skipped_counted_and_announced(bad):
    def objective(p, keys):
        return p * jnp.where(keys[0] == jax.random.split(jax.random.fold_in(KEY, 2), 1)[0], bad, 1)

    with pytest.warns(RuntimeWarning, match="skipped 1 "):
        params, store = meta.outer_loop(KEY, 1.0, objective, minopt.adagrad(1.0, 0.0), range(3))
    assert_close(params, -(0.5**0.5))
    assert store["skipped"] == 1 and store["mobj"].shape == (0,)


def test_the_outer_loop_fetches_nothing_until_it_ends(monkeypatch):
    fetched = []

    def steps():
        yield 0
        for name in ("_value", "block_until_ready", "__array__", "__bool__", "__float__"):
            monkeypatch.setattr(type(jnp.zeros(1)), name, property(fetched.append))
        yield from range(1, 4)
        monkeypatch.undo()

    params, _ = meta.outer_loop(KEY, 0.0, lambda p, keys: p, minopt.sgd(1.0), steps(), save_every=1)
    assert fetched == [] and params == -4


def test_clip_and_the_scores_of_losses_give_their_documented_values():
    assert meta.clip(jnp.array([-np.inf, np.inf, 0.5]), 1).tolist() == [-1, 1, 0.5]
    assert meta.clip(jnp.int32(16777217)) == 16777217
    assert meta.clip(jnp.bfloat16(3), jnp.float32(2)).dtype == jnp.bfloat16
    assert (meta.losses.mean([2.0, 8, 5]), meta.losses.final([2.0, 8, 5])) == (2.5, 2.5)
    assert meta.losses.nanmin([2.0, 8, np.nan, 4]) == 2


def test_a_quadratic_has_its_spectrum_and_evaluate_gives_its_losses():
    x, loss = meta.tasks.quad(40, -2, 1)(KEY)
    hessian = np.asarray(jax.hessian(loss)(x, 0), float)
    logs = np.log10(np.linalg.eigvalsh(hessian))
    assert -2.01 < logs.min() < -1.5 and 0.5 < logs.max() < 1.01 and abs(hessian[0, 1]) > 0
    assert loss(x - np.linalg.solve(hessian, jax.grad(loss)(x, 0)), 0) < 1e-6
    curves = meta.evaluate(minopt.sgd(0.5), QUAD, 4, KEY, 3)
    assert_close(
        curves[2], meta.unroll_scan(*QUAD(jax.random.split(KEY, 3)[2]), minopt.sgd(0.5), 4)[1]
    )


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.sampled(1)
def test_each_rbg_key_of_a_batch_draws_its_own_problem(make_key):
    def problem(key):
        return jax.random.normal(key), lambda x, step: x

    with jax.default_prng_impl("rbg"):
        keys = jax.random.split(make_key(0), 3)
        want = np.array([[jax.random.normal(key)] for key in keys])
        assert_close(meta.evaluate(minopt.sgd(0.1), problem, 1, make_key(0), 3), want)
        assert_close(meta.build_metaobj(problem, minopt.sgd, 1)(0.1, keys)[1], want)


def test_a_noisy_quadratic_moves_its_minimizer_by_the_noise():
    x, loss = meta.tasks.noisy_quad(3, 0, 0, noise=0.5)(KEY)  # The Hessian is the identity.
    minimizers = x - jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(x, jnp.arange(4000))
    np.testing.assert_allclose(np.cov(minimizers.T), np.eye(3) / 4, atol=0.02)
    assert loss(minimizers[7], 7) < 1e-10


def test_the_network_draws_rows_by_key_and_step_and_learns_the_digits():
    images, labels = load_digits(return_X_y=True)
    problem = meta.tasks.mlp(images / 16, labels, widths=[16], batch_size=32)
    params, loss = problem(KEY)
    assert loss(params, 0) == loss(params, 0) != loss(params, 1)
    assert loss(params, 0) != problem(jax.random.key(1))[1](params, 0)
    assert_close(loss(jax.tree.map(jnp.zeros_like, params), 0), np.log(10))
    (w1, b1), (w2, b2) = meta.unroll_scan(params, loss, minopt.adam(0.02), 300)[0]
    assert np.mean((np.maximum(images / 16 @ w1 + b1, 0) @ w2 + b2).argmax(1) == labels) > 0.95


@pytest.mark.parametrize(
    ("error", "name", "bad"),
    [
        (ValueError, "inputs", np.zeros(2)),
        (ValueError, "labels", [0, 1, 1]),
        (ValueError, "labels", [0, -1]),
        (TypeError, "labels", [0.0, 1.0]),
        (ValueError, "widths", [0]),
        (ValueError, "batch_size", 0),
    ],
)
def test_the_network_names_bad_arguments(error, name, bad):
    with pytest.raises(error, match=name):
        meta.tasks.mlp(**{"inputs": np.eye(2), "labels": [0, 1]} | {name: bad})


def test_negative_noise_is_refused():
    with pytest.raises(ValueError, match="^noise must"):
        meta.tasks.noisy_quad(2, -1, 0, -0.1)


@pytest.mark.parametrize(
    ("error", "bad"),
    [
        (TypeError, {"steps": 5}),
        (ValueError, {"mode": "both"}),
        (ValueError, {"batch_size": 0}),
        (ValueError, {"save_every": 1.5}),
        (ValueError, {"clip_value": -1}),
    ],
)
def test_bad_arguments_are_named(error, bad):
    with pytest.raises(error, match=f"^{next(iter(bad))} must"):
        meta.outer_loop(KEY, 0.0, lambda p, keys: p, minopt.sgd(1.0), **{"steps": [0]} | bad)


def test_complex_meta_parameters_descend():
    z, _ = meta.outer_loop(KEY, 1 + 1j, lambda z, keys: jnp.abs(z) ** 2, minopt.sgd(0.1), [0])
    assert_close(z, 0.8 + 0.8j)


@pytest.mark.parametrize("score", [meta.losses.mean, meta.losses.final, meta.losses.nanmin])
def test_a_negative_first_loss_does_not_turn_a_score_around(score):
    def problem(key):
        return jnp.ones(()), lambda x, step: x**2 / 2 - 10

    objective = meta.build_metaobj(problem, minopt.sgd, 3, score)
    sizes = jnp.array([0.0025, 0.5, 1.0, 1.5])
    scores, _ = jax.vmap(objective, (0, None))(sizes, jax.random.key(0))
    assert sizes[scores.argmin()] == 1
