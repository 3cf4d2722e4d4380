"""Lines that were once wrong without an error are right or refused, and their neighbours run."""

import functools
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ROOT, assert_close, assert_same_bits, path, train
from clients import client

import minopt
from minopt import accumulate, by_path, carry_over, clipped, decayed, from_config, given, rows

ocp = client("orbax.checkpoint")
SGD, HEAVY = minopt.sgd(1.0), minopt.momentum(0.1, 0.9)
LORA = minopt.partition({"train": SGD, "keep": minopt.frozen()}, ["train", "keep"])


def test_at_most_four_warnings_remain():
    assert sum(f.read_text().count("warnings.warn(") for f in ROOT.glob("minopt/**/*.py")) <= 4


@minopt.wrapper
def shifted(inner):
    def update(i, grads, state, own):
        return inner.update(i, jax.tree.map(lambda g: g + 1, grads), state), own

    return lambda x: (inner.init(x), {}), update


@pytest.mark.parametrize("frozen_gradient", [100.0, np.nan])
@pytest.mark.parametrize(
    "outer", [lambda opt: opt, functools.partial(accumulate, every=1), shifted]
)
def test_a_frozen_gradient_counts_nowhere(outer, frozen_gradient):
    opt = outer(minopt.guarded(minopt.monitored(clipped(LORA, global_norm=1.0))))
    state = opt.update_fn(
        0, [float(outer is not shifted), frozen_gradient], opt.init_fn([0.0, 0.0])
    )
    assert opt.params_fn(state) == [-1, 0] and minopt.counters(state)["grad_norm"] == 1


@pytest.mark.parametrize(
    ("wrong", "message", "right"),
    [
        (
            lambda: minopt.cosine_decay(3e-4, 1000, 0.1),
            r"final_step_size=\.\.\.",
            lambda: minopt.cosine_decay(3e-4, 1000, final_step_size=3e-5),
        ),
        (
            lambda: minopt.polynomial_decay(0.1, 0.01, 2, 1000),
            "looks like optax's order.*decay_steps=1",
            lambda: minopt.polynomial_decay(0.1, 1, 0.01),
        ),
        (
            lambda: decayed(HEAVY, 5e-4),
            "torch's weight_decay.*coupled=True",
            lambda: decayed(HEAVY, 5e-4, coupled=True),
        ),
        *(
            (
                lambda name=name: clipped(SGD, **{name: 0}),
                f"write {name}=None",
                lambda name=name: clipped(SGD, **{name: minopt.warmup(1.0, 5)}),
            )
            for name in ("value", "leaf_norm", "global_norm")
        ),
        (
            lambda: from_config(json.loads('{"name": "sgd", "args": {"step_size": 1e999}}')),
            "step_size must be a finite",
            lambda: clipped(SGD, global_norm=np.inf),
        ),
        (lambda: minopt.sgd(minopt.product(np.inf, given("x"))), "finite", lambda: minopt.sgd(-1)),
        (lambda: minopt.warmup(np.inf, 3), "finite", lambda: minopt.constant(np.inf)),
        (
            lambda: by_path({"bias|scael": 0}, default=1)({"bias": 0, "scale": 0}),
            r"'scael'.*matches no leaf.*\(\?:bias\|scael\)",
            lambda: by_path({r"(?:bias|x)": 0, r"(?i)SCALE|[|a]\|?": 1})({"bias": 0, "scale": 0}),
        ),
    ],
)
def test_a_refusal_shows_the_line_and_spares_its_neighbour(wrong, message, right):
    with pytest.raises((TypeError, ValueError), match=message):
        wrong()
    assert right() is not None


def test_a_given_step_size_is_not_summed():
    def four_calls(opt, **values):
        state = opt.init_fn(0.0)
        for i in range(4):
            state = opt.update_fn(i, 1.0, state, **values)
        return opt.params_fn(state)

    by_call = minopt.sgd(given("lr"))
    with pytest.raises(TypeError, match=r"sum the step size.*adjustable\('lr'"):
        four_calls(accumulate(by_call, 4, mean=False), lr=0.1)
    with pytest.raises(TypeError, match="sum the step size"):
        summed = minopt.all_reduce(by_call, "d", mean=False)
        jax.vmap(lambda lr: four_calls(summed, lr=lr), axis_name="d")(jnp.ones(2))
    assert_close(four_calls(accumulate(by_call, 4), lr=0.1), -0.1)
    assert four_calls(accumulate(clipped(SGD, value=given("n")), 4, mean=False), n=0.5) == -2


def after(opt, steps, x, gradient):
    def body(i, state):
        return opt.update_fn(0, gradient(i, state), state)

    return jax.lax.fori_loop(0, steps, body, opt.init_fn(x))


