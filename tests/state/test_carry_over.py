"""Changing a run's optimizer or model: carry_over and set_slot."""

import contextlib
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import (
    ALL,
    assert_close,
    assert_same_bits,
    by_hand,
    each_optimizer,
    gradients,
    small_tree,
    train,
)
from clients import client

import minopt

optax = client("optax")

PARAMS = small_tree()
SCHEDULE = minopt.exponential_decay(0.1, 2, 0.5)
ADAM = minopt.adam(SCHEDULE)


def moved(state, before, after, **options):
    return minopt.carry_over(state, after.init_fn(before.params_fn(state)), **options)


@each_optimizer
@pytest.mark.sampled(2)
def test_carrying_into_the_same_optimizer_loses_nothing(name):
    opt, params = ALL[name](0.1), PARAMS | {"half": jnp.ones(3, jnp.bfloat16), "n": jnp.int32(1)}
    # Numbers that no fresh state has, without compiling an update.
    state = jax.tree.map(lambda x: x + np.asarray(1.001).astype(x.dtype), opt.init_fn(params))
    assert_same_bits(moved(state, opt, opt), state)
    for slot in minopt.slot_names(state):
        fresh = minopt.set_slot(opt.init_fn(params), slot, minopt.get_slot(state, slot))
        assert_same_bits(minopt.get_slot(fresh, slot), minopt.get_slot(state, slot))


def staged(*trained):
    """The first group trains from the start, and each later one from when it is added."""
    groups = dict.fromkeys(trained, ADAM)
    labels = {name: name if name in trained else "frozen" for name in PARAMS}
    return minopt.accumulate(minopt.partition(groups | {"frozen": minopt.frozen()}, labels), 1)


def test_unfreezing_keeps_old_moments_and_starts_new_ones_as_a_first_step():
    stages = [staged("w"), staged("w", "b"), staged("w", "b", "c")]
    state = train(stages[0], PARAMS, 2)
    state = train(stages[1], PARAMS, 4, moved(state, *stages[:2]), 2)
    got = stages[2].params_fn(train(stages[2], PARAMS, 6, moved(state, *stages[1:]), 4))
    for name, start in (("w", 0), ("b", 2), ("c", 4)):
        tx, x = optax.adam(lambda n, start=start: SCHEDULE(n + start)), PARAMS[name]
        moments = tx.init(x)
        for i in range(start, 6):
            change, moments = tx.update(gradients(PARAMS, i)[name], moments)
            x += change
        assert_close(got[name], x)


def test_a_switched_rule_restarts_but_keeps_the_master_copy():
    before, after = minopt.adam(1e-3), minopt.adamax(1e-3)
    old = train(before, jnp.ones(2, jnp.bfloat16), 1)
    new = moved(old, before, after)
    assert minopt.counters(new) == {"update_count": 0} and not minopt.get_slot(new, "m").any()
    assert_same_bits(minopt.get_slot(new, "params"), minopt.get_slot(old, "params"))
    changed = minopt.carry_over(old, after.init_fn(jnp.full(2, 5, jnp.bfloat16)))
    assert minopt.get_slot(changed, "params").tolist() == [5, 5]


def test_slots_and_adjustables_move_across_wrappers_labels_and_names():
    inner = minopt.adam(minopt.adjustable("rate", 0.1))
    old = minopt.adjust(train(minopt.lookahead(inner), {"fc": PARAMS}, 2), rate=0.5)
    opt = minopt.clipped(minopt.partition({"x": inner}, "x"), value=1.0)
    new = minopt.carry_over(old, opt.init_fn({"head": PARAMS}), {"['fc']": "['head']"})
    assert_same_bits(minopt.get_slot(new, "v")["head"], minopt.get_slot(old, "v")["fc"])
    assert minopt.counters(new) == {"rate": 0.5, "x/update_count": 2}


def test_a_grown_axis_keeps_its_old_part():
    opt = minopt.soap(0.1)
    old = train(opt, jnp.ones((2, 3)), 3)
    new = minopt.carry_over(old, opt.init_fn(jnp.ones((4, 3))))
    assert_same_bits(
        minopt.get_slot(new, "m"), jnp.pad(minopt.get_slot(old, "m"), ((0, 2), (0, 0)))
    )
    basis = minopt.get_slot(new, "basis")[0]
    assert_close(basis @ basis.T, np.eye(4))


