"""`interop.get_state` and `set_state`, on the states that Flax holds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_close, assert_same_bits, each_optimizer, mixed_tree, set_mesh
from clients import client
from jax.example_libraries import optimizers
from jax.sharding import AxisType

import minopt
from minopt import by_path
from minopt.interop import get_state, set_state, to_optax

optax = client("optax")
linen, nnx = client("flax.linen"), client("flax.nnx")
train_state = client("flax.training.train_state")

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
either_form = pytest.mark.parametrize("like_params", [False, True])
AVERAGED = minopt.average_params(minopt.adam(minopt.warmup(0.1, 10)), 0.5)


def new_model(sharded=False):
    initializer = nnx.initializers.normal()
    if sharded:
        initializer = nnx.with_partitioning(initializer, (None, "d"))
    layers = [
        nnx.Linear(4, 4, kernel_init=initializer, param_dtype=dtype, rngs=nnx.Rngs(0))
        for dtype in (jnp.float32, jnp.bfloat16)
    ]
    return nnx.Sequential(*layers)


def trained(opt, like_params, steps=3, sharded=False):
    model = new_model(sharded)
    optimizer = nnx.Optimizer(model, to_optax(opt, like_params=like_params), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: jnp.sum(jnp.cos(m(X) - 1)))(m)))
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer, step


@either_form
def test_an_nnx_optimizers_state_is_the_triples_own(like_params, tmp_path):
    model, optimizer, _ = trained(AVERAGED, like_params)
    state, step = get_state(AVERAGED, optimizer.opt_state, nnx.state(model))
    assert step == 3 and minopt.hyperparams(AVERAGED, step, state)["step_size"] == pytest.approx(
        0.03
    )
    assert_same_bits(AVERAGED.params_fn(state), nnx.state(model))

    graph, params = nnx.split(new_model())
    by_hand = minopt.make_step(AVERAGED, lambda p: jnp.sum(jnp.cos(nnx.merge(graph, p)(X) - 1)))
    want = AVERAGED.init_fn(params)
    for i in range(3):
        _, want = by_hand(i, want)
    assert_close(minopt.eval_params(state), minopt.eval_params(want), 1e-2)
    assert minopt.eval_params(state)["layers"][1]["kernel"].dtype == jnp.bfloat16

    # Through a file, into shared buffers, and back into a fresh optimizer.
    minopt.save(tmp_path / "run", state, step)
    loaded = minopt.load(tmp_path / "run", AVERAGED.init_fn(nnx.state(model)))
    blank = trained(AVERAGED, like_params, steps=0)[1].opt_state
    restored = set_state(blank, *loaded)
    assert_same_bits(jax.jit(set_state)(blank, state, step), restored)
    # A master copy is dropped where `apply_updates` has rounded a weight to another value.
    assert_close(restored, optimizer.opt_state, 1e-3)


def recipe(labels):
    groups = {"old": AVERAGED, "new": AVERAGED, "frozen": minopt.frozen()}
    return minopt.partition(groups, by_path(labels))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.sampled(1)
def test_unfreezing_on_a_mesh_keeps_the_moments_boxes_and_shardings(kind):
    before, after = (recipe({"/0/": first, "/1/": "old"}) for first in ("frozen", "new"))
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,))):
        model = new_model(sharded=True)
        old, new = (nnx.Optimizer(model, to_optax(o), wrt=nnx.Param) for o in (before, after))
        old.update(model, nnx.state(model))
        params, blank = nnx.state(model), new.opt_state
        state, step = jax.jit(get_state, static_argnums=0)(before, old.opt_state, params)
        carried = minopt.carry_over(state, get_state(after, blank, params)[0])
        new.opt_state = set_state(blank, carried, step)
        assert jax.tree.structure(new.opt_state) == jax.tree.structure(blank)
        for x, was in zip(jax.tree.leaves(new.opt_state), jax.tree.leaves(blank), strict=True):
            assert x.ndim < 2 or x.sharding.is_equivalent_to(was.sharding, x.ndim)
        kept, moments = (o.opt_state["slots"]["m"]["layers"][1] for o in (new, old))
        assert_same_bits(kept, moments)
        new.update(model, nnx.state(model))
    assert new.opt_state["step"][...] == 2


@either_form
def test_a_leaf_that_was_just_frozen_does_not_lose_its_average_silently(like_params):
    before, after = (recipe({"/0/": first, "/1/": "old"}) for first in ("old", "frozen"))
    model, optimizer, _ = trained(before, like_params, steps=2)
    state, step = get_state(before, optimizer.opt_state, params := nnx.state(model))
    blank = trained(after, like_params, steps=0)[1].opt_state
    with pytest.raises(ValueError, match="averaged weights of layers/0/"):
        set_state(blank, minopt.carry_over(state, after.init_fn(params)), step)
    dropped = minopt.by_path({"/0/": -1}, default=None)
    for carried in (
        minopt.carry_over(state, after.init_fn(params), take=dropped),
        minopt.carry_over(state, after.init_fn(minopt.eval_params(state))),
    ):
        assert jax.tree.structure(set_state(blank, carried, step)) == jax.tree.structure(blank)


@either_form
def test_a_masks_function_means_what_it_does_in_the_update(like_params):
    def decays(params):  # With Variables, its paths would end in `value`, and it would fail.
        return jax.tree.map_with_path(lambda path, x: path[-1].key == "kernel", params)

    opt = minopt.adamw(0.1, mask=decays)
    model, optimizer, _ = trained(opt, like_params, steps=0)
    state, step = get_state(opt, optimizer.opt_state, nnx.state(model))
    masks = [row["arguments"]["mask"] for row in minopt.summary(opt, step, state)]
    assert masks == [False, True] * 2
    assert_same_bits(opt.params_fn(state), nnx.state(model))
    assert opt.update_fn(step, nnx.state(model), state) != state


def test_a_linen_train_state_takes_the_models_changed_weights():
    dense = linen.Dense(
        4, kernel_init=linen.with_partitioning(linen.initializers.ones, (None, "d"))
    )
    params, tx = dense.init(jax.random.key(0), X), to_optax(AVERAGED)
    run = train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
    doubled = jax.tree.map(lambda x: 2 * x, params)
    state, step = get_state(AVERAGED, run.opt_state, doubled)
    assert_same_bits((AVERAGED.params_fn(state), minopt.eval_params(state)), (doubled, doubled))
    back = set_state(run.opt_state, state, step)
    jax.jit(lambda s: s, donate_argnums=0)(state)  # Neither side loses its arrays.
    assert_same_bits(back, tx.init(doubled))


@each_optimizer
@either_form
@pytest.mark.sampled(4)
def test_every_state_survives_set_state_and_get_state(name, like_params):
    opt, params = ALL[name](0.1), mixed_tree() | {"large": jnp.ones((3, 3000), jnp.bfloat16)}
    params = jax.tree.map(jnp.asarray, params)

    def there_and_back(params):
        opt_state = to_optax(opt, like_params=like_params).init(params)
        state, step = get_state(opt, opt_state, params)
        shared = opt.init_fn(params)
        return opt_state, set_state(opt_state, state, step), set_state(opt_state, shared, 0)

    first, *others = jax.eval_shape(there_and_back, params)
    assert all(jax.tree.flatten(other) == jax.tree.flatten(first) for other in others)


@either_form
def test_get_state_copies_no_large_array(like_params):
    params = {"w": jnp.ones(10_000), "half": jnp.ones(10_000, "bfloat16")}
    tx = to_optax(opt := minopt.average_params(minopt.prodigy()), like_params=like_params)
    updates, opt_state = tx.update(params, tx.init(params), params)
    params = optax.apply_updates(params, updates)
    held = {id(x) for x in jax.tree.leaves((opt_state, params))}
    large = [x for x in jax.tree.leaves(get_state(opt, opt_state, params)) if x.size > 1]
    new = [x for x in large if id(x) not in held]
    # The other form has weights of its own, so Prodigy's distance from the start is taken anew.
    assert len(large) == 12 and len(new) == (0 if like_params else 1)


def test_set_state_matches_leaves_by_path():
    class Reversed(NamedTuple):
        b: Any
        a: Any

    state = minopt.set_slot(ADAM.init_fn(Reversed(0.0, 0.0)), "m", Reversed(b=2.0, a=1.0))
    assert set_state(TX.init({"a": 0.0, "b": 0.0}), state, 0)["slots"]["m"] == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("opt", "params", "cause"),
    [
        (minopt.momentum(0.1, 0.9), {"w": 1.0}, "by another optimizer"),
        (minopt.sgd(0.1), {"w": 1.0}, "by another optimizer"),
        (minopt.guarded(minopt.adam(0.1)), {"w": 1.0}, "by another optimizer"),
        (minopt.adam(minopt.adjustable("age", 0.1)), {"w": 1.0}, "by another optimizer"),
        (minopt.adam(0.1), {"w": 1.0, "b": 1.0}, "for other parameters"),
        (minopt.adam(0.1), {"w": np.ones(2, "float32")}, "for other parameters"),
        (minopt.adam(0.1), {"w": np.ones((), "float16")}, "for other parameters"),
    ],
)
def test_a_mismatch_names_its_cause_and_not_migrate(opt, params, cause):
    other = to_optax(opt).init(params)
    for attempt in (
        lambda: TX.update({"w": 1.0}, other, {"w": 1.0}),
        lambda: get_state(ADAM, other, {"w": 1.0}),
        lambda: set_state(other, ADAM.init_fn({"w": 1.0}), 0),
    ):
        with pytest.raises(TypeError, match=cause) as error:
            attempt()
        assert "migrate" not in str(error.value)


ADAM = minopt.adam(0.1)
TX, OWN = to_optax(ADAM), to_optax(ADAM, like_params=False)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: get_state(AVERAGED, optax.adam(0.1).init(1.0), 1.0), r"to_optax\(opt\) in it"),
        (lambda: get_state(AVERAGED, TX.init(1.0), 1.0), "another optimizer"),
        (
            lambda: get_state(AVERAGED, to_optax(minopt.sgd(1), like_params=False).init(1.0), 1.0),
            "made by sgd",
        ),
        (lambda: set_state(TX.init(1.0), AVERAGED.init_fn(1.0), 0), "another optimizer"),
        (
            lambda: set_state(TX.init(1.0), minopt.adam(0.1).init_fn(np.ones(2)), 0),
            "other parameters",
        ),
        (
            lambda: set_state(to_optax(AVERAGED).init([1.0]), AVERAGED.init_fn([1.0] * 2), 0),
            "other param",
        ),
        (lambda: set_state(TX.init(1.0), minopt.adam(0.1).init_fn(1.0), -1), "step must be"),
        (lambda: minopt.eval_params(TX.init(1.0)), "interop.get_state"),
        (lambda: minopt.counters(to_optax(AVERAGED).init(1.0)), "interop.get_state"),
        (lambda: minopt.load("run.npz", TX.init(1.0)), "interop.get_state"),
        (lambda: minopt.guarded(optax.sgd(1)), r"from_optax\(tx\)"),
        (lambda: set_state(TX.init({"a": 1.0}), ADAM.init_fn({"c": 1.0}), 0), "slots/m/a"),
        (lambda: get_state(ADAM, TX.init({"a": 1.0}), {"c": 1.0}), "slots/m/a"),
        (
            lambda: set_state(OWN.init({"a": 1.0}), ADAM.init_fn({"c": 1.0}), 0),
            "other param.* a\\.",
        ),
        (lambda: set_state(OWN.init(1.0), AVERAGED.init_fn(1.0), 0), "another optimizer"),
        (lambda: get_state(ADAM, OWN.init({"a": 1.0}), {"c": 1.0}), "'a'.* is missing"),
        (lambda: TX.update(1.0, OWN.init(1.0), 1.0), r"like_params=False.*minopt\.migrate"),
        (lambda: OWN.update(1.0, TX.init(1.0), 1.0), "leave out like_params=False"),
        (lambda: to_optax(optimizers.adam(0.1)), "like_params=False"),
        (lambda: nnx.Optimizer(new_model(), AVERAGED, wrt=nnx.Param), "to_optax"),
    ],
)
def test_mistakes_name_the_way_out(attempt, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        attempt()