@pytest.mark.numerical
def test_a_tiny_decay_is_that_of_adamw_on_average():
    def noise(i, state):
        return jax.random.normal(jax.random.key(i), (1000,))

    opts = minopt.adam(1e-5), minopt.adamw(1e-5, weight_decay=1e-3)
    opts += (decayed(opts[0], 1e-8, coupled=False),)
    plain, own, wrapped = (o.params_fn(after(o, 2000, jnp.full(1000, 1.5), noise)) for o in opts)
    for decay in (np.mean(plain - own), np.mean(plain - wrapped)):
        assert decay == pytest.approx(2000 * 1.5e-8, rel=0.05)


def test_schedule_free_takes_only_its_own_decay():
    opt = decayed(minopt.schedule_free_adamw(1.0), 0.001, coupled=False)
    with pytest.raises(TypeError, match=r"schedule_free_adamw\(\.\.\., weight_decay="):
        path(opt, 1.0, [0.0])
    assert path(decayed(minopt.schedule_free_adamw(0.5), 0.1, coupled=True), 1.0, [0.0])[0] < 1


@pytest.mark.numerical
def test_a_slow_average_arrives_at_its_own_pace():
    opt = minopt.average_params(SGD, 0.99999)
    for steps in (300_000, 1_500_000):
        state = after(opt, steps, 1.0, lambda i, state: opt.params_fn(state) - 1.05)
        assert minopt.eval_params(state) == pytest.approx(1.05 - 0.05 * 0.99999**steps, abs=2e-5)


def test_a_rate_near_one_keeps_its_digits_under_jit():
    schedule = minopt.exponential_decay(1.0, 1, 0.999999)
    assert jax.jit(schedule)(10**6) == pytest.approx(0.999999**10**6, rel=1e-6)


@pytest.mark.numerical
def test_schedule_frees_weights_add_up_for_ten_million_steps():
    """The sum is started at 9.9 million steps. Rounded to nearest, it would grow 19% too fast."""
    opt, weight = minopt.schedule_free_adamw(0.0025), 0.0025**2
    arrays = minopt.state_dict(minopt.set_step(after(opt, 1, 0.0, lambda *_: 0.0), 9_900_000))
    arrays["counters/schedule_free_adamw/weight_sum"] = np.float32(9.9e6 * weight)
    state = minopt.load_state_dict(opt.init_fn(0.0), arrays)
    state = jax.lax.fori_loop(0, 100_000, lambda i, state: opt.update_fn(i, 0.0, state), state)
    added = minopt.counters(state)["weight_sum"] - 9.9e6 * weight
    assert added == pytest.approx(1e5 * weight, rel=1e-3)