@pytest.mark.parametrize("shape", [(2, 3), (9,), (2, 5)])
def test_a_shrunk_or_reshaped_leaf_starts_fresh_only_if_take_says_so(shape):
    opt = minopt.momentum(0.1, 0.9)
    old, like = train(opt, PARAMS, 1), opt.init_fn(PARAMS | {"w": jnp.ones(shape)})
    with pytest.raises(ValueError, match=r"\['w'\] cannot go on.*take="):
        minopt.carry_over(old, like)
    new = minopt.carry_over(old, like, take=minopt.by_path({"w": -1}, default=None))
    velocity = minopt.get_slot(new, "velocity")
    assert not velocity["w"].any() and velocity["b"].all()


def test_the_result_can_be_donated_without_harming_either_input():
    x = jnp.ones(3)
    old, like = train(ADAM, x, 1), ADAM.init_fn(x)
    minopt.make_step(ADAM, jnp.sum)(1, minopt.carry_over(old, like))
    assert not any(array.is_deleted() for array in jax.tree.leaves((old, like)))


def test_set_slot_resumes_from_optax():
    theirs = by_hand(optax.adam(SCHEDULE))
    params, (moments, _) = train(theirs, PARAMS, 2)
    state = minopt.set_slot(minopt.set_slot(ADAM.init_fn(params), "m", moments.mu), "v", moments.nu)
    assert_close(ADAM.params_fn(train(ADAM, PARAMS, 4, state, 2)), train(theirs, PARAMS, 4)[0])


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda s: minopt.carry_over(s, s, {"w": "x"}), ValueError, r"'w'.*\['b'\]"),
        (lambda s: minopt.carry_over(s, s, ["w"]), TypeError, "rename must map"),
        (lambda s: minopt.carry_over(s, jax.eval_shape(lambda: s)), TypeError, "like must hold"),
        (lambda s: minopt.set_slot(s, "mu", PARAMS), ValueError, "'mu'.*'m'"),
        (lambda s: minopt.set_slot(s, "m", [1.0]), TypeError, "like the parameters"),
        (lambda s: minopt.set_slot(s, "m", PARAMS | {"b": 1.0}), ValueError, r"\['b'\].*shape"),
        (lambda s: minopt.set_slot(s, "m", PARAMS | {"b": None}), TypeError, r"\['b'\].*array"),
    ],
)
def test_carry_over_names_the_cause_of_a_refusal(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(ADAM.init_fn(PARAMS))


@pytest.mark.parametrize(
    "opt", [minopt.lookahead(ADAM), minopt.average_params(ADAM), minopt.schedule_free_adamw(0.1)]
)
def test_a_replaced_weight_is_replaced_for_evaluation_too(opt):
    state = train(opt, PARAMS, 3)
    head = jnp.full_like(PARAMS["b"], 10)
    new = minopt.carry_over(state, opt.init_fn(opt.params_fn(state) | {"b": head}))
    assert_same_bits(minopt.eval_params(new), minopt.eval_params(state) | {"b": head})


def test_trees_with_no_path_in_common_need_a_rename():
    old, like = train(ADAM, {"w": 1.0}, 1), ADAM.init_fn({"params": {"w": 1.0}})
    with pytest.raises(ValueError, match="like 'w'.* like 'params/w'.*rename"):
        minopt.carry_over(old, like)
    assert minopt.get_slot(minopt.carry_over(old, like, {"w": "params/w"}), "v")["params"]["w"]


def test_a_rename_wins_over_an_old_path_and_must_have_a_target():
    opt = minopt.momentum(0.1, 0.9)
    old = minopt.set_slot(opt.init_fn({"head": 0.0, "z": 0.0}), "velocity", {"head": 1, "z": 3})

    def velocity(like, rename):
        return minopt.get_slot(minopt.carry_over(old, opt.init_fn(like), rename), "velocity")

    assert velocity({"z": 0.0}, {"['head']": "['z']"}) == {"z": 1}
    assert velocity({"head": 0.0}, {"['z']": "['head']"}) == {"head": 3}
    assert velocity({"p": {"head": 0.0, "z": 0.0}}, {"": "['p']"}) == {"p": {"head": 1, "z": 3}}
    with pytest.raises(ValueError, match=r"\['y'\].*new paths"):
        velocity({"z": 0.0}, {"['head']": "['y']"})
    with pytest.raises(ValueError, match="takes both"):
        velocity({"a": 0.0}, {"['head']": "['a']", "['z']": "['a']"})


@pytest.mark.parametrize(
    "rename", [{"fc": "head"}, {"['fc']": "['head']"}, {"fc": "head", "fc/w": "head/out/w"}]
)
def test_a_rename_that_carries_nothing_is_refused(rename):
    old = train(ADAM, {"body": 1.0, "fc": {"w": 1.0}}, 1)
    like = ADAM.init_fn({"body": 1.0, "head": {"out": {"w": 1.0}}})
    with pytest.raises(ValueError, match=r"fc.*head.*carries no leaf.*head/out/w"):
        minopt.carry_over(old, like, rename)
    assert minopt.get_slot(minopt.carry_over(old, like, {"fc": "head/out"}), "v")["head"]["out"][
        "w"
    ]


def test_a_renamed_branch_may_lose_some_of_its_leaves():
    old, like = train(ADAM, {"fc": {"b": 1.0, "w": 1.0}}, 1), ADAM.init_fn({"head": {"w": 1.0}})
    assert minopt.get_slot(minopt.carry_over(old, like, {"fc": "head"}), "v")["head"]["w"]


def test_renaming_each_leaf_reads_the_mapping_a_few_times_for_each():
    class Counting(dict):
        reads = 0

        def __iter__(self):
            Counting.reads += len(self)
            return super().__iter__()

        def __contains__(self, key):
            Counting.reads += 1
            return super().__contains__(key)

    old, like = (ADAM.init_fn({f"{c}{n}": 1.0 for n in range(100)}) for c in "ab")
    minopt.carry_over(old, like, Counting({f"['a{n}']": f"['b{n}']" for n in range(100)}))
    assert 0 < Counting.reads < 500


def test_a_leaf_keeps_all_its_slots_or_none():
    x, before, after = jnp.ones((2, 2)), minopt.muon(0.01), minopt.muon(0.01, axes=[None])
    with pytest.raises(ValueError, match=r"\[0\] cannot go on"):
        moved(before.update_fn(0, [x], before.init_fn([x])), before, after)


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ((3, 4), (3, 6), True),
        ((3, 4), (5, 4), False),
        ((4, 4), (5, 4), False),
        ((1, 4), (3, 4), False),
    ],
)
def test_adafactors_sums_are_kept_where_they_mean_the_same(before, after, kept):
    opt = minopt.adafactor(0.1, 2)
    old = jax.tree.map(jnp.ones_like, opt.init_fn(jnp.ones(before)))
    with contextlib.nullcontext() if kept else pytest.raises(ValueError, match="cannot go on"):
        assert (
            minopt.get_slot(minopt.carry_over(old, opt.init_fn(jnp.ones(after))), "v_row").sum()
            == 3
        )


