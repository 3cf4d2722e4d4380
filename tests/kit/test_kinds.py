"""Annotations, and what they make of an argument."""

import functools
import pickle
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ROOT, RULES, WRAPPERS, assert_close, assert_same_bits, path, small_tree, train
from clients import require

import minopt
from minopt import given, kit

SGD = minopt.sgd(1.0)


def descent(size):
    return lambda x: x, lambda i, g, x: x - size * g, lambda x: x


def defined(source, **names):
    """The maker `rule` of a module with postponed annotations."""
    names |= {"minopt": minopt, "descent": descent, "__name__": "theirs"}
    exec("from __future__ import annotations\n" + source, names)
    return names["rule"]


def annotated(annotation):
    def rule(size):
        return descent(size)

    rule.__annotations__ = {"size": annotation}
    return minopt.optimizer(rule)


def test_an_annotation_alone_makes_a_rule_compiled_and_its_argument_a_hyperparameter():
    rule = annotated(kit.Fraction)
    assert path(rule(lambda i: i / 4), 0.0, [1.0] * 3) == [0, -0.25, -0.75]
    with pytest.raises(ValueError, match=r"size must be a number in \[0, 1\), got 1"):
        rule(1)
    with pytest.raises(TypeError, match="None"):
        rule(None)
    assert annotated(kit.Fraction | None)(None) != rule(0.5)


