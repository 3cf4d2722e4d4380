"""`set_step`, and `carry_over` with `take`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_close, assert_same_bits, each_optimizer, gradients, set_mesh, train
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import minopt
from minopt import carry_over, counters, get_slot, kit, set_step

ADAM = minopt.adam(minopt.warmup(0.1, 100))
PARAMS = {"w": np.arange(8, dtype="float32").reshape(4, 2) / 8, "b": np.ones(2, "float32")}
IDS = np.array([2, 0, 0, -1, 3])


def test_a_time_that_set_step_gave_a_new_wrapper_is_kept():
    old, opt = train(ADAM, PARAMS, 3), minopt.guarded(ADAM)
    like = jax.jit(set_step)(pickle.loads(pickle.dumps(opt.init_fn(ADAM.params_fn(old)))), 3)
    got = opt.params_fn(opt.update_fn(None, gradients(PARAMS, 3), carry_over(old, like)))
    assert_close(got, ADAM.params_fn(train(ADAM, PARAMS, 4)))


def test_a_bad_step_is_refused():
    state = minopt.lookahead(ADAM).init_fn(PARAMS)
    for step in (-1, 2.5, 2**31, np.nan, None, np.ones(2)):
        with pytest.raises((TypeError, ValueError), match="step must be"):
            set_step(state, step)


def taken(x, fresh):
    return np.where((IDS >= 0)[:, None], np.asarray(x)[IDS], fresh)


OTHER_SLOTS = {"sm3", "adafactor", "soap"}


@each_optimizer
@pytest.mark.sampled(4)
def test_every_slot_of_the_leafs_shape_follows_the_ids(name):
    opt = ALL[name](0.1)
    # Each array gets other values, as after some training, which would take longer to compile.
    old = jax.tree.map(
        lambda x: x + np.arange(x.size).reshape(x.shape).astype(x.dtype), opt.init_fn(PARAMS)
    )
    weights = opt.params_fn(old)
    like = opt.init_fn(weights | {"w": taken(weights["w"], 5.0)})
    if name in OTHER_SLOTS or name == "prodigy":
        with pytest.raises(ValueError, match="cannot follow take|sum over leaves or rows"):
            carry_over(old, like, take={"w": IDS, "b": None})
        return
    new = carry_over(old, like, take={"w": IDS, "b": None})
    assert_same_bits(opt.params_fn(new), opt.params_fn(like))
    assert_same_bits(counters(new), counters(old))
    for slot in set(minopt.slot_names(old)) - {"params"}:
        before, fresh, after = (get_slot(state, slot) for state in (old, like, new))
        assert_close(after["b"], before["b"])
        is_fresh = fresh["w"] is None
        assert_close(after["w"], fresh["w"] if is_fresh else taken(before["w"], fresh["w"]))


def test_master_copies_and_averages_follow_only_an_unchanged_weight():
    opt = minopt.average_params(minopt.momentum(1e-3, 0.5), 0.5)
    old = train(opt, jnp.array([1, 2, 3], jnp.bfloat16), 2)
    clones = opt.params_fn(old)[jnp.array([2, 2, 0])].at[1].add(1)
    new = carry_over(old, opt.init_fn(clones), take=[2, 2, 0])
    for slot in ("params", "average"):
        before = get_slot(old, slot)
        assert get_slot(new, slot).tolist() == [before[2], 4, before[0]]
    assert get_slot(new, "velocity")[1] == get_slot(old, "velocity")[2]


def test_a_tuple_takes_along_each_axis_inside_jit_and_vmap():
    opt, x = minopt.momentum(0.1, 0.5), PARAMS["w"]
    old = opt.update_fn(0, (x, x), opt.init_fn((x, x)))

    def reset_units(ids):
        new = carry_over(old, opt.init_fn(opt.params_fn(old)), take=((None, ids), None))
        return get_slot(new, "velocity")

    edited, kept = jax.jit(jax.vmap(reset_units))(jnp.array([[0, -1], [1, 7]]))
    assert_close(edited, np.stack([x * [1, 0], x[:, ::-1] * [1, 0]]))
    assert_close(kept, np.stack([x, x]))


def test_take_may_be_a_function_beside_a_rename_on_a_compact_state():
    opt, x = minopt.compact(minopt.momentum(0.1, 0.5)), np.arange(4.0)[:, None] * np.ones(3000)
    old = opt.update_fn(0, {"old": x}, opt.init_fn({"old": x}))
    like = opt.init_fn({"new": np.zeros((5, 3000))})
    new = carry_over(old, like, {"old": "new"}, take=minopt.by_path({"new": IDS}))
    assert_close(get_slot(new, "velocity")["new"], taken(x, 0))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_take_works_on_a_mesh(kind):
    opt, x, ids = minopt.momentum(0.1, 0.5), PARAMS["w"], np.array([3, 3, 1, 0, 2, 2, 1, 1])
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,))):
        before, after = jax.device_put((x, x[ids]), P("d"))
        old = opt.update_fn(0, before, opt.init_fn(before))
        velocity = get_slot(carry_over(old, opt.init_fn(after), take=ids), "velocity")
        assert velocity.sharding.spec[0] == "d"
    assert_close(velocity, x[ids])


def test_a_gram_matrix_of_the_weights_shape_does_not_follow():
    @kit.optimizer(slots=("params", "gram"), roles={"gram": "exact"})
    def with_gram():
        return lambda x: (x, x @ x.T), lambda i, g, slots: slots, kit.first_slot

    state = with_gram().init_fn(jnp.ones((2, 2)))
    with pytest.raises(ValueError, match="cannot follow take"):
        carry_over(state, state, take=np.array([1, 0]))


@pytest.mark.parametrize(
    ("take", "message"),
    [
        ({"w": np.arange(3), "b": None}, r"axis 0 of \['w'\] must have the shape \(4,\)"),
        ({"w": np.array([0, 1, 2, 4]), "b": None}, r"\['w'\] must be -1 or below.* 4, got 4"),
        ({"w": np.array([0, 1, 2, -2]), "b": None}, "got -2"),
        ({"w": np.ones(4, bool), "b": None}, "flatnonzero"),
        ({"w": np.ones(4), "b": None}, "must be integers"),
        ({"w": (np.arange(4),), "b": None}, "for each axis"),
        ({"w": 3, "b": None}, "None or a vector"),
        ({"w": None}, "take does not fit"),
    ],
)
def test_a_bad_take_names_the_leaf(take, message):
    state = ADAM.init_fn(PARAMS)
    with pytest.raises((TypeError, ValueError), match=message):
        carry_over(state, state, take=take)
