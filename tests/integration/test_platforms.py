"""What each platform is given to compile, and that each platform's arithmetic is right.

Lowering needs no device or plugin. `make accelerators` runs the real compilers.
"""

import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ROOT, assert_close, set_mesh
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from platforms import pretending

import minopt
from minopt._numerics.when import when

ADAM = minopt.adam(0.1)
PARAMS = {"w": np.ones((3, 2), "float32"), "b": np.arange(2, dtype="float32")}
SKIPPING = minopt.accumulate(ADAM, 1, skip=minopt.skip_not_finite)

# An optimizer, and its (branches, loops) on a GPU and on a TPU.
CONTROL_FLOW = {
    "adam": (ADAM, (0, 0), (0, 0)),
    "clipped": (minopt.clipped(ADAM, value=1, leaf_norm=1, global_norm=1), (0, 0), (0, 0)),
    "smoothed": (minopt.average_params(minopt.ema(minopt.trace(ADAM, 0.9), 0.9)), (0, 0), (0, 0)),
    "partition": (minopt.partition({0: ADAM, 1: minopt.sgd(1)}, {"w": 0, "b": 1}), (0, 0), (0, 0)),
    "accumulate": (minopt.accumulate(ADAM, 4), (0, 1), (2, 0)),
    "accumulate 1": (minopt.accumulate(ADAM, 1), (0, 0), (0, 0)),
    "skipping": (SKIPPING, (0, 1), (2, 0)),
    "guarded": (minopt.guarded(minopt.clipped(ADAM, global_norm=1)), (0, 0), (1, 0)),
    "guarded loop": (minopt.guarded(minopt.lookahead(ADAM)), (0, 2), (2, 0)),
    "lookahead": (minopt.lookahead(ADAM), (0, 1), (1, 0)),
    "soap": (minopt.soap(0.1), (0, 1), (1, 0)),
}


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    """A TPU's `when` is the CPU's."""
    with pretending(request.param):
        yield


def lowered(opt, platform):
    def step(i, state):
        return opt.update_fn(i, opt.params_fn(state), state)

    traced = jax.jit(step).trace(0, jax.eval_shape(opt.init_fn, PARAMS))
    return traced.lower(lowering_platforms=(platform,))


def control_flow(lowering):
    """Counts branches and loops. A choice of platform leaves a case that is a constant's."""
    counts = {"stablehlo.case": 0, "stablehlo.while": 0}

    def visit(operation):
        chooses_platform = operation.name == "stablehlo.case" and (
            len(operation.regions) == 1 or operation.operands[0].owner.name == "stablehlo.constant"
        )
        if operation.name in counts and not chooses_platform:
            counts[operation.name] += 1
        for block in (block for region in operation.regions for block in region):
            for inner in block:
                visit(inner.operation)

    visit(lowering.compiler_ir().operation)
    return tuple(counts.values())


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_a_gpu_and_a_tpu_get_only_the_expected_branches_and_loops(name):
    opt, on_gpu, on_tpu = CONTROL_FLOW[name]
    gpu = lowered(opt, "cuda")
    assert control_flow(gpu) == on_gpu
    assert "optimization_barrier" not in gpu.as_text()
    if name != "soap":  # A TPU's eigh has loops of its own.
        assert control_flow(lowered(opt, "tpu")) == on_tpu


def test_the_cpu_hides_its_offsets():
    cpu = lowered(ADAM, "cpu")
    assert control_flow(cpu) == (0, 0) and "optimization_barrier" in cpu.as_text()


def test_soap_gives_a_cpu_one_matrix_at_a_time():
    """Batches of them can hang jaxlib's thread pool."""
    opt, params = minopt.soap(0.1), np.ones((5, 3, 3), "float32")
    update = jax.jit(jax.vmap(lambda x: opt.update_fn(0, x, opt.init_fn(x))))
    calls = re.findall(r"syevd.*? : \(tensor<(.*?)>", update.lower(params).as_text())
    assert set(calls) == {"3x3xf32"}


def test_nothing_asks_for_the_default_backend():
    assert not [f for f in (ROOT / "minopt").rglob("*.py") if "default_backend" in f.read_text()]


@pytest.mark.parametrize("wrap", [functools.partial(minopt.accumulate, every=4), minopt.lookahead])
def test_the_cpu_copies_no_state_around_a_branch(wrap):
    opt, x = wrap(minopt.sgd(0.1)), jax.ShapeDtypeStruct((256, 256), "float32")
    update = jax.jit(opt.update_fn, donate_argnums=2)
    text = update.lower(0, x, jax.eval_shape(opt.init_fn, x)).compile().as_text()
    assert not re.search(r"f32\[256,256\]\S* copy\(", text[text.index("ENTRY") :])


def test_a_guard_stores_no_array_of_a_parameters_size():
    opt, x = minopt.guarded(ADAM), jax.ShapeDtypeStruct((512, 512), "float32")
    update = jax.jit(opt.update_fn, donate_argnums=2).lower(0, x, jax.eval_shape(opt.init_fn, x))
    assert update.compile().memory_analysis().temp_size_in_bytes < x.size / 2


def read_then_clear(due, x, rate):
    """Closes over `rate`, and carries an integer and a key."""

    def step(v):
        return v | {"x": jnp.sin(v["x"] * rate) + v["sum"], "n": v["n"] + 1}

    def clear(v):
        return v | {"sum": jnp.zeros_like(v["sum"])}

    value = {"x": x, "sum": x * x, "n": jnp.int32(0), "key": jax.random.key(0)}
    new = when(due, step, value, then=clear)
    return new["x"] + 2 * new["sum"] + new["n"]


