import enum
import functools
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import (
    RULES,
    WRAPPERS,
    assert_close,
    assert_same_bits,
    by_hand,
    gradients,
    heavy_ball,
    path,
    scan,
    small_tree,
    train,
)
from clients import client

import minopt

optax = client("optax")

PARAMS = small_tree()
GRADS = [gradients(PARAMS, i) for i in range(9)]
SCHEDULE = minopt.exponential_decay(0.1, 2, 0.5)


def optax_path(tx, grads=GRADS, params=PARAMS):
    init, update, get_params = by_hand(tx)
    return path((init, jax.jit(update), get_params), params, grads)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.numerical
@pytest.mark.sampled(1)
def test_lookahead_follows_optax(reset):
    tx = optax.lookahead(optax.adam(0.1), 3, 0.3, reset)
    want = optax_path(tx, params=optax.LookaheadParams.init_synced(PARAMS))
    init, update, get_params = minopt.lookahead(minopt.adam(0.1), 3, 0.3, reset)
    both = path((init, update, lambda s: (get_params(s), minopt.eval_params(s))), PARAMS, GRADS)
    assert_close(both, [tuple(pair) for pair in want])
    assert_same_bits(*both[-1])


def too_big(grads, gradient_step, params):
    assert jax.tree.structure(grads) == jax.tree.structure(params) == jax.tree.structure(PARAMS)
    return grads["w"][0, 0] > params["s"] ** 2 + gradient_step / 4, ()


def skips(module):
    large = functools.partial(module.skip_large_updates, max_squared_norm=22.0)
    return {"none": None, "finite": module.skip_not_finite, "large": large, "own": too_big}


@pytest.mark.parametrize("skip", skips(minopt))
@pytest.mark.parametrize(("every", "mean"), [(3, True), (2, False), (lambda n: 1 + n, True)])
@pytest.mark.numerical
@pytest.mark.sampled(1)
def test_accumulate_follows_optax(every, mean, skip):
    grads = list(GRADS)
    if skip == "finite":
        grads[1] = grads[1] | {"b": np.array([np.nan, np.inf, 0], "float32")}
    tx = optax.MultiSteps(optax.adam(SCHEDULE), every, mean, skips(optax)[skip])
    want = optax_path(tx, grads)
    init, update, get_params = minopt.accumulate(
        minopt.adam(SCHEDULE), every, mean, skips(minopt)[skip]
    )
    assert_close(path((init, update, get_params), PARAMS, grads), want)
    moved = [
        not np.array_equal(a["w"], b["w"]) for a, b in zip([PARAMS, *want], want, strict=False)
    ]
    assert path((init, update, minopt.has_updated), PARAMS, grads) == moved and any(moved)


@pytest.mark.parametrize(
    ("name", "flag"), [(n, f) for n in ("trace", "ema") for f in (False, True)]
)
@pytest.mark.numerical
def test_smoothing_follows_optax(name, flag):
    want = optax_path(optax.chain(getattr(optax, name)(0.8, flag), optax.sgd(0.1)))
    assert_close(path(getattr(minopt, name)(minopt.sgd(0.1), 0.8, flag), PARAMS, GRADS), want)


@pytest.mark.numerical
def test_clipping_goes_by_element_then_leaf_then_tree():
    g = {k: np.clip(x, -1, 1) for k, x in GRADS[0].items()}
    g = {k: x * min(1, 1.2 / np.linalg.norm(x)) for k, x in g.items()}
    total = np.sqrt(sum(np.sum(x**2) for x in g.values()))
    opt = minopt.clipped(minopt.sgd(1.0), value=1, leaf_norm=1.2, global_norm=1.5)
    assert total > 1.5
    assert_close(path(opt, PARAMS, GRADS[:1])[0], {k: PARAMS[k] - g[k] * 1.5 / total for k in g})
    assert_close(path(minopt.clipped(minopt.sgd(1.0), value=1), 0j, [3 + 4j]), [-0.6 - 0.8j])


@pytest.mark.numerical
def test_partition_follows_optax_and_outer_clipping_sees_no_frozen_leaf():
    labels = {"w": "a", "b": "b", "c": "a", "s": "keep", "t": "keep"}
    theirs = optax.partition(
        {"a": optax.adam(0.1), "b": optax.sgd(0.2), "keep": optax.set_to_zero()}, labels
    )
    ours = minopt.partition(
        {"a": minopt.adam(0.1), "b": minopt.sgd(0.2), "keep": minopt.frozen()}, labels
    )
    unfrozen = optax.masked(optax.set_to_zero(), {k: x == "keep" for k, x in labels.items()})
    want = optax_path(optax.chain(unfrozen, optax.clip_by_global_norm(1.0), theirs))
    assert_close(path(minopt.clipped(ours, global_norm=1.0), PARAMS, GRADS), want)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sampled(4)
