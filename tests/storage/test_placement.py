"""Where a state's arrays go: `state_shardings`, and the manual's ways to load in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits, set_mesh, train
from clients import client
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt

ocp = client("orbax.checkpoint")

SHAPES = {"large": (192, 96), "b": (4,), "c": (4,)}
PARAMS = {name: np.ones(shape, "float32") for name, shape in SHAPES.items()}
ADAM = minopt.adam(0.1)
HOST = "pinned_host"
needs_host_memory = pytest.mark.skipif(
    HOST not in [memory.kind for memory in jax.devices()[0].addressable_memories()],
    reason="this JAX has no pinned memory on a CPU",
)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("d",), axis_types=(kind,))


def on(*axes, memory=None, kind=AxisType.Auto):
    return NamedSharding(make_mesh(kind), P(*axes), memory_kind=memory)


def placements(opt, *shardings, **slots):
    """Each array's sharding, by its path."""
    found = minopt.state_shardings(jax.eval_shape(opt.init_fn, PARAMS), *shardings, **slots)
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(found)}


@needs_host_memory
@pytest.mark.parametrize(
    "opt", [minopt.lookahead(ADAM), minopt.sm3(0.1), minopt.compact(ADAM, moments=8)], ids=repr
)
def test_every_array_keeps_its_parameters_memory_kind(opt):
    assert {x.memory_kind for x in placements(opt, on("d", memory=HOST)).values()} == {HOST}
    mixed = {"large": on("d"), "b": on(memory=HOST), "c": on(memory=HOST)}
    for path, x in placements(opt, mixed).items():
        assert (x.memory_kind == HOST) == ("large" not in path and "counters" not in path), path


@needs_host_memory
def test_a_buffer_that_cannot_lie_in_two_memories_is_reported():
    mixed = {"large": on(), "b": on(), "c": on(memory=HOST)}
    with pytest.warns(UserWarning, match=r"\['b'\] shares a buffer.*unfused"):
        placements(ADAM, mixed)
    for path, x in placements(minopt.unfused(ADAM), mixed).items():
        assert (x.memory_kind == HOST) == ("['c']" in path)


def test_a_slot_of_another_shape_stays_on_its_own_leafs_device():
    first, second = map(jax.sharding.SingleDeviceSharding, jax.devices()[:2])
    for path, x in placements(minopt.sm3(0.1), {"large": second, "b": first, "c": first}).items():
        assert x == (second if "large" in path else first)


@needs_host_memory
def test_slots_places_all_but_the_weights():
    opt = minopt.lookahead(minopt.compact(ADAM, moments=8))
    for path, x in placements(opt, on(), slots=on("d", memory=HOST)).items():
        is_slot = "params" not in path and "counters" not in path
        assert x == on(*["d"] * (is_slot and "large" in path), memory=HOST if is_slot else None)


def test_slots_may_leave_leaves_out_and_is_checked():
    found = placements(minopt.unfused(ADAM), P(), slots={"large": P("d"), "b": None, "c": None})
    assert [path for path, x in found.items() if x != P()] == [
        f"._root.inner.slots['{name}'][\"['large']\"]" for name in "mv"
    ]
    with pytest.raises(ValueError, match="slots does not fit"):
        placements(ADAM, P(), slots={"large": P()})
    with pytest.raises(TypeError, match=r"\['b'\] in slots, got 'd'"):
        placements(ADAM, P(), slots="d")
    opaque = minopt.optimizer(lambda: (lambda x: x / 2, lambda i, g, x: x, lambda x: 2 * x))()
    with pytest.raises(TypeError, match="cannot find the weights"):
        placements(opaque, P(), slots=P("d"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_moments_under_replicated_weights_train_as_one_device_does(kind):
    params, want = {"w": jnp.ones((8, 2))}, train(ADAM, {"w": jnp.ones((8, 2))}, 2)
    with set_mesh(make_mesh(kind)):
        state = ADAM.init_fn(params)
        placement = minopt.state_shardings(state, on(kind=kind), slots=on("d", kind=kind))
        opt = ADAM._replace(update_fn=jax.jit(ADAM.update_fn, out_shardings=placement))
        state = train(opt, params, 2, jax.device_put(state, placement))
    assert [x.addressable_data(0).shape[0] for x in jax.tree.leaves(state) if x.ndim] == [2, 8, 2]
    assert_close(state, want)


def test_load_in_place_on_an_automatic_mesh(tmp_path):
    minopt.save(tmp_path / "run", state := train(ADAM, PARAMS, 1), 1)
    placement = minopt.state_shardings(jax.eval_shape(ADAM.init_fn, PARAMS), on("d"))
    like = jax.jit(ADAM.init_fn, out_shardings=placement).eval_shape(PARAMS)
    loaded, _ = minopt.load(tmp_path / "run", like)
    assert [x.sharding for x in jax.tree.leaves(loaded)] == jax.tree.leaves(placement)
    assert_same_bits(loaded, state)


def test_orbax_restores_shared_buffers_for_an_explicit_mesh_that_shards_them(tmp_path):
    params = jax.tree.map(jnp.bfloat16, PARAMS)  # So that there are master copies to keep.
    saved = train(ADAM, params, 1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        with set_mesh(make_mesh(AxisType.Explicit)):
            fresh = ADAM.init_fn(jax.device_put(params, P("d")))
            with pytest.raises(ValueError, match="do not match"):
                checkpointer.restore(tmp_path / "run", fresh)
            like = ADAM.init_fn(jax.device_put(params, {"large": P("d"), "b": P(), "c": P()}))
            restored = checkpointer.restore(tmp_path / "run", like)
            state = minopt.load_state_dict(fresh, minopt.state_dict(restored))
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    assert all(4 * x.addressable_data(0).size == x.size for x in jax.tree.leaves(state) if x.ndim)
    assert_same_bits(minopt.state_dict(state), minopt.state_dict(saved))


@pytest.mark.parametrize(
    ("old", "new", "length"), [((), ("d",), 8), (("d",), (), 8), (("d",), ("d",), 12)]
)
@pytest.mark.sampled(1)
def test_carry_over_moves_and_grows_a_leaf_on_an_explicit_mesh(old, new, length):
    def carried(before, after):
        x = jax.device_put(np.ones((8, 4), jnp.bfloat16), before)
        state = opt.update_fn(0, x, opt.init_fn(x))
        weights = np.resize(opt.params_fn(state), (length, 4))
        return minopt.carry_over(state, opt.init_fn(jax.device_put(weights, after)))

    opt = minopt.lookahead(ADAM)
    got = carried(on(*old, kind=AxisType.Explicit), on(*new, kind=AxisType.Explicit))
    assert_close(minopt.state_dict(got), minopt.state_dict(carried(None, None)))
    assert any(minopt.get_slot(got, "m").sharding.spec) == bool(new)


@pytest.mark.parametrize("shape", [(), (10,)])
def test_slots_that_do_not_divide_a_leaf_are_refused_by_its_name(shape):
    state = jax.eval_shape(ADAM.init_fn, {"t": np.ones(shape)})
    with pytest.raises(ValueError, match=r"slots gives \['t'\].*or None"):
        minopt.state_shardings(state, on(), slots=on("d"))
