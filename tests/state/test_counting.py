"""A rule counts its own updates, and `i` is for schedules."""

import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, RULES, WRAPPERS, assert_close, assert_same_bits, gradients, small_tree
from clients import client
from jax.example_libraries import optimizers

import minopt
from minopt import accumulate, carry_over, counters, guarded, kit, set_params, set_step
from minopt.interop import get_state, to_optax

optax = client("optax")

PARAMS = small_tree()
ADAM, SGD = minopt.adam(1.0), minopt.sgd(1.0)
RAMP = minopt.sgd(minopt.warmup(1.0, 100))


def run(opt, steps, state=None, gradient=1.0):
    """The state after a constant gradient at these values of `i`, and the size of each step."""
    state, sizes = opt.init_fn(0.0) if state is None else state, []
    for i in steps:
        old, state = opt.params_fn(state), opt.update_fn(i, gradient, state)
        sizes.append(float(old - opt.params_fn(state)))
    return state, sizes


def moved(state, before, after):
    return carry_over(state, after.init_fn(before.params_fn(state)))


def random_steps(rng, length):
    """Values of `i` as a loop might pass them: constant, by epochs, starting again, or anything."""
    first = rng.choice([0, 1, 5000, 2**31 - 200])
    return rng.choice(
        [
            [first] * length,
            [first + n // 3 for n in range(length)],
            [first + n % 4 for n in range(length)],
            [rng.randrange(10**6) for _ in range(length)],
        ]
    )


def assert_i_changes_nothing(opt, seed):
    rng = random.Random(seed)
    sequences = [range(8), [None] * 8, *(random_steps(rng, 8) for _ in range(6))]
    results = []
    for steps in sequences:
        state = opt.init_fn(PARAMS)
        for n, i in enumerate(steps):
            state = opt.update_fn(i, gradients(PARAMS, n), state)
        results.append((opt.params_fn(state), minopt.eval_params(state)))
    assert not np.allclose(results[0][0]["w"], PARAMS["w"])
    assert_close(results[1], results[0], 1e-6)  # None compiles to another program.
    for result in results[2:]:
        assert_same_bits(result, results[0])


# These hold a schedule, or a bare rule, which calls its schedule itself.
SCHEDULED = {"recipe", "changing", "accumulate_sum", "wrapped_bare"}


@pytest.mark.parametrize("name", [name for name in ALL if name not in SCHEDULED])
@pytest.mark.sampled(1)
def test_without_a_schedule_any_i_gives_the_same_steps(name):
    assert_i_changes_nothing(ALL[name](0.1), name)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(1)
def test_without_a_schedule_any_i_gives_the_same_steps_in_any_nesting(seed):
    rng = random.Random(seed)
    opt = RULES[rng.choice(list(RULES))](0.1)
    names = rng.sample([name for name in WRAPPERS if name not in SCHEDULED], 3)
    # A wrapper that skips updates must be outside one that averages or decays.
    for name in sorted(names, key=lambda name: name in ("guarded", "accumulate")):
        opt = WRAPPERS[name](opt)
    assert_i_changes_nothing(opt, seed)


@pytest.mark.parametrize(
    "opt",
    [
        minopt.lion(0.1, mu_dtype="bfloat16"),
        minopt.adamw(0.1, mu_dtype="bfloat16"),
        minopt.ema(SGD, 0.9, accumulator_dtype="bfloat16"),
        minopt.decayed(minopt.compact(minopt.sgd(1e-3), weights=16), 1e-3, coupled=False),
    ],
    ids=["lion", "adamw", "ema", "compact"],
)
def test_rounding_does_not_depend_on_i(opt):
    def final(steps):
        state = opt.init_fn(x := jnp.linspace(1, 2, 9000, dtype="bfloat16"))
        for i in steps:
            state = opt.update_fn(i, x, state)
        return state

    assert_same_bits(final([0] * 6), final(range(6)))


@pytest.mark.numerical
@pytest.mark.parametrize(
    "steps",
    [[0] * 300, range(5000, 5050), [*range(200), *range(50)], [None] * 5, [0.5, 1.5]],
    ids=["constant", "late", "two_phases", "none", "fractions"],
)
def test_adams_unit_step_is_always_one(steps):
    assert_close(run(ADAM, steps)[1], [1.0] * len(steps), 1e-4)


@kit.optimizer(elementwise=True, slots=("params",))
def last_digits():
    return lambda x: x, lambda i, g, x: 0 * x + i % 1000, lambda x: x


@pytest.mark.parametrize("start", [2**24 - 2, 500_000_000])
def test_the_count_stays_exact_beyond_the_whole_numbers_of_a_float32(start):
    state = set_step(run(last_digits(), [0])[0], start)
    for n in range(start, start + 5):
        assert counters(state)["update_count"] == n
        state = last_digits().update_fn(0, 1.0, state)
        assert last_digits().params_fn(state) == n % 1000


def test_a_rule_that_reads_no_count_keeps_none_and_gets_none():
    @kit.optimizer(slots=("params",), reads_count=False)
    def mistaken():
        return lambda x: x, lambda i, g, x: x - g / kit.ops.count(i), lambda x: x

    for name in ("sgd", "momentum", "nesterov", "adagrad", "sm3", "rmsprop", "lion"):
        assert all(x.ndim for x in jax.tree.leaves(RULES[name](0.1).init_fn(jnp.ones(2))))
    with pytest.raises(TypeError, match="reads_count=False"):
        run(mistaken(), [0])


def test_a_wrapper_gets_the_step_and_cannot_set_the_count():
    @kit.wrapper
    def meddling(inner):
        def update(i, grads, state, own):
            return inner.update(0, grads, state), {"seen": i}

        return lambda x: (inner.init(x), {"seen": 0}), update

    state, sizes = run(meddling(ADAM), range(7, 10))
    assert_close(sizes, [1.0] * 3)
    assert counters(state) == {"update_count": 3, "seen": 9}


def test_a_bare_rule_gets_the_step_that_schedules_read():
    @minopt.optimizer
    def by_step():
        return lambda x: x, lambda i, g, x: x - i, lambda x: x

    assert run(minopt.monitored(by_step()), [5, 9])[1] == [5, 9]
    assert run(accumulate(by_step(), 2), range(10, 14))[1] == [0, 5, 0, 6]


@kit.wrapper
def noisy(inner, seed: kit.Seed = 0):
    def update(i, grads, state, own):
        return inner.update(i, grads * jax.random.uniform(seed), state), own

    return lambda x: (inner.init(x), {}), update


@kit.optimizer(slots=("params",), reads_count=False)
def wandering(seed: kit.Seed = 0):
    return lambda x: x, lambda i, g, x: x - jax.random.uniform(seed), lambda x: x


@pytest.mark.parametrize("opt", [noisy(SGD), wandering()], ids=["wrapper", "rule"])
@pytest.mark.sampled(1)
def test_no_two_updates_draw_the_same_noise(opt):
    resetting = minopt.lookahead(opt, 2, 1.0, reset_state=True)
    made_anew = [run(opt, [i])[1][0] for i in range(6)]
    for draws in (run(opt, [0] * 6)[1], run(resetting, [0] * 6)[1], made_anew):
        assert np.diff(sorted(draws)).min() > 1e-5
    assert_close(run(opt, [None] * 6)[1], run(opt, range(6))[1])


@pytest.mark.parametrize("name", ["adam", "adamax"])
@pytest.mark.sampled(1)
def test_a_state_can_be_averaged_and_differentiated(name):
    def final(module, size):
        init, update, get_params = getattr(module, name)(0.1)

        def step(state, i):
            states = [update(i, get_params(state) * k, state) for k in (1, 2)]
            return jax.tree.map(lambda a, b: (a + b) / 2, *states), None

        def weight(state):
            return get_params(jax.lax.scan(step, state, jnp.arange(1, 5))[0])

        state = update(0, 1.0, init(jnp.float32(size)))
        return weight(state), get_params(jax.grad(weight)(state))

    assert_close(final(minopt, 2), final(optimizers, 2), 1e-4)


def test_a_stack_of_runs_has_a_count_for_each():
    states = [run(ADAM, range(n))[0] for n in (0, 3, 9)]
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *states)
    assert_close(ADAM.params_fn(ADAM.update_fn(0, jnp.ones(3), stack)), np.array([-1, -4, -10]))
    repacked = minopt.OptimizerState(list(stack.packed_state), *stack[1:])
    assert counters(repacked)["update_count"].tolist() == [-1] * 3
    with pytest.raises(ValueError, match="rank should be at least 1"):
        jax.vmap(ADAM.update_fn, (None, 0, 0))(0, jnp.ones(3), ADAM.init_fn(jnp.ones(3)))