def test_freezing_is_total(wrapper):
    odd = np.array([[-0.0, np.inf], [1e-40, 0.1]])
    params = {
        "ice": [jnp.asarray(odd, jnp.bfloat16), jnp.asarray(odd), jnp.asarray(-odd)],
        "w": jnp.ones((2, 2)),
    }
    inner = minopt.partition({0: minopt.frozen(), 1: minopt.adamw(0.1)}, {"ice": 0, "w": 1})
    opt = WRAPPERS[wrapper](inner)
    state = train(opt, params, 4)
    assert_same_bits(
        [opt.params_fn(state)["ice"], minopt.eval_params(state)["ice"]], [params["ice"]] * 2
    )
    assert minopt.get_slot(state, "m")["ice"] == [None] * 3


@pytest.mark.numerical
def test_micro_batches_equal_one_large_batch():
    data = np.random.default_rng(0).normal(size=(4, 12, 3)).astype("float32")

    def run(opt, batches):
        step, state = (
            minopt.make_step(opt, lambda w, x: jnp.mean(jnp.sin(x @ w))),
            opt.init_fn(PARAMS["w"]),
        )
        for i, batch in enumerate(batches):
            _, state = step(i, state, batch)
        return opt.params_fn(state)

    adam = minopt.adam(SCHEDULE)
    assert_close(run(minopt.accumulate(adam, 3), data.reshape(12, 4, 3)), run(adam, data))


def test_bad_gradients_touch_only_what_they_must():
    sgd, nan = minopt.sgd(1.0), np.nan
    assert path(minopt.accumulate(sgd, 2, skip=minopt.skip_not_finite), 0.0, [nan, 1.0, 1.0]) == [
        0,
        0,
        -1,
    ]
    opt = minopt.accumulate(sgd, 2)
    np.testing.assert_array_equal(path(opt, 0.0, [nan, 1.0]), [0, nan])
    watch = (*opt[:2], lambda state: minopt.get_slot(state, "accumulator"))
    assert path(watch, 0.0, [nan, 1.0, 3.0])[1:] == [0, 3]
    assert path((*minopt.lookahead(sgd, 5)[:2], minopt.eval_params), 0.0, [np.inf] * 4) == [0] * 4


def test_a_skipped_gradient_leaves_only_a_report():
    opt = minopt.accumulate(minopt.adam(0.1), 2, skip=minopt.skip_not_finite)
    before = train(opt, PARAMS, 2)
    after = opt.update_fn(2, GRADS[0] | {"b": np.array([np.nan, np.inf, 0])}, before)
    assert minopt.counters(after) == minopt.counters(before) | {
        "should_skip": True,
        "num_not_finite": 2,
        "skipped": 1,
        "skipped_in_a_row": 1,
    }
    assert minopt.has_updated(before) and not minopt.has_updated(after)
    for slot in minopt.slot_names(before):
        assert_same_bits(minopt.get_slot(after, slot), minopt.get_slot(before, slot))


def test_a_limit_is_inclusive():
    assert minopt.skip_large_updates([2.0], 0, None, 4) == (
        False,
        {"should_skip": False, "norm_squared": 4},
    )
    assert minopt.skip_large_updates([2.001], 0, None, 4)[0]
    assert minopt.skip_large_updates([np.nan], 0, None, 4)[0]


def test_float64_accumulates_exactly(x64):
    assert path(minopt.accumulate(minopt.sgd(1.0), 2), 0.0, [0.1, 0.1])[-1] == -0.1


@pytest.mark.parametrize(
    ("name", "decay", "want"), [("ema", 0.999, 1 - 0.999**1000), ("trace", 0.99, 99.996)]
)
@pytest.mark.numerical
def test_half_precision_accumulators_lose_nothing(name, decay, want):
    opt = getattr(minopt, name)(minopt.sgd(0.0), decay)
    state, _ = scan(opt, jnp.bfloat16(0), jnp.ones(1000, jnp.bfloat16))
    assert_close(minopt.get_slot(state, name), want, 1e-4)


@pytest.mark.parametrize("name", ["accumulate", "trace", "ema"])
def test_an_accumulator_has_the_dtype_that_was_asked_for(name):
    opt = getattr(minopt, name)(
        minopt.sgd(0.1), 2 if name == "accumulate" else 0.5, accumulator_dtype="bfloat16"
    )
    state = train(opt, PARAMS, 3)
    assert minopt.get_slot(state, minopt.slot_names(state)[-1])["w"].dtype == jnp.bfloat16


