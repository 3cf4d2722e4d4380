"""`to_optax` takes the calls that libraries make of an optax transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_close, assert_same_bits, each_optimizer, gradients, small_tree
from clients import client

import minopt
from minopt.interop import from_optax, to_optax

optax, eqx, nnx = map(client, ("optax", "equinox", "flax.nnx"))
either_form = pytest.mark.parametrize("like_params", [False, True])
ADAM = minopt.adam(0.1)


def run(tx, params, with_params, steps=4):
    state, update = tx.init(params), jax.jit(tx.update)
    for i in range(steps):
        updates, state = update(gradients(params, i), state, params if with_params else None)
        params = optax.apply_updates(params, updates)
    return params


@each_optimizer
@pytest.mark.sampled(2)
def test_without_params_an_update_is_right_or_refused(name):
    tx = to_optax(ALL[name](0.1))
    try:
        got = run(tx, small_tree(), with_params=False)
    except ValueError as error:
        assert "like_params=False" in str(error)
        got = run(to_optax(ALL[name](0.1), like_params=False), small_tree(), with_params=False)
    assert_close(got, run(tx, small_tree(), with_params=True), 1e-4)


@minopt.optimizer(elementwise=True, slots=("params",))
def lasso(step_size: minopt.kit.Rate):
    return lambda x: x, lambda i, g, x: x - step_size * (g + jnp.sign(x)), lambda x: x


@pytest.mark.parametrize(
    ("opt", "reads_weights"),
    [
        (minopt.clipped(ADAM, global_norm=1.0), False),
        (minopt.guarded(minopt.accumulate(minopt.rmsprop(0.1), 2)), False),
        (minopt.partition({"a": ADAM, "b": minopt.frozen()}, ["a", "b"]), False),
        (minopt.adamw(0.1, weight_decay=0.0), False),
        (from_optax(optax.yogi(0.1)), False),
        (minopt.adamw(0.1, weight_decay=minopt.warmup(0.1, 10)), True),
        (minopt.guarded(minopt.lamb(0.1)), True),
        (minopt.lookahead(ADAM), True),
        (minopt.average_params(ADAM), True),
        (minopt.monitored(ADAM), True),
        (lasso(0.1), True),  # Its derivative with respect to the weights does not show it.
    ],
)
@pytest.mark.sampled(4)
def test_params_are_needed_only_if_the_update_reads_them(opt, reads_weights):
    tx, params = to_optax(opt), [jnp.ones(2), jnp.ones(3)]
    attempt = functools.partial(jax.eval_shape, tx.update, params, tx.init(params))
    if reads_weights:
        with pytest.raises(ValueError, match=r"pass params.*like_params=False"):
            attempt()
    else:
        assert jax.tree.structure(attempt()[1]) == jax.tree.structure(tx.init(params))


def moved_without_params(tx, state, weights, grads):
    def step(run, g):
        updates, state = tx.update(g, run[1])
        assert updates.dtype == g.dtype
        return (optax.apply_updates(run[0], updates), state), None

    return jax.lax.scan(step, (weights, state), grads)[0][0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_without_params_small_half_precision_steps_add_up(dtype):
    grads = jnp.asarray(np.random.default_rng(0).normal(1, size=(100, 64)), dtype).at[:, 0].set(1)
    ours, theirs, ones = to_optax(minopt.adam(1e-3)), optax.adam(1e-3), jnp.ones(64)
    want = moved_without_params(theirs, theirs.init(ones), ones, grads.astype(float))
    got = moved_without_params(ours, ours.init(ones.astype(dtype)), ones.astype(dtype), grads)
    assert got[0] == jnp.asarray(0.9, dtype)
    assert jnp.abs(got - want).max() < 0.3 * jnp.finfo(dtype).eps


def test_without_params_unknown_and_wide_weights_get_the_plain_change():
    tx, half = to_optax(minopt.sgd(2.0**-12)), jnp.ones(2, "bfloat16")
    for params in (jax.eval_shape(lambda: half), jnp.ones(2)):
        assert_same_bits(tx.update(half, tx.init(params))[0], half * -(2.0**-12))


@pytest.mark.parametrize(
    ("opt", "dtype"), [(ADAM, "float32"), (minopt.compact(ADAM, weights=16), "bfloat16")]
)
def test_without_params_a_rounding_that_cannot_be_known_is_refused(opt, dtype):
    params, grads, tx = jnp.ones(9000, "bfloat16"), jnp.ones(9000, dtype), to_optax(opt)
    with pytest.raises(ValueError, match=r"pass params.*like_params=False"):
        tx.update(grads, tx.init(params))
    tx = to_optax(opt, like_params=False)
    assert_close(tx.update(grads, tx.init(params))[0], -params / 10, 0.05)


def test_a_list_that_was_restored_as_a_dict_keeps_each_leafs_moments():
    serialization = client("flax.serialization")
    tx, params = to_optax(minopt.momentum(1.0, 0.5)), list(jnp.arange(11.0))
    state = serialization.msgpack_restore(serialization.to_bytes(tx.init(params)))
    for _ in range(2):
        updates, state = tx.update(params, state, params)
    assert updates == [-1.5 * x for x in params]


@either_form
def test_the_init_of_to_optax_takes_shapes(like_params):
    tx, params = to_optax(ADAM, like_params=like_params), {"w": jnp.ones(2, "bfloat16"), "b": 1.0}
    blank, real = tx.init(jax.eval_shape(lambda: params)), tx.init(params)
    assert_same_bits(*(tx.update(params, state, params) for state in (blank, real)))


@either_form
@pytest.mark.parametrize("trains_all", [False, True])
def test_update_takes_a_whole_equinox_model(like_params, trains_all):
    model = [
        eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)),
        eqx.nn.Dropout(0.5),
        jnp.ones(2),
        jax.random.key(1),
    ]
    trained = eqx.filter(model, [eqx.is_array, eqx.is_array, trains_all, False])

    def after(tx):
        updates, _ = tx.update(trained, tx.init(trained), model)
        return eqx.filter(eqx.apply_updates(model, updates), eqx.is_inexact_array)

    assert_close(
        after(to_optax(minopt.adamw(0.1), like_params=like_params)), after(optax.adamw(0.1))
    )


def test_a_frozen_leaf_needs_no_gradient():
    tx = to_optax(minopt.partition({"a": minopt.sgd(1.0), "b": minopt.frozen()}, ["a", "b"]))
    params = [jnp.ones(())] * 2
    assert tx.update([2.0, None], tx.init(params), params)[0] == [-2, 0]


def test_one_array_may_be_both_frozen_and_filtered_out():
    labels = minopt.by_path({"^frozen": "b"}, default="a")
    tx = to_optax(minopt.partition({"a": ADAM, "b": minopt.frozen()}, labels))
    own = dict.fromkeys(["trained", "frozen"], x := jnp.ones(())) | {"filtered": None}
    updates, _ = tx.update(own | {"frozen": None}, tx.init(own), own | {"filtered": x})
    assert_close(updates, {"trained": -0.1, "frozen": 0.0, "filtered": None})


@pytest.mark.parametrize("with_params", [False, True])
def test_a_trained_leafs_missing_gradient_is_named(with_params):
    tx, params = to_optax(ADAM), {"a": jnp.ones(()), "head": {"w": jnp.ones(())}}
    with pytest.raises(TypeError, match="gradient of head is None.*zeros"):
        tx.update(params | {"head": None}, tx.init(params), params if with_params else None)
    assert tx.update(params | {"head": {"w": 0.0}}, tx.init(params))[0]["head"]["w"] == 0


@either_form
@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no references")
@pytest.mark.sampled(1)
def test_variables_that_hold_references_train_as_with_optax(like_params):
    def trained(tx):
        with nnx.var_defaults(ref=True):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
        return model.kernel[...]

    assert_close(trained(to_optax(ADAM, like_params=like_params)), trained(optax.adam(0.1)))


def test_load_params_ignores_boxes_and_gives_master_copies(tmp_path):
    params = nnx.state(nnx.Linear(1, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    opt, ones = minopt.sgd(1e-3), jax.tree.map(jnp.ones_like, params)
    minopt.save(tmp_path / "run", state := opt.update_fn(0, ones, opt.init_fn(ones)), 1)
    pure = nnx.to_pure_dict(params)
    assert_same_bits(minopt.load_params(tmp_path / "run", pure), nnx.to_pure_dict(ones))
    wide = minopt.load_params(tmp_path / "run", optax.tree.cast(pure, "float32"))
    assert_same_bits(wide, nnx.to_pure_dict(minopt.get_slot(state, "params")))
    with pytest.raises(ValueError, match="bfloat16.*float16"):
        minopt.load_params(tmp_path / "run", optax.tree.cast(pure, "float16"))


def test_set_slot_takes_the_moments_of_each_of_optaxs_groups():
    params = {"a": {"w": jnp.ones(2), "b": jnp.ones(1)}, "c": jnp.full(3, 2.0)}
    tx = optax.partition(dict.fromkeys("xy", optax.adam(0.1)), {"a": "x", "c": "y"})
    groups, state = tx.update(params, tx.init(params))[1].inner_states, ADAM.init_fn(params)
    for group in groups.values():
        state = minopt.set_slot(state, "m", optax.tree.get(group, "mu"))
    assert_close(minopt.get_slot(state, "m"), optax.tree.scale(0.1, params))


def test_shapes_are_refused_only_if_a_slot_would_keep_the_stand_ins():
    shapes, params = jax.ShapeDtypeStruct((2,), "float32"), jnp.full(2, 5.0)
    with pytest.raises(TypeError, match="init needs real ones"):
        to_optax(from_optax(optax.contrib.schedule_free_sgd(0.1))).init(shapes)
    tx = to_optax(minopt.lookahead(minopt.prodigy(), 1))
    assert_close(*(tx.update(params, tx.init(x), params) for x in (shapes, params)))


def test_without_params_only_some_boxed_leaves_may_have_master_copies():
    half = nnx.Linear(2, 2, rngs=nnx.Rngs(0), param_dtype=jnp.bfloat16)
    params = nnx.state(nnx.Sequential(half, nnx.LayerNorm(2, rngs=nnx.Rngs(0))))
    grads, tx = jax.tree.map(jnp.ones_like, params), to_optax(minopt.sgd(0.5))
    assert_same_bits(tx.update(grads, tx.init(params))[0], jax.tree.map(lambda g: -g / 2, grads))


def test_to_optax_takes_rows_and_none_without_params():
    labels = {"table": "train", "base": "keep"}
    tx = to_optax(
        minopt.partition({"train": minopt.sgd(1.0), "keep": minopt.frozen()}, labels),
        like_params=False,
    )
    params = {"table": jnp.ones(3), "base": [jnp.ones(2), jnp.ones(2)]}
    want = {"table": np.array([0, -2, 0]), "base": [np.zeros(2)] * 2}
    for base in (None, params["base"]):
        grads = {"table": minopt.rows([1], [2.0]), "base": base}
        assert_close(tx.update(grads, tx.init(params))[0], want)