def test_an_annotation_that_cannot_be_found_is_never_silently_a_kind_less():
    source = "@minopt.optimizer(slots=('params',))\ndef rule(size: {}): return descent(size)"
    for annotation in ("kit.Rate", "Fraction", "ArrayLike"):
        with pytest.raises(TypeError, match="size of rule cannot be evaluated.*top of the file"):
            defined(source.format(annotation))
    with pytest.raises(TypeError, match="no 'Rat'; it has .*Rate"):
        defined(source.format("kit.Rat"), kit=kit)
    bare = source.replace("(slots=('params',))", "").format("ArrayLike")
    assert path(defined(bare)(0.5), 0.0, [1.0]) == [-0.5]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: annotated(list[kit.Rate]), "size of rule must be annotated with one kind"),
        (lambda: annotated(kit.Rate | kit.Flag), "one kind"),
        (lambda: annotated(Annotated[kit.Rate, kit.Flag]), "one kind"),
        (lambda: annotated(kit.PerLeaf[kit.Flag]), "must be a hyperparameter"),
        (lambda: annotated(kit.PerLeaf), "must be a hyperparameter"),
        (lambda: annotated(kit.Fixed[kit.Number])(lambda i: 1.0), "size must be a number"),
        (lambda: kit.Argument(varies_by="row"), "'step', 'leaf', 'element'.*'row'"),
        (lambda: kit.optimizer(slots=("params", "m"), roles={"m": "mean"}), "'moment'.*'mean'"),
        (lambda: kit.optimizer(slots=("params", "m"), roles={"v": "moment"}), "'v'.*'m'"),
        (lambda: kit.optimizer(slots=("params",), roles=["moment"]), "roles must map"),
        (lambda: kit.wrapper(slots=("a",), roles={"a": "moment"}, evaluate="a"), "'point'"),
        (lambda: kit.optimizer(slot=("params",)), "'slot'"),
        (lambda: kit.wrapper(role={}), "'role'"),
        (lambda: kit.wrapper(elementwise=lambda *_: False), "elementwise must be True or False"),
        (lambda: kit.optimizer(slots=("params",), whole_tree=True, elementwise=bool), "True or"),
        (lambda: annotated(kit.Seed)(-1), "size must be a whole number"),
        (lambda: annotated(kit.Seed)(jax.random.key(0)), "size must be a whole number"),
    ],
)
def test_wrong_declarations_list_the_choices(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_a_function_says_which_leaves_are_elementwise():
    @kit.optimizer(elementwise=lambda *_: False, slots=("params",))
    def normalized():
        return lambda x: x, lambda i, g, x: x - g / jnp.linalg.norm(g), lambda x: x

    assert path(normalized(), [0.0, 0.0], [[3.0, 4.0]]) == [[-1, -1]]


@pytest.mark.parametrize("params", [[1.0, 2.0], (1.0,)])
@pytest.mark.parametrize("tupled", [False, True])
def test_a_whole_tree_rules_one_slot_may_be_in_a_tuple(params, tupled):
    pack, unpack = (lambda x: (x,), lambda s: s[0]) if tupled else (lambda x: x,) * 2

    @kit.optimizer(whole_tree=True, slots=("params",))
    def rule():
        return pack, lambda i, g, s: pack(jax.tree.map(jnp.add, unpack(s), g)), unpack

    assert_close(path(rule(), params, [params]), [jax.tree.map(lambda x: 2 * x, params)])


def test_only_a_pure_maker_shares_its_code(compilations):
    settings = {"push": 1.0}

    def drift(size: kit.Rate):
        return lambda x: x, lambda i, g, x: x + size * settings["push"], lambda x: x

    impure, pure = kit.optimizer(drift), kit.optimizer(pure=True)(drift)
    assert path(impure(1.0), 0.0, [0.0]) == path(pure(1.0), 0.0, [0.0]) == [1]
    settings["push"] = 2.0
    assert path(impure(1.0), 0.0, [0.0]) == [2]
    compilations.clear()
    path(pure(3.0), 0.0, [0.0])
    assert compilations == []


@pytest.mark.parametrize("name", ["lion", "schedule_free", "smoothing"])
def test_a_copy_of_a_built_in_file_is_a_users_own(name):
    [file] = ROOT.glob(f"minopt/_[rw]*/{name}.py")
    source = file.read_text()
    exec(source.replace("from .adam", "from minopt._rules.adam"), names := {"__name__": "theirs"})
    if name == "smoothing":
        ours, theirs = WRAPPERS["ema"](SGD), names["ema"](SGD, 0.5)
    else:
        [name] = (rule for rule in RULES if rule.startswith(name))
        ours, theirs = RULES[name](0.1), names[name](0.1)
    assert_same_bits(train(theirs, small_tree(), 2), train(ours, small_tree(), 2))


@kit.optimizer(elementwise=True, slots=("params",), pure=True)
def draws(seed: kit.Seed = 0):
    return lambda x: x, lambda i, g, x: jax.random.uniform(seed, x.shape), lambda x: x


@kit.wrapper(clock="calls", pure=True)
def noting(inner, seed: kit.Seed = 0):
    def update(i, grads, state, own):
        own = {"calls": own["calls"] + 1, "draw": jax.random.uniform(seed)}
        return inner.update(i, grads, state), own

    return lambda x: (inner.init(x), {"calls": 0, "draw": 0.0}), update


def test_a_key_differs_by_step_buffer_place_and_seed_and_after_a_reset():
    params, seen = [0.0] * 3, []
    for seed in (0, 2**32 - 1):
        groups = minopt.partition({0: draws(seed), 1: draws(seed)}, [0, 0, 1])
        opt = minopt.unfused(minopt.lookahead(noting(groups, seed), 3, 1.0, reset_state=True))
        state = opt.init_fn(params)
        for i in range(8):
            state = opt.update_fn(i, params, state)
            seen += [*opt.params_fn(state), *filter(None, [minopt.counters(state)["draw"]])]
    assert len(set(np.round(seen, 6))) == len(seen) > 48


def test_replicas_draw_alike():
    opt = draws()
    drawn = jax.pmap(lambda g: opt.params_fn(opt.update_fn(3, g, opt.init_fn(0.0))))(jnp.ones(2))
    assert (
        np.asarray(drawn).tolist() == [opt.params_fn(opt.update_fn(3, 1.0, opt.init_fn(0.0)))] * 2
    )


BY_LOSS = minopt.sgd(given("loss"))


@pytest.mark.parametrize(("mean", "moved"), [(True, 2), (False, 4)])
def test_accumulate_treats_a_given_as_it_does_the_gradients(mean, moved):
    by_loss = minopt.clipped(minopt.sgd(1.0), value=given("loss"))
    opt = minopt.accumulate(by_loss, 2, mean, skip=minopt.skip_not_finite)
    state = opt.init_fn(0.0)
    for g, loss in [(9.0, 1.0), (np.nan, np.nan), (9.0, 3)] * 2:
        state = opt.update_fn(0, g, state, loss=loss)
    assert opt.params_fn(state) == -2 * moved


def test_all_reduce_averages_a_given():
    opt = minopt.all_reduce(BY_LOSS, "d")
    run = jax.vmap(lambda x: opt.update_fn(0, 1.0, opt.init_fn(0.0), loss=x), axis_name="d")
    assert opt.params_fn(run(jnp.array([1.0, 3.0]))).tolist() == [-2, -2]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda s: BY_LOSS.update_fn(0, 1.0, s), "needs the keyword 'loss'"),
        (lambda s: BY_LOSS.update_fn(0, 1.0, s, loss=1, los=1), r"'los'.*\['loss'\]"),
        (lambda s: SGD.update_fn(0, 1.0, s, loss=1.0), r"'loss'.*\[\]"),
        (lambda s: BY_LOSS.update_fn(0, 1.0, s, loss=np.ones(2)), "loss must be one real number"),
        (lambda s: minopt.warmup(given("loss"), 3), "no function of the step"),
    ],
)
def test_a_missing_or_unknown_keyword_is_a_type_error(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt(SGD.init_fn(0.0))


def test_each_loop_supplies_the_loss_to_those_that_want_it():
    def loss(x, step=None):
        return x**2 / 8  # At 2 it is ½, and so is its gradient.

    opt = minopt.sgd(minopt.product(given("loss"), given("factor")))
    step = minopt.make_step(opt, lambda x: (loss(x), None), has_aux=True)
    assert opt.params_fn(step(0, opt.init_fn(2.0), factor=2.0)[1]) == 1.5
    assert minopt.hyperparams(opt, 0, opt.init_fn(2.0)) == {}
    assert minopt.meta.unroll_scan(2.0, loss, BY_LOSS, 1)[0] == 1.75
    assert minopt.meta.unroll_for(2.0, loss, BY_LOSS, abs, range(2))["params"][1] == 1.75
    assert minopt.meta.outer_loop(jax.random.key(0), 2.0, loss, BY_LOSS, range(1))[0] == 1.75


@pytest.mark.parametrize("like_params", [False, True])
def test_optaxs_extra_keywords_are_given(like_params):
    require("optax")
    for opt, moved in ((minopt.sgd(minopt.product(given("loss"), given("k"))), -6), (SGD, -1)):
        tx = minopt.interop.to_optax(opt, like_params=like_params)
        assert tx.update(1.0, tx.init(0.0), 0.0, value=2.0, k=3.0, grad=None)[0] == moved


def test_booleans_may_be_per_leaf_values():
    opt = minopt.sgd(minopt.per_leaf([np.array([True, False]), jnp.array([False, True]), True]))
    params = [np.ones(2), np.ones(2), 1.0]
    assert_close(path(opt, params, [params])[0], [np.array([0, 1]), np.array([1, 0]), 0])


def test_a_population_is_adjusted_with_a_vector():
    opt = minopt.sgd(minopt.adjustable("rate", 1.0))
    states = minopt.adjust(jax.vmap(opt.init_fn)(jnp.zeros(2)), rate=np.array([2.0, 3.0]))
    assert opt.params_fn(jax.vmap(opt.update_fn, (None, None, 0))(0, 1.0, states)).tolist() == [
        -2,
        -3,
    ]
    with pytest.raises(TypeError, match=r"rate .* shape \(2,\)"):
        minopt.adjust(states, rate=np.ones(3))


def test_seeds_and_givens_pickle_have_configs_and_shard():
    opt = minopt.accumulate(minopt.decayed(draws(7), given("decay"), coupled=False), 1)
    assert pickle.loads(pickle.dumps(opt)) == opt
    assert minopt.from_config(minopt.get_config(opt), {"draws": draws}) == opt
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    whole = jnp.ones((96, 96))
    split = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("d")))
    assert_close(*(opt.update_fn(0, x, opt.init_fn(x), decay=0.5) for x in (whole, split)))


