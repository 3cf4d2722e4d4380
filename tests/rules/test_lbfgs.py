"""L-BFGS, its line search and `minimize`. `pytest -s` shows the counts beside SciPy's."""

import functools
import gc
import pickle
import weakref

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_same_bits, is_float, mixed_tree
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from problems import PROBLEMS, logistic_regression, with_scipy

import minopt
from minopt._lbfgs import line_search

rosenbrock = PROBLEMS["rosenbrock"].loss


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    if request.param == "float64":
        request.getfixturevalue("x64")
    return request.param


@pytest.mark.sampled(1)
def test_minimize_solves_the_standard_problems_as_well_as_scipy(dtype):
    # One program serves all the problems. The padding has no gradient, so it never moves.
    losses = [lambda x, p=p: p.loss(x[: len(p.start)]) for p in PROBLEMS.values()]
    loss = jax.jit(lambda n, x: jax.lax.switch(n, losses, x))
    value_and_grad = jax.jit(jax.value_and_grad(loss, 1))
    solve = jax.jit(lambda n, x: minopt.minimize(functools.partial(loss, n), x))
    counts, solved = [], []
    for n, (name, problem) in enumerate(PROBLEMS.items()):
        start = np.pad(problem.start, (0, 100 - len(problem.start)))
        ours, theirs = (
            solve(n, start),
            with_scipy(functools.partial(value_and_grad, n), start, 1e-5),
        )
        known = [pytest.approx(least, rel=1e-4, abs=5e-7) for least in problem.minima]
        assert float(ours.loss) in known, name
        assert ours.loss <= theirs.fun * (1 + 1e-4) + 5e-7, name
        assert ours.loss.dtype == ours.params.dtype == dtype
        assert ours.converged or dtype == "float32", name
        assert not ours.converged or abs(value_and_grad(n, ours.params)[1]).max() <= 1e-5, name
        counts.append((int(ours.evaluations), theirs.nfev))
        solved.append(theirs.fun in known)
    everywhere, where_solved = np.sum(counts, 0), np.sum(counts, 0, where=np.c_[solved])
    print(f"{dtype}: {everywhere} on all, {where_solved} on the {sum(solved)} that SciPy solves")
    # In float32 SciPy gives up early on some, far from the minimum, which is cheap.
    for mine, other in [where_solved] if dtype == "float32" else [where_solved, everywhere]:
        assert mine <= 1.25 * other


@pytest.mark.sampled(1)
def test_minimize_solves_logistic_regression_as_well_as_scipy(dtype):
    loss, start, _ = logistic_regression()
    ours = minopt.minimize(loss, start)
    theirs = with_scipy(jax.jit(jax.value_and_grad(loss)), start, 1e-5)
    print(f"{dtype}: {ours.evaluations} against {theirs.nfev} on the digits")
    assert ours.converged and ours.evaluations <= 1.25 * theirs.nfev
    assert float(ours.loss) == pytest.approx(theirs.fun, rel=1e-5)
    np.testing.assert_allclose(ours.params, theirs.x, atol=1e-2)


# Losses of two weights, each with its start.
AWKWARD = {
    "optimal": (lambda x: jnp.sum((x - 1) ** 2), [1, 1]),
    "nan": (lambda x: jnp.nan + 0 * x[0], [1, 1]),
    "infinite": (lambda x: jnp.inf + 0 * x[0], [1, 1]),
    "nan gradient": (lambda x: jnp.sqrt(x[0] ** 2), [0, 1]),
    "wrong gradient": (lambda x: 2 * jax.lax.stop_gradient(x @ x) - x @ x, [1, 1]),
    "slope": (lambda x: -x[0], [1, 1]),
    "dome": (lambda x: -x @ x, [1, 1]),
    "cliff": (lambda x: -jnp.exp(x[0]), [1, 1]),
    "trough": (lambda x: x[0] ** 2 - x[1], [1, 1]),
    "kink": (lambda x: abs(x - 0.3).sum(), [1, 2]),
    "barrier": (lambda x: jnp.sum(100 * x - jnp.log(x)), [0.5, 0.3]),
    "huge": (lambda x: 1e30 * rosenbrock(x), [-1.2, 1]),
    "tiny": (lambda x: 1e-20 * rosenbrock(x), [-1.2, 1]),
    "offset": (lambda x: 1e5 + rosenbrock(x), [-1.2, 1]),
    "far": (lambda x: jnp.sum((x / 1e9 - 1) ** 2), [3e9, 5e9]),
    "plain": (rosenbrock, [-1.2, 1]),
}


