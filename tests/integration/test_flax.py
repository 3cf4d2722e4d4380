"""`to_optax` under Flax's own recipes for a mesh of four devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import (
    ALL,
    assert_close,
    assert_same_bits,
    by_hand,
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
from minopt.interop import to_optax

optax = client("optax")
linen, nnx, serialization = map(client, ("flax.linen", "flax.nnx", "flax.serialization"))
train_state = client("flax.training.train_state")

X = np.random.default_rng(0).normal(size=(8, 128)).astype("float32")


def ours(opt=None):
    return to_optax(opt or minopt.adamw(0.01))


COUNT = 4  # The bytes of the rule's count. optax has one number for that and for the step.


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


def train_nnx(tx, **metadata):
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))):
        initializer = nnx.initializers.normal()
        if metadata:
            initializer = nnx.with_metadata(initializer, **metadata)
        else:
            initializer = nnx.with_partitioning(initializer, (None, "d"))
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
    assert on_one_device(got.opt_state) - COUNT <= on_one_device(want.opt_state) < 2.1 * 128**2


def test_nnx_shards_the_state_as_it_does_optaxs():
    (weights, state), (want, their_state) = train_nnx(ours()), train_nnx(optax.adamw(0.01))
    assert_close(weights, want, 1e-4)
    assert on_one_device(state) - COUNT <= on_one_device(their_state)
    spec = nnx.get_partition_spec(state)["opt_state"]["slots"]["m"]["kernel"]
    assert jax.tree.leaves(spec) == [P(None, "d")]


def test_nnx_shards_the_state_alone_as_it_does_optaxs():
    train = functools.partial(train_nnx, optimizer_sharding=(None, "d"))
    got, want = train(ours()), train(optax.adamw(0.01))
    assert_close(got[0], want[0], 1e-4)
    assert np.subtract(*(list(map(on_one_device, x)) for x in (got, want))).tolist() == [0, COUNT]
    with pytest.warns(UserWarning, match="sharding annotations"):
        tx = to_optax(minopt.sgd(0.1), like_params=False)
        tx.init(nnx.Param(jnp.ones(4), optimizer_sharding=("d",)))


def ones_layer():
    ones = nnx.initializers.ones
    return nnx.Sequential(nnx.Linear(1, 1, kernel_init=ones, bias_init=ones, rngs=nnx.Rngs(0)))


def kernel_and_bias(tx):
    """Both start at 1, and take one step with a gradient of 1."""
    model = ones_layer()
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, ones_layer())
    return [model.layers[0].kernel[0, 0], model.layers[0].bias[0]]


def by_name(kernel, bias, depth=-1):
    def entry(path, x):
        return kernel if getattr(path[depth], "key", None) == "kernel" else bias

    return lambda params: jax.tree.map_with_path(entry, params)


def as_a_tree(kernel, bias):
    return by_name(kernel, bias, -2)(nnx.state(ones_layer()))


def masked(entries):
    return minopt.adamw(0.1, weight_decay=1.0, mask=entries(True, False))


def labelled(entries):
    groups = {"kernel": masked(entries), "bias": minopt.sgd(0.1)}
    return minopt.partition(groups, entries("kernel", "bias"))


def with_axes(entries):
    # These coefficients leave a matrix of one element at 1.
    axes = entries("io", None)
    return minopt.muon(0.2, (1, 0, 0), nesterov=False, adam_learning_rate=0.1, axes=axes)


def per_leaf(entries):
    return minopt.unfused(minopt.sgd(minopt.product(0.1, minopt.per_leaf(entries(2.0, 1.0)))))


@pytest.mark.parametrize("like_params", [False, True])
@pytest.mark.parametrize("entries", [by_name, as_a_tree])
@pytest.mark.parametrize("make", [masked, labelled, with_axes, per_leaf])
@pytest.mark.sampled(4)
def test_nnx_shows_the_paths_that_optax_sees(make, entries, like_params):
    want = kernel_and_bias(optax.adamw(0.1, weight_decay=1.0, mask=by_name(True, False)))
    got = kernel_and_bias(to_optax(make(entries), like_params=like_params))
    assert_close([got, want], [[0.8, 0.9]] * 2)


def test_the_triple_shows_no_variables_either():
    opt, params = masked(by_name), nnx.state(ones_layer())
    bias, kernel = jax.tree.leaves(path(opt, params, [params])[0])
    assert_close([kernel[0, 0], bias[0]], [0.8, 0.9])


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
    with pytest.warns(UserWarning, match="sharding annotations"):
        train(to_optax(minopt.sgd(0.1), like_params=False))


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


def specs_of(tx, state, specs, **options):
    return optax.tree_map_params(
        tx, lambda x, spec: spec, state, specs, transform_non_params=lambda x: P(), **options
    )


@pytest.mark.parametrize(("dtype", "slots"), [("float32", "m v"), ("bfloat16", "m master v")])
def test_tree_map_params_finds_the_slots(dtype, slots):
    def make():
        return ours(minopt.adamw(0.1, mask=lambda params: {"w": True}))

    first, specs = make(), {"w": P("d")}
    state = first.init({"w": jnp.ones(4, dtype)})
    want = {
        "step": P(),
        "counters": {"update_count": P()},
        "slots": dict.fromkeys(slots.split(), specs),
    }
    make().init({"w": jnp.ones(4, "float16")})
    assert specs_of(first, state, specs) == want


def test_tree_map_params_takes_slots_that_only_some_leaves_have():
    tx = ours(minopt.compact(minopt.adam(0.1), moments=8))
    params = {"w": jnp.ones((100, 100), "bfloat16"), "b": jnp.ones(4)}
    state, specs = jax.eval_shape(tx.init, params), {"w": P("d"), "b": P()}
    shapes = optax.tree_map_params(tx, jnp.shape, state)
    assert shapes["slots"]["master"] == {"w": (100, 100), "b": None}
    slots = specs_of(tx, state, specs, is_leaf=lambda x: x is None)["slots"]
    assert slots == dict.fromkeys(["m", "m_scales", "master", "v", "v_scales"], specs)


def test_the_state_of_no_parameters_does_not_depend_on_earlier_ones():
    tx = ours()
    tx.init(jnp.ones(2, "bfloat16"))
    assert tx.init({}) == ours().init({})


def test_tree_map_params_inside_inject_hyperparams_names_the_way_out():
    params, specs = {"w": jnp.ones(4, "bfloat16")}, {"w": P("d")}
    tx = optax.inject_hyperparams(lambda rate: ours(minopt.adam(rate)))(0.1)
    with pytest.raises(TypeError, match="adjustable"):
        specs_of(tx, tx.init(params), specs)
    tx = ours(minopt.adam(minopt.adjustable("rate", 0.1)))
    assert specs_of(tx, tx.init(params), specs)["slots"]["master"] == specs
    assert specs_of(ours(), ours().init({"w": jnp.ones(4)}), specs)["slots"]["m"] == specs


@each_optimizer
@pytest.mark.sampled(4)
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
def test_to_optax_like_params_follows_the_triple(name):
    opt, params = (
        ALL[name](0.1),
        {"w": jnp.ones((2, 2)), "b": jnp.ones(2), "t": jnp.ones((1, 1, 2))},
    )
    grads = [gradients(params, i) for i in range(4)]
    init, update, get_params = by_hand(ours(opt))
    assert_close(path((init, jax.jit(update), get_params), params, grads), path(opt, params, grads))


def test_small_half_precision_steps_add_up():
    init, update, get_params = by_hand(ours(minopt.sgd(1e-3)))
    assert path((init, jax.jit(update), get_params), jnp.bfloat16(1), [1.0] * 100)[
        -1
    ] == jnp.bfloat16(0.9)


def test_another_optimizers_state_is_refused():
    with pytest.raises(TypeError, match="another optimizer"):
        ours().update(1.0, ours(minopt.lion(0.1)).init(1.0), 1.0)
