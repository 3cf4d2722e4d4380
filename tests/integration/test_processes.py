"""Two processes on loopback train one model, and resume it through Orbax."""

import socket
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, finish, python
from clients import client
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import minopt

ocp = client("orbax.checkpoint")

# Each matrix of the stack has its owner in one process or the other.
RULE = minopt.muon(0.01, axes={"w": None, "stack": "bio", "b": None, "s": None})
OPT = minopt.accumulate(minopt.clipped(RULE, global_norm=1.0), 2)
PARAMS = {
    "w": np.full((256, 128), 0.01, "float32"),
    "stack": np.random.default_rng(0).normal(size=(3, 8, 4)).astype("float32"),
    "b": np.zeros(128, "float32"),
    "s": np.float32(1),
}


def loss(p, x):
    other = jnp.mean(jnp.tanh(x[:, :8] @ p["stack"]) ** 2)
    return other + jnp.mean((p["s"] * jnp.tanh(x @ p["w"] + p["b"]) - x[:, :128]) ** 2)


def run(state, steps, place=jnp.asarray, **shardings):
    step = jax.jit(lambda i, state, x: minopt.make_step(OPT, loss)(i, state, x)[1], **shardings)
    for i in steps:
        batch = np.random.default_rng(i).normal(size=(8, 256)).astype("float32")
        state = jax.block_until_ready(step(i, state, place(batch)))
    return state


def worker(address, rank, folder):
    jax.distributed.initialize(
        address, 2, rank, initialization_timeout=120, coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    rows, whole = NamedSharding(mesh, PartitionSpec("d")), NamedSharding(mesh, PartitionSpec())
    stack = NamedSharding(mesh, PartitionSpec(None, "d"))
    shardings = minopt.state_shardings(
        jax.eval_shape(OPT.init_fn, PARAMS), {"w": rows, "stack": stack, "b": whole, "s": whole}
    )
    init = jax.jit(OPT.init_fn, out_shardings=shardings)

    def place(x):
        return jax.make_array_from_callback(x.shape, rows, x.__getitem__)

    state = run(init(PARAMS), range(3), place, out_shardings=shardings)
    with pytest.raises(ValueError, match="Orbax"):
        minopt.save(folder / "refused", state, 3)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(folder / "orbax", init(PARAMS))
    state = run(state, range(3, 6), place, out_shardings=shardings)
    minopt.save(folder / f"gathered{rank}", jax.jit(lambda s: s, out_shardings=whole)(state), 6)
    resume_after_a_nan(folder / f"skipped{rank}", whole)


def resume_after_a_nan(file, whole):
    """NaN is unequal to itself, so any check that the processes agree on a value would fail."""
    opt = minopt.monitored(minopt.guarded(minopt.adam(0.1)))
    params = {"w": np.ones(3, "float32"), "key": jax.random.key(0)}

    def skipped():
        return opt.update_fn(0, {"w": jnp.full(3, jnp.nan), "key": None}, opt.init_fn(params))

    state = jax.jit(skipped, out_shardings=whole)()
    minopt.save(file, state, 1)
    with mock.patch.object(multihost_utils, "process_allgather", side_effect=AssertionError):
        loaded, _ = minopt.load(file, state)
        weights = minopt.load_params(file, opt.params_fn(state))
        edited = minopt.set_slot(loaded, "m", {"w": np.full(3, np.nan, "float32"), "key": None})
    assert all(x.sharding == whole for x in jax.tree.leaves((loaded, weights, edited)))
    assert loaded == state and np.isnan(minopt.counters(loaded)["grad_norm"])


@pytest.mark.sampled(0)
def test_two_processes_train_and_resume_as_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    workers = [python(__file__, address, rank, tmp_path, env=env) for rank in (0, 1)]
    try:
        for process in workers:
            finish(process, seconds=180)
    finally:
        for process in workers:
            process.kill()
    want = run(OPT.init_fn(PARAMS), range(6))
    for rank in (0, 1):
        assert_close(minopt.load(tmp_path / f"gathered{rank}", want)[0], want, 1e-4)
    assert not (tmp_path / "refused").exists()


if __name__ == "__main__":
    worker(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