@jax.jit
def solve_awkward(n, x, tolerance, max_steps):
    loss = functools.partial(jax.lax.switch, n, [loss for loss, _ in AWKWARD.values()])
    return minopt.minimize(loss, x, tolerance=tolerance, max_steps=max_steps)


def awkward(name, tolerance=1e-5, max_steps=1000):
    start = np.array(AWKWARD[name][1], "float32")
    return solve_awkward(list(AWKWARD).index(name), start, float(tolerance), max_steps)


@pytest.mark.parametrize("name", ["optimal", "nan", "infinite", "nan gradient"])
def test_minimize_ends_after_one_evaluation_where_that_settles_it(name):
    result = awkward(name)
    assert (result.steps, result.evaluations, result.converged) == (0, 1, name == "optimal")
    assert result.params.tolist() == AWKWARD[name][1]


def test_one_nan_in_a_long_gradient_is_not_convergence():
    assert not minopt.minimize(lambda x: jnp.sqrt(x[77] ** 2), np.zeros(5000)).converged


def test_a_failed_search_leaves_the_weights():
    result = awkward("wrong gradient")
    assert result.params.tolist() == [1, 1] and result.loss == 2
    assert result.steps == 0 and not result.converged


@pytest.mark.parametrize("name", ["slope", "dome", "cliff", "trough", "kink"])
def test_no_smooth_minimum_ends_promptly(name):
    result = awkward(name)
    assert not result.converged and result.evaluations < 200
    assert np.isfinite(result.params).all() and np.isfinite(result.loss)


@pytest.mark.parametrize(
    ("name", "least"), [("barrier", 0.01), ("huge", 1), ("tiny", 1), ("offset", 1), ("far", 1e9)]
)
def test_minimize_survives_bad_scales_and_trials_outside_the_domain(name, least):
    result = awkward(name, tolerance=0)
    np.testing.assert_allclose(result.params, least, rtol=1e-3)
    assert result.evaluations < 150


