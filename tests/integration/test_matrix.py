"""What must hold for every rule and wrapper."""

import copy
import json
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import (
    ALL,
    CUSTOM,
    WRAPPERS,
    assert_close,
    assert_same_bits,
    each_optimizer,
    gradients,
    is_float,
    mixed_tree,
    path,
    scan,
    small_tree,
    stack,
    train,
)

import minopt

PARAMS = small_tree()
GRADS = [gradients(PARAMS, i) for i in range(5)]


def is_plain(opt):
    """Whether it holds no function of a user's."""
    return "custom" not in json.dumps(minopt.get_config(opt))


def test_the_catalog_has_every_maker():
    makers = {name for name in minopt.__all__ if hasattr(getattr(minopt, name), "_maker")}
    schedules = {name for name in makers if getattr(minopt, name)._maker.returns == "Schedule"}
    # all_reduce needs devices, frozen is inside partition, and lbfgs takes no gradients.
    schedules |= {"adjustable", "by_path", "given", "per_leaf", "product"}
    assert makers - schedules - set(ALL) == {"all_reduce", "frozen", "lbfgs", "unfused"}
    assert set(WRAPPERS) < set(ALL)


@each_optimizer
@pytest.mark.sampled(3)
def test_any_leaf_trains_and_no_type_changes(name):
    params = mixed_tree()
    init, update, get_params = ALL[name](minopt.cosine_decay(0.1, 10))
    traces = []

    def step(i, grads, state):
        traces.append(i)
        state = update(i, grads, state)
        return state, get_params(state)

    step = jax.jit(step, donate_argnums=2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = init(params)
        before = jax.tree.map(jax.typeof, state)
        assert_same_bits(get_params(state), jax.tree.map(jnp.asarray, params))
        for i in range(4):
            state, now = step(i, gradients(params, i), state)
    assert len(traces) == 1
    assert jax.tree.leaves(jax.tree.map(jax.typeof, state)) == jax.tree.leaves(before)
    for old, new in zip(jax.tree.leaves(params), jax.tree.leaves(now), strict=True):
        assert (new.dtype, new.shape) == (jnp.asarray(old).dtype, np.shape(old))
        if is_float(old):
            assert np.isfinite(np.asarray(new).astype(complex)).all()
        else:
            assert_same_bits(new, old)
    assert np.any(now["complex"] != params["complex"]) and np.any(
        now["half"][0] != params["half"][0]
    )

    # The same state through each stored form.
    for other in (
        pickle.loads(pickle.dumps(state)),
        minopt.pack_optimizer_state(
            pickle.loads(pickle.dumps(minopt.unpack_optimizer_state(state)))
        ),
        state._replace(packed_state=state.packed_state),
        minopt.load_state_dict(jax.eval_shape(init, params), minopt.state_dict(state)),
        copy.deepcopy(state),
    ):
        assert_same_bits(other, state)
        assert other == state
    assert minopt.OptimizerState(*state) == state
    for stored in (state, minopt.unpack_optimizer_state(state)):
        names = [
            arg for _, arg, _ in pickletools.genops(pickle.dumps(stored)) if isinstance(arg, str)
        ]
        assert not [text for text in names if text.startswith("jax")]


@each_optimizer
@pytest.mark.sampled(4)
def test_an_empty_tree_works(name):
    opt = ALL[name](0.1)
    state = train(opt, {}, 2)
    assert opt.params_fn(state) == minopt.eval_params(state) == {}
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    like = state if name == "changing" else None  # Only a state can hold its adjustables.
    assert opt.params_fn(train(opt, {}, 1, minopt.pack_optimizer_state({}, like))) == {}


@each_optimizer
@pytest.mark.sampled(1)
def test_transforms_and_layouts_agree_with_an_eager_loop(name):
    want = stack(path(ALL[name](0.1), PARAMS, GRADS))
    assert not np.allclose(want["w"][-1], PARAMS["w"])

    def score(step_size):
        weights = scan(minopt.unfused(ALL[name](step_size)), PARAMS, stack(GRADS))[1]
        return jnp.sum(weights["w"] ** 2), weights

    sizes = jnp.array([0.1, 0.099, 0.101])
    (scores, weights), slopes = jax.jit(jax.vmap(jax.value_and_grad(score, has_aux=True)))(sizes)
    assert_close(jax.tree.map(lambda x: x[0], weights), want, 1e-4)
    assert_close(slopes[0], (scores[2] - scores[1]) / 0.002, 2e-2)


@each_optimizer
@pytest.mark.sampled(4)
def test_set_params_changes_the_weights_and_no_other_slot(name):
    opt = ALL[name](0.1)
    state = train(opt, PARAMS, 3)
    assert_same_bits(minopt.get_slot(state, "params"), opt.params_fn(state))
    changed = minopt.set_params(state, small_tree(1))
    assert_same_bits(opt.params_fn(changed), small_tree(1))
    assert_same_bits(minopt.counters(changed), minopt.counters(state))
    for slot in set(minopt.slot_names(state)) - {"params", "moved"}:  # Prodigy's way goes on.
        assert_same_bits(minopt.get_slot(changed, slot), minopt.get_slot(state, slot))
    assert jax.tree.map(jnp.shape, minopt.eval_params(state)) == jax.tree.map(jnp.shape, PARAMS)


@each_optimizer
@pytest.mark.sampled(1)
def test_no_tracer_leaks(name, monkeypatch):
    # JAX's own report searches the whole heap, which takes minutes.
    monkeypatch.setattr("jax._src.core.leaked_tracer_error", lambda *_: AssertionError("a leak"))
    opt = ALL[name](lambda i: 0.1)
    with jax.checking_leaks():
        after = jax.eval_shape(lambda x: opt.update_fn(0, x, opt.init_fn(x)), jnp.ones((2, 2)))
    assert isinstance(after, minopt.OptimizerState)


@each_optimizer
@pytest.mark.sampled(4)
def test_a_round_trip_keeps_a_scan_carry(name):
    def round_trip(state, _):
        marked = minopt.unpack_optimizer_state(minopt.OptimizerState(*state))
        return minopt.pack_optimizer_state(marked), None

    state = jax.eval_shape(ALL[name](0.1).init_fn, PARAMS)
    after, _ = jax.eval_shape(lambda state: jax.lax.scan(round_trip, state, length=2), state)
    assert jax.tree.structure(after) == jax.tree.structure(state)


@each_optimizer
@pytest.mark.sampled(4)
def test_no_buffer_is_shared_with_the_caller_or_within_a_state(name):
    params = {"large": jnp.ones(10_000), "w": jnp.ones((2, 2))}
    opt = ALL[name](0.1)
    fresh = opt.init_fn(params)
    for state in (fresh, minopt.set_params(fresh, params)):
        given = (params, minopt.eval_params(state), minopt.get_slot(state, "params"))
        addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((state, given))]
        assert len(set(addresses)) == len(addresses)


