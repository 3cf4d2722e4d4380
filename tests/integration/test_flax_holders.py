"""`get_state` and `set_state` on an `nnx.Optimizer`, a `TrainState`, and optax's wrappers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits, set_mesh
from clients import client
from jax.sharding import AxisType

import minopt
from minopt.interop import get_state, set_state, to_optax

optax, eqx = client("optax"), client("equinox")
linen, nnx = client("flax.linen"), client("flax.nnx")
TrainState = client("flax.training.train_state").TrainState

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
either_form = pytest.mark.parametrize("like_params", [False, True])
OPT = minopt.average_params(minopt.adam(minopt.adjustable("rate", 0.1)), 0.5)
TX = to_optax(OPT)


def nnx_run(tx=TX, seed=0, wrt=nnx.Param, **options):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs, **options), nnx.BatchNorm(4, rngs=rngs))
    return model, nnx.Optimizer(model, tx, wrt=wrt)


@nnx.jit
def nnx_step(model, optimizer):
    def loss(model):
        return jnp.sum(jnp.cos(model(X) - X))

    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model))


def linen_run(tx=TX, start=1.0):
    return TrainState.create(
        apply_fn=None, params={"w": jnp.full(2, start, float), "b": jnp.ones(())}, tx=tx
    )


@jax.jit
def linen_step(run):
    return run.apply_gradients(grads=run.params)


def values(*nodes):
    return [np.array(x[...]) for x in jax.tree.leaves([nnx.state(node) for node in nodes])]


@either_form
def test_nnx_resumes_from_a_file_and_leaves_the_batch_statistics_alone(like_params, tmp_path):
    tx = optax.chain(optax.clip(1.0), to_optax(OPT, like_params=like_params))
    model, optimizer = nnx_run(tx)
    for _ in range(2):
        nnx_step(model, optimizer)
    minopt.save(tmp_path / "run", *get_state(OPT, optimizer, model))

    new_model, new = nnx_run(tx, seed=1)
    variables = jax.tree.leaves((new_model, new), lambda x: isinstance(x, nnx.Variable))
    loaded = minopt.load(tmp_path / "run", like=get_state(OPT, new, new_model)[0])
    assert set_state(new, *loaded, new_model) is new
    assert_same_bits([np.array(x[...]) for x in variables][-1], np.uint32(2))
    assert_same_bits(values(new), values(optimizer))
    assert model.layers[1].mean[...].any() and not new_model.layers[1].mean[...].any()
    nnx_step(model, optimizer)
    nnx_step(new_model, new)
    assert_same_bits(nnx.state(new_model, nnx.Param), nnx.state(model, nnx.Param))


def test_only_what_wrt_selects_is_read_and_written():
    model, optimizer = nnx_run(wrt=nnx.All(nnx.Param, nnx.PathContains("bias")))
    state, i = get_state(OPT, optimizer, model)
    assert [row["path"] for row in minopt.summary(OPT, i, state)] == [
        "layers/0/bias",
        "layers/1/bias",
    ]
    for params in (nnx.state(model), nnx.to_pure_dict(nnx.state(model, optimizer.wrt))):
        assert_same_bits(
            *map(jax.tree.leaves, (get_state(OPT, optimizer, params)[0], state)),
        )
    kernel, sevens = (
        model.layers[0].kernel[...],
        jax.tree.map(lambda x: x + 7, OPT.params_fn(state)),
    )
    set_state(optimizer, minopt.set_params(state, sevens), i, model)
    assert model.layers[0].kernel[...] is kernel and (model.layers[0].bias[...] == 7).all()


def test_a_train_state_resumes_with_its_own_fields_and_compiles_nothing(compilations):
    class WithStatistics(TrainState):
        statistics: Any

    def new_run(start):
        params = {"w": jnp.full(2, start, float)}
        return WithStatistics.create(apply_fn=None, params=params, tx=TX, statistics=start)

    run = linen_step(linen_step(new_run(1.0)))
    resumed = set_state(new_run(5.0), *get_state(OPT, run))
    assert resumed.statistics == 5
    assert_same_bits(*([x.step, x.params, x.opt_state] for x in (resumed, run)))
    state, i = get_state(OPT, run)
    stopped = set_state(run, minopt.adjust(state, rate=0.0), i)
    compilations.clear()
    stopped = linen_step(stopped)
    assert compilations == []
    assert_same_bits(stopped.params, run.params)


@pytest.mark.parametrize(
    ("wrap", "want"),
    [
        (lambda tx: tx, 15),
        (lambda tx: optax.named_chain(("trace", optax.trace(0.5)), ("rule", tx)), 15),
        (lambda tx: optax.masked(tx, {"w": True, "b": True}), 15),
        (lambda tx: optax.inject_hyperparams(lambda c: optax.chain(optax.clip(c), tx))(1.0), 15),
        (lambda tx: optax.MultiSteps(tx, 2), 10),
        (lambda tx: optax.chain(optax.clip(1.0), optax.apply_if_finite(tx, 2)), 10),
    ],
)
def test_flaxs_step_moves_along_unless_it_counts_differently(wrap, want):
    run = linen_run(wrap(TX)).replace(step=10)
    state, i = get_state(OPT, run)
    moved = set_state(run, state, i + 5)
    assert moved.step == want and get_state(OPT, moved)[1] == 5
    assert_same_bits(set_state(moved, state, i).opt_state, run.opt_state)
    assert get_state(OPT, set_state(run.opt_state, state, 3), run.params)[1] == 3


def test_get_state_and_set_state_work_under_jit():
    def edited(state, i):
        return minopt.set_params(state, jax.tree.map(jnp.zeros_like, OPT.params_fn(state))), i + 3

    run = jax.jit(lambda run: set_state(run, *edited(*get_state(OPT, run))))(linen_run())
    assert run.step == run.opt_state["step"] == 3 and not run.params["w"].any()
    model, optimizer = nnx_run()
    nnx.jit(lambda m, o: set_state(o, *edited(*get_state(OPT, o, m)), m))(model, optimizer)
    assert optimizer.step[...] == 3 and not model.layers[0].kernel[...].any()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_weights_from_one_device_get_the_models_shardings(kind):
    model, optimizer = nnx_run(seed=1)
    state, _ = get_state(OPT, optimizer, model)
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,))):
        split = nnx.with_partitioning(nnx.initializers.ones, (None, "d"))
        sharded, new = nnx_run(kernel_init=split)
        before = nnx.state((sharded, new))
        structure, shardings = (
            jax.tree.structure(before),
            [x.sharding for x in jax.tree.leaves(before)],
        )
        set_state(new, state, 4, sharded)
    after = nnx.state((sharded, new))
    assert jax.tree.structure(after) == structure and new.step[...] == 4
    for x, sharding in zip(jax.tree.leaves(after), shardings, strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)
    assert_same_bits(values(sharded), values(model))


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no references")
def test_references_are_read_and_written_in_place():
    with nnx.var_defaults(ref=True):
        (model, optimizer), (new_model, new) = nnx_run(), nnx_run(seed=1)
    optimizer.update(model, nnx_run()[0])
    reference = new_model.layers[0].kernel.get_raw_value()
    state, i = get_state(OPT, optimizer, model)
    set_state(new, state, i, new_model)
    assert_same_bits(values(new_model, new), values(model, optimizer))
    assert_same_bits(reference[...], model.layers[0].kernel[...])
    nnx.update(averaged := nnx.clone(model), minopt.eval_params(state))
    assert_same_bits(values(new_model), values(model))
    assert_close(
        averaged.layers[0].kernel[...], minopt.eval_params(state)["layers"][0]["kernel"][...]
    )


@either_form
@pytest.mark.parametrize("trains_all", [False, True])
def test_a_whole_equinox_model_gives_the_state_of_what_is_trained(like_params, trains_all):
    model = [eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5), jnp.ones(2)]
    params = eqx.filter(model, [eqx.is_array, eqx.is_array, trains_all])
    state, _ = get_state(OPT, to_optax(OPT, like_params=like_params).init(params), model)
    assert state == OPT.init_fn(params)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_the_leaves_of_optaxs_other_groups_are_left_alone(library):
    if library == "nnx" and client("flax").__version__.startswith("0.11."):
        pytest.skip("this Flax cannot hold optax.partition, even without minopt")
    labels = minopt.by_path({"^w$|kernel": "ours"}, default="theirs", strict=False)
    tx = optax.partition({"ours": TX, "theirs": optax.sgd(0.1)}, labels)
    *model, run = nnx_run(tx) if library == "nnx" else [linen_run(tx)]
    state, i = get_state(OPT, run, *model)
    assert len(minopt.summary(OPT, i, state)) == 1
    sevens = jax.tree.map(lambda x: 0 * x + 7, OPT.params_fn(state))
    run = set_state(run, minopt.set_params(state, sevens), i, *model)
    params = nnx.state(*model) if model else run.params
    assert sum(bool((x == 7).all()) for x in jax.tree.leaves(params)) == 1


def test_what_flax_overwrites_with_its_gradient_is_left_alone():
    params = {"params": {"w": jnp.ones(2)}, "_overwrite_with_gradient": {"scale": 3.0}}
    run = TrainState.create(apply_fn=None, params=params, tx=TX)
    assert get_state(OPT, run)[0] == OPT.init_fn(params["params"])
    run = set_state(run, OPT.init_fn({"w": jnp.zeros(2)}), 0)
    assert_close(run.params, params | {"params": {"w": np.zeros(2)}})


def test_a_round_trip_copies_no_large_array():
    run = TrainState.create(apply_fn=None, params={"w": jnp.ones(10_000)}, tx=TX)
    run = linen_step(run)
    state, i = get_state(OPT, run)
    back = set_state(run, minopt.adjust(state, rate=0.5), i)
    large = [{id(x) for x in jax.tree.leaves(tree) if x.size > 1} for tree in (run, state, back)]
    assert large[0] == large[1] == large[2]


def test_get_state_copies_no_average_before_the_first_update():
    run = TrainState.create(apply_fn=None, params={"w": jnp.ones(10_000)}, tx=TX)
    large = {id(x) for x in jax.tree.leaves(get_state(OPT, run)) if x.size > 1}
    assert large <= set(map(id, jax.tree.leaves(run)))


def test_a_tool_that_gets_the_run_itself_names_get_state(tmp_path):
    run = linen_run(optax.MultiSteps(TX, 2))
    for holder in (nnx_run()[1], run, run.opt_state):
        for tool in (
            minopt.eval_params,
            minopt.adjust,
            lambda x: minopt.save(tmp_path / "a", x, 0),
        ):
            with pytest.raises(TypeError, match=r"get_state\(opt, train_state\)"):
                tool(holder)
    with pytest.raises(TypeError, match="state, i = "):
        minopt.eval_params(get_state(OPT, run))


def test_of_several_states_the_error_lists_the_places():
    opt_state = optax.chain(TX, optax.MultiSteps(TX, 2)).init(1.0)
    with pytest.raises(TypeError, match=r"opt_state\[0\] or opt_state\[1\].inner_opt_state"):
        get_state(OPT, opt_state, 1.0)
    assert get_state(OPT, opt_state[1].inner_opt_state, 1.0)[0] == OPT.init_fn(1.0)


def test_mistakes_show_the_right_call_and_change_nothing():
    (model, optimizer), run = nnx_run(), linen_run()
    state, before = get_state(OPT, optimizer, model)[0], values(model, optimizer)
    narrow = nnx_run(param_dtype=jnp.bfloat16)[0]
    attempts = {
        r"the opt of tx = to_optax\(opt\)": [
            lambda: get_state(TX, optimizer, model),
            lambda: get_state(optimizer, model),
        ],
        r"get_state\(opt, optimizer, model\)": [
            lambda: get_state(OPT, optimizer),
            lambda: get_state(OPT, optimizer.opt_state, model),
            lambda: get_state(OPT, run.opt_state),
            lambda: get_state(OPT, run, linen.Dense(2)),
        ],
        r"set_state\(optimizer, state, i, model\)": [
            lambda: set_state(optimizer, state, 1),
            lambda: set_state(optimizer, state, 1, nnx.state(model)),
            lambda: set_state(optimizer.opt_state, state, 1, model),
            lambda: set_state(run, state, 1, model),
        ],
        "expected an nnx.Optimizer": [
            lambda: get_state(OPT, model, optimizer),
            lambda: get_state(OPT, linen_run(optax.sgd(0.1))),
            lambda: set_state((model, optimizer), state, 1),
            lambda: set_state({"params": run.params, "opt_state": run.opt_state}, state, 1),
        ],
        "other parameters": [lambda: set_state(optimizer, state, 1, narrow)],
    }
    for message, calls in attempts.items():
        for call in calls:
            with pytest.raises(TypeError, match=message):
                call()
    assert_same_bits(values(model, optimizer), before)


@pytest.mark.skipif(not hasattr(nnx, "Dict"), reason="this Flax has no nnx.Dict")
def test_a_model_may_be_a_dict_of_modules():
    opt, model = minopt.sgd(1.0), nnx.Dict(head=nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, to_optax(opt), wrt=nnx.Param)
    state, i = get_state(opt, optimizer, model)
    sevens = jax.tree.map(lambda x: 0 * x + 7, opt.params_fn(state))
    set_state(optimizer, minopt.set_params(state, sevens), i, model)
    assert model["head"].bias[...] == 7


def test_a_state_in_the_place_of_the_step_is_told_to_swap_them():
    opt = minopt.sgd(1.0)
    state, opt_state = opt.init_fn(0.0), to_optax(opt).init(0.0)
    for call in (minopt.summary, minopt.hyperparams):
        with pytest.raises(TypeError, match="Swap the state and the step"):
            call(opt, *get_state(opt, opt_state, 0.0))
    with pytest.raises(TypeError, match="Swap the state and the step"):
        set_state(opt_state, 3, state)
    assert set_state(opt_state, state, 3)["step"] == 3