def test_rounding_does_not_end_the_run_in_a_long_narrow_valley():
    def chained(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    # Whether rounding traps one run is luck, so there are many. A local minimum is near 4.
    starts = np.array([60, 90, 30, 110, 0.1, 1e4]) * np.linspace(1, 1.2, 20)[:, None]
    assert jax.lax.map(lambda x: minopt.minimize(chained, x).loss, starts).max() < 5


def test_minimize_stops_unconverged_at_max_steps():
    result = awkward("plain", max_steps=3)
    assert result.steps == 3 and not result.converged


@pytest.mark.parametrize("params", [{}, {"a": np.zeros((0, 3))}], ids=["no leaves", "no entries"])
def test_minimize_converges_at_once_without_weights(params):
    result = minopt.minimize(lambda p: sum(x.sum() for x in p.values()), params)
    assert (result.loss, result.steps, result.evaluations, result.converged) == (0, 0, 1, True)


def test_the_search_meets_the_strong_wolfe_conditions():
    def loss(x):  # The first example of Moré and Thuente (1994).
        return -x / (x * x + 2)

    def search(direction):
        start = line_search.Point(jnp.zeros(()), *jax.value_and_grad(loss)(jnp.zeros(())))
        return line_search.search(jax.value_and_grad(loss), start, direction, jnp.bool_(False))

    point, found, trials = jax.jit(jax.vmap(search))(jnp.logspace(-6, 6, 25))
    assert found.all() and trials.max() < 16
    assert (point.loss <= 1e-4 * -0.5 * point.params).all()
    assert (abs(point.grads) <= 0.9 * 0.5).all()


def test_the_triple_follows_the_bfgs_formula_and_traces_its_loss_once(x64):
    traces, calls = [], []

    def loss(x):
        traces.append(1)
        jax.debug.callback(lambda: calls.append(1))
        return rosenbrock(x)

    init, update, get_params = minopt.lbfgs(loss, history=3)
    gradient = jax.jit(jax.grad(rosenbrock))
    state = init(jnp.array([-1.2, 1, 0.5, 2, 0, -1]))
    points = [np.array(get_params(state))]
    for i in range(12):
        state = update(i, None, state)
        points.append(np.array(get_params(state)))
    jax.effects_barrier()
    counts = minopt.counters(state)
    assert (len(traces), counts["steps"], counts["evaluations"]) == (1, 12, len(calls))
    grads = [np.array(gradient(x)) for x in points]
    pairs = list(zip(np.diff(points, axis=0), np.diff(grads, axis=0), strict=True))
    for n in range(1, 12):
        s, y = pairs[n - 1]
        inverse = np.eye(6) * (s @ y) / (y @ y)
        for s, y in pairs[max(n - 3, 0) : n]:
            left = np.eye(6) - np.outer(s, y) / (s @ y)
            inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
        wanted, taken = -inverse @ grads[n], pairs[n][0]
        np.testing.assert_allclose(taken / abs(taken).max(), wanted / abs(wanted).max(), atol=1e-9)


LBFGS = minopt.lbfgs(rosenbrock)


def steps(opt, state, count, grads=None):
    return functools.reduce(lambda state, i: opt.update_fn(i, grads, state), range(count), state)


def test_the_triple_notices_new_weights():
    optimal = steps(
        LBFGS, minopt.set_params(steps(LBFGS, LBFGS.init_fn(jnp.zeros(4)), 3), jnp.ones(4)), 1
    )
    assert minopt.counters(optimal)["stalled"] and minopt.counters(optimal)["loss"] == 0
    assert_same_bits(steps(LBFGS, optimal, 1), optimal)
    revived = steps(LBFGS, minopt.set_params(optimal, jnp.zeros(4)), 1)
    assert minopt.counters(revived)["loss"] < rosenbrock(jnp.zeros(4))
    np.testing.assert_allclose(
        minopt.get_slot(revived, "grads"), jax.grad(rosenbrock)(LBFGS.params_fn(revived)), 1e-5
    )


def bowl(center):
    return minopt.lbfgs(lambda x: jnp.sum((x - center) ** 2))


@pytest.mark.parametrize("before", [1, 6], ids=["going", "stalled"])
@pytest.mark.sampled(1)
def test_the_triple_notices_another_loss(before):
    first, second = bowl(1), bowl(3)
    state = steps(first, first.init_fn(jnp.zeros(2)), before)
    assert minopt.counters(state)["stalled"] == (before == 6)
    grown = minopt.carry_over(state, first.init_fn(jnp.append(first.params_fn(state), 0)))
    np.testing.assert_allclose(first.params_fn(steps(first, grown, 6)), [1, 1, 1], 1e-5)
    state = steps(second, state, 1, 2 * (second.params_fn(state) - 3))
    assert not minopt.counters(state)["stalled"]
    np.testing.assert_allclose(second.params_fn(steps(second, state, 5, jnp.zeros(2))), 3, 1e-5)


Bound = minopt.kit.PerLeaf[minopt.kit.Number]


@minopt.wrapper(elementwise=True)
def bounded(inner, lower: Bound = -jnp.inf, upper: Bound = jnp.inf):
    def update(i, grads, state, own):
        state = inner.update(i, grads, state)
        inside = jax.tree.map(jnp.clip, inner.params(state), lower, upper)
        return inner.set_params(state, inside), own

    return lambda params: (inner.init(params), {}), update


def test_the_triple_finds_the_minimum_on_a_bound():
    def loss(x):
        return x @ jnp.array([[2, 1.8], [1.8, 2]]) @ x / 2 - jnp.array([4.0, 1.0]) @ x

    opt = bounded(minopt.lbfgs(loss), 0, 10)
    state = steps(opt, opt.init_fn(jnp.ones(2)), 30, jnp.zeros(2))
    for _ in range(5):  # And it stays there.
        state = steps(opt, state, 1, jnp.zeros(2))
        np.testing.assert_allclose(opt.params_fn(state), [2, 0], atol=1e-3)


@pytest.mark.parametrize("share", [0.5, 2.0])
def test_the_history_outlasts_other_moves(share):
    before = steps(LBFGS, LBFGS.init_fn(jnp.zeros(4)), 5)
    after = steps(LBFGS, before, 1)
    start, end = LBFGS.params_fn(before), LBFGS.params_fn(after)
    moved = steps(LBFGS, minopt.set_params(after, start + share * (end - start)), 1)
    assert minopt.counters(moved)["pairs"] == 7


def test_the_history_is_updated_in_place():
    opt, x = minopt.lbfgs(lambda x: jnp.sum(x**4), 20), jnp.ones((200, 100))
    step = jax.jit(opt.update_fn, donate_argnums=2).lower(0, None, opt.init_fn(x))
    assert step.compile().memory_analysis().temp_size_in_bytes < 10 * x.nbytes


def to_ones(params):
    floats = [x for x in jax.tree.leaves(params) if is_float(x)]
    return sum(jnp.sum(jnp.cosh(jnp.abs(x - 1).astype(float))) for x in floats)


def test_the_triple_resumes_from_every_stored_form(tmp_path):
    opt, params = minopt.lbfgs(to_ones), mixed_tree()
    state = steps(opt, opt.init_fn(params), 2)
    minopt.save(tmp_path / "run", state, 2)
    assert_same_bits(minopt.load(tmp_path / "run", jax.eval_shape(opt.init_fn, params))[0], state)
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    assert minopt.from_config(minopt.get_config(opt), {"to_ones": to_ones}) == opt
    assert to_ones(opt.params_fn(steps(opt, state, 2))) < to_ones(opt.params_fn(state))


def test_the_triple_takes_vmap_and_scan_beside_frozen_leaves():
    def run(target):
        groups = {0: minopt.lbfgs(lambda p: (p[0] - p[1]) ** 2), 1: minopt.frozen()}
        init, update, get_params = minopt.partition(groups, [0, 1])
        return get_params(
            jax.lax.fori_loop(0, 4, lambda i, s: update(i, None, s), init([0.0, target]))
        )

    np.testing.assert_allclose(jax.vmap(run)(jnp.array([2.0, 5.0])), [[2, 5]] * 2, 1e-5)


def test_the_triple_stays_right_inside_lookahead():
    opt = minopt.lookahead(minopt.lbfgs(to_ones), 2)
    state = steps(opt, opt.init_fn(jnp.zeros(2)), 40, jnp.zeros(2))
    np.testing.assert_allclose(minopt.eval_params(state), 1, 1e-3)


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (minopt.clipped(minopt.lbfgs(to_ones), value=1.0), "its own gradients"),
        (minopt.partition({0: minopt.lbfgs(to_ones), 1: minopt.sgd(1)}, [0, 1]), "every parameter"),
    ],
)
def test_the_triple_says_where_it_cannot_nest(opt, message):
    with pytest.raises(TypeError, match=message):
        steps(opt, opt.init_fn([0.0, 0.0]), 1, [1.0, 1.0])