def test_a_state_that_was_cast_to_16_bits_is_refused():
    with pytest.raises(TypeError, match="cannot hold its count.*compact"):
        run(ADAM, [0], jax.tree.map(lambda x: x.astype("bfloat16"), ADAM.init_fn(0.0)))


# Moments from elsewhere.


def with_moments(opt, source):
    state = opt.init_fn(0.0)
    for name in "mv":
        state = minopt.set_slot(state, name, minopt.get_slot(source, name))
    return state


def test_moments_from_elsewhere_take_the_count_from_the_next_step():
    source = run(ADAM, range(20))[0]
    plain = minopt.JoinPoint(tuple(minopt.unpack_optimizer_state(source).subtree))
    for opt, state in [
        (ADAM, with_moments(ADAM, source)),
        (ADAM, minopt.pack_optimizer_state(plain, like=source)),
        (guarded(ADAM), with_moments(guarded(ADAM), source)),
    ]:
        assert counters(state)["update_count"] == -1
        assert_close(run(opt, [20, 0, 0], state)[1], [1.0] * 3, 1e-4)
    for state in (with_moments(ADAM, source), minopt.pack_optimizer_state(plain)):
        with pytest.raises(TypeError, match="i is None"):
            run(ADAM, [None], state)


def test_the_count_survives_what_changes_no_moment():
    fresh, begun = ADAM.init_fn(0.0), run(ADAM, [0] * 3)[0]
    assert counters(minopt.set_slot(fresh, "m", 0.0))["update_count"] == 0
    for state in (
        minopt.set_slot(begun, "m", 0.0),
        begun._replace(tree_def=begun.tree_def),
        begun._replace(packed_state=[list(row) for row in begun.packed_state]),
        minopt.pack_optimizer_state(
            pickle.loads(pickle.dumps(minopt.unpack_optimizer_state(begun)))
        ),
    ):
        assert counters(state)["update_count"] == 3


