"""Inside `shard_map`, an update is right or refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, path
from jax.sharding import PartitionSpec as P

import minopt
from minopt import all_reduce, clipped, guarded

SGD = minopt.sgd(1.0)
WEIGHTS = np.arange(1, 25, dtype="float32").reshape(2, 4, 3) / 8


def on_two_devices(function, in_specs, out_specs, check_vma=True):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    specs = {"in_specs": in_specs, "out_specs": out_specs, "check_vma": check_vma}
    return jax.jit(jax.shard_map(function, mesh=mesh, **specs))


def step(opt, x, g):
    return opt.params_fn(opt.update_fn(0, g, opt.init_fn(x)))


def test_all_reduce_refuses_a_gradient_that_jax_has_summed():
    def train(opt, average, x, batch):
        return step(opt, x, jax.grad(lambda x: average((x * batch).sum()))(x))

    def run(opt, average=lambda loss: loss, **options):
        function = functools.partial(train, opt, average)
        return on_two_devices(function, (P(), P("d")), P(), **options)(0.0, jnp.ones(2))

    with pytest.raises(TypeError, match=r"already the same.*pmean\(loss, 'd'\).*check_vma=False"):
        run(all_reduce(SGD, "d"))
    assert run(SGD, lambda loss: jax.lax.pmean(loss, "d")) == -1
    assert run(all_reduce(guarded(SGD), "d"), check_vma=False) == -1


def test_all_reduce_takes_each_devices_own_gradient_beside_a_frozen_leaf():
    groups = minopt.partition({"a": minopt.lamb(1.0), "b": minopt.frozen()}, ["a", "b"])
    opt = all_reduce(clipped(groups, global_norm=1.0), "d")
    for spec, x in ((P(), jnp.ones(1)), (P("d"), jnp.ones(2))):  # Replicas may vary by type.
        run = on_two_devices(lambda x, g: step(opt, [x, x], [g, None]), (spec, P("d")), spec)
        assert_close(run(x, jnp.array([1.0, 3.0])), [0 * x, x])


def test_a_skip_test_goes_inside_all_reduce():
    opt = guarded(all_reduce(SGD, "d"))
    with pytest.raises(TypeError, match=r"write all_reduce\(guarded"):
        jax.vmap(functools.partial(step, opt, 0.0), axis_name="d")(jnp.ones(2))


MIXING = {
    "clipped": clipped(SGD, global_norm=1.0),
    "leaf_norm": clipped(SGD, leaf_norm=1.0),
    "guarded": guarded(SGD),
    "accumulate": minopt.accumulate(SGD, 1, skip=minopt.skip_not_finite),
    "monitored": minopt.monitored(SGD),
    "lamb": minopt.lookahead(minopt.lamb(0.1)),
    "muon": minopt.muon(0.1),
    "soap": minopt.soap(0.1),
    "adafactor": minopt.adafactor(0.1),
    "sm3": minopt.sm3(0.1),
    "prodigy": minopt.prodigy(),
    "per_matrix": minopt.per_matrix(minopt.lamb(0.1), "io"),
    "ball": minopt.projected(SGD, lambda x: minopt.clip_grads(x, 1.0)),
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.sampled(4)
def test_what_combines_the_elements_of_one_shard_is_refused(name):
    function, x = functools.partial(step, MIXING[name]), WEIGHTS[0]
    with pytest.raises(TypeError, match="only one shard.*separate model.*check_vma=False"):
        on_two_devices(function, P("d"), P("d"))(x, x)
    for specs in ((P(), P()), (P("d"), P("d"), False)):
        assert jax.eval_shape(on_two_devices(function, *specs), x, x).shape == x.shape


def test_a_norm_of_a_shard_with_one_element_is_refused():
    with pytest.raises(TypeError, match="clipped would see only one shard"):
        x = jnp.array([3.0, 4.0])
        on_two_devices(functools.partial(step, MIXING["clipped"]), P("d"), P("d"))(x, x)


@minopt.wrapper
def clipped_across_shards(inner):
    def update(i, grads, state, own):
        return inner.update(i, minopt.clip_grads(grads, 1.0, "d"), state), own

    return lambda x: (inner.init(x), {}), update


RIGHT = {
    "elementwise": (minopt.average_params(clipped(minopt.adamw(0.1), value=1.0)), None),
    "windows": (minopt.accumulate(minopt.lookahead(SGD, 1), 1), None),
    "box": (minopt.projected(SGD, lambda x: x.clip(0.5, 1)), None),
    "communicating": (clipped_across_shards(SGD), MIXING["clipped"]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_right_on_a_shard_runs(name):
    opt, on_one_device = RIGHT[name]
    grads = np.sin(7 * WEIGHTS**2)
    got = on_two_devices(functools.partial(step, opt), P("d"), P("d"))(WEIGHTS, grads)
    assert_close(got, path(on_one_device or opt, WEIGHTS, [grads])[0], 1e-4)


@pytest.mark.parametrize(
    "opt",
    [minopt.muon(0.1, axes="bio"), minopt.per_matrix(minopt.lamb(0.1), "bio")],
    ids=["muon", "per_matrix"],
)
@pytest.mark.sampled(1)
def test_a_split_stack_of_matrices_is_refused_and_both_ways_out_are_right(opt):
    function, grads = functools.partial(step, opt), np.sin(7 * WEIGHTS**2)
    for spec in (P("d"), P(None, "d")):  # The types are the same for both.
        with pytest.raises(TypeError, match="outside shard_map.*whole matrices.*check_vma=False"):
            on_two_devices(function, spec, spec)(WEIGHTS, grads)
    want = function(WEIGHTS, grads)
    assert_close(on_two_devices(function, P("d"), P("d"), False)(WEIGHTS, grads), want, 1e-4)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    split = jax.device_put((WEIGHTS, grads), jax.NamedSharding(mesh, P(None, "d")))
    assert_close(jax.jit(function)(*split), want, 1e-4)


BRANCHING = {
    "guarded": guarded(SGD),
    "accumulate": minopt.accumulate(SGD, 1, skip=minopt.skip_not_finite),
    "lookahead": minopt.lookahead(SGD, 1, 1.0),
}


@pytest.mark.parametrize("name", BRANCHING)
@pytest.mark.parametrize("spec", [P("d"), P()], ids=["split", "replicated"])
@pytest.mark.sampled(2)
def test_a_branching_wrapper_runs_under_vmap_on_a_state_from_outside(name, spec):
    opt, x = BRANCHING[name], WEIGHTS[0]
    states = jax.vmap(opt.init_fn)(x)
    update = jax.vmap(functools.partial(opt.update_fn, 0))
    assert_close(opt.params_fn(on_two_devices(update, spec, spec)(3 * x, states)), -2 * x)
    state = opt.init_fn(x[0])
    update = jax.vmap(lambda g: opt.params_fn(opt.update_fn(0, g, state)))
    assert_close(on_two_devices(update, spec, spec)(x), x[0] - x)


def test_a_guard_on_each_device_can_be_differentiated():
    def moved(size, g):
        return step(guarded(minopt.sgd(size)), 0.0, g[0])[None]

    run = on_two_devices(moved, (P(), P("d")), P("d"))
    assert jax.grad(lambda size: run(size, jnp.array([1.0, 2.0])).sum())(0.5) == -3


def test_a_stack_of_whole_states_is_a_model_for_each_device():
    opt = guarded(minopt.lamb(1.0))

    def update(*stacks):
        state = opt.update_fn(0, *jax.tree.map(lambda x: x[0], stacks))
        return jax.tree.map(lambda x: x[None], state)

    grads, states = jnp.array([[1.0, 1.0], [1.0, np.nan]]), jax.vmap(opt.init_fn)(jnp.zeros((2, 2)))
    state = on_two_devices(update, P("d"), P("d"))(grads, states)
    assert_close(opt.params_fn(state), np.array([[-1.0, -1], [0, 0]]), 1e-5)