def test_adafactor_keeps_its_sums_when_it_gains_a_momentum():
    old = jax.tree.map(jnp.ones_like, minopt.adafactor().init_fn(1.0))
    assert (
        minopt.get_slot(minopt.carry_over(old, minopt.adafactor(momentum=0.9).init_fn(1.0)), "v")
        == 1
    )


AVERAGED = minopt.average_params(minopt.sgd(0.1), 0.9)


def ten_steps(x):
    return jax.lax.fori_loop(
        0, 10, lambda i, s: AVERAGED.update_fn(i, [1.0], s), AVERAGED.init_fn([x])
    )


def test_an_average_survives_a_change_of_dtype():
    old = ten_steps(jnp.bfloat16(0))
    new = minopt.carry_over(old, AVERAGED.init_fn([AVERAGED.params_fn(old)[0].astype("float32")]))
    assert_close(minopt.eval_params(new), [-0.4138], 1e-3)


@pytest.mark.parametrize("frozen", [minopt.frozen(), minopt.average_params(minopt.frozen(), 0.9)])
def test_a_frozen_leaf_is_evaluated_as_it_was(frozen, tmp_path):
    state = moved(ten_steps(0.0), AVERAGED, frozen)
    minopt.save(tmp_path / "run", frozen.update_fn(0, [None], state), 0)
    state, _ = minopt.load(tmp_path / "run", frozen.init_fn([0.0]))
    assert_close([frozen.params_fn(state), minopt.eval_params(state)], [[-1], [-0.4138]], 1e-3)
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    assert_same_bits(moved(state, frozen, frozen), state)
    assert_close(minopt.eval_params(moved(state, frozen, AVERAGED)), [-0.4138], 1e-3)
    assert minopt.eval_params(minopt.set_params(state, [5.0])) == [5]