def test_a_state_that_is_built_from_its_fields_takes_its_count_from_i():
    begun = run(ADAM, range(3))[0]
    rebuilt = minopt.OptimizerState(*begun)
    assert counters(rebuilt)["update_count"] == -1 and rebuilt == begun
    assert_close(run(ADAM, [3, 0], rebuilt)[1], [1.0] * 2, 1e-4)
    assert_close(run(ADAM, [None], set_step(rebuilt, 3))[1], [1.0], 1e-4)


@pytest.mark.parametrize("opt", [ADAM, minopt.clipped(ADAM)], ids=["plain", "wrapped"])
def test_states_with_different_counts_are_unequal(opt):
    state = run(opt, [0])[0]
    assert state != set_step(state, 1000) and state == set_step(state, 1)
    moved = set_params(with_moments(opt, state), opt.params_fn(state))
    assert counters(moved)["update_count"] == -1 and moved == state


def test_a_count_that_is_among_the_packed_arrays_of_any_leaf_survives():
    params = [jnp.float32(0), jnp.bfloat16(0)]
    state = ADAM.update_fn(7, params, ADAM.init_fn(params))
    assert counters(minopt.OptimizerState(*state))["update_count"] == 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "opt",
    [guarded(ADAM), accumulate(ADAM, 2), guarded(accumulate(ADAM, 2))],
    ids=["guarded", "accumulate", "both"],
)
@pytest.mark.sampled(2)
def test_without_i_moments_from_elsewhere_are_a_long_runs_inside_a_fresh_clock(opt, compiled):
    state = opt.init_fn(0.0)
    for name in "mv":
        state = minopt.set_slot(state, name, 1.0)
    opt = opt._replace(update_fn=jax.jit(opt.update_fn)) if compiled else opt
    assert_close(list(filter(None, run(opt, [None] * 4, state)[1]))[:2], [1.0] * 2, 1e-4)


