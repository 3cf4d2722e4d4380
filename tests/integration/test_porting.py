"""The tables of docs/guide/optax.md are true: each row is read from the page and run."""

import functools
import inspect
import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ROOT, assert_close
from clients import client

import minopt
from minopt.interop import from_optax, to_optax

optax = client("optax")
pytestmark = pytest.mark.usefixtures("x64")

PAGE = (ROOT / "docs" / "guide" / "optax.md").read_text()
STEPS = 14  # Past every boundary of a rule or a wrapper in the tables.


def table(heading, first_column):
    """The rows, as lists of cells, of the table under `heading` with this first column."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = section.split(f"\n| {first_column} |")[1].split("\n\n")[0].splitlines()[2:]
    assert lines
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def pairs(heading, first_column="optax"):
    """The two expressions that begin each row of a table."""
    return [(row[0].strip("`"), row[1].strip("`")) for row in table(heading, first_column)]


def lr(i):
    """A step size that differs at every step, so that a count which is off by one shows."""
    return 0.2 / (i + 4.0)


@functools.cache
def common_names():
    names = {"jax": jax, "jnp": jnp, "optax": optax, "minopt": minopt, "to_optax": to_optax}
    names |= {"kit": minopt.kit, "from_optax": from_optax}
    exec(re.search(r"def chained.*?\n\n\n", PAGE, re.DOTALL)[0], names)
    cookbook = (ROOT / "docs" / "guide" / "cookbook.md").read_text()
    exec(re.search(r"@kit[^\n]*\ndef clip_update.*?\n\n\n", cookbook, re.DOTALL)[0], names)
    return names | {
        "lr": lr,
        "tx": optax.adam(lr),
        "opt": minopt.adam(lr),
        "mask": {"w": True, "b": False},
        "labels": {"w": "train", "b": "freeze"},
    }


def in_optax(expression):
    return eval(expression, vars(optax) | vars(optax.schedules) | common_names())


def in_minopt(expression):
    return eval(expression, {n: getattr(minopt, n) for n in minopt.__all__} | common_names())


def problem(shape=(3, 4)):
    """Weights, and gradients for each step. Those of `b` are small enough for `eps` to show."""
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=shape), "b": rng.normal(size=3)}
    sizes = {"w": 1.0, "b": np.array([1.0, 1e-4, 1e-7])}
    return params, {k: sizes[k] * rng.normal(0.5, 1, (STEPS, *params[k].shape)) for k in params}


def problem_for(expression):
    """A problem that exercises the expression: a stack of matrices, or a NaN, if it needs one."""
    params, grads = problem((2, 3, 4) if "MuonDimensionNumbers" in expression else (3, 4))
    if re.search("finite|nans", expression):
        grads["w"][4, 0, 0] = np.nan
    return params, grads


def optax_run(tx, params, grads):
    """The weights after each step, and the last state."""

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    (_, state), path = jax.jit(lambda x, g: jax.lax.scan(step, (x, tx.init(x)), g))(params, grads)
    return path, state


def minopt_run(opt, params, grads, read=None):
    """The weights, or `read(state)`, after each step, and the last state."""

    def step(state, step_and_gradient):
        state = opt.update_fn(*step_and_gradient, state)
        return state, (read or opt.params_fn)(state)

    run = jax.jit(lambda x, g: jax.lax.scan(step, opt.init_fn(x), (np.arange(STEPS), g)))
    state, path = run(params, grads)
    return path, state


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_paths(theirs, ours, params, grads):
    """The weights after each step of the optax expression, and of the minopt expression."""
    tx, opt = in_optax(theirs), in_minopt(ours)
    if not theirs.startswith("lookahead"):
        return optax_run(tx, params, grads)[0], minopt_run(opt, params, grads)[0]

    def read(state):
        return optax.LookaheadParams(opt.params_fn(state), minopt.eval_params(state))

    want, _ = optax_run(tx, optax.LookaheadParams(params, params), grads)
    return want, minopt_run(opt, params, grads, read)[0]


def distance(a, b):
    """The largest difference between two trees, which is NaN if either holds one."""
    return np.max([np.abs(np.subtract(*x)).max() for x in zip(*map(leaves, (a, b)), strict=True)])


def leaves(tree):
    return [np.asarray(x, float) for x in jax.tree.leaves(tree)]


def is_finite(tree):
    return all(np.isfinite(x).all() for x in leaves(tree))


def values(schedule, steps=1200):
    """minopt's schedules take an array of steps, but some of optax's take only one step."""
    if str(schedule.__module__).startswith("optax"):
        schedule = jax.jit(jax.vmap(schedule))
    return np.broadcast_to(schedule(np.arange(steps)), steps)


@pytest.mark.parametrize(
    ("theirs", "ours"), pairs("Rules") + pairs("Chains and wrappers") + pairs("What minopt lacks")
)
@pytest.mark.sampled(6)
def test_a_row_takes_the_steps_of_optax(theirs, ours):
    params, grads = problem_for(theirs)
    want, got = both_paths(theirs, ours, params, grads)
    assert distance(got, want) < 1e-6  # optax computes some of its numbers in float32.
    assert distance(jax.tree.leaves(got)[:2], params) > 1e-3


@pytest.mark.parametrize(("theirs", "ours"), pairs("Schedules"))
def test_a_row_has_the_values_of_the_optax_schedule(theirs, ours):
    np.testing.assert_allclose(values(in_minopt(ours)), values(in_optax(theirs)), 1e-6, 1e-12)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("chain(tx, ema(0.9))", "ema(opt, 0.9)"),
        ("chain(tx, clip_by_global_norm(0.01))", "clipped(opt, global_norm=0.01)"),
        ("adagrad(lr)", "adagrad(lr)"),
    ],
)
@pytest.mark.sampled(1)
def test_what_a_note_tells_apart_does_differ(theirs, ours):
    assert distance(*both_paths(theirs, ours, *problem())) > 1e-2


INSIDE = {
    "clip": ("chain(clip_by_global_norm(0.5), tx)", "clipped(opt, global_norm=0.5)"),
    "free": ("contrib.schedule_free_adamw(0.05)", "schedule_free_adamw(0.05)"),
    "average": ("tx", "average_params(opt, 0.5)"),
}
AROUND = {
    "coupled": ("chain(add_decayed_weights(0.1), {})", "decayed({}, 0.1, coupled=True)"),
    "decayed": ("chain({}, add_decayed_weights(-0.1))", "decayed({}, 0.1, coupled=False)"),
    "projected": (
        "chain({}, keep_params_nonnegative())",
        "projected({}, optax.projections.projection_non_negative)",
    ),
    "frozen": (
        "chain({}, masked(set_to_zero(), mask))",
        "partition({{True: frozen(), False: {}}}, mask)",
    ),
    "masked": ("masked({}, mask)", "partition({{True: {}, False: sgd(-1.0)}}, mask)"),
    "clip_update": ("chain({}, clip_by_global_norm(0.01))", "clip_update({}, 0.01)"),
}
# The section "Around a clip, Schedule-Free or an average" lists these.
DIFFERENT = {("frozen", "clip"), ("projected", "free"), ("clip_update", "free")}
DIFFERENT |= {(name, "average") for name in ("decayed", "projected", "clip_update")}


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.sampled(2)
def test_a_row_around_another_optimizer_takes_the_steps_of_optax(around, inside):
    theirs, ours = map(str.format, AROUND[around], INSIDE[inside])
    params, grads = problem()
    if (around, inside) == ("decayed", "free"):
        with pytest.raises(TypeError, match="weight_decay="):
            both_paths(theirs, ours, params, grads)
        return
    want, got = both_paths(theirs, ours, params, grads)
    if inside == "average":
        assert distance(got, want) < 1e-6
        averages = itertools.accumulate(want["w"], lambda a, x: (a + x) / 2, initial=params["w"])
        want = np.stack(list(averages)[1:])
        got = minopt_run(in_minopt(ours), params, grads, minopt.eval_params)[0]["w"]
    assert (distance(got, want) > 1e-6) == ((around, inside) in DIFFERENT)


@pytest.mark.parametrize(
    "row", [row for row in table("Rules", "optax") if row[2].startswith("The same arguments")]
)
def test_the_same_arguments_have_the_same_order_and_defaults(row):
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = arguments(in_optax(row[0].strip("`").split("(")[0]))
    ours = arguments(in_minopt(row[1].strip("`").split("(")[0]))
    assert ours[: len(theirs)] == [("step_size", theirs[0][1]), *theirs[1:]]


# Each case is a row of "Where the steps cannot be made equal", or of the list for all rows.
STACK = '{"w": contrib.MuonDimensionNumbers(1, 2), "b": None}'
UNEQUAL = [
    ("adamax(lr, b2=0.9)", "adamax(lr, b2=0.9)"),
    ("sm3(0.1)", "sm3(0.1)"),
    ("contrib.schedule_free_adamw(0.1, 5)", "schedule_free_adamw(0.1, 5)"),
    (
        f"contrib.muon(lr, adaptive=True, muon_weight_dimension_numbers={STACK})",
        'muon(lr, adaptive=True, axes={"w": "bio", "b": None})',
    ),
    ("lookahead(tx, 4, 0.5, True)", "lookahead(opt, 4, 0.5, True)"),
    ("adamw(lr, mu_dtype=jnp.bfloat16)", "adamw(lr, mu_dtype=jnp.bfloat16)"),
]


@pytest.mark.parametrize(("theirs", "ours"), UNEQUAL)
@pytest.mark.sampled(2)
def test_steps_that_cannot_be_made_equal_differ_from_optaxs(theirs, ours):
    want, got = both_paths(theirs, ours, *problem_for(theirs))
    assert distance(got, want) > 1e-5
    if theirs.startswith(("adamax", "sm3")):  # Only small gradients feel `eps`.
        assert distance(got["w"], want["w"]) < 1e-6
    if "bfloat16" in theirs:
        assert distance(got, want) < 1e-2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("contrib.prodigy(linear_schedule(0, 1, 5))", "prodigy(warmup(1.0, 5))"),
        ("adafactor(lr, decay_offset=5)", "adafactor(lr, decay_offset=5)"),
        ("apply_if_finite(tx, 0)", "guarded(opt)"),
        ("MultiSteps(apply_if_finite(tx, 2), 3)", "accumulate(guarded(opt), 3)"),
    ],
)
@pytest.mark.sampled(1)
def test_only_optax_ends_in_nan(theirs, ours):
    want, got = both_paths(theirs, ours, *problem_for(theirs))
    assert not is_finite(want) and is_finite(got)
    assert distance(got["w"][-1], got["w"][-4]) > 0


def test_radam_with_a_beta_very_near_one_agrees_only_in_float64():
    row = "radam(0.1, b2=0.9999)"
    assert distance(*both_paths(row, row, *problem())) < 1e-6
    jax.config.update("jax_enable_x64", False)
    assert distance(*both_paths(row, row, *problem())) > 1e-4


def test_an_infinite_gradient_and_a_norm_at_the_limit_act_as_the_guide_says():
    opt = minopt.clipped(minopt.sgd(1.0), value=1.0)
    assert opt.params_fn(opt.update_fn(0, jnp.inf, opt.init_fn(0.0))) == -jnp.inf
    assert optax.clip(1.0).update(jnp.array(jnp.inf), ())[0] == 1
    arguments = jnp.array([3.0, 4.0]), 0, None, 25.0
    assert optax.skip_large_updates(*arguments)[0] and not minopt.skip_large_updates(*arguments)[0]


def test_the_counters_after_a_skipped_call_are_as_the_guide_says():
    params, grads = problem()
    grads["w"][[3, -2, -1]] = np.nan
    tx = optax.MultiSteps(optax.sgd(0.1), 1, should_skip_update_fn=optax.skip_not_finite)
    _, state = minopt_run(minopt.guarded(minopt.sgd(0.1)), params, grads)
    assert tx.has_updated(optax_run(tx, params, grads)[1]) and not minopt.has_updated(state)
    _, theirs = optax_run(optax.apply_if_finite(optax.sgd(0.1), 5), params, grads)
    assert minopt.counters(state)["skipped_in_a_row"] == theirs.notfinite_count == 2
    assert minopt.counters(state)["skipped"] == theirs.total_notfinite == 3


def test_average_params_is_incremental_update():
    params, grads = problem()
    opt = minopt.average_params(minopt.sgd(0.1), 0.9)
    path, state = minopt_run(opt, params, grads)
    average = params["w"]
    for weights in np.asarray(path["w"]):
        average = optax.incremental_update(weights, average, 0.1)
    assert_close(minopt.eval_params(state)["w"], average, 1e-9)


def test_optax_schedules_work_unchanged_but_do_not_pickle():
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 3, 10)
    (params, grads), opt = problem(), minopt.adam(schedule)
    want, _ = optax_run(optax.adam(schedule), params, grads)
    assert distance(minopt_run(opt, params, grads)[0], want) < 1e-6
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(opt)
    with pytest.raises((TypeError, ValueError)):
        minopt.from_config(minopt.get_config(opt))


def test_chained_can_be_wrapped_and_saved(tmp_path):
    params, grads = problem()
    opt = in_minopt("accumulate(chained(optax.scale_by_amsgrad(), sgd(lr)), 2)")
    got, state = minopt_run(opt, params, grads)
    want, _ = optax_run(in_optax("MultiSteps(amsgrad(lr), 2)"), params, grads)
    assert distance(got, want) < 1e-6
    assert minopt.slot_names(state) == ("params", "accumulator")
    minopt.save(tmp_path / "run.npz", state, STEPS)
    assert minopt.load(tmp_path / "run.npz", jax.eval_shape(opt.init_fn, params))[0] == state


@pytest.mark.parametrize("example", [row[2] for row in table("Keeping your optax loop", "Place")])
@pytest.mark.sampled(2)
def test_to_optax_works_where_the_guide_says_it_can_sit(example):
    """With these wide weights even the last row agrees, which would stall in bfloat16."""
    example = example.strip("`")
    params, grads = problem_for(example)
    want, _ = optax_run(in_optax(example.replace("to_optax(opt)", "tx")), params, grads)
    assert distance(optax_run(in_optax(example), params, grads)[0], want) < 1e-6


def names_in(cell):
    return re.findall(r"`(\w+)`", cell)


SLOTS = [
    (rule, names_in(slots), names_in(fields))
    for rules, slots, fields, _ in table("Continuing a run", "Rule")
    for rule in names_in(rules)
]


@pytest.mark.parametrize(("rule", "slots", "fields"), SLOTS)
@pytest.mark.sampled(3)
def test_a_run_continues_from_the_state_of_optax(rule, slots, fields):
    theirs, ours = next(pair for pair in pairs("Rules") if pair[1].startswith(f"{rule}("))
    tx, opt, (params, grads) = in_optax(theirs), in_minopt(ours), problem()

    def step(carry, i_and_gradient):
        """One step of optax, and the same step from a state that is made of optax's."""
        (params, tx_state), (i, gradient) = carry, i_and_gradient
        state = opt.init_fn(params)
        for slot, field in zip(slots, fields, strict=True):
            state = minopt.set_slot(state, slot, optax.tree.get(tx_state, field))
        updates, tx_state = tx.update(gradient, tx_state, params)
        params = optax.apply_updates(params, updates)
        return (params, tx_state), (opt.params_fn(opt.update_fn(i, gradient, state)), params)

    run = jax.jit(lambda x, g: jax.lax.scan(step, (x, tx.init(x)), (np.arange(STEPS), g)))
    assert distance(*run(params, grads)[1]) < 1e-6