def test_a_counter_that_is_a_tree_keeps_its_name_and_its_values():
    @minopt.wrapper
    def noting(inner):
        return lambda x: (inner.init(x), {"norms": jax.tree.map(jnp.abs, x)}), None

    old = noting(minopt.sgd(0.1)).init_fn({"a": 2.0, "b": 3.0})
    assert minopt.counters(old) == {"norms/a": 2, "norms/b": 3, "a": 2, "b": 3}
    new = minopt.counters(
        minopt.carry_over(old, noting(minopt.sgd(0.1)).init_fn(dict.fromkeys("abc", 0.0)))
    )
    assert [new[f"norms/{name}"] for name in "abc"] == [2, 3, 0]


def test_carry_over_refuses_a_given_that_joins_in_mid_window():
    old, new = (minopt.accumulate(minopt.sgd(size), 4) for size in (0.1, minopt.given("lr")))
    with warnings.catch_warnings(action="error"):
        minopt.carry_over(old.init_fn(0.0), new.init_fn(0.0))
    with pytest.raises(ValueError, match="middle of a window.*'lr'"):
        minopt.carry_over(old.update_fn(0, 1.0, old.init_fn(0.0)), new.init_fn(0.0))


SQUARE = jnp.arange(9.0).reshape(3, 3)


@pytest.mark.parametrize(
    ("before", "new", "take"),
    [
        (minopt.soap(0.1), minopt.soap(0.1), np.array([2, 0, 1])),
        (minopt.soap(0.1), minopt.soap(0.1, axes="oi"), None),
        (minopt.soap(0.1, axes="oi"), minopt.soap(0.1, axes="io"), None),
        (*(minopt.per_matrix(minopt.sm3(0.1), x) for x in ("io", "oi")), None),
    ],
)
def test_the_sides_of_a_square_leaf_are_not_confused(before, new, take):
    old, like = pickle.loads(pickle.dumps(train(before, SQUARE, 2))), new.init_fn(SQUARE)
    with pytest.raises(ValueError, match="cannot go on.*-1"):
        minopt.carry_over(old, like, take=take)
    assert_same_bits(minopt.carry_over(old, like, take=-1), like)


@pytest.mark.parametrize(("rule", "axes"), [(minopt.soap, "io"), (minopt.muon, "oi")])
def test_other_axes_are_harmless_if_the_slots_mean_the_same(rule, axes):
    old = train(rule(0.1), SQUARE, 2)
    new = minopt.carry_over(old, rule(0.1, axes=axes).init_fn(rule(0.1).params_fn(old)))
    assert_same_bits(minopt.state_dict(new), minopt.state_dict(old))


def test_moments_follow_a_key_that_became_a_string_or_lost_its_box():
    boxed = client("flax.linen").Partitioned(1.0, (None,))
    for params in ({0: 1.0, 1: 1.0}, {"0": boxed, "1": boxed}):
        old = jax.tree.map(jnp.ones_like, minopt.momentum(0.1, 0.9).init_fn(params))
        new = minopt.carry_over(old, minopt.momentum(0.1, 0.9).init_fn({"0": 1.0, "1": 1.0}))
        assert minopt.get_slot(new, "velocity") == {"0": 1, "1": 1}


def test_prodigys_estimate_cannot_lose_leaves():
    def grouped(*labels):
        return minopt.partition({"a": minopt.prodigy(), "ice": minopt.frozen()}, list(labels))

    params = [jnp.zeros(2), jnp.zeros(300)]
    old = train(grouped("a", "a"), params, 3)
    with pytest.raises(ValueError, match="numerator of prodigy is a sum.*anew"):
        minopt.carry_over(old, grouped("a", "ice").init_fn(params))
    anew = grouped("a", "ice").init_fn(params)
    assert_same_bits(minopt.carry_over(old, anew, take=[-1, None]), anew)
    same = minopt.carry_over(old, grouped("a", "a").init_fn(params))
    assert minopt.counters(same) == minopt.counters(old)