def test_minimize_takes_mixed_leaves_under_strict_promotion(x64):
    params = {
        "half": jnp.zeros(2, "bfloat16"),
        "single": jnp.zeros((2, 2), "float32"),
        "python": 0.0,
        "numpy": np.zeros(3),
        "complex": jnp.zeros(2, "complex64"),
        "count": jnp.int32(7),
    }
    traced = []

    def loss(p):
        traced.append({name: x.dtype for name, x in p.items()})
        errors = [p[name] - 1.5 for name in ("half", "single", "python", "numpy")]
        errors += [(p["complex"] - 1).real, (p["complex"] - 2j).imag]
        return sum(jnp.sum(jnp.cosh(error.astype(float))) for error in errors)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = minopt.minimize(loss, params)
    assert result.converged and result.params["count"] == 7
    assert traced == [{name: x.dtype for name, x in result.params.items()}]
    assert traced == [{name: jnp.result_type(x) for name, x in params.items()}]
    np.testing.assert_allclose(result.params["complex"], 1 + 2j, atol=1e-4)
    for name in ("half", "single", "python", "numpy"):
        np.testing.assert_allclose(result.params[name].astype(float), 1.5, atol=1e-4)


def test_vmap_gives_each_problem_its_own_end():
    def solve(target):
        return minopt.minimize(lambda p: (p[0] - target) ** 2 + jnp.cosh(p[1] - p[0]), [0.0, 0.0])

    result = jax.vmap(solve)(jnp.array([0, 3, jnp.nan]))
    assert result.converged.tolist() == [True, True, False]
    assert result.evaluations[0] == result.evaluations[2] == 1 < result.evaluations[1]
    np.testing.assert_allclose(result.params, [[0, 3, 0]] * 2, atol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.sampled(1)
def test_minimize_keeps_the_weights_sharding(kind):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    x = jax.device_put(np.zeros((8, 2), "float32"), NamedSharding(mesh, PartitionSpec("x")))
    target = np.linspace(0, 2, 16).reshape(8, 2)
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):  # Its name in JAX 0.7.0.
        result = minopt.minimize(lambda x: jnp.sum(jnp.cosh(x - target)), x)
    assert result.params.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(result.params, target, atol=1e-4)


