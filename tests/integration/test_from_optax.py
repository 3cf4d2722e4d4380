"""`from_optax` takes optax's own steps, and is a rule like any other."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits, by_hand, gradients, path, train
from clients import client

import minopt
from minopt.interop import from_optax

optax = client("optax")

PARAMS = {"w": jnp.arange(1.0, 13).reshape(3, 4) / 8, "b": [jnp.ones(4), jnp.array([0.5])]}
GRADS = [gradients(PARAMS, i) for i in range(4)]
ARGUMENTS = {"adafactor": {"min_dim_size_to_factor": 3}, "noisy_sgd": {"key": 0}}
ADAM = from_optax(optax.adam(0.1))


def is_optimizer(function):
    is_alias = getattr(function, "__module__", "") == "optax._src.alias"
    return callable(function) and (is_alias or getattr(function, "func", None) is not None)


NAMES = [name for name in dir(optax) if is_optimizer(getattr(optax, name))]
NAMES = [name for name in NAMES if not name.startswith("_")]


def make(name):
    function = getattr(optax, name)
    takes_rate = "learning_rate" in inspect.signature(function).parameters
    return function(*[0.1] * takes_rate, **ARGUMENTS.get(name, {}))


def test_all_of_optaxs_optimizers_are_tested():
    assert len(NAMES) >= 28 and {"adam", "nadamw", "lbfgs", "polyak_sgd", "yogi"} <= set(NAMES)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "lbfgs"])
@pytest.mark.sampled(3)
def test_from_optax_takes_optaxs_steps_bare_wrapped_and_across_a_checkpoint(name, tmp_path):
    tx, needs_loss = make(name), name == "polyak_sgd"
    given = {"loss": 2.0} if needs_loss else {}
    with_loss = optax.GradientTransformation(tx.init, lambda *args: tx.update(*args, value=2.0))
    init, update, get_params = by_hand(with_loss if needs_loss else tx)
    want = path((init, jax.jit(update), get_params), PARAMS, GRADS)[-1]

    bare = from_optax(tx)
    groups = minopt.partition({"all": minopt.accumulate(bare, 1)}, "all")
    for opt in (bare, minopt.guarded(minopt.average_params(groups))):
        state = opt.init_fn(PARAMS)
        for i, grads in enumerate(GRADS):
            state = opt.update_fn(i, grads, state, **given)
            if i == 1:
                minopt.save(tmp_path / "run", state, 2)
                state, _ = minopt.load(tmp_path / "run", jax.eval_shape(opt.init_fn, PARAMS))
        assert_close(opt.params_fn(state), want)


def test_a_line_search_is_refused_by_name():
    with pytest.raises(TypeError, match=r"value_fn.*minopt\.lbfgs"):
        train(from_optax(optax.lbfgs()), PARAMS, 1)


@pytest.mark.parametrize(
    "params", [jnp.ones(3), jnp.array(1.0), [jnp.ones((2, 3))] * 2, (jnp.ones(2), jnp.ones(1))]
)
@pytest.mark.parametrize("name", ["adam", "sm3", "adafactor"])
@pytest.mark.sampled(4)
def test_parameters_may_look_like_optaxs_own_containers(name, params):
    name = "lion" if name == "sm3" and getattr(params, "ndim", 1) == 0 else name  # It takes none.
    grads = [gradients(params, i) for i in range(2)]
    assert_close(*(path(f(make(name)), params, grads) for f in (from_optax, by_hand)))


def test_fields_of_one_name_share_a_slot_only_if_their_leaves_differ():
    groups = optax.partition({"x": optax.adam(0.1), "y": optax.lion(0.1)}, {"w": "x", "b": "y"})
    tx = optax.chain(optax.scale_by_adam(), groups)
    state = train(from_optax(tx), PARAMS, 2)
    assert minopt.slot_names(state) == ("params", "mu", "mu_2", "nu", "nu_2")
    assert minopt.counters(state) == {"count": 2, "count_2": 2, "count_3": 2}
    assert minopt.get_slot(state, "nu_2")["b"] == [None, None]
    weights, theirs = train(by_hand(tx), PARAMS, 2)
    assert_close([minopt.get_slot(state, x) for x in ("params", "mu")], [weights, theirs[0].mu])


def test_half_precision_gets_a_master_copy():
    assert path(from_optax(optax.sgd(1e-3)), jnp.bfloat16(1), [1.0] * 100)[-1] == jnp.bfloat16(0.9)


def test_the_loss_arrives_as_value():
    opt = from_optax(optax.polyak_sgd(max_learning_rate=9.0))
    _, state = minopt.make_step(opt, jnp.square)(0, opt.init_fn(4.0))
    assert opt.params_fn(state) == 2  # 4 - 16 / 8² * 8.
    masked = optax.chain(optax.masked(optax.identity(), [True]), optax.polyak_sgd(9.0))
    with pytest.raises(TypeError, match=r'value=minopt.given\("loss"\)'):
        train(from_optax(masked), [4.0], 1)
    opt = from_optax(masked, value=minopt.given("loss"))
    assert opt.params_fn(opt.update_fn(0, [8.0], opt.init_fn([4.0]), loss=16.0)) == [2]


def test_the_tools_see_the_slots_of_from_optax():
    state = train(ADAM, PARAMS, 2)
    row = minopt.summary(ADAM, 2, state)[-1]
    assert (row["rule"], row["bytes"]) == ("from_optax", {"params": 48, "mu": 48, "nu": 48})
    specs = minopt.state_shardings(state, {"w": jax.P("d"), "b": jax.P()})
    assert jax.tree.leaves(specs).count(jax.P("d")) == 3

    pruned = PARAMS | {"w": PARAMS["w"][:1]}
    kept = minopt.carry_over(state, ADAM.init_fn(pruned), take={"w": np.array([2]), "b": None})
    assert_same_bits(minopt.get_slot(kept, "mu")["w"], minopt.get_slot(state, "mu")["w"][2:])
    assert minopt.counters(kept)["count"] == 2
    with pytest.raises(ValueError, match="group of its own"):
        minopt.carry_over(state, ADAM.init_fn(PARAMS | {"new": 1.0}))


def test_compact_rounds_only_what_is_known_to_be_a_moment():
    opt = minopt.compact(from_optax(optax.contrib.schedule_free_adamw(0.1)), moments=8)
    params = {"w": jnp.ones((128, 128))}
    sizes = minopt.summary(opt, 0, jax.eval_shape(opt.init_fn, params))[0]["bytes"]
    assert sizes["z"] == 4 * 128**2 > 3 * sizes["nu"]


def test_another_transformations_state_is_refused():
    with pytest.raises(TypeError, match="another transformation"):
        ADAM.update_fn(0, PARAMS, from_optax(optax.lion(0.1)).init_fn(PARAMS))
    with pytest.raises(TypeError, match=r"minopt\.migrate"):
        ADAM.update_fn(0, PARAMS, by_hand(optax.adam(0.1)).init_fn(PARAMS))


def test_the_pair_that_from_optax_once_stored_opens():
    params = {"half": jnp.ones(2, "bfloat16"), "n": jnp.int32(3), "w": jnp.ones(2)}
    old = train(by_hand(optax.adam(0.1)), {"half": params["half"], "w": params["w"]}, 2)
    old = old[0] | {"n": params["n"]}, old[1]
    state = minopt.migrate(ADAM.init_fn(params), old)
    assert_same_bits(ADAM.params_fn(state), old[0])
    assert_close(minopt.get_slot(state, "nu")["half"], old[1][0].nu["half"])


def test_adams_count_goes_with_its_moments_into_another_chain():
    injected, state = from_optax(optax.inject_hyperparams(optax.adam)(0.1)), train(ADAM, PARAMS, 3)
    carried = minopt.carry_over(state, injected.init_fn(ADAM.params_fn(state)))
    assert_close(
        injected.params_fn(train(injected, PARAMS, 4, carried, 3)),
        ADAM.params_fn(train(ADAM, PARAMS, 4)),
    )


def test_a_stored_pair_may_hold_a_key_and_a_leaf_named_value():
    tx, params = (
        optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adam(0.1)),
        {"a": 1.0, "value": 2.0},
    )
    old, opt = train(by_hand(tx), params, 1), from_optax(tx)
    resumed = train(opt, params, 2, minopt.migrate(opt.init_fn(params), old), 1)
    assert_close(opt.params_fn(resumed), train(by_hand(tx), params, 2)[0])


LARGE = {"w": jnp.ones(8448)}  # `compact` leaves smaller leaves alone.
WARMUP = optax.linear_schedule(0.0, 0.1, 100)
CONTRIB = "acprop ademamix adopt cocob dadapt_adamw dog dowg muon prodigy simplified_ademamix"
RULES = {
    name: lambda name=name: make(name) for name in NAMES if name not in ("lbfgs", "polyak_sgd")
}
RULES |= {name: lambda name=name: getattr(optax.contrib, name)(0.1) for name in CONTRIB.split()}
MAY_HAVE_SCHEDULES = "ademamix dadapt_adamw noisy_sgd prodigy simplified_ademamix"


class OwnState(NamedTuple):
    mu: Any
    time: Any


OWN = optax.GradientTransformation(
    lambda params: OwnState(params, jnp.zeros(())), lambda grads, state, params: (grads, state)
)


def trace_update(opt, params):
    state = jax.eval_shape(opt.init_fn, params)
    return jax.eval_shape(opt.update_fn, 0, params, state)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(3)
def test_compact_takes_optaxs_rules(name):
    trace_update(minopt.compact(from_optax(RULES[name]())), LARGE)


@pytest.mark.parametrize(
    "tx",
    [
        optax.rmsprop(0.1, centered=True),
        optax.inject_hyperparams(optax.scale_by_stddev)(bias_correction=True),
        optax.masked(OWN, True),
    ],
)
def test_compact_refuses_at_update_to_round_what_may_be_needed_exactly(tx):
    inner = minopt.unfused(minopt.partition({"all": minopt.guarded(from_optax(tx))}, "all"))
    state = jax.eval_shape(minopt.compact(inner).init_fn, LARGE)
    with pytest.raises(TypeError, match=r"cannot round 'mu'.*moments=32"):
        jax.eval_shape(minopt.compact(inner).update_fn, 0, LARGE, state)


def test_centered_rmsprop_runs_in_compact_where_it_is_not_rounded():
    tx = optax.rmsprop(0.1, centered=True)
    old, exact = (minopt.compact(from_optax(tx), moments=bits) for bits in (16, 32))
    state = minopt.carry_over(old.init_fn(LARGE), exact.init_fn(LARGE))
    got = exact.params_fn(train(exact, LARGE, 2, state))
    assert_close(got, train(by_hand(tx), LARGE, 2)[0])
    groups = optax.partition({"w": optax.adam(0.1), "b": tx}, {"w": "w", "b": "b"})
    trace_update(minopt.compact(from_optax(groups)), LARGE | {"b": jnp.ones(3)})


def unfreezing(label):
    rules = {"train": optax.adam(0.1), "new": optax.adam(0.1), "freeze": optax.set_to_zero()}
    return optax.partition(rules, {"w": "train", "b": label})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (unfreezing("freeze"), unfreezing("train")),
        (unfreezing("freeze"), unfreezing("new")),
        (optax.sgd(WARMUP), optax.adam(0.1)),
        (optax.adam(0.1), optax.flatten(optax.adam(0.1))),
    ],
)
def test_carry_over_refuses_fresh_moments_beside_an_old_count(old, new):
    state, like = from_optax(old).init_fn(PARAMS), from_optax(new).init_fn(PARAMS)
    with pytest.raises(ValueError, match=r"start fresh in from_optax.*'count'.*-1 in take="):
        minopt.carry_over(state, like)
    assert minopt.carry_over(state, like, take=-1) == like


def test_an_unfrozen_leaf_in_a_group_of_its_own_takes_the_steps_of_a_fresh_adam():
    tx = optax.partition({"w": optax.adam(0.1), "b": optax.set_to_zero()}, {"w": "w", "b": "b"})
    old = train(from_optax(tx), PARAMS, 3)
    opt = minopt.partition({"old": ADAM, "new": ADAM}, {"w": "old", "b": "new"})
    like = opt.init_fn(minopt.eval_params(old))
    state = minopt.carry_over(old, like, take={"w": None, "b": -1})
    got = opt.params_fn(opt.update_fn(3, GRADS[3], state))
    assert_close(got["w"], train(by_hand(optax.adam(0.1)), PARAMS, 4)[0]["w"])
    assert_close(got["b"], path(by_hand(optax.adam(0.1)), PARAMS, GRADS[3:])[0]["b"])


@pytest.mark.parametrize("wrap", [optax.flatten, optax.contrib.split_real_and_imaginary])
def test_carry_over_refuses_to_move_leaves_whose_moments_became_counters(wrap):
    opt, x = from_optax(wrap(optax.sgd(0.1, 0.9))), jnp.arange(2.0) + 1j
    params = {"b": x, "c": x}
    old = opt.update_fn(0, params, opt.init_fn(params))
    for new, options in [
        (params | {"a": x}, {}),
        ({"c": x}, {}),
        (params | {"b": jnp.tile(x, 2)}, {}),
        (params, {"take": np.array([1, 0])}),
        (params, {"rename": {"b": "c", "c": "b"}}),
    ]:
        like = opt.init_fn(new)
        with pytest.raises(ValueError, match="from_optax.*-1 in take="):
            minopt.carry_over(old, like, **options)
        assert minopt.carry_over(old, like, take=-1) == like
    guarded = minopt.carry_over(old, minopt.guarded(opt).init_fn(opt.params_fn(old)))
    assert minopt.carry_over(guarded, opt.init_fn(opt.params_fn(old))) == old


def test_carry_over_refuses_to_unfreeze_a_leaf_into_flattened_moments():
    old, like = (
        from_optax(optax.masked(optax.flatten(optax.trace(0.9)), {"w": True, "b": b}))
        for b in (False, True)
    )
    with pytest.raises(ValueError, match="'trace' of from_optax is no scalar"):
        minopt.carry_over(old.init_fn(PARAMS), like.init_fn(PARAMS))


def test_carry_over_keeps_apart_groups_whose_count_has_another_name():
    adan = from_optax(optax.adan(0.1))
    groups = minopt.partition({"old": adan, "new": adan}, {"w": "old", "b": "new"})
    old = minopt.carry_over(
        train(adan, PARAMS, 1), groups.init_fn(PARAMS), take={"w": None, "b": -1}
    )
    with pytest.raises(ValueError, match="keep the groups apart"):
        minopt.carry_over(old, adan.init_fn(PARAMS))


def test_a_momentum_without_a_counter_may_be_added():
    like = from_optax(optax.sgd(0.1, 0.9)).init_fn(PARAMS)
    assert minopt.carry_over(from_optax(optax.sgd(0.1)).init_fn(PARAMS), like) == like


def test_eval_params_refuses_schedule_free_with_a_line_that_gives_its_average():
    tx = optax.contrib.schedule_free_adamw(0.5)
    opt, state = from_optax(tx), train(from_optax(tx), PARAMS, 3)
    with pytest.raises(TypeError, match="Schedule-Free") as caught:
        minopt.eval_params(state)
    names = {"b1": 0.9, "get_params": opt.params_fn, "state": state}
    got = eval(str(caught.value).partition("your b1: ")[2], globals() | names)
    weights, theirs = train(by_hand(tx), PARAMS, 3)
    assert_close(got, optax.contrib.schedule_free_eval_params(theirs, weights))
    assert_close(minopt.eval_params(minopt.lookahead(opt).init_fn(PARAMS)), PARAMS)


def test_load_params_refuses_to_evaluate_optaxs_schedule_free(tmp_path):
    opt, file = from_optax(optax.contrib.schedule_free_adamw(0.5)), tmp_path / "run.npz"
    minopt.save(file, opt.init_fn(PARAMS), 0)
    with pytest.raises(ValueError, match="Schedule-Free"):
        minopt.load_params(file, PARAMS, evaluate=True)
    assert_close(minopt.load_params(file, PARAMS), PARAMS)
    minopt.save(file, minopt.lookahead(opt).init_fn(PARAMS), 0)
    assert_close(minopt.load_params(file, PARAMS, evaluate=True), PARAMS)


def test_summary_prints_a_key():
    opt = from_optax(make("noisy_sgd"))
    assert "rng_key=key<fry>[]" in repr(minopt.summary(opt, 0, opt.init_fn(PARAMS)))


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(WARMUP),
        optax.inject_hyperparams(optax.adam)(WARMUP),
        optax.contrib.prodigy(WARMUP),
        optax.MultiSteps(optax.sgd(0.1), 8).gradient_transformation(),
        make("noisy_sgd"),
        optax.apply_if_finite(OWN, 3),
    ],
)
def test_a_reset_that_would_restart_a_schedule_or_noise_is_refused_at_update(tx):
    inner = minopt.guarded(from_optax(tx))
    resetting = minopt.lookahead(inner, reset_state=True)
    state = jax.eval_shape(resetting.init_fn, PARAMS)
    with pytest.raises(TypeError, match=r"a reset would set back.*reset_state=False"):
        jax.eval_shape(resetting.update_fn, 0, PARAMS, state)
    jax.eval_shape(minopt.lookahead(inner, reset_state=False).update_fn, 0, PARAMS, state)


@pytest.mark.parametrize("name", sorted(RULES.keys() - {*MAY_HAVE_SCHEDULES.split()}))
@pytest.mark.sampled(3)
def test_a_reset_takes_optaxs_rules(name):
    trace_update(minopt.lookahead(from_optax(RULES[name]()), reset_state=True), PARAMS)


def test_a_reset_of_optaxs_adam_takes_the_steps_of_minopts():
    injected = from_optax(optax.inject_hyperparams(optax.adam)(0.1))
    opts = (minopt.lookahead(x, 2, reset_state=True) for x in (injected, minopt.adam(0.1)))
    assert_close(*(path(opt, PARAMS, GRADS) for opt in opts))
