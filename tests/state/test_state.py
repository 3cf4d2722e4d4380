"""OptimizerState, its unpacked form, and states that come from JAX's module."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import CLASSIC, assert_close, assert_same_bits, gradients, small_tree, stack, train
from jax.example_libraries import optimizers

import minopt

PARAMS = small_tree()
ADAM = minopt.adam(0.1)


def without_hints(state):
    marked = minopt.unpack_optimizer_state(state)
    return jax.tree.map(lambda point: minopt.JoinPoint(point.subtree), marked)


def test_small_leaves_share_and_large_ones_do_not():
    params = PARAMS | {"large": jnp.ones(100_000)}
    assert len(jax.tree.leaves(ADAM.init_fn(params))) == 2 * 3 + 1
    assert len(jax.tree.leaves(minopt.unfused(ADAM).init_fn(params))) == len(params) * 3 + 1
    inits = (
        ADAM.init_fn(params),
        jax.jit(ADAM.init_fn)(params),
        jax.eval_shape(ADAM.init_fn, params),
    )
    assert len(set(map(jax.tree.structure, inits))) == 1


def test_a_state_unpacks_as_jaxs_does():
    ours, theirs = train(ADAM, PARAMS, 2), train(optimizers.adam(0.1), PARAMS, 2)
    packed, tree_def, subtree_defs = ours
    assert (tree_def, subtree_defs) == (theirs.tree_def, theirs.subtree_defs)
    assert_close(tuple(map(list, packed)), tuple(theirs.packed_state))
    doubled = ours._replace(packed_state=jax.tree.map(lambda x: 2 * x, packed))
    assert doubled == minopt.set_step(jax.tree.map(lambda x: 2 * x, ours), 2) != ours
    assert ADAM.init_fn(PARAMS) == minopt.unfused(ADAM).init_fn(PARAMS)
    assert ADAM.init_fn(PARAMS) != minopt.adagrad(0.1).init_fn(PARAMS)


def test_packed_state_is_read_only():
    packed = ADAM.init_fn(PARAMS).packed_state
    for target in (packed, packed[0]):
        with pytest.raises(TypeError, match="item assignment"):
            target[0] = 0


@pytest.mark.parametrize("name", CLASSIC)
@pytest.mark.sampled(2)
def test_jaxs_pickles_resume(name):
    ours, theirs = (getattr(m, name)(0.1, **CLASSIC[name]) for m in (minopt, optimizers))
    stored = pickle.dumps(optimizers.unpack_optimizer_state(train(theirs, PARAMS, 2)))
    want = theirs.params_fn(train(theirs, PARAMS, 4))
    fresh = ours.init_fn(PARAMS)
    for like in (None, fresh):
        state = minopt.pack_optimizer_state(pickle.loads(stored), like)
        state = train(ours, PARAMS, 4, state, start=2)
        assert_close(ours.params_fn(state), want)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)


def test_a_state_from_jax_can_be_a_scan_carry(tmp_path):
    state = minopt.OptimizerState(*optimizers.adam(0.1).init_fn(PARAMS))
    steps = jnp.arange(3), stack([gradients(PARAMS, i) for i in range(3)])
    state, _ = jax.lax.scan(lambda s, x: (ADAM.update_fn(*x, s), None), state, steps)
    assert_close(ADAM.params_fn(state), ADAM.params_fn(train(ADAM, PARAMS, 3)))
    assert minopt.slot_names(state) == ()
    with pytest.raises(TypeError, match="like="):
        minopt.set_params(state, PARAMS)
    with pytest.raises(TypeError, match="like="):
        minopt.save(tmp_path / "run", state, 3)


def test_a_half_precision_state_from_jax_gains_a_master_copy():
    params = {"x": jnp.ones(2, jnp.bfloat16), "n": jnp.int32(3)}
    opt, state = minopt.momentum(1e-3, 0.0), optimizers.momentum(1e-3, 0.0).init_fn(params)
    for i in range(100):
        state = opt.update_fn(i, {"x": jnp.ones(2), "n": 0}, state)
    assert_same_bits(opt.params_fn(state), params | {"x": jnp.full(2, 0.9, jnp.bfloat16)})


@pytest.mark.parametrize("opt", [ADAM, minopt.lookahead(ADAM, 3)])
def test_a_state_without_its_layout_is_still_right(opt):
    params = PARAMS | {"half": jnp.ones(2, jnp.bfloat16), "n": jnp.int32(1)}
    state = minopt.pack_optimizer_state(without_hints(train(opt, params, 2)))
    got, want = (opt.params_fn(s) for s in (train(opt, params, 4, state, 2), train(opt, params, 4)))
    assert_close(got, want)
    assert got["half"].dtype == jnp.bfloat16


def test_new_join_points_packed_like_the_state_are_a_scan_carry():
    def repacked(state, _):
        return minopt.pack_optimizer_state(without_hints(state), like=state), None

    state = ADAM.init_fn(PARAMS)
    assert jax.lax.scan(repacked, state, length=2)[0] == state


def test_an_unpacked_state_can_be_edited_and_packed():
    marked = minopt.unpack_optimizer_state(train(ADAM, PARAMS, 2))
    marked["renamed"] = marked.pop("w")
    marked["b"].subtree = tuple(jnp.pad(x, (0, 2)) for x in marked["b"].subtree)
    marked["new"] = minopt.JoinPoint((jnp.ones(2), jnp.zeros(2), jnp.zeros(2)))
    state = minopt.pack_optimizer_state(marked)
    params = ADAM.params_fn(state)
    assert_same_bits(params, jax.tree.map(lambda point: point.subtree[0], marked))
    assert minopt.slot_names(ADAM.update_fn(2, params, state)) == ("params", "m", "v")


def test_opaque_cells_unpack():
    x, m, v = minopt.unpack_optimizer_state(ADAM.init_fn(jnp.bfloat16(2))).subtree
    assert (x, m, v, x.dtype) == (2, 0, 0, jnp.float32)
    assert minopt.unpack_optimizer_state(minopt.lookahead(ADAM).init_fn(3.0)).subtree[0] == 3
    with pytest.raises(TypeError, match="get_params"):
        list(minopt.unpack_optimizer_state(ADAM.init_fn(7)).subtree)


@pytest.mark.parametrize(
    ("opt", "more", "error", "message"),
    [
        (minopt.adagrad(0.1), {}, TypeError, "state of adam, not of adagrad"),
        (ADAM, {"w": np.ones(9)}, ValueError, r"\['w'\].*shape"),
        (ADAM, {"z": 1.0}, TypeError, r"\['z'\] is missing"),
    ],
)
def test_like_refuses_what_does_not_fit(opt, more, error, message):
    marked = minopt.unpack_optimizer_state(ADAM.init_fn(PARAMS))
    with pytest.raises(error, match=message):
        minopt.pack_optimizer_state(marked, opt.init_fn(PARAMS | more))


def test_packing_needs_join_points():
    with pytest.raises(TypeError, match=r"JoinPoint at \['b'\]"):
        minopt.pack_optimizer_state(PARAMS)


def test_a_rule_refuses_plain_cells_with_other_slots():
    plain = minopt.pack_optimizer_state(without_hints(ADAM.init_fn(PARAMS)))
    with pytest.raises(TypeError, match="slots"):
        minopt.momentum(0.1, 0.9).update_fn(0, PARAMS, plain)


def test_a_state_may_have_leading_axes():
    batch = stack([small_tree(0), small_tree(1)])
    states = jax.vmap(lambda p: ADAM.update_fn(0, p, ADAM.init_fn(p)))(batch)
    singles = [ADAM.update_fn(0, p, ADAM.init_fn(p)) for p in (small_tree(0), small_tree(1))]
    assert_close(ADAM.params_fn(states), stack(list(map(ADAM.params_fn, singles))))
    assert_same_bits(pickle.loads(pickle.dumps(states)), states)
    assert_same_bits(minopt.load_state_dict(states, minopt.state_dict(states)), states)
    assert minopt.get_slot(ADAM.update_fn(1, batch, states), "m")["w"].shape == (2, 3, 3)


def test_weights_outlive_a_donating_step():
    params = {"large": jnp.ones(100_000)}
    state = ADAM.init_fn(params)
    best = ADAM.params_fn(state)
    minopt.make_step(ADAM, lambda p: p["large"].sum())(0, state)
    assert jax.tree.leaves(state)[0].is_deleted()
    assert np.all(best["large"] == params["large"])


def test_packed_state_may_be_replaced_by_tuples_or_lists():
    state = ADAM.init_fn(PARAMS)
    first = [jnp.zeros(3), *state.packed_state[0][1:]]
    for packed in ((first, *state.packed_state[1:]), [first, *state.packed_state[1:]]):
        changed = ADAM.params_fn(state._replace(packed_state=packed))
        assert_same_bits(changed, PARAMS | {"b": jnp.zeros(3)})


HEAVY = minopt.momentum(0.1, 0.9)  # It has no count, which could not be indexed at all.


@pytest.mark.parametrize(
    "use",
    [
        lambda state: HEAVY.params_fn(jax.tree.map(lambda x: x[1], state)),
        lambda state: HEAVY.update_fn(0, PARAMS, jax.tree.map(lambda x: x[1], state)),
        lambda state: minopt.state_dict(jax.tree.map(lambda x: x[:2], state)),
        jax.vmap(HEAVY.params_fn),
    ],
)
def test_indexing_a_state_of_stacked_parameters_is_refused(use):
    with pytest.raises(ValueError, match=r"vmap\(opt_init\).*unfused"):
        use(HEAVY.init_fn(stack([PARAMS, PARAMS])))