def test_another_call_sees_a_changed_closure_and_keeps_nothing():
    target, live = [0.0], []

    def loss(x):
        return (x - target[0]) ** 2

    for target[0] in (1.0, 2.0):
        assert float(minopt.minimize(loss, 0.0).params) == pytest.approx(target[0])
        gc.collect()
        live.append(len(jax.extend.backend.get_backend().live_executables()))
    assert live[1] <= live[0]
    reference = weakref.ref(loss)
    del loss
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loss_fn": 1.0}, TypeError, "loss_fn must be a function"),
        ({"loss_fn": lambda x: x}, TypeError, r"loss_fn must return one real.*float32\[2\]"),
        ({"loss_fn": lambda x: 1j * x[0]}, TypeError, "loss_fn must return one real"),
        ({"loss_fn": lambda x: (x[0], x)}, TypeError, "loss_fn must return one real.*tuple"),
        ({"params": {"a": "text"}}, TypeError, r"parameter \['a'\] must be an array"),
        ({"params": [1, 2]}, TypeError, "params holds only integers"),
        ({"history": 0}, ValueError, "history"),
        ({"history": None}, TypeError, "history"),
        ({"max_steps": 2.5}, ValueError, "max_steps"),
        ({"tolerance": -1}, ValueError, "tolerance"),
        ({"tolerance": np.nan}, ValueError, "tolerance"),
    ],
)
def test_minimize_refuses_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        minopt.minimize(**{"loss_fn": jnp.sum, "params": np.ones(2)} | arguments)


def test_a_traced_history_and_derivatives_are_refused():
    with pytest.raises(TypeError, match="history"):
        jax.jit(lambda n: minopt.minimize(jnp.cosh, 1.0, history=n))(3)
    with pytest.raises(TypeError, match="L-BFGS is not differentiable"):
        jax.grad(lambda a: minopt.minimize(lambda x: (x - a) ** 2, 0.0).params)(1.0)


def test_new_data_for_minimize_compiles_nothing(compilations):
    def loss(x, target):
        return jnp.sum((x - target) ** 2)

    start, first, second = jnp.zeros(2), jnp.ones(2), 3 * jnp.ones(2)
    minopt.minimize(loss, start, args=(first,))
    compilations.clear()
    result = minopt.minimize(loss, start, args=(second,))
    assert not compilations and np.allclose(result.params, 3)
    with pytest.raises(TypeError, match="args must be a tuple"):
        minopt.minimize(loss, start, args=second)


def with_custom_slope(x, target):
    square = jax.custom_jvp(lambda x: (x - 9) ** 2)
    square.defjvps(lambda tangent, _, x: tangent * 2 * (x - target.sum()))
    return square(x)


READERS = {
    "number": lambda x, target: (x - float(target.sum())) ** 2,
    "array": lambda x, target: (x - jnp.sum(target)) ** 2,
    "inner_jit": lambda x, target: jax.jit(lambda x: (x - jnp.sum(target)) ** 2)(x),
    "gradient": with_custom_slope,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.sampled(1)
def test_minimize_with_args_sees_a_change_in_what_the_loss_reads(reader):
    target = np.zeros(2000, "float32")

    def loss(x, scale):
        return scale * READERS[reader](x, target.copy())

    for target[1000] in (1.0, 2.0):
        result = minopt.minimize(loss, 0.0, args=(1.0,))
        assert result.converged and result.params == pytest.approx(target[1000], abs=1e-4)


def test_minimize_with_args_takes_a_loss_that_closes_over_a_tracer():
    def solve(target):
        return minopt.minimize(lambda x, s: s * (x - target) ** 2, 0.0, args=(2.0,)).params

    assert jax.jit(solve)(3.0) == pytest.approx(3)


def test_make_step_refuses_another_loss_than_that_of_lbfgs():
    def loss(x, target=3.0):
        return (x - target) ** 2

    opt = minopt.guarded(minopt.lbfgs(loss))
    for step, batch in (
        (minopt.make_step(opt, jnp.cos), ()),
        (minopt.make_step(opt, loss), (1.0,)),
    ):
        with pytest.raises(TypeError, match="lbfgs would minimize its own loss_fn"):
            step(0, opt.init_fn(0.0), *batch)
    assert jax.eval_shape(minopt.make_step(opt, loss), 0, opt.init_fn(0.0))[0].shape == ()


def test_minimize_refuses_a_python_int():
    with pytest.raises(TypeError, match=r"\['a'\] is a Python int"):
        minopt.minimize(lambda p: (p["a"] - 3) ** 2 + p["b"] ** 2, {"a": 1, "b": 1.0})
