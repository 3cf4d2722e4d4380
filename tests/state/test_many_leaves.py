"""Splitting shared buffers outside `jit`, for more leaves than one program should return."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_same_bits

import minopt
from minopt._state import layout

OPT = minopt.momentum(0.1, 0.9)


def numbered(sizes):
    """Leaves in which every number differs."""
    return np.split(np.arange(sum(sizes), dtype="float32"), np.cumsum(sizes)[:-1])


@pytest.fixture
def few_are_many(monkeypatch):
    monkeypatch.setattr(layout, "MAX_RESULTS", 2)
    monkeypatch.setattr(minopt._triple.triple, "MAX_RESULTS", 2)


def test_compilations_do_not_grow_with_the_shapes(compilations):
    counts = []
    for shapes in (2, 20):
        params = numbered(np.random.default_rng(0).integers(1, shapes + 1, 1100))
        state = OPT.init_fn(params)
        compilations.clear()
        weights, slot = OPT.params_fn(state), minopt.get_slot(state, "params")
        counts.append(len(compilations))
        for got in (weights, slot):
            assert all(np.array_equal(x, want) for x, want in zip(got, params, strict=True))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("place", ["nowhere", "device", "mesh"])
def test_weights_keep_their_place_and_outlive_a_donated_state(few_are_many, place):
    params = [*numbered([2, 3, 2]), *(x.astype(jnp.bfloat16) for x in numbered([1, 4]))]
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    target = {"nowhere": None, "device": jax.devices()[1], "mesh": jax.NamedSharding(mesh, jax.P())}
    placed = jax.device_put(params, target[place])
    state = OPT.init_fn(placed)
    weights = OPT.params_fn(state)
    jax.jit(OPT.update_fn, donate_argnums=2)(0, placed, state)
    assert_same_bits(weights, params)
    for x, given in zip(weights, placed, strict=True):
        assert x.committed == given.committed
        assert x.sharding.is_equivalent_to(given.sharding, x.ndim)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_weights_of_a_sharded_batch_of_states_stay_sharded(few_are_many, axis_type):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("d",), axis_types=(axis_type,)), jax.P("d"))
    params = [x.reshape(2, -1) for x in numbered([4, 6, 4])]
    weights = OPT.params_fn(jax.device_put(jax.vmap(OPT.init_fn)(params), sharding))
    assert_same_bits(weights, params)
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in weights)