@pytest.mark.parametrize("rule", [minopt.sgd, functools.partial(heavy_ball, mass=0)])
def test_a_reset_lets_the_schedule_go_on(rule):
    opt = minopt.lookahead(rule(lambda i: i / 10), 2, 0.5, reset_state=True)
    assert_close(path(opt, 0.0, [1.0] * 6)[-1], -0.75)


def test_a_reset_around_accumulation_loses_no_gradient_and_restarts_bias_correction():
    opt = minopt.lookahead(minopt.accumulate(minopt.adam(lambda i: i + 1.0), 2), 3, 1.0, True)
    assert_close(path(opt, 0.0, [1.0] * 6), [0, -1, -1, -3, -3, -6])


def test_wrappers_count_their_own_steps():
    init, update, get_params = minopt.accumulate(minopt.lookahead(minopt.adam(SCHEDULE), 2), 2)
    stuck = path((init, lambda i, g, state: update(0, g, state), get_params), PARAMS, GRADS)
    assert_same_bits(stuck, path((init, update, get_params), PARAMS, GRADS))


def test_nested_wrappers_have_distinct_names_and_the_outermost_weights():
    inner = minopt.accumulate(minopt.accumulate(minopt.average_params(minopt.sgd(1.0), 0.5), 2), 2)
    opt = minopt.partition({"a": minopt.lookahead(minopt.lookahead(inner, 9), 7)}, "a")
    assert path((*opt[:2], minopt.has_updated), 0.0, [1.0] * 5) == [
        False,
        False,
        False,
        True,
        False,
    ]
    state = train(opt, 0.0, 4)
    assert minopt.slot_names(state) == (
        "params",
        "average",
        "accumulator_2",
        "accumulator",
        "slow_2",
        "slow",
    )
    assert minopt.eval_params(state) == 0 != minopt.get_slot(state, "average")
    counts = minopt.counters(state)
    assert (counts["a/gradient_step"], counts["a/gradient_step_2"]) == (2, 1)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(1)
def test_shared_buffers_change_no_result(seed):
    rng = np.random.default_rng(seed)

    def tree(depth):
        if depth == 0 or rng.random() < 0.2:
            shape = (91, 91) if rng.random() < 0.1 else rng.integers(0, 5, rng.integers(0, 4))
            return jnp.asarray(
                rng.normal(size=shape), rng.choice(["float32", "float32", "bfloat16", "int32"])
            )
        children = [tree(depth - 1) for _ in range(rng.integers(2, 4))]
        return rng.choice([list, tuple, lambda xs: dict(enumerate(xs))])(children)

    # SOAP's eigenvectors turn rounding into large changes on such tiny, degenerate data.
    opt = rng.choice([heavy_ball, *(rule for name, rule in RULES.items() if name != "soap")])(
        SCHEDULE
    )
    names = rng.choice(list(WRAPPERS), rng.integers(1, 5))
    for name in sorted(names, key=lambda name: name not in ("ema", "trace")):  # Inside any skip.
        opt = WRAPPERS[name](opt)
    params = [jnp.ones(2), jnp.ones(3), tree(2)]
    shared, alone = (minopt.state_dict(train(o, params, 7)) for o in (opt, minopt.unfused(opt)))
    assert_close(shared, alone, 1e-4)


def test_a_reset_lets_schedule_frees_warmup_go_on():
    opt = minopt.lookahead(minopt.schedule_free_adamw(0.1, jnp.int32(8)), 3, reset_state=True)
    assert_close(minopt.counters(train(opt, 0.0, 10))["max_step_size"], 0.1)


Group = enum.Enum("Group", "A B")


@pytest.mark.parametrize(
    ("keys", "labels"), [(Group, Group), ((0, "b"), (0, "b")), ((0, 1), (False, True))]
)
def test_partition_takes_any_labels_in_any_container(keys, labels):
    params = OrderedDict(z=1.0, a=1.0)
    groups = dict(zip(keys, [minopt.sgd(SCHEDULE), minopt.frozen()], strict=True))
    opt = minopt.partition(groups, OrderedDict(zip(params, labels, strict=True)))
    assert_close(path(opt, params, [params]), [OrderedDict(z=0.9, a=1.0)])


def test_a_built_in_rule_beside_a_bare_one_compiles_once(compilations):
    opt = minopt.partition({"a": heavy_ball(0.1), "b": minopt.adam(0.1)}, ["a", "b"])
    state = train(opt, [1.0, 1.0], 2)
    compilations.clear()
    train(opt, [1.0, 1.0], 4, state, 2)
    assert compilations == []