def test_a_count_arrives_as_an_int():
    @kit.optimizer(slots=("params", "ring"))
    def remembering(length: kit.Count):
        return lambda x: (x, jnp.zeros(length)), lambda i, g, slots: slots, kit.first_slot

    assert minopt.get_slot(remembering(2.0).init_fn(0.0), "ring").shape == (2,)


TOO_LARGE = functools.partial(minopt.skip_large_updates, max_squared_norm=9.0)


each_guard = pytest.mark.parametrize(
    "guard",
    [minopt.guarded, functools.partial(minopt.accumulate, every=1)],
    ids=["guarded", "accumulate"],
)


@each_guard
@pytest.mark.parametrize("skip", [minopt.skip_not_finite, TOO_LARGE], ids=["not_finite", "large"])
@pytest.mark.sampled(2)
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


def test_a_given_step_size_is_not_summed():
    def four_calls(opt, **values):
        state = opt.init_fn(0.0)
        for i in range(4):
            state = opt.update_fn(i, 1.0, state, **values)
        return opt.params_fn(state)

    by_call = minopt.sgd(given("lr"))
    with pytest.raises(TypeError, match=r"sum the step size.*adjustable\('lr'"):
        four_calls(minopt.accumulate(by_call, 4, mean=False), lr=0.1)
    with pytest.raises(TypeError, match="sum the step size"):
        summed = minopt.all_reduce(by_call, "d", mean=False)
        jax.vmap(lambda lr: four_calls(summed, lr=lr), axis_name="d")(jnp.ones(2))
    assert_close(four_calls(minopt.accumulate(by_call, 4), lr=0.1), -0.1)
    assert (
        four_calls(minopt.accumulate(minopt.clipped(SGD, value=given("n")), 4, mean=False), n=0.5)
        == -2
    )