def test_a_loop_that_keeps_only_the_packed_arrays_reads_no_stale_count():
    packed, *structures = ADAM.init_fn(0.0)

    def step(i, packed):
        return ADAM.update_fn(i, 1.0, minopt.OptimizerState(packed, *structures)).packed_state

    assert_close(jax.lax.fori_loop(0, 20, step, packed)[0][0], -20.0, 1e-4)


def test_points_of_different_ages_have_no_count():
    young, old = (minopt.unpack_optimizer_state(run(ADAM, range(n))[0]) for n in (1, 2))
    assert counters(minopt.pack_optimizer_state([young, old]))["update_count"] == -1


def test_set_step_sets_the_count_of_a_rule_that_is_not_fresh():
    state = run(ADAM, range(50))[0]
    for name in "mv":
        state = minopt.set_slot(state, name, 0.0)
    assert_close(run(ADAM, range(3), set_step(state, 0))[1], [1.0] * 3, 1e-4)
    fresh = set_step(guarded(ADAM).init_fn(0.0), 9)
    assert (counters(fresh)["gradient_step"], counters(fresh)["update_count"]) == (9, 0)


# Clocks.


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("opt", "steps", "sizes"),
    [
        (guarded(RAMP), [500], [1]),
        (guarded(RAMP), [50, 0, None, 99], [0.5, 0, 0.52, 0.53]),
        (accumulate(RAMP, 1), [50, 51], [0.5, 0.51]),
        (accumulate(RAMP, 2), range(100, 104), [0, 0.5, 0, 0.51]),
        (accumulate(RAMP, jnp.array(2)), range(100, 102), [0, 0.5]),
        (accumulate(RAMP, lambda n: 1), [50, 51], [0, 0.01]),
        (guarded(accumulate(guarded(RAMP), 2)), range(100, 102), [0, 0.5]),
        (guarded(RAMP), [None] * 3, [0, 0.01, 0.02]),
        (guarded(RAMP), [0, 0, 0.5, 1.5], [0, 0, 0.005, 0.015]),
        (accumulate(RAMP, 1), [0] * 3, [0, 0.01, 0.02]),
    ],
)
@pytest.mark.sampled(4)
def test_a_fresh_clock_starts_from_the_first_i(opt, steps, sizes, compiled):
    opt = opt._replace(update_fn=jax.jit(opt.update_fn)) if compiled else opt
    assert counters(opt.init_fn(0.0))["gradient_step"] == 0
    assert_close(run(opt, steps)[1], sizes)


def test_a_guard_reads_the_epoch_that_it_is_passed():
    opt = guarded(minopt.sgd(minopt.piecewise_constant([2], [1, 0.1])))
    state, sizes = run(opt, [0] * 50)
    assert sum(sizes) == 50 and counters(state)["gradient_step"] == 50


def test_a_skip_holds_schedules_back_and_its_test_gets_the_count_of_updates():
    opt = guarded(RAMP, lambda g, step, x: (jnp.isnan(g), {"seen": step}))
    state = run(opt, [3], run(opt, range(3))[0], np.nan)[0]
    state, sizes = run(opt, [4, 5, 1], state)
    assert_close(sizes, [0.03, 0.04, 0.01])
    assert counters(state)["seen"] == 5


def test_a_guards_clock_that_is_set_beyond_i_needs_i_to_move_too():
    opt = guarded(RAMP)
    state = set_step(opt.init_fn(0.0), 50)
    assert_close([run(opt, [i], state)[1][0] for i in (0, 50, None)], [0, 0.5, 0.5])


def test_a_guard_goes_on_counting_updates_where_i_runs_ahead():
    assert_close(run(guarded(RAMP), [0, 5, 10])[1], [0, 0.01, 0.02])


@minopt.optimizer
def by_its_own_schedule():
    return lambda x: x, lambda i, g, x: x - g / (1 + i), lambda x: x


IDLE = {
    "guarded": guarded,
    "clipped": lambda opt: minopt.clipped(opt, value=1e3, leaf_norm=1e3, global_norm=1e3),
    "monitored": minopt.monitored,
    "average_params": minopt.average_params,
    "unfused": minopt.unfused,
    "partition": lambda opt: minopt.partition({"all": opt}, "all"),
}
DECAY = minopt.inverse_time_decay(0.1, 1, 1.0)
READING_I = {
    "adam": minopt.adam(DECAY),
    "accumulate": accumulate(minopt.sgd(DECAY), 2),
    "lookahead": minopt.lookahead(minopt.adam(DECAY), 3, reset_state=True),
    "seed": wandering(),
    "bare": by_its_own_schedule(),
}