@pytest.mark.numerical
def test_guarded_follows_optax_and_counts_what_it_drops():
    bad = GRADS[0] | {"s": np.float32("nan")}
    grads = [GRADS[0], bad, bad, GRADS[1], bad, GRADS[2]]
    init, update, get_params = minopt.guarded(minopt.adam(SCHEDULE))

    def report(state):
        counts = minopt.counters(state)
        return minopt.has_updated(state), counts["skipped"], counts["skipped_in_a_row"]

    want = optax_path(optax.apply_if_finite(optax.adam(SCHEDULE), 9), grads)
    assert_close(path((init, update, get_params), PARAMS, grads), want)
    reports = [(1, 0, 0), (0, 1, 1), (0, 2, 2), (1, 2, 0), (0, 3, 1), (1, 3, 0)]
    assert path((init, update, report), PARAMS, grads) == reports


@pytest.mark.parametrize("wrap", [minopt.guarded, minopt.monitored])
def test_a_wrapper_of_counters_keeps_no_other_array(wrap):
    state = wrap(minopt.adam(0.1)).init_fn(jnp.ones(5))
    assert [x.shape for x in jax.tree.leaves(state) if x.ndim] == [(5,)] * 3


@pytest.mark.numerical
def test_monitored_gives_the_norms_of_the_last_update():
    def norm(tree):
        return np.sqrt(sum(np.sum(np.square(x)) for x in jax.tree.leaves(tree)))

    opt = minopt.monitored(WRAPPERS["partition"](minopt.adam(0.1)))
    before, after = path(opt, PARAMS, GRADS[:2])
    change = jax.tree.map(np.subtract, after, before)
    trained = GRADS[1] | {"t": None}
    want = {
        "other/update_count": 2,
        "grad_norm": norm(trained),
        "update_norm": norm(change),
        "param_norm": norm(after),
    }
    assert_close(minopt.counters(train(opt, PARAMS, 2)), want)


def test_accumulate_counts_what_it_skips():
    opt = minopt.accumulate(minopt.sgd(1.0), 2, skip=minopt.skip_not_finite)
    state, seen = opt.init_fn(0.0), []
    for i, g in enumerate([np.nan, np.nan, 1.0, np.inf]):
        counters = minopt.counters(state := opt.update_fn(i, g, state))
        seen.append((counters["skipped"], counters["skipped_in_a_row"]))
    assert seen == [(1, 1), (2, 2), (2, 0), (3, 1)]


def test_labels_that_freeze_every_leaf_are_refused():
    groups, params = (
        {"train": minopt.sgd(1.0), "keep": minopt.frozen()},
        {"a": 1.0, "b": 1.0, "n": 1},
    )
    with pytest.raises(ValueError, match=r"freeze every leaf.*frozen\(\)"):
        path(minopt.partition(groups, "keep"), params, [params])
    nested = groups | {"inner": minopt.partition(groups, "keep")}
    opt = minopt.partition(nested, {"a": "train", "b": "inner", "n": "keep"})
    assert path(opt, params, [params]) == [{"a": 0, "b": 1, "n": 1}]


LORA = minopt.partition({"train": minopt.sgd(1.0), "keep": minopt.frozen()}, ["train", "keep"])


@minopt.wrapper
def shifted(inner):
    def update(i, grads, state, own):
        return inner.update(i, jax.tree.map(lambda g: g + 1, grads), state), own

    return lambda x: (inner.init(x), {}), update


@pytest.mark.parametrize("frozen_gradient", [100.0, np.nan])
@pytest.mark.parametrize(
    "outer", [lambda opt: opt, functools.partial(minopt.accumulate, every=1), shifted]
)
def test_a_frozen_gradient_counts_nowhere(outer, frozen_gradient):
    opt = outer(minopt.guarded(minopt.monitored(minopt.clipped(LORA, global_norm=1.0))))
    state = opt.update_fn(
        0, [float(outer is not shifted), frozen_gradient], opt.init_fn([0.0, 0.0])
    )
    assert opt.params_fn(state) == [-1, 0] and minopt.counters(state)["grad_norm"] == 1


def test_schedule_free_takes_only_its_own_decay():
    opt = minopt.decayed(minopt.schedule_free_adamw(1.0), 0.001, coupled=False)
    with pytest.raises(TypeError, match=r"schedule_free_adamw\(\.\.\., weight_decay="):
        path(opt, 1.0, [0.0])
    assert (
        path(minopt.decayed(minopt.schedule_free_adamw(0.5), 0.1, coupled=True), 1.0, [0.0])[0] < 1
    )
