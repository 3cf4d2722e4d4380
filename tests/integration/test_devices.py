"""Four CPU devices give the one-device result."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import (
    ALL,
    assert_close,
    assert_same_bits,
    each_optimizer,
    gradients,
    scan,
    set_mesh,
    stack,
    train,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt

SHAPES = {"large": (192, 96), "b": (4,), "c": (3,)}
PARAMS = {name: np.ones(shape, "float32") for name, shape in SHAPES.items()}
SPECS = {"large": P("d"), "b": P(), "c": P()}
GRADS = stack([gradients(PARAMS, i) for i in range(4)])
NOT_ELEMENTWISE = ("sm3", "adafactor", "muon", "soap")


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("d",), axis_types=(kind,))


def on(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


@functools.cache
def on_one_device(name):
    return jax.jit(lambda: jax.tree.map(lambda x: x[-1], scan(ALL[name](0.01), PARAMS, GRADS)[1]))()


def check(name, weights):
    # Rounding turns SOAP's nearly degenerate eigenvectors a little.
    assert_close(weights, on_one_device(name), 2e-3 if name == "soap" else 1e-5)


@each_optimizer
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.sampled(2)
def test_a_state_stays_sharded_and_only_small_arrays_are_exchanged(name, kind):
    mesh, opt = make_mesh(kind), ALL[name](0.01)
    shardings = on(mesh, SPECS)
    with set_mesh(mesh):
        state = opt.init_fn(jax.device_put(PARAMS, shardings))
        for x in jax.tree.leaves(state):
            assert x.shape != SHAPES["large"] or x.sharding.is_equivalent_to(shardings["large"], 2)
        placement = minopt.state_shardings(state, shardings)
        state = jax.device_put(state, placement)
        grads = [jax.device_put(gradients(PARAMS, i), shardings) for i in range(4)]
        pinned = {"out_shardings": placement} if kind == AxisType.Auto else {}
        step = jax.jit(opt.update_fn, **pinned).lower(0, grads[0], state).compile()
        for i, g in enumerate(grads):
            state = step(i, g, state)
        check(name, opt.params_fn(state))
    if name not in NOT_ELEMENTWISE:
        arrays = jax.tree.leaves(state)
        assert sum(x.addressable_data(0).size for x in arrays) < 0.26 * sum(x.size for x in arrays)
        collectives = re.findall(
            r"= (.*) (?:all-\w+|collective-\w+|reduce-scatter)[\w-]*\(", step.as_text()
        )
        assert not [types for types in collectives if re.search(r"\[[\d,]*\d\d", types)]


@each_optimizer
@pytest.mark.parametrize("how", ["shard_map", "pmap"])
@pytest.mark.sampled(2)
def test_replicas_with_all_reduce_take_the_steps_of_one_device(name, how):
    opt = minopt.all_reduce(ALL[name](0.01), "d", mean=how == "pmap")
    weights = np.array([0.5, 0.5, 1, 2], "float32") / (1 if how == "pmap" else 4)

    def run(weight):
        grads = jax.tree.map(lambda g: g * weight.reshape(()), GRADS)
        return jax.tree.map(lambda x: x[-1], scan(opt, PARAMS, grads)[1])

    if how == "pmap":
        check(name, jax.tree.map(lambda x: np.asarray(x)[3], jax.pmap(run, "d")(weights)))
    else:
        check(
            name,
            jax.jit(jax.shard_map(run, mesh=make_mesh(), in_specs=P("d"), out_specs=P()))(weights),
        )


@pytest.mark.parametrize("name", ["adam", "lookahead_reset", "ema"])
def test_varying_and_invariant_leaves_do_not_share(name):
    params, specs, opt = (
        {"a": jnp.arange(8.0), "b": jnp.ones(2), "c": jnp.ones(1)},
        {"a": P("d"), "b": P(), "c": P()},
        ALL[name](0.1),
    )

    def run(params, total):
        def loss(p, i):
            return total(jnp.sum((p["a"] * p["b"].sum() - 5 * p["c"]) ** 2))

        return minopt.meta.unroll_scan(params, loss, opt, 4)[0]

    sharded = jax.shard_map(
        lambda p: run(p, lambda x: jax.lax.psum(x, "d")),
        mesh=make_mesh(),
        in_specs=(specs,),
        out_specs=specs,
    )
    assert_close(jax.jit(sharded)(params), run(params, lambda x: x))


def test_norms_of_sharded_arrays_are_right():
    tree, specs = [jnp.full(4, 1e20), jnp.full(5, 1e20)], [P("d"), P()]
    want = [np.full(4, 1 / 3), np.full(5, 1 / 3)]
    clip = functools.partial(minopt.clip_grads, max_norm=1.0, axis_name="d")
    assert_close(
        jax.shard_map(clip, mesh=make_mesh(), in_specs=(specs,), out_specs=specs)(tree), want
    )
    assert_close(jax.pmap(clip, "d")(jnp.ones(4)), np.full(4, 0.5))
    assert_close(jax.pmap(lambda x: minopt.l2_norm(x, "d"), "d")(jnp.ones(4)), np.full(4, 2))
    with set_mesh(mesh := make_mesh(AxisType.Explicit)):
        assert_close(minopt.clip_grads(jax.device_put(tree, on(mesh, specs)), 1.0), want)


def test_on_an_explicit_mesh_types_survive_gradients_placed_otherwise():
    opt, params = minopt.adam(0.1), [jnp.ones(4)] * 3
    with set_mesh(make_mesh(AxisType.Explicit)):
        state = opt.init_fn(jax.device_put(params, [P("d"), P(), P()]))
        new = opt.update_fn(0, jax.device_put(params, [P(), P("d"), P()]), state)
        assert list(map(jax.typeof, jax.tree.leaves(new))) == list(
            map(jax.typeof, jax.tree.leaves(state))
        )
        assert_close(opt.params_fn(new), [np.full(4, 0.9)] * 3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_load_puts_arrays_on_likes_shardings(tmp_path, kind):
    mesh, opt = make_mesh(kind), minopt.lookahead(minopt.adam(0.1))
    state = train(opt, PARAMS, 2)
    minopt.save(tmp_path / "run", state, 2)
    with set_mesh(mesh):
        placement = minopt.state_shardings(state, on(mesh, SPECS))
        placed = jax.device_put(state, placement)
        likes = [placed, jax.jit(opt.init_fn, out_shardings=placement).eval_shape(PARAMS)]
        if kind == AxisType.Explicit:
            if jax.__version__ == "0.7.0":  # Its `eval_shape` leaves out `out_shardings` here.
                likes.pop()
            likes.append(jax.eval_shape(opt.init_fn, jax.device_put(PARAMS, SPECS)))
        for like in likes:
            loaded, _ = minopt.load(tmp_path / "run", like)
            for x, sharding in zip(
                jax.tree.leaves(loaded), jax.tree.leaves(placement), strict=True
            ):
                assert x.sharding.is_equivalent_to(sharding, x.ndim) or not x.committed
            assert minopt.get_slot(loaded, "m")["large"].addressable_data(0).shape == (48, 96)
            assert_same_bits(loaded, state)
            minopt.save(tmp_path / "run", loaded, 2)
