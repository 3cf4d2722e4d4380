"""On a mesh each matrix has one owner, and the results are one device's."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, gradients, path, set_mesh
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt
from minopt import kit
from minopt.kit import ops

# Three and two matrices of a shape, which four devices do not divide.
PARAMS = {"stack": np.ones((3, 4, 4), "float32"), "layers": [np.ones((4, 4), "float32")] * 2}
AXES = {"stack": "bio", "layers": "io"}
GRADS = [gradients(PARAMS, i) for i in range(3)]
RULES = {
    "muon": minopt.muon(0.1, axes=AXES),
    "soap": minopt.soap(0.1, precondition_frequency=2, axes=AXES),
    "per_matrix": minopt.per_matrix(minopt.sm3(0.1), AXES),
}
STACK = np.random.default_rng(0).normal(size=(4, 8, 8)).astype("float32")


def make_mesh(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], axis_types=(kind,) * len(shape))


def cubed(x):
    return ops.map_matrices(lambda m: m @ m @ m, {"x": x})["x"]


@functools.cache
def on_one_device(name):
    return path(RULES[name], PARAMS, GRADS)[-1]


@pytest.mark.parametrize(
    ("name", "kind", "shape", "spec"),
    [
        ("muon", AxisType.Auto, (2, 2), ("a", "b")),
        ("muon", AxisType.Explicit, (4,), ()),
        ("soap", AxisType.Explicit, (4,), ("a",)),
        ("per_matrix", AxisType.Auto, (4,), ("a",)),
        ("per_matrix", AxisType.Explicit, (2, 2), (None, "b")),
    ],
)
@pytest.mark.sampled(1)
def test_a_mesh_gives_one_devices_result_and_keeps_the_placement(name, kind, shape, spec):
    mesh, opt = make_mesh(shape, kind), RULES[name]
    placed = {"stack": NamedSharding(mesh, P(None, *spec)), "layers": NamedSharding(mesh, P(*spec))}
    state = opt.init_fn(jax.device_put(PARAMS, placed))
    for i, g in enumerate(GRADS):
        state = opt.update_fn(i, jax.device_put(g, placed), state)
    assert_close(opt.params_fn(state), on_one_device(name), 2e-3 if name == "soap" else 1e-5)
    shardings = minopt.state_shardings(state, placed)
    for x, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(shardings), strict=True):
        assert x.size <= 4 * 3 or x.sharding.is_equivalent_to(sharding, x.ndim)


@pytest.mark.parametrize(
    ("spec", "collectives"),
    [
        (P(), ["all-gather"] * 2),
        (P(None, "a", "b"), ["all-to-all"] * 4),
        (P(None, ("a", "b")), ["all-to-all"] * 4),
        (P(("a", "b")), []),
    ],
)
def test_a_device_multiplies_one_matrix_and_nothing_else_moves(spec, collectives):
    sharding = NamedSharding(make_mesh((2, 2)), spec)
    x = jax.device_put(STACK, sharding)
    compiled = jax.jit(lambda x: (2 * x, cubed(2 * x))).lower(x).compile()
    text = compiled.as_text()
    assert re.findall(r" (all-[a-z-]+|collective-[a-z-]+)\(", text) == collectives
    assert re.findall(r"f32\[(?:1,)?([\d,]*)\]\S* dot\(", text) == ["8,8"] * 2
    assert all(y.sharding.is_equivalent_to(sharding, 3) for y in compiled(x))
    assert_close(compiled(x)[1], 8 * STACK @ STACK @ STACK, 1e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.sampled(1)
def test_map_matrices_on_a_mesh_is_right_under_transformations(kind):
    mesh, want = make_mesh((4,), kind), STACK @ STACK @ STACK
    x = jax.device_put(STACK, NamedSharding(mesh, P(None, "a")))
    runs = jax.device_put(np.stack([STACK] * 4), NamedSharding(mesh, P("a")))
    named = {"spmd_axis_name": "a"} if kind == AxisType.Auto else {}
    with set_mesh(mesh):
        assert_close(cubed(x), want, 1e-4)
        assert_close(jax.jit(checkify.checkify(cubed, checkify.nan_checks))(x)[1], want, 1e-4)
        assert_close(jax.jit(jax.vmap(cubed, **named))(runs), np.stack([want] * 4), 1e-4)
        own = jax.shard_map(cubed, in_specs=P("a"), out_specs=P("a"))
        assert_close(jax.jit(own)(runs), np.stack([want] * 4), 1e-4)

        def twice(size):
            def step(x, _):
                return ops.map_matrices(lambda m: size * m, {0: x})[0], None

            return jnp.sum(jax.lax.scan(step, x, length=2)[0])

        if kind == AxisType.Explicit and jax.__version__ == "0.7.0":
            pytest.skip("this JAX has no derivative of a scan of auto_axes, even without minopt")
        assert_close(jax.jit(jax.grad(twice))(3.0), 6 * STACK.sum(), 1e-4)


@pytest.mark.parametrize(
    ("shape", "spec", "want"),
    [
        ((4, 8, 8), P(None, "a"), [(1, 8, 8)] * 2),
        ((3, 8, 6), P(None, "a"), [(3, 2, 8), (3, 6, 6)]),
        ((4, 8, 8), P(), [(4, 8, 8)] * 2),
    ],
)
def test_bases_lie_along_the_stack_or_else_by_rows(shape, spec, want):
    sharding = NamedSharding(make_mesh((4,)), spec)
    state = minopt.soap(0.1, axes="bio").init_fn(jax.device_put(np.ones(shape), sharding))
    for placed in (state, jax.device_put(state, minopt.state_shardings(state, sharding))):
        squares = jax.tree.leaves(placed)[:4]  # The bases, and then the Gram matrices.
        assert [x.addressable_data(0).shape for x in squares] == want * 2


def test_a_checkpoint_moves_between_meshes(tmp_path):
    def fresh(shape, spec):
        return opt.init_fn(jax.device_put(STACK, NamedSharding(make_mesh(shape), spec)))

    opt = minopt.soap(0.1, axes="bio")
    saved, like = jax.tree.map(lambda x: x + 1, fresh((4,), P(None, "a"))), fresh((2, 2), P())
    minopt.save(tmp_path / "run", saved, 1)
    loaded = minopt.load(tmp_path / "run", like)[0]
    assert_close(loaded, saved, 0)
    assert all(x.is_fully_replicated for x in jax.tree.leaves(loaded))


def test_works_that_are_no_stacks_are_refused():
    with pytest.raises(ValueError, match="'v' must begin with matrices"):
        ops.map_matrices(abs, {"v": STACK[0, 0]})
    with pytest.raises(ValueError, match=r"'w' must begin with the axes \(4,\)"):
        ops.map_matrices(max, {"w": (STACK, STACK[0])})


@minopt.optimizer(slots=("params", "start"))
def noisy(step_size: kit.Rate, seed: kit.Seed = 0):
    def update(i, g, slots):
        x, start = slots
        return x - step_size * (g + start[0] * jax.random.normal(seed, x.shape)), start

    return lambda x: (x, step_size + jax.random.normal(seed, (2,))), update, kit.first_slot


@pytest.mark.parametrize("spec", [P(), P(None, "a")], ids=str)
@pytest.mark.parametrize("name", ["per_matrix", "soap"])
@pytest.mark.sampled(1)
def test_counters_schedules_and_seeds_reach_the_owners_on_an_explicit_mesh(name, spec):
    size = minopt.product(minopt.cosine_decay(0.1, 9), minopt.adjustable("scale", 0.5))
    rule = (
        minopt.soap(size, axes="bio") if name == "soap" else minopt.per_matrix(noisy(size), "bio")
    )
    opt, mesh = minopt.guarded(rule), make_mesh((4,), AxisType.Explicit)
    with set_mesh(mesh):
        x = jax.device_put(STACK, NamedSharding(mesh, spec))
        state = opt.init_fn(x)
        step = jax.jit(opt.update_fn).lower(0, x, state).compile()
        got = opt.params_fn(step(0, x, state))
    assert re.search("all-(gather|to-all)", step.as_text())
    assert_close(got, path(opt, STACK, [STACK])[0])