def test_moments_from_a_partition_are_passed_with_their_masked_nodes():
    params, labels = {"w": jnp.ones(3), "b": jnp.ones(2)}, {"w": "train", "b": "freeze"}
    tx = optax.partition({"train": optax.adam(0.1), "freeze": optax.set_to_zero()}, labels)
    opt = minopt.partition({"train": minopt.adam(0.1), "freeze": minopt.frozen()}, labels)
    _, tx_state = tx.update(optax.tree.scale(-3.0, params), tx.init(params))
    state = minopt.set_slot(opt.init_fn(params), "m", optax.tree.get(tx_state, "mu"))
    state = minopt.set_slot(state, "v", optax.tree.get(tx_state, "nu"))
    expected = optax.apply_updates(params, tx.update(params, tx_state)[0])
    assert optax.tree.allclose(opt.params_fn(opt.update_fn(1, params, state)), expected, rtol=1e-5)


class Torch:
    """torch's documented algorithms in NumPy, with its defaults. Each yields a step's change.

    `p` yields the step's number from 1, its step size, the weights and their gradient.
    """

    def SGD(p, lr, momentum=0.0, weight_decay=0.0, nesterov=False):
        buffer = 0
        for _, size, x, g in p(lr):
            g = g + weight_decay * x
            buffer = momentum * buffer + g
            yield size * (g + momentum * buffer if nesterov else buffer)

    def Adam(p, lr, weight_decay=0.0, decoupled=0.0):
        m = v = 0
        for t, size, x, g in p(lr):
            g = g + weight_decay * x
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            yield size * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decoupled * x)

    def AdamW(p, lr):
        return Torch.Adam(p, lr, decoupled=0.01)

    def RAdam(p, lr, eps):
        m, v, limit = 0, 0, 2 / 0.001 - 1
        for t, size, _, g in p(lr):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            rho, factor = limit - 2 * t * 0.999**t / (1 - 0.999**t), 1
            if rho > 5:
                ratio = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
                factor = np.sqrt(ratio * (1 - 0.999**t)) / (np.sqrt(v) + eps)
            yield size * m / (1 - 0.9**t) * factor

    def Adamax(p, lr, eps):
        m = u = 0
        for t, size, _, g in p(lr):
            m, u = 0.9 * m + 0.1 * g, np.maximum(0.999 * u, abs(g) + eps)
            yield size * m / (1 - 0.9**t) / u

    def Adagrad(p, lr, eps):
        total = 0
        for _, size, _, g in p(lr):
            total = total + g**2
            yield size * g / (np.sqrt(total) + eps)

    def RMSprop(p, lr, eps=1e-8, momentum=0.0):
        v = buffer = 0
        for _, size, _, g in p(lr):
            v = 0.99 * v + 0.01 * g**2
            buffer = momentum * buffer + g / (np.sqrt(v) + eps)
            yield size * buffer

    def Adafactor(p, lr):
        rows = columns = 0
        for t, size, x, g in p(lr):
            share = t**-0.8
            rows = (1 - share) * rows + share * np.mean(g**2, 1)
            columns = (1 - share) * columns + share * np.mean(g**2, 0)
            u = g / np.sqrt(np.outer(rows, columns) / rows.mean())
            u = u / max(1, np.sqrt(np.mean(u**2)))
            yield min(size, t**-0.5) * max(1e-3, np.sqrt(np.mean(x**2))) * u

    def Muon(p, lr):
        buffer = 0
        for _, size, x, g in p(lr):
            buffer = 0.95 * buffer + g
            o = g + 0.95 * buffer
            o = o / np.linalg.norm(o)
            for _ in range(5):
                gram = o @ o.T
                o = 3.4445 * o + (-4.775 * gram + 2.0315 * gram @ gram) @ o
            yield size * (np.sqrt(max(1, x.shape[0] / x.shape[1])) * o + 0.1 * x)


