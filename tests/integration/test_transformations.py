"""Each rule and wrapper, and a seeded sample of their pairs, under JAX's transformations.

A crash here comes while JAX traces or lowers, so all are lowered. A few are also run.
"""

import contextlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, RULES, WRAPPERS, assert_close, set_mesh
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import minopt

# Four runs, or four shards of one.
X = np.random.default_rng(0).normal(size=(4, 3, 3)).astype("float32")
G = np.random.default_rng(1).normal(size=(4, 3, 3)).astype("float32")


def make_mesh(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def three_steps(opt):
    def run(x, g):
        def step(state, i):
            return opt.update_fn(i, g + i.astype(g.dtype) * x, state), None

        return opt.params_fn(jax.lax.scan(step, opt.init_fn(x), jnp.arange(3))[0])

    return run


def explicit_mesh(run):
    def sharded(x, g):
        return run(*jax.sharding.reshard((x.reshape(12, 3), g.reshape(12, 3)), P("d")))

    return sharded, lambda x, g: run(x.reshape(12, 3), g.reshape(12, 3))


def shard_map(run):
    """Each device has a run of its own."""
    mesh = make_mesh(AxisType.Auto)
    specs = {"in_specs": P("d"), "out_specs": P("d"), "check_vma": False}
    each = jax.shard_map(lambda x, g: run(x[0], g[0])[None], mesh=mesh, **specs)
    return each, jax.vmap(run)


def checkified_vmap(run):
    return lambda *args: checkify.checkify(jax.vmap(run))(*args)[1], jax.vmap(run)


def sharded_vmap(run):
    try:
        with set_mesh(make_mesh(AxisType.Explicit)):
            flags = jax.device_put(np.ones(4, bool), P("d"))
            jax.eval_shape(jax.vmap(lambda flag: jnp.where(flag, jnp.int32(0) + 1, 0)), flags)
    except Exception:
        assert jax.__version_info__ < (0, 10)
        pytest.skip("this JAX has no `where` under such a vmap, even without minopt")
    return lambda *args: jax.vmap(run)(*jax.sharding.reshard(args, P("d"))), jax.vmap(run)


TRANSFORMS = {f.__name__: f for f in (explicit_mesh, shard_map, checkified_vmap, sharded_vmap)}


def transformed(how, opt, run=False):
    function, plain = TRANSFORMS[how](three_steps(opt))
    explicit = how in ("explicit_mesh", "sharded_vmap")
    with set_mesh(make_mesh(AxisType.Explicit)) if explicit else contextlib.nullcontext():
        lowered = jax.jit(function).lower(X, G)
        got = np.asarray(lowered.compile()(X, G)) if run else None
    assert lowered.out_info.size == X.size
    if run:
        assert_close(got, jax.jit(plain)(X, G), 2e-3)


@pytest.mark.parametrize("how", TRANSFORMS)
@pytest.mark.parametrize("name", [name for name in ALL if name != "wrapped_bare"])
@pytest.mark.sampled(4)
def test_each_optimizer_lowers_under_each_transformation(name, how):
    transformed(how, ALL[name](0.1))


def pairs(count):
    rng = random.Random(0)
    return [
        (rng.choice(list(WRAPPERS)), rng.choice(list(ALL)), how) for how in list(TRANSFORMS) * count
    ]


@pytest.mark.parametrize(("outer", "inner", "how"), pairs(3))
@pytest.mark.sampled(2)
def test_a_wrapped_optimizer_gives_the_plain_result_under_a_transformation(outer, inner, how):
    transformed(how, WRAPPERS[outer](ALL[inner](0.1)), run=True)


@pytest.mark.parametrize("how", ["shard_map", "checkified_vmap", "sharded_vmap"])
@pytest.mark.sampled(2)
def test_runs_that_disagree_on_a_branch_each_take_their_own(how):
    def skip(grads, step, params):
        return grads.sum() > 0, ()

    transformed(how, minopt.guarded(minopt.accumulate(RULES["adam"](0.1), 2), skip), run=True)