@each_optimizer
@pytest.mark.sampled(4)
def test_float32_weights_stay_so_under_x64(name, x64):
    params = {"single": jnp.ones((2, 2), jnp.float32), "double": jnp.ones(2), "too": jnp.ones(3)}
    opt = ALL[name](lambda i: jnp.float64(0.1))
    grads = jax.tree.map(lambda x: np.ones((2, *x.shape)), params)
    _, weights = jax.eval_shape(lambda: scan(opt, params, grads))
    assert {k: x.dtype for k, x in weights.items()} == {k: x.dtype for k, x in params.items()}


@each_optimizer
def test_triples_compare_pickle_and_go_through_json(name):
    def make(step_size=0.1):
        return ALL[name](minopt.warmup(minopt.cosine_decay(step_size, 10), 2))

    opt = make()
    assert opt == make() and hash(opt) == hash(make()) and opt != make(0.2)
    assert pickle.loads(pickle.dumps(opt)) == opt
    text = json.dumps(minopt.get_config(opt), allow_nan=False)
    assert minopt.from_config(json.loads(text), CUSTOM) == opt


@each_optimizer
@pytest.mark.sampled(4)
def test_another_optimizers_state_is_refused(name):
    other = minopt.adamax(0.1) if name != "adamax" else minopt.adam(0.1)
    with pytest.raises(TypeError, match="made by"):
        other.update_fn(0, PARAMS, ALL[name](0.1).init_fn(PARAMS))
    with pytest.raises(TypeError, match="made by"):
        ALL[name](0.1).update_fn(0, PARAMS, other.init_fn(PARAMS))


@pytest.mark.parametrize("name", [name for name in ALL if is_plain(ALL[name](0.1))])
@pytest.mark.sampled(2)
def test_a_new_step_size_compiles_nothing(name, compilations):
    state = train(ALL[name](0.1), PARAMS, 1)
    compilations.clear()
    moved = train(ALL[name](0.3), PARAMS, 4, state, start=1)
    assert compilations == []
    assert moved != train(ALL[name](0.1), PARAMS, 4, state, start=1)