@pytest.mark.parametrize("inner", READING_I)
@pytest.mark.parametrize("name", IDLE)
@pytest.mark.sampled(2)
def test_a_wrapper_with_nothing_to_do_changes_no_step(name, inner):
    rng, opt = random.Random(name + inner), READING_I[inner]
    wrapped = IDLE[name](IDLE[rng.choice(list(IDLE))](opt))
    for _ in range(5):
        # Any sequence that never runs ahead of the calls.
        steps = [rng.choice([0, n // 3, n % 4, n, rng.randint(0, n)]) for n in range(10)]
        assert_close(run(wrapped, steps)[1], run(opt, steps)[1])


@pytest.mark.parametrize("opt", [SGD, guarded(SGD)], ids=["plain", "guarded"])
def test_a_schedule_may_use_the_methods_of_an_array(opt):
    rule = minopt.sgd(minopt.warmup(lambda step: 1 + step.astype("float32"), 0))
    tx = to_optax(rule if opt is SGD else guarded(rule))
    first, opt_state = tx.update(1.0, tx.init(0.0), 0.0)
    assert (first, tx.update(1.0, opt_state, 0.0)[0]) == (-1, -2)


@kit.wrapper(clock="calls")
def counting(inner):
    def update(i, grads, state, own):
        return inner.update(i, grads, state), {"calls": i + 1}

    return lambda params: (inner.init(params), {"calls": 0}), update


def test_a_clock_that_was_set_or_is_a_users_starts_where_it_stands():
    opt = guarded(RAMP)
    assert_close(run(opt, [500, 501], set_step(opt.init_fn(0.0), 0))[1], [0, 0.01])
    assert_close(run(counting(RAMP), [500, 501])[1], [0, 0.01])


CLOCKED = {
    "guarded": guarded(RAMP),
    "accumulate": accumulate(RAMP, 4),
    "users": counting(RAMP),
    "guard_outside": guarded(accumulate(RAMP, 4)),
    "guard_inside": accumulate(guarded(RAMP), 4),
}


@pytest.mark.parametrize("new", CLOCKED)
@pytest.mark.parametrize("old", ["bare", *CLOCKED])
@pytest.mark.sampled(6)
def test_schedules_go_on_whatever_clocks_carry_over_adds_or_reorders(old, new):
    before, after = CLOCKED.get(old, RAMP), CLOCKED[new]
    state, _ = run(before, range(40))
    want = minopt.hyperparams(before, 40, state)["step_size"]
    state = carry_over(pickle.loads(pickle.dumps(state)), after.init_fn(before.params_fn(state)))
    assert next(filter(None, run(after, range(40, 44), state)[1])) == pytest.approx(want, 1e-4)


def test_dropping_accumulate_is_refused_and_guarded_takes_its_place():
    opt, tx = accumulate(RAMP, 4), to_optax(accumulate(RAMP, 4))
    opt_state = jax.lax.fori_loop(0, 40, lambda _, s: tx.update(1.0, s, 0.0)[1], tx.init(0.0))
    state, step = get_state(opt, opt_state, 0.0)
    with pytest.raises(ValueError, match=r"without accumulate.*guarded\(\.\.\.\)"):
        moved(state, opt, RAMP)
    assert_close(run(guarded(RAMP), [step], moved(state, opt, guarded(RAMP)))[1], [0.1])
    assert_close(
        run(RAMP, [3], moved(run(guarded(RAMP), range(3))[0], guarded(RAMP), RAMP))[1], [0.03]
    )


def pair_run(opt, steps, state=None):
    state = opt.init_fn([0.0, 0.0]) if state is None else state
    for i in steps:
        state = opt.update_fn(i, [1.0, 1.0], state)
    return state


@pytest.mark.parametrize(("second", "clock"), [(RAMP, 7), (minopt.frozen(), 1)])
def test_a_second_group_gets_an_accumulate_of_its_own(second, clock):
    first = accumulate(RAMP, 4)
    before, after = (minopt.partition({"a": first, "b": x}, ["a", "b"]) for x in (second, first))
    found = counters(pair_run(after, [7], moved(pair_run(before, range(7)), before, after)))
    assert (found["a/mini_step"], found["a/gradient_step"]) == (0, 2)
    assert (found["b/mini_step"], found["b/gradient_step"]) == (1, clock)


def test_a_leaf_joins_an_accumulation_only_between_windows():
    opt = accumulate(SGD, 4)

    def grown(calls):
        state = jax.lax.fori_loop(
            0, calls, lambda i, s: opt.update_fn(i, [1.0], s), opt.init_fn([0.0])
        )
        return carry_over(state, opt.init_fn([0.0, 0.0]))

    with pytest.raises(ValueError, match=r"middle of a window.*\[1\].*has_updated"):
        grown(3)
    assert opt.params_fn(pair_run(opt, range(4, 8), grown(4))) == [-1, -1]


@pytest.mark.parametrize("carry", [carry_over, jax.jit(carry_over)], ids=["eager", "jit"])
def test_a_fresh_leaf_needs_a_group_of_its_own_if_the_rule_counts(carry):
    def grouped(rule, label):
        return minopt.partition({"a": rule, "b": rule, "ice": minopt.frozen()}, ["a", label])

    state = pair_run(grouped(ADAM, "ice"), range(30))
    with pytest.raises(
        ValueError, match=r"^\[1\] would start with fresh moments.*group of its own"
    ):
        carry(state, grouped(ADAM, "a").init_fn([0.0, 0.0]))
    opt = grouped(ADAM, "b")
    state = pair_run(opt, [30], carry(state, opt.init_fn([0.0, 0.0])))
    assert_close(opt.params_fn(state), [-1.0, -1.0], 1e-4)
    with pytest.raises(ValueError, match="another number of updates"):
        carry(state, ADAM.init_fn([0.0, 0.0]))
    heavy = minopt.momentum(1.0, 0.5)
    state = carry(pair_run(grouped(heavy, "ice"), [0]), heavy.init_fn([0.0, 0.0]))
    assert minopt.get_slot(state, "velocity") == [1, 0]


def test_groups_of_one_age_merge_and_split():
    opt = minopt.partition({"a": ADAM, "b": ADAM}, ["a", "b"])
    merged = moved(pair_run(opt, range(3)), opt, ADAM)
    assert counters(merged) == {"update_count": 3}
    assert counters(moved(merged, ADAM, opt)) == {"a/update_count": 3, "b/update_count": 3}


# Weights that are loaded after `init`.

STILL = minopt.sgd(0.0)
EVALUATED = {
    "lookahead": minopt.lookahead(STILL, 1),
    "average_params": minopt.average_params(STILL),
    "schedule_free": minopt.schedule_free_adamw(0.0),
    "nested": guarded(minopt.average_params(minopt.lookahead(STILL, 1, reset_state=True))),
    "compact": minopt.compact(minopt.lookahead(STILL, 1), weights=16),
}


@pytest.mark.parametrize("name", EVALUATED)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sampled(2)
def test_copies_follow_weights_that_are_loaded_before_the_first_update(name, dtype):
    opt, zeros = EVALUATED[name], jnp.zeros(9000, dtype)
    tx = to_optax(opt)
    change, opt_state = tx.update(zeros, tx.init(zeros), zeros + 5)
    for state in (
        opt.update_fn(0, zeros, set_params(set_params(opt.init_fn(zeros), zeros + 2), zeros + 5)),
        get_state(opt, opt_state, zeros + 5 + change)[0],
    ):
        assert_same_bits((opt.params_fn(state), minopt.eval_params(state)), (zeros + 5,) * 2)


@pytest.mark.parametrize("name", ["lookahead", "average_params", "nested"])
def test_copies_stay_when_weights_are_loaded_into_a_run_that_has_begun(name):
    opt = EVALUATED[name]
    assert minopt.eval_params(set_params(run(opt, [0])[0], 5.0)) == 0


def test_copies_stay_around_a_rule_that_has_just_started_and_after_set_slot():
    before, after = minopt.average_params(STILL), minopt.average_params(ADAM)
    assert minopt.eval_params(set_params(moved(run(before, [0])[0], before, after), 5.0)) == 0
    loaded = minopt.set_slot(after.init_fn([0.0, 0.0]), "average", [0.0, 1.0])
    assert minopt.eval_params(set_params(loaded, [5.0, 5.0])) == [0, 1]


# Nestings in which a wrapper would act on calls that make no update.


@pytest.mark.parametrize("skipping", [guarded, lambda opt: accumulate(opt, 4)])
def test_a_decay_goes_inside_a_wrapper_that_skips(skipping):
    wrong = minopt.decayed(minopt.monitored(skipping(SGD)), 0.01, coupled=False)
    state = wrong.init_fn(1.0)
    with pytest.raises(TypeError, match=r"write (guarded|accumulate)\(decayed"):
        wrong.update_fn(0, 0.0, state)
    want = 0.99 if skipping is not guarded else 0.99**4
    for opt in (
        skipping(minopt.decayed(SGD, 0.01, coupled=False)),
        minopt.decayed(skipping(SGD), 0.01, coupled=True),
    ):
        assert_close(opt.params_fn(run(opt, range(4), moved(state, wrong, opt), 0.0)[0]), want)


@pytest.mark.parametrize("average", [minopt.trace, minopt.ema])
@pytest.mark.parametrize(
    "skipping", [guarded, lambda opt: accumulate(opt, 1, skip=minopt.skip_not_finite)]
)
def test_an_average_of_gradients_goes_inside_a_wrapper_that_drops_bad_ones(average, skipping):
    with pytest.raises(TypeError, match="would keep a bad gradient"):
        run(average(skipping(SGD), 0.9), [0])
    opt = skipping(average(SGD, 0.9))
    assert_close(run(opt, [1], run(opt, [0], gradient=np.nan)[0])[1], [1.0])
    assert_close(run(average(accumulate(SGD, 1), 0.9), [0])[1], [1.0])


def test_moments_that_are_put_into_a_fresh_state_by_hand_take_their_count_from_i():
    source, fresh = run(ADAM, range(20))[0], ADAM.init_fn(0.0)
    point = minopt.unpack_optimizer_state(fresh)
    point.subtree = minopt.unpack_optimizer_state(source).subtree
    for state in (
        minopt.pack_optimizer_state(point),
        minopt.pack_optimizer_state(pickle.loads(pickle.dumps(point))),
        fresh._replace(packed_state=source.packed_state),
        fresh._replace(packed_state=list(source.packed_state)),
    ):
        assert_close(run(ADAM, [20, 21], state)[1], [1.0, 1.0], 1e-4)


@pytest.mark.parametrize(("start", "tick"), [(-3, 1), (0.0, 0.5)])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_users_clock_may_hold_any_number(start, tick, wrap):
    @kit.wrapper(clock="t")
    def ticking(inner):
        def update(i, grads, state, own):
            return inner.update(i, grads, state), {"t": i + tick}

        return lambda x: (inner.init(x), {"t": start}), update

    opt = ticking(minopt.sgd(lambda t: 10.0 + t))
    sizes = run(opt._replace(update_fn=wrap(opt.update_fn)), range(4))[1]
    assert sizes == [10 + start + n * tick for n in range(4)]


def test_a_late_constant_i_repeats_no_draw_after_a_reset():
    @kit.optimizer(slots=("params",))
    def counting_wanderer(seed: kit.Seed = 0):
        return lambda x: x, lambda i, g, x: x - jax.random.uniform(seed), lambda x: x

    draws = run(minopt.lookahead(counting_wanderer(), 2, 1.0, reset_state=True), [5] * 8)[1]
    assert np.diff(sorted(draws)).min() > 1e-5


def test_carry_over_keeps_an_explicit_0_and_refuses_what_one_counter_cannot_serve():
    opt = guarded(RAMP)
    state = carry_over(run(RAMP, range(40))[0], set_step(opt.init_fn(0.0), 0))
    assert run(opt, [40], state)[1] == [0]
    groups = minopt.partition({"a": accumulate(RAMP, 4), "b": RAMP}, ["a", "b"])
    with pytest.raises(ValueError, match="different steps"):
        moved(pair_run(groups, range(8)), groups, opt)
    smooth = minopt.ema(SGD, 0.99)
    with pytest.raises(ValueError, match="whose ema has a count"):
        carry_over(smooth.init_fn([0.0]), smooth.init_fn([0.0, 0.0]))
