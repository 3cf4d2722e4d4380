"""The real client libraries: none is mocked."""

import pickle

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
    path,
    small_tree,
    train,
)
from clients import client
from jax.example_libraries import optimizers
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import minopt
from minopt.interop import from_optax, to_numpyro, to_optax

optax = client("optax")
ocp = client("orbax.checkpoint")
eqx = client("equinox")
numpyro = client("numpyro")
linen, nnx, serialization = map(client, ("flax.linen", "flax.nnx", "flax.serialization"))
train_state = client("flax.training.train_state")
distributions, infer = client("numpyro.distributions"), client("numpyro.infer")
einstein = client("numpyro.contrib.einstein")

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = np.sin(X[:, :2])
STEPS = 4


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


OURS = minopt.clipped(minopt.adamw(0.05, weight_decay=0.5, mask=matrices), global_norm=0.5)
THEIRS = optax.chain(
    optax.clip_by_global_norm(0.5), optax.adamw(0.05, weight_decay=0.5, mask=matrices)
)


def error(prediction):
    return jnp.mean((prediction - Y) ** 2)


def through_triple(opt, params, loss):
    step, state = minopt.make_step(opt, loss), opt.init_fn(params)
    for i in range(STEPS):
        _, state = step(i, state)
    return opt.params_fn(state)


def test_a_linen_model_trains_as_with_optax():
    model = linen.Sequential([linen.Dense(4), linen.tanh, linen.Dense(2)])
    params = model.init(jax.random.key(0), X)

    def loss(p):
        return error(model.apply(p, X))

    def through_train_state(tx):
        state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
        for _ in range(STEPS):
            state = step(state)
        return state.params

    want = through_train_state(THEIRS)
    assert loss(want) < loss(params)
    assert_close(
        [through_train_state(to_optax(OURS)), through_triple(OURS, params, loss)], [want] * 2
    )


def test_an_nnx_model_trains_as_with_optax():
    def new_model():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))

    def through_optimizer(tx):
        model = new_model()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(STEPS):
            step(model, optimizer)
        return nnx.state(model)

    graph, params = nnx.split(new_model())
    direct = through_triple(OURS, params, lambda p: error(nnx.merge(graph, p)(X)))
    assert_close([through_optimizer(to_optax(OURS)), direct], [through_optimizer(THEIRS)] * 2)


def test_an_equinox_model_trains_as_with_optax():
    params, rest = eqx.partition(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), eqx.is_array)

    def loss(p):
        return error(jax.vmap(eqx.combine(p, rest))(X))

    # optax takes a callable model's mask for a function, so this test goes without one.
    ours, theirs = minopt.adam(0.05), by_hand(optax.adam(0.05))
    got = [through_triple(opt, params, loss) for opt in (ours, by_hand(to_optax(ours)))]
    assert_close(got, [through_triple(theirs, params, loss)] * 2)


@each_optimizer
@pytest.mark.sampled(4)
def test_to_optax_follows_the_triple(name):
    opt, params = ALL[name](0.1), small_tree()
    grads = [gradients(params, i) for i in range(4)]
    assert_close(path(by_hand(to_optax(opt)), params, grads), path(opt, params, grads), 1e-4)


def test_to_optax_honours_changed_parameters_and_keeps_a_master_copy():
    tx = to_optax(minopt.adamw(1.0, weight_decay=0.5))
    assert tx.update(0.0, tx.init(1.0), 8.0)[0] == -4
    tx = to_optax(minopt.adamw(1.0, weight_decay=0.5), like_params=False)
    assert tx.update(0.0, tx.init(1.0))[0] == -0.5
    slow = by_hand(to_optax(minopt.sgd(1e-3)))
    assert path(slow, jnp.bfloat16(1), [1.0] * 100)[-1] == jnp.bfloat16(0.9)
    with pytest.raises(TypeError, match="'b'"):
        tx.update({"b": 1.0}, tx.init({"a": 1.0}))


