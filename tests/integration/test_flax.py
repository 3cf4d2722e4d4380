"""`to_optax(like_params=True)` under Flax's own recipes for a mesh of four devices."""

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
    mixed_tree,
    path,
    set_mesh,
    train,
)
from clients import client
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import minopt
from minopt.interop import from_optax, to_optax

optax = client("optax")
linen, nnx, serialization = map(client, ("flax.linen", "flax.nnx", "flax.serialization"))
train_state = client("flax.training.train_state")

X = np.random.default_rng(0).normal(size=(8, 128)).astype("float32")


def ours(opt=None):
    return to_optax(opt or minopt.adamw(0.01), like_params=True)


def on_one_device(tree):
    return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree))


def train_linen(tx):
    model = linen.Dense(
        128, kernel_init=linen.with_partitioning(linen.initializers.normal(), (None, "d"))
    )

    def create():
        return train_state.TrainState.create(
            apply_fn=None, params=model.init(jax.random.key(0), X), tx=tx
        )

    def step(state):
        grads = jax.grad(lambda params: jnp.mean(jnp.sin(model.apply(params, X))))(state.params)
        return state.apply_gradients(grads=grads)

    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    shardings = linen.get_sharding(jax.eval_shape(create), mesh)
    step = jax.jit(step, out_shardings=shardings)
    return step(step(jax.jit(create, out_shardings=shardings)()))


def train_nnx(tx):
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))):
        initializer = nnx.with_partitioning(nnx.initializers.normal(), (None, "d"))
        model = nnx.Linear(128, 128, kernel_init=initializer, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: jnp.mean(jnp.sin(model(X))))(model))

        for _ in range(2):
            step(model, optimizer)
    return nnx.state(model), nnx.state(optimizer)


def test_linen_shards_the_state_as_it_does_optaxs():
    got, want = train_linen(ours()), train_linen(optax.adamw(0.01))
    assert_close(got.params, want.params, 1e-4)
    assert on_one_device(got.opt_state) <= on_one_device(want.opt_state) < 2.1 * 128**2


def test_nnx_shards_the_state_as_it_does_optaxs():
    (weights, state), (want, their_state) = train_nnx(ours()), train_nnx(optax.adamw(0.01))
    assert_close(weights, want, 1e-4)
    assert on_one_device(state) <= on_one_device(their_state)
    spec = nnx.get_partition_spec(state)["opt_state"]["slots"]["m"]["kernel"]
    assert jax.tree.leaves(spec) == [P(None, "d")]


@pytest.mark.parametrize("train", [train_linen, train_nnx])
def test_slots_of_other_shapes_get_no_annotation(train):
    groups = {
        1: minopt.soap(0.01),
        2: minopt.compact(minopt.adafactor(0.01, momentum=0.5), moments=8),
    }
    opt = minopt.guarded(minopt.partition(groups, lambda p: jax.tree.map(jnp.ndim, p)))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(train(ours(opt))))


@pytest.mark.parametrize("train", [train_linen, train_nnx])
def test_the_plain_form_warns_of_annotations(train):
    with pytest.warns(UserWarning, match="like_params=True"):
        train(to_optax(minopt.sgd(0.1)))


def test_flax_serializes_the_state():
    state = train_linen(ours(minopt.accumulate(minopt.soap(0.01), 1, skip=minopt.skip_not_finite)))
    blank = jax.tree.map(jnp.zeros_like, state)
    assert_same_bits(serialization.from_bytes(blank, serialization.to_bytes(state)), state)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_compact_state_follows_the_triple_through_flaxs_bytes(bits):
    params = {"w": jnp.ones((100, 100)), "b": jnp.ones(3)}
    opt = minopt.compact(minopt.adam(0.1), moments=bits)
    tx, moved = ours(opt), params
    state = blank = tx.init(params)
    for i in range(2):
        updates, state = tx.update(gradients(params, i), state, moved)
        state = serialization.from_bytes(blank, serialization.to_bytes(state))
        moved = optax.apply_updates(moved, updates)
    assert_close(moved, opt.params_fn(train(opt, params, 2)))


@pytest.mark.parametrize(("dtype", "slots"), [("float32", "m v"), ("bfloat16", "m master v")])
def test_tree_map_params_finds_the_slots(dtype, slots):
    tx, specs = ours(minopt.adamw(0.1, mask={"w": True})), {"w": P("d")}
    state = tx.init({"w": jnp.ones(4, dtype)})
    mapped = optax.tree_map_params(
        tx, lambda x, spec: spec, state, specs, transform_non_params=lambda x: P()
    )
    assert mapped == {"step": P(), "counters": {}, "slots": dict.fromkeys(slots.split(), specs)}


@each_optimizer
def test_the_plain_containers_lose_nothing(name):
    """Each array of the state is there once, but for the weights that `params` has."""
    params, opt = mixed_tree(), ALL[name](0.1)
    params = jax.tree.map(jnp.asarray, params)
    state = jax.eval_shape(ours(opt).init, params)
    _, after = jax.eval_shape(ours(opt).update, gradients(params, 0), state, params)
    assert after == state
    whole = jax.eval_shape(minopt.unfused(opt).init_fn, params)
    kept = params, state["counters"], state["slots"] | {"master": None}
    assert len(jax.tree.leaves(kept)) == len(jax.tree.leaves(whole))


@pytest.mark.parametrize("name", ["recipe", "changing", "partition", "wrapped_bare", "prodigy"])
def test_it_follows_the_triple(name):
    opt, params = (
        ALL[name](0.1),
        {"w": jnp.ones((2, 2)), "b": jnp.ones(2), "t": jnp.ones((1, 1, 2))},
    )
    grads = [gradients(params, i) for i in range(4)]
    init, update, get_params = from_optax(ours(opt))
    assert_close(path((init, jax.jit(update), get_params), params, grads), path(opt, params, grads))


def test_small_half_precision_steps_add_up():
    init, update, get_params = from_optax(ours(minopt.sgd(1e-3)))
    assert path((init, jax.jit(update), get_params), jnp.bfloat16(1), [1.0] * 100)[
        -1
    ] == jnp.bfloat16(0.9)


def test_another_optimizers_state_is_refused():
    with pytest.raises(TypeError, match="another optimizer"):
        ours().update(1.0, ours(minopt.lion(0.1)).init(1.0), 1.0)


def test_update_needs_the_parameters():
    with pytest.raises(ValueError, match="pass params"):
        ours().update(1.0, ours().init(1.0))