@pytest.mark.parametrize(("theirs", "ours"), pairs("torch", "torch"))
@pytest.mark.sampled(4)
def test_a_row_takes_the_steps_of_torch(theirs, ours):
    params, grads = problem()
    x = params["w"].T.copy()  # torch's matrices are the transposes of JAX's.

    def p(size):
        for i, g in enumerate(grads["w"]):
            yield i + 1, size(i) if callable(size) else size, x, g.T

    for change in eval(theirs, vars(Torch) | {"p": p, "lr": lr}):
        x -= change
    got, _ = minopt_run(in_minopt(ours), params["w"], grads["w"])
    assert distance(got[-1], x.T) < 1e-6


def half_cosine(start, end, share):
    return end + (start - end) * (1 + np.cos(np.pi * share)) / 2


def one_cycle(t, peak, steps):
    top, start = 0.3 * steps - 1, peak / 25
    falling = half_cosine(peak, start / 1e4, (t - top) / (steps - 1 - top))
    return np.where(t <= top, half_cosine(start, peak, t / top), falling)


# torch's closed forms for a step size of 0.1. In place of the optimizer, each takes the steps.
SCHEDULERS = {
    "LinearLR": lambda t, start, end, n: 0.1 * (start + (end - start) * np.minimum(t, n) / n),
    "PolynomialLR": lambda t, n, power: 0.1 * (1 - np.minimum(t, n) / n) ** power,
    "CosineAnnealingLR": lambda t, n, least: half_cosine(0.1, least, t / n),
    "ExponentialLR": lambda t, gamma: 0.1 * gamma**t,
    "StepLR": lambda t, n, gamma: 0.1 * gamma ** np.floor(t / n),
    "MultiStepLR": lambda t, marks, gamma: 0.1 * gamma ** np.searchsorted(marks, t, "right"),
    "OneCycleLR": one_cycle,
}


@pytest.mark.parametrize(("theirs", "ours"), pairs("torch", "torch's scheduler"))
def test_a_row_has_the_values_of_the_torch_scheduler(theirs, ours):
    want = eval(theirs, SCHEDULERS | {"o": np.arange(1000)})
    np.testing.assert_allclose(values(in_minopt(ours), 1000), want, 1e-9, 1e-15)