@pytest.mark.parametrize(
    "opt",
    [
        minopt.adam(minopt.cosine_decay(0.05, 1500)),
        minopt.sm3(0.3),
        minopt.accumulate(
            minopt.lookahead(minopt.adam(minopt.cosine_decay(0.1, 750))),
            2,
            skip=minopt.skip_not_finite,
        ),
    ],
    ids=["adam", "sm3", "wrappers"],
)
@pytest.mark.sampled(1)
def test_svi_recovers_a_known_posterior_with_one_trace(opt):
    data = jnp.array([1.0, 2.0, 3.0])

    def model():
        mean = numpyro.sample("mean", distributions.Normal())
        numpyro.sample("data", distributions.Normal(mean), obs=data)

    svi = infer.SVI(model, infer.autoguide.AutoNormal(model), to_numpyro(opt), infer.Trace_ELBO(32))
    state, traces = svi.init(jax.random.key(0)), []
    step = jax.jit(lambda state: (traces.append(1), svi.stable_update(state)[0])[1])
    for _ in range(1500):
        state = step(state)
    assert len(traces) == 1
    assert_close(svi.get_params(state), {"mean_auto_loc": 1.5, "mean_auto_scale": 0.5}, 0.03)


def abstract(state):
    return jax.tree.map(ocp.utils.to_shape_dtype_struct, state)


@pytest.mark.parametrize("renamed", ["large", "b"])
def test_orbax_restores_a_sharded_state_and_refuses_a_rename(tmp_path, renamed):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    opt = minopt.accumulate(
        minopt.clipped(minopt.adam(0.1), value=1), 2, skip=minopt.skip_not_finite
    )

    def placed(params):
        specs = jax.tree.map(
            lambda x: NamedSharding(mesh, PartitionSpec(*["d"] * (x.size > 99))), params
        )
        state = train(opt, params, 3)
        return jax.device_put(state, minopt.state_shardings(state, specs))

    params = small_tree() | {"large": jnp.ones((400, 100)), "a/b.c": jnp.ones((400, 100))}
    state = placed(params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        restored = checkpointer.restore(tmp_path / "run", abstract(state))
        assert_same_bits(restored, state)
        assert [x.sharding for x in jax.tree.leaves(restored)] == [
            x.sharding for x in jax.tree.leaves(state)
        ]
        params[renamed + "2"] = params.pop(renamed)
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "run", abstract(placed(params)))


def test_an_orbax_checkpoint_of_jaxs_state_comes_over(tmp_path):
    params, old, new = small_tree(), optimizers.adam(0.1), minopt.adam(0.1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(old, params, 2))
        restored = checkpointer.restore(tmp_path / "run", old.init_fn(params))
    state = minopt.pack_optimizer_state(
        optimizers.unpack_optimizer_state(restored), like=new.init_fn(params)
    )
    assert_close(train(new, params, 4, state, 2), train(new, params, 4))


def test_to_optax_keeps_a_frozen_infinity():
    assert path(by_hand(to_optax(minopt.frozen())), -np.inf, [1.0]) == [-np.inf]


def test_flax_serializes_packed_state_as_it_does_jaxs():
    ours, theirs = (m.adam(0.1).init_fn(small_tree()) for m in (minopt, optimizers))
    stored = serialization.to_bytes(ours.packed_state)
    assert stored == serialization.to_bytes(theirs.packed_state)
    assert ours._replace(packed_state=serialization.from_bytes(ours.packed_state, stored)) == ours


def test_to_optax_takes_extra_arguments():
    tx = to_optax(minopt.sgd(0.5))
    assert tx.update(1.0, tx.init(0.0), 0.0, value=3.0)[0] == -0.5


def test_from_optaxs_weights_outlive_a_donation():
    opt = from_optax(optax.sgd(0.1))
    state = opt.init_fn(jnp.ones(3))
    best = opt.params_fn(state)
    minopt.make_step(opt, jnp.sum)(0, state)
    assert best.sum() == 3


def test_stein_vi_follows_numpyros_own_optimizer():
    def model():
        numpyro.sample("x", distributions.Normal(3.0))

    def run(optim):
        guide = infer.autoguide.AutoNormal(model)
        stein = einstein.SteinVI(model, guide, optim, einstein.RBFKernel(), num_stein_particles=3)
        return stein.run(jax.random.key(0), 5, progress_bar=False).params

    assert_close(run(to_numpyro(minopt.adam(0.1))), run(numpyro.optim.Adam(0.1)), 1e-4)