def by_masks(due, x, rate):
    return jnp.where(due, jnp.sin(x * rate) + x * x + 1, x + 2 * x * x)


def scanned(f):
    def run(due, x, rate):
        return lax.scan(lambda x, d: (f(d, x, rate), None), x, jnp.stack([due, ~due]))[0]

    return run


def gradient(f):
    return jax.grad(lambda *args: f(*args).sum(), (1, 2))


def sharded(f):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=(P(), P("d"), P()), out_specs=P("d"))


TRANSFORMS = {
    "plain": lambda f: f,
    "forward": lambda f: jax.jacfwd(f, (1, 2)),
    "reverse": gradient,
    "second order": lambda f: jax.hessian(scanned(f), 2),
    "vmap of conditions": lambda f: lambda d, *r: jax.vmap(lambda d: f(d, *r))(jnp.stack([d, ~d])),
    "vmap of closures": lambda f: lambda d, x, r: jax.vmap(lambda r: f(d, x, r))(x * r),
    "reverse of vmap": lambda f: gradient(lambda d, x, r: jax.vmap(f, (0, 0, None))(x > 1, x, r)),
    "reverse of scan of remat": lambda f: gradient(scanned(jax.checkpoint(f))),
    "shard_map": sharded,
    "reverse of shard_map": lambda f: gradient(sharded(f)),
    "shards that disagree": lambda f: sharded(lambda d, x, r: f(x[0] > 1, x, r)),
    "reverse of two vmaps": lambda f: gradient(
        lambda d, x, r: jax.vmap(jax.vmap(f, (0, 0, None)), (0, None, None))(
            jnp.stack([x > 1, d & (x < 1)]), x, r
        )
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(4)
def test_when_equals_a_mask_under_transformations(name, platform):
    got, wanted = (jax.jit(TRANSFORMS[name](f)) for f in (read_then_clear, by_masks))
    for due in (True, False):
        arguments = np.bool_(due), np.float32([0.5, 1.5]), np.float32(0.7)
        assert_close(got(*arguments), wanted(*arguments))


def test_when_traces_once_and_skips_the_work(platform):
    traces, runs = [], []

    def work(x):
        traces.append(x)
        jax.debug.callback(runs.append, x)
        return x + 1

    run = jax.jit(lambda n, x: when(n % 3, work, x))
    assert [run(n, 1.0) for n in range(4)] == [1, 2, 2, 1]
    jax.effects_barrier()
    assert (len(traces), len(runs)) == (1, 2)


def test_when_does_not_differentiate_what_is_constant(platform):
    def f(x, zero):
        return when(x > 0, lambda x: x + jnp.sqrt(zero), x)

    assert jax.jit(jax.jacfwd(f))(1.0, 0.0) == 1


def test_an_example_that_is_not_due_has_no_nan_in_its_gradient():
    roots = jax.vmap(lambda x: when(x > 0, jnp.sqrt, x))
    assert_close(jax.grad(lambda x: roots(x).sum())(jnp.array([-1.0, 4])), np.array([1, 0.25]))


def test_wrappers_give_the_same_weights_and_derivatives_on_a_gpu():
    def final(rate):
        inner = minopt.lookahead(minopt.momentum(rate, 0.5), 2, reset_state=True)
        opt = minopt.accumulate(
            minopt.clipped(inner, global_norm=1), 2, skip=minopt.skip_not_finite
        )

        def step(state, noise):
            grads = jax.tree.map(lambda x: x + noise, opt.params_fn(state))
            return opt.update_fn(0, grads, state), None

        noises = jnp.array([1, 2, np.inf, 3, 4, 5, 6, 7])
        return opt.params_fn(lax.scan(step, opt.init_fn(PARAMS), noises)[0])

    def results():
        rates = jnp.array([0.1, 0.2])
        return jax.jit(jax.vmap(final))(rates), jax.jit(jax.jacrev(final))(0.1)

    wanted = results()
    with pretending("cuda"):
        assert_close(results(), wanted)


def test_a_branching_wrapper_runs_on_an_explicit_mesh(platform):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,))
    skip = minopt.skip_not_finite
    opt = minopt.accumulate(minopt.clipped(minopt.sgd(1.0), global_norm=5), 1, skip=skip)
    with set_mesh(mesh):
        x = jax.device_put(np.float32([6, 8]), NamedSharding(mesh, P("d")))
        assert_close(opt.params_fn(opt.update_fn(0, x, opt.init_fn(x))), np.array([3, 4]))


def test_the_tpu_compiler_is_refused_a_network(tmp_path):
    spec = importlib.util.spec_from_file_location("compilers", ROOT / "benchmarks/compilers.py")
    compilers = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(compilers)
    interfaces, loopback = tmp_path / "dev", "Inter-|\n face |\n    lo: 0 0\n"
    with pytest.raises(SystemExit, match="no compiler was started"):
        compilers.require_no_network(interfaces)
    interfaces.write_text(loopback + "  eth0: 0 0\n")
    with pytest.raises(SystemExit, match="eth0"):
        compilers.require_no_network(interfaces)
    interfaces.write_text(loopback)
    compilers.require_no_network(interfaces)
