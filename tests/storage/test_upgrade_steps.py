"""The changelog's steps for stored states and for counts run as they are written."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits, finish, python, train
from changelog import functions, step
from clients import require
from golden_trees import nnx, ocp, optax, train_state
from jax.example_libraries import optimizers

import minopt
from minopt import kit
from minopt.interop import get_state, set_state, to_optax

ADAM = minopt.adam(0.1)
WEIGHTS = {"w": np.arange(8.0, dtype="float32").reshape(4, 2)}


def sharded_run():
    """A state that is spread over all the devices that this process has."""
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
    state = ADAM.init_fn(jax.device_put(WEIGHTS, rows))
    return {"state": state, "key": jax.random.key(3), "epoch": 2}


def open_on_two_devices(path):
    """Runs in a new process."""
    like = jax.tree.map(lambda x: 0 if type(x) is int else jnp.zeros_like(x), sharded_run())
    with ocp.StandardCheckpointer() as checkpointer:
        names = vars(functions()) | {"like": like, "checkpointer": checkpointer, "path": path}
        run = step("minopt.migrate(like, restore_as_stored(checkpointer, path))", **names)
    assert len(ADAM.params_fn(run["state"])["w"].devices()) == 2
    assert_same_bits(run, sharded_run())


@pytest.mark.sampled(0)
def test_an_orbax_checkpoint_of_four_devices_opens_on_two(tmp_path):
    require("flax.nnx")  # The other process imports it, and cannot skip this test.
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", sharded_run())
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    finish(python(__file__, tmp_path / "run", env=two))


def blocks(dtype):
    """So many that a short search cannot find which leaves shared a buffer."""
    block = {"bias": np.ones(2), "kernel": np.ones((2, 1))}
    return {f"b{n}": jax.tree.map(lambda x, n=n: jnp.array(n * x, dtype), block) for n in range(6)}


def two_groups(rule):
    labels = minopt.by_path({"bias": "a"}, default="b")
    return minopt.partition({"a": rule(0.1), "b": rule(0.2)}, labels)


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
        checkpointer.wait_until_finished()
        return functions().restore_as_stored(checkpointer, folder / "run")


def refused(like, stored):
    message = r"(?s)which group.*set_state\(tx.init.*Stored states"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=message):
        patch.setattr("minopt._storage.migrations._SEARCH_LIMIT", 100)
        minopt.migrate(like, stored)


@pytest.mark.parametrize(("rule", "dtype"), [(minopt.adam, "float32"), (minopt.sgd, "bfloat16")])
def test_groups_that_cannot_be_told_apart_have_a_way_out(rule, dtype, tmp_path):
    require("optax")
    opt, params = two_groups(rule), blocks(dtype)
    state = train(opt, params, 1)
    old = set_state(to_optax(opt, like_params=False).init(params), state, 1)
    stored, like = through_orbax(old, tmp_path), to_optax(opt).init(params)
    refused(like, stored)
    migrated = functions().migrate_opt_state(opt, opt.params_fn(state), stored)
    assert_same_bits(migrated, set_state(like, state, 1))


def test_a_train_state_with_such_groups_has_a_way_out(tmp_path):
    opt, params = two_groups(minopt.adam), blocks("float32")
    old, fresh = (
        train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
        for tx in (to_optax(opt, like_params=False), to_optax(opt))
    )
    state = train(opt, params, 1)
    stored = through_orbax(set_state(old, state, 1), tmp_path)
    refused(fresh, stored)
    migrated = functions().migrate_train_state(opt, fresh, stored)
    assert_close(migrated, set_state(fresh, state, 1), 0)


def test_an_nnx_optimizer_with_such_groups_has_a_way_out(tmp_path):
    if not hasattr(nnx, "Dict"):
        pytest.skip("this Flax has no nnx.Dict")
    opt = two_groups(minopt.adam)

    def run(like_params):
        layers = [nnx.Dict(jax.tree.map(nnx.Param, x)) for x in blocks("float32").values()]
        model = nnx.List(layers)
        return model, nnx.Optimizer(model, to_optax(opt, like_params=like_params), wrt=nnx.Param)

    (old_model, old), (model, optimizer) = run(False), run(True)
    old.update(old_model, nnx.state(old_model))
    stored = through_orbax(nnx.state((old_model, old)), tmp_path)
    refused(nnx.state((model, optimizer)), stored)
    functions().migrate_nnx(opt, model, optimizer, stored)
    (got, i), (want, _) = get_state(opt, optimizer, model), get_state(opt, old, old_model)
    assert_same_bits(minopt.state_dict(got), minopt.state_dict(want))
    assert i == optimizer.step[...] == 1


def test_a_read_only_checkpoint_is_replaced_after_chmod(tmp_path):
    minopt.save(path := tmp_path / "run", state := ADAM.init_fn(1.0), 0)
    path.chmod(0o444)
    step("os.chmod(path, 0o644)", os=os, path=path)
    minopt.save(path, state, 5)
    assert minopt.load(path, state)[1] == 5


def test_the_old_counters_have_counterparts_without_a_count_and_in_groups():
    momentum = minopt.momentum(0.1, 0.9)
    groups = minopt.partition({"head": ADAM, "rest": momentum}, ["head", "rest"])
    for opt, line in [
        (minopt.guarded(momentum), 'counters(state)["gradient_step"]'),
        (minopt.guarded(groups), 'counters(state)["gradient_step"]'),
        (ADAM, 'counters(state)["update_count"]'),
        (groups, 'counters(state)["head/update_count"]'),
    ]:
        assert step(line, state=train(opt, [1.0, 2.0], 3)) == 3


def weights_after(opt, steps, before=lambda i, state: state):
    """A run with the gradients 1, 2, 3 and so on, which passes these `steps` for `i`."""
    init, update, get_params = opt
    state = init(jnp.ones(2))
    for n, i in enumerate(steps):
        state = update(i, jnp.full(2, n + 1.0), before(n, state))
    return get_params(state)


def test_set_step_restarts_bias_correction_and_keeps_the_moments():
    @kit.wrapper
    def passing(inner):
        def update(i, grads, state, own):
            names = {"inner": inner, "i": i, "grads": grads, "state": state}
            return step("inner.update(i, grads, state)", **names), own

        return lambda params: (inner.init(params), {}), update

    def restart(n, state):
        return step("state = set_step(state, 0)", state=state) if n == 2 else state

    got = weights_after(passing(ADAM), range(3), restart)
    assert_close(got, weights_after(optimizers.adam(0.1), [0, 1, 0]))


def test_set_step_sets_the_count_of_a_running_rule_unless_it_is_left_out():
    def jump(n, state):
        return step("state = set_step(state, n)", state=state, n=50) if n == 1 else state

    assert_close(weights_after(ADAM, [0, 1], jump), weights_after(optimizers.adam(0.1), [0, 50]))
    assert_close(weights_after(ADAM, [0, 1]), weights_after(optimizers.adam(0.1), [0, 1]))


def test_a_wrapper_with_a_clock_takes_the_outer_step_as_given():
    @kit.wrapper(clock="ticks")
    def recording(inner, step: kit.Number):
        def update(i, grads, state, own):
            return inner.update(i, grads, state), {"ticks": i + 1, "seen": step}

        return lambda params: (inner.init(params), {"ticks": 0, "seen": 0.0}), update

    init, update, _ = recording(ADAM, step('given("step")'))
    names = {"opt_update": update, "i": 40, "grads": 1.0, "state": init(0.0)}
    state = step("opt_update(i, grads, state, step=i)", **names)
    assert [minopt.counters(state)[name] for name in ("ticks", "seen")] == [1, 40]


def test_a_whole_state_is_indexed_around_its_count():
    state = ADAM.update_fn(0, WEIGHTS, ADAM.init_fn(WEIGHTS))
    row = {"w": WEIGHTS["w"][2]}
    line = "jax.tree.map(lambda x: x[k] if x.ndim else x, state)"
    got = ADAM.update_fn(1, row, step(line, jax=jax, k=2, state=state))
    assert_close(
        ADAM.params_fn(got)["w"], ADAM.params_fn(ADAM.update_fn(1, WEIGHTS, state))["w"][2]
    )


def test_to_optax_takes_the_counterparts_of_triples_from_the_module_of_jax():
    peer, own = optax.adam(0.1), minopt.optimizer(optimizers.adam.__wrapped__)
    want, _ = peer.update(WEIGHTS, peer.init(WEIGHTS))
    for tx in (step("to_optax(minopt.adam(lr))", lr=0.1), to_optax(own(0.1))):
        assert_close(tx.update(WEIGHTS, tx.init(WEIGHTS), WEIGHTS)[0], want)


def test_to_optax_takes_a_rule_that_computes_its_weights_without_params():
    require("optax")
    halves = minopt.optimizer(lambda: (lambda x: x / 2, lambda i, g, x: x - g, lambda x: 2 * x))
    tx = step("to_optax(opt, like_params=False)", opt=halves())
    names = {"tx": tx, "grads": jnp.ones(()), "opt_state": tx.init(jnp.ones(()))}
    updates, _ = step("tx.update(grads, opt_state)", **names)
    assert updates == -2


if __name__ == "__main__":
    open_on_two_devices(sys.argv[1])


RAMP = minopt.guarded(minopt.sgd(minopt.warmup(1.0, 100)))


def test_none_in_place_of_a_constant_i_lets_a_guards_schedule_advance():
    state, names = RAMP.init_fn(0.0), {"opt_update": RAMP.update_fn, "grads": 1.0}
    for _ in range(3):
        state = step("state = opt_update(None, grads, state)", state=state, **names)
    assert_close(RAMP.params_fn(state), -0.03)


def test_a_guards_clock_and_the_step_of_to_optax_move_together():
    tx = to_optax(RAMP)
    names = {"opt_state": tx.init(0.0), "state": RAMP.init_fn(0.0), "n": 50}
    opt_state = step("set_state(opt_state, set_step(state, n), n)", **names)
    assert tx.update(1.0, opt_state, 0.0)[0] == -0.5


def test_replacing_the_packed_arrays_keeps_the_count():
    state = train(ADAM, WEIGHTS, 3)
    names = {"state": state, "packed": jax.tree.map(jnp.copy, state.packed_state)}
    state = step("state = state._replace(packed_state=packed)", **names)
    assert minopt.counters(state)["update_count"] == 3


def test_a_rule_that_rolls_runs_without_elementwise_from_its_old_state():
    def rolling():
        return lambda x: x, lambda i, g, x: x - jnp.roll(g, 1), lambda x: x

    old, new = (kit.optimizer(elementwise=x, slots=("params",))(rolling)() for x in (True, None))
    params, grads = [np.zeros(2, "f")] * 2, [np.array([1.0, 2.0]), np.array([3.0, 4.0])]
    state = step("carry_over(state, like)", state=old.init_fn(params), like=new.init_fn(params))
    assert_close(new.params_fn(new.update_fn(0, grads, state)), [-g[::-1] for g in grads])


@pytest.mark.parametrize(
    ("code", "make"),
    [
        ("compact(from_optax(tx), moments=32)", lambda: optax.rmsprop(0.1, centered=True)),
        ("lookahead(from_optax(tx), reset_state=False)", lambda: optax.adam(lambda i: 0.1)),
    ],
    ids=["compact", "lookahead"],
)
def test_a_refused_nesting_around_optax_has_a_line_that_takes_optaxs_steps(code, make):
    opt, plain = step(code, tx=make()), minopt.interop.from_optax(make())
    assert_close(*(x.params_fn(train(x, WEIGHTS, 2)) for x in (opt, plain)))


@pytest.mark.parametrize("flatten", [False, True])
def test_optaxs_counters_start_anew_with_a_take_of_minus_one(flatten):
    opt = minopt.interop.from_optax((optax.flatten if flatten else optax.chain)(optax.adam(0.1)))
    state, like = train(opt, WEIGHTS, 2), opt.init_fn(WEIGHTS | {"b": np.ones(2, "f")})
    assert step("carry_over(state, like, take=-1)", state=state, like=like) == like


def test_the_average_of_optaxs_schedule_free_follows_from_its_slots():
    opt = minopt.interop.from_optax(optax.contrib.schedule_free_adamw(0.5))
    state = opt.init_fn({"w": 1.0})
    for i in range(5):
        state = opt.update_fn(i, {"w": 1.0}, state)
    slot = 'minopt.get_slot(state, "z")'
    code = f"jax.tree.map(lambda y, z: (y - (1 - b1) * z) / b1, get_params(state), {slot})"
    average = step(code, jax=jax, b1=0.9, get_params=opt.params_fn, state=state)
    assert_close(average, {"w": -0.5}, 1e-4)