def test_widths_that_orbax_restored_are_changed_by_carry_over(tmp_path):
    x = jnp.ones((96, 96))
    eight, sixteen = (minopt.compact(minopt.adam(0.1), moments=bits) for bits in (8, 16))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", eight.update_fn(0, x, eight.init_fn(x)))
        own = checkpointer.restore(tmp_path / "run", eight.init_fn(x))
    assert_close(minopt.get_slot(minopt.carry_over(own, sixteen.init_fn(x)), "m"), x / 10, 0.01)


CLIPPED = minopt.clipped(minopt.adamw(0.1), global_norm=1.0)
GROUPS = minopt.partition({"a": CLIPPED, "b": minopt.frozen()}, {"w": "a", "h": "a", "f": "b"})
BRANCHING = {
    "guarded": minopt.guarded(CLIPPED),
    "accumulate": minopt.accumulate(CLIPPED, 2, skip=minopt.skip_not_finite),
    "guard_outside": minopt.guarded(minopt.accumulate(CLIPPED, 2)),
    "guard_inside": minopt.accumulate(minopt.guarded(minopt.lookahead(CLIPPED, 2)), 2),
    "averaged": minopt.average_params(minopt.guarded(GROUPS), 0.5),
    "narrow_total": minopt.accumulate(minopt.guarded(GROUPS), 2, accumulator_dtype="bfloat16"),
}


@pytest.mark.parametrize("name", BRANCHING)
@pytest.mark.sampled(3)
def test_a_branching_wrapper_takes_the_triples_steps_through_to_optax(name):
    opt, params = BRANCHING[name], {"w": jnp.ones(3), "h": jnp.ones(2, "bfloat16"), "f": 1.0}
    tx, state = to_optax(opt), opt.init_fn(params)
    params, opt_state, update = opt.params_fn(state), tx.init(params), jax.jit(tx.update)
    for i, size in enumerate([1.0, -3.0, np.nan, 2.0, 0.5, 4.0]):
        grads = jax.tree.map(lambda x, size=size: size * x, params)
        state = opt.update_fn(i, grads, state)
        updates, opt_state = update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        assert_close(params, opt.params_fn(state))
    got = minopt.interop.get_state(opt, opt_state, params)[0]
    for slot in minopt.slot_names(state):
        assert_close(minopt.get_slot(got, slot), minopt.get_slot(state, slot))


def test_accumulate_makes_no_copy_of_the_weights_through_to_optax():
    tx, params = to_optax(minopt.accumulate(minopt.adamw(0.1), 8)), [jnp.ones((100, 100))] * 8

    def step(params, opt_state, grads):
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2 * params[0].nbytes + 4096


@pytest.mark.parametrize("method", ["update", "stable_update"])
def test_svi_gives_the_loss_to_a_rule_that_wants_it(method):
    def model():
        numpyro.sample("x", distributions.Normal(3.0))

    optim = pickle.loads(
        pickle.dumps(to_numpyro(minopt.sgd(minopt.product(0.01, minopt.given("loss")))))
    )
    svi = infer.SVI(model, infer.autoguide.AutoDelta(model), optim, infer.Trace_ELBO())
    state = svi.init(jax.random.key(0))
    x = svi.get_params(state)["x_auto_loc"]
    state, loss = getattr(svi, method)(state)
    assert_close(svi.get_params(state)["x_auto_loc"], x - 0.01 * loss * (x - 3))


@pytest.mark.parametrize(("saved", "wanted"), [(8, 16), (16, 8)])
def test_orbax_does_not_cast_codes(saved, wanted, tmp_path):
    old, new = (
        minopt.compact(minopt.momentum(0.1, 0.9), moments=n).init_fn(jnp.ones(9024))
        for n in (saved, wanted)
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", old)
        assert_same_bits(checkpointer.restore(tmp_path / "run", old), old)
        with pytest.raises(ValueError, match="scales"):
            checkpointer.restore(tmp_path / "run", new)
