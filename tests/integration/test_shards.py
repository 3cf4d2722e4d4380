"""States whose parts lie on a mesh otherwise than the weights do, and random draws on shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_close, each_optimizer, gradients, set_mesh, train
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt
from minopt import kit

PARAMS = {"w": np.ones((4, 2176), "float32"), "b": np.ones(4, "float32")}
# The specs of the matrix, and of its slots.
PLACEMENTS = {
    "zero_1": (P(), P("d")),
    "another_axis": (P(None, "d"), P("d")),
    "whole_slots": (P("d"), P()),
}


def make_mesh(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def check_explicit_placement(opt, of_weights, of_slots):
    want, mesh = train(opt, PARAMS, 2), make_mesh(AxisType.Explicit)
    whole = NamedSharding(mesh, P())
    weights = {"w": NamedSharding(mesh, of_weights), "b": whole}
    state = opt.init_fn(PARAMS)
    shardings = minopt.state_shardings(
        state, weights, slots={"w": NamedSharding(mesh, of_slots), "b": None}
    )
    with set_mesh(mesh):
        state, update = jax.device_put(state, shardings), jax.jit(opt.update_fn)
        types = list(map(jax.typeof, jax.tree.leaves(state)))
        for i in range(2):
            state = update(i, jax.device_put(gradients(PARAMS, i), weights), state)
        assert list(map(jax.typeof, jax.tree.leaves(state))) == types
        got = opt.params_fn(state), minopt.eval_params(state)
    wanted = opt.params_fn(want), minopt.eval_params(want)
    # Where a gradient is nearly 0 in SOAP's basis, rounding decides the sign of a step.
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert np.mean(~np.isclose(x, y, 1e-5, 1e-5)) < 0.01


@each_optimizer
@pytest.mark.sampled(1)
def test_zero_1_trains_on_an_explicit_mesh(name):
    check_explicit_placement(ALL[name](0.01), *PLACEMENTS["zero_1"])


@pytest.mark.parametrize("name", ["adam", "guarded", "accumulate", "compact"])
@pytest.mark.parametrize("placement", ["another_axis", "whole_slots"])
@pytest.mark.sampled(2)
def test_slots_may_be_sharded_in_any_other_way(name, placement):
    check_explicit_placement(ALL[name](0.01), *PLACEMENTS[placement])


@kit.optimizer(slots=("params", "first"))
def draws(seed: kit.Seed = 0):
    def init(x):
        return x, jax.random.uniform(seed, x.shape)

    return init, lambda i, g, s: (s[0] + jax.random.uniform(seed, g.shape), s[1]), kit.first_slot


@kit.optimizer(whole_tree=True, slots=("params",))
def draws_on_a_tree(seed: kit.Seed = 0):
    def update(i, grads, params):
        return jax.tree.map(lambda x: x + jax.random.uniform(seed, x.shape), params)

    return lambda params: params, update, lambda params: params


def drawn_in_shard_map(opt, params, specs):
    """`out_specs` makes JAX check that what is replicated stays so."""

    def run(params):
        grads = jax.tree.map(lambda x: 0 * x, params)
        return opt.params_fn(opt.update_fn(3, grads, opt.init_fn(params)))

    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(specs,), out_specs=specs))(params)


@pytest.mark.parametrize(
    "opt",
    [draws(), minopt.accumulate(draws(), 1), minopt.per_matrix(draws(), "bo")],
    ids=["plain", "wrapped", "per_matrix"],
)
@pytest.mark.sampled(1)
def test_shards_draw_independently_and_replicas_agree(opt):
    specs = {"four": P(("a", "b")), "two": P("b"), "whole": P()}
    params = dict.fromkeys(specs, jnp.zeros((8, 2)))
    got = drawn_in_shard_map(opt, params, specs)
    assert len(np.unique(np.stack(list(got.values())))) == 3 * 16
    assert_close(
        got["whole"], opt.params_fn(opt.update_fn(3, params, opt.init_fn(params)))["whole"]
    )


def test_one_key_for_a_whole_tree_differs_along_the_axes_that_shard_every_leaf():
    params = [jnp.zeros(4)] * 2
    four, two = drawn_in_shard_map(draws_on_a_tree(), params, [P(("a", "b")), P("a")])
    assert len(np.unique(four)) == 2 and len(np.unique(two)) == 4


def test_stacked_replicas_inside_all_reduce_draw_alike():
    opt = minopt.all_reduce(draws(), "a")
    got = np.asarray(drawn_in_shard_map(opt, jnp.zeros((2, 2)), P("a", "b")))
    assert got[0].tolist() == got[1].tolist() and got[0, 0] != got[0, 1]
