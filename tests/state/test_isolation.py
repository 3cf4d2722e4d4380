"""A triple depends on its own arguments alone, and keeps nothing alive or shared."""

import dataclasses
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_close, each_optimizer, heavy_ball, path, train

import minopt

P = {"a": jnp.ones(2), "b": jnp.ones(2)}
ZERO = jax.tree.map(jnp.zeros_like, P)


def decayed(mask):
    weights = path(minopt.adamw(1.0, weight_decay=0.5, mask=mask), P, [ZERO])[0]
    return [name for name, x in weights.items() if x[0] < 1]


def test_a_new_triple_calls_its_mask_function_anew():
    chosen = "a"

    def mask(params):
        return {name: name == chosen for name in params}

    assert decayed(mask) == ["a"]
    chosen = "b"
    assert decayed(mask) == ["b"]


def test_a_new_triple_reads_its_object_anew():
    @dataclasses.dataclass
    class Settings:
        push: float

    @minopt.optimizer(slots=("params",))
    def drift(settings):
        return lambda x: x, lambda i, g, x: x + settings.push, lambda x: x

    settings = Settings(1.0)
    assert path(drift(settings), 0.0, [0.0]) == [1]
    settings.push = 2.0
    assert path(drift(settings), 0.0, [0.0]) == [2]


def test_editing_an_argument_afterwards_changes_nothing():
    def make(mask, values):
        return minopt.adamw(minopt.piecewise_constant([5], values), weight_decay=0.5, mask=mask)

    mask, values = {"a": True, "b": False}, [1.0, 2.0]
    opt = make(mask, values)
    mask["b"], values[0] = True, 0.0
    assert pickle.loads(pickle.dumps(opt)) == opt == make({"a": True, "b": False}, [1.0, 2.0])
    assert_close(path(opt, P, [ZERO])[0], {"a": np.full(2, 0.5), "b": np.ones(2)})


@dataclasses.dataclass(frozen=True)
class Only:
    names: list

    def __call__(self, params):
        return {name: name in self.names for name in params}


@pytest.mark.parametrize(
    "mask",
    [
        {"a": jnp.array(True), "b": np.array(False)},
        {"a": 1, "b": 0},
        lambda params: {"a": jnp.array(True), "b": jnp.array(False)},
        Only(["a"]),
    ],
)
def test_a_mask_may_hold_any_kind_of_boolean(mask):
    assert decayed(mask) == ["a"]


@pytest.mark.parametrize("entry", ["no_decay", 0.5, None, np.ones(2, bool)])
def test_a_mask_of_anything_but_booleans_is_refused(entry):
    with pytest.raises(TypeError, match=r"mask of \['b'\] must be True or False"):
        decayed({"a": True, "b": entry})


def test_equal_triples_with_a_partial_compile_once(compilations):
    def run():
        skip = functools.partial(minopt.skip_large_updates, max_squared_norm=9.0)
        train(minopt.accumulate(minopt.sgd(lambda i: 0.1), 2, skip=skip), P, 1)

    run()
    compilations.clear()
    run()
    assert compilations == []


def live_executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize("own_function", [False, True])
@pytest.mark.sampled(1)
def test_the_code_of_dropped_triples_is_freed(own_function):
    def run(decays):
        for decay in decays:
            mask = (lambda params: True) if own_function else None
            train(minopt.adamw(0.1, weight_decay=float(decay), mask=mask), 1.0, 1)
        return live_executables()

    before = run(range(2 if own_function else 17))
    assert run(range(20, 26)) <= before


@each_optimizer
@pytest.mark.sampled(4)
def test_no_cycle_keeps_an_old_state_alive(name):
    opt = ALL[name](minopt.cosine_decay(0.1, 9))
    state = train(opt, 1.0, 1)
    gc.disable()
    try:
        state = train(opt, 1.0, 2, state, 1)
        old = [weakref.ref(x) for x in jax.tree.leaves(state)]
        state = train(opt, 1.0, 3, state, 2)
        assert not {id(ref()) for ref in old} - set(map(id, [None, *jax.tree.leaves(state)]))
    finally:
        gc.enable()


def donate(opt, state):
    minopt.make_step(opt, lambda x: x.sum())(0, state)


def test_a_bare_rules_weights_outlive_a_donation():
    opt = heavy_ball(0.1)
    state = opt.init_fn(jnp.ones(3))
    best = opt.params_fn(state)
    donate(opt, state)
    assert best.sum() == 3


def test_unpacked_and_packed_arrays_outlive_a_donation():
    opt = minopt.adam(0.1)
    state = opt.init_fn(jnp.ones(3))
    marked, packed_state = minopt.unpack_optimizer_state(state), state.packed_state
    donate(opt, state)
    donate(opt, minopt.pack_optimizer_state(marked))
    donate(opt, minopt.pack_optimizer_state(marked, like=opt.init_fn(jnp.ones(3))))
    assert marked.subtree[0].sum() == packed_state[0][0].sum() == 3