@pytest.mark.parametrize("compiled", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_ids_of_rows_take_no_arithmetic_but_move_as_any_array(compiled):
    g = rows([1], [1.0])
    for change in (
        lambda g: jax.tree.map(jnp.add, g, g),
        functools.partial(jax.tree.map, lambda x: 2 * x),
    ):
        with pytest.raises(TypeError, match=r"ids of rows\(\.\.\.\)"):
            compiled(change)(g)
    joined = compiled(lambda g: jax.tree.map(lambda x: jnp.concatenate([x, x]), g))(g)
    assert path(SGD, jnp.zeros(3), [joined])[0].tolist() == [0, -2, 0]


@pytest.mark.parametrize(("saved", "wanted"), [(8, 16), (16, 8)])
def test_orbax_does_not_cast_codes(saved, wanted, tmp_path):
    old, new = (minopt.compact(HEAVY, moments=n).init_fn(jnp.ones(9024)) for n in (saved, wanted))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", old)
        assert_same_bits(checkpointer.restore(tmp_path / "run", old), old)
        with pytest.raises(ValueError, match="scales"):
            checkpointer.restore(tmp_path / "run", new)


# carry_over.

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
        carry_over(old, like, take=take)
    assert_same_bits(carry_over(old, like, take=-1), like)


@pytest.mark.parametrize(("rule", "axes"), [(minopt.soap, "io"), (minopt.muon, "oi")])
def test_other_axes_are_harmless_if_the_slots_mean_the_same(rule, axes):
    old = train(rule(0.1), SQUARE, 2)
    new = carry_over(old, rule(0.1, axes=axes).init_fn(rule(0.1).params_fn(old)))
    assert_same_bits(minopt.state_dict(new), minopt.state_dict(old))


def test_moments_follow_a_key_that_became_a_string_or_lost_its_box():
    boxed = client("flax.linen").Partitioned(1.0, (None,))
    for params in ({0: 1.0, 1: 1.0}, {"0": boxed, "1": boxed}):
        old = jax.tree.map(jnp.ones_like, HEAVY.init_fn(params))
        new = carry_over(old, HEAVY.init_fn({"0": 1.0, "1": 1.0}))
        assert minopt.get_slot(new, "velocity") == {"0": 1, "1": 1}


def test_prodigys_estimate_cannot_lose_leaves():
    def grouped(*labels):
        return minopt.partition({"a": minopt.prodigy(), "ice": minopt.frozen()}, list(labels))

    params = [jnp.zeros(2), jnp.zeros(300)]
    old = train(grouped("a", "a"), params, 3)
    with pytest.raises(ValueError, match="numerator of prodigy is a sum.*anew"):
        carry_over(old, grouped("a", "ice").init_fn(params))
    anew = grouped("a", "ice").init_fn(params)
    assert_same_bits(carry_over(old, anew, take=[-1, None]), anew)
    same = carry_over(old, grouped("a", "a").init_fn(params))
    assert minopt.counters(same) == minopt.counters(old)


def test_a_summary_prints_only_what_is_so():
    names = ["x07", "x08", "x09", "x10", "y1", "y3", "y5", "y7", "y9"]
    params = dict.fromkeys(names, 0.0) | {"l": {str(n): {str(n): 0.0} for n in range(3)}}
    params["grid"] = [[0.0, 0.0]] * 3
    opt = minopt.adam(0.1, b2=0.99999, b1=minopt.adjustable("b1", 0.9))
    text = str(minopt.summary(opt, 0, opt.init_fn(params)))
    for part in (
        "b1=0.9,",
        "b2=0.99999",
        "x{07..10}",
        "y{1,3,5,7,9}",
        "l/1/1",
        "grid/{0..2}/{0..1}",
    ):
        assert part in text


# Stored data.


def test_a_file_loads_though_an_offset_in_it_spells_the_zips_last_mark(tmp_path):
    file, state = tmp_path / "run", SGD.init_fn({"w": jnp.zeros(25252429)})
    minopt.save(file, state, 1000)
    assert minopt.load(file, state)[1] == 1000
    with file.open("r+b") as stream:  # Earlier releases ended a file with a comment.
        stream.seek(-6, 2)
        assert stream.read(4) == b"PK\5\6"
        stream.write(b"\x08\x000123abcd")
    assert minopt.load(file, state)[1] == 1000
    assert minopt.load_params(file, SGD.params_fn(state))["w"].size == 25252429


def test_an_old_file_loads_though_it_never_got_its_adjustable_named_params():
    groups = {"a": minopt.momentum(minopt.adjustable("params", 0.1), 0.9), "f": minopt.frozen()}
    opt = minopt.partition(groups, {"w": "a", "base": "f"})
    file = Path(__file__).parents[1] / "storage/golden/v2/adjustable_named_params.npz"
    state, _ = minopt.load(file, opt.init_fn({"w": jnp.ones(2), "base": jnp.ones(3)}))
    assert_close([opt.params_fn(state)["w"][0], minopt.counters(state)["params"]], [0.9, 0.1])


def config(name, **arguments):
    return {"name": name, "args": arguments}


@pytest.mark.parametrize(
    ("old", "meaning"),
    [
        (config("muon", step_size=0.1), minopt.muon(0.1, axes="*")),
        (
            config("decayed", inner=config("soap", step_size=0.1, axes=None), decay=0.1),
            decayed(minopt.soap(0.1, axes="*"), 0.1, coupled=False),
        ),
        (
            config("clipped", inner=config("sgd", step_size=1.0), value=0),
            clipped(SGD, value=minopt.constant(0.0)),
        ),
        (
            config("polynomial_decay", step_size=1, decay_steps=0.5, final_step_size=2),
            minopt.polynomial_decay(1, 1, 2),
        ),
        (
            config("by_path", patterns=[["a|b", 1], ["(?i)c|d", 2], ["(e|f)", 3]]),
            by_path({"(?:a|b)": 1, "(?i)(?:c|d)": 2, "(e|f)": 3}),
        ),
    ],
)
def test_an_old_config_keeps_its_meaning(old, meaning):
    assert from_config(old | {"version": 1}) == meaning


def test_a_config_without_a_version_is_a_new_one_and_may_hold_a_stored_one():
    assert from_config(config("muon", step_size=0.1)) == minopt.muon(0.1)
    with pytest.raises(TypeError, match="which decay is meant"):
        from_config(config("decayed", inner=minopt.get_config(SGD), decay=0.1))
    assert from_config(config("guarded", inner=minopt.get_config(SGD))) == minopt.guarded(SGD)
    old = config("muon", step_size=0.1) | {"version": 1}
    assert from_config(config("guarded", inner=old)) == minopt.guarded(minopt.muon(0.1, axes="*"))
