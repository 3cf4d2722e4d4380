"""Gradients that name some rows, and None for frozen leaves."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, RULES, WRAPPERS, assert_close, assert_same_bits, path, set_mesh
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt
from minopt import rows

RNG = np.random.default_rng(0)
# The table has a buffer of its own, and the small one shares its buffer with the bias.
SHAPES = {"table": (3000, 3), "small": (7, 3), "bias": (3,)}
PARAMS = {name: RNG.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}
IDS, NAMED = np.array([[5, 1, 5], [-1, 3000, 2]]), np.array([1, 2, 5])
ADAM = minopt.adam(0.1)
TAKE_ROWS = {*RULES, "changing", "clipped", "decayed", "guarded", "monitored", "trace"}
TAKE_ROWS -= {"sm3", "lamb", "prodigy", "adafactor", "muon", "soap"}


def gradients(i):
    """A sparse gradient with repeats and padding, and the same as dense for the named rows."""
    values = np.random.default_rng(i).normal(size=(2, 3, 3)).astype("float32")
    values[1, :2] = np.nan
    summed = np.stack([values[0, 1], values[1, 2], values[0, 0] + values[0, 2]])
    bias = {"bias": values[0, 0]}
    return [bias | dict.fromkeys(("table", "small"), g) for g in (rows(IDS, values), summed)]


def named(tree):
    return jax.tree.map(lambda x: x[NAMED] if x.ndim == 2 else x, tree)


@pytest.mark.parametrize("name", sorted(TAKE_ROWS - {"changing"}))
@pytest.mark.sampled(1)
def test_the_named_rows_get_the_dense_update_and_no_other_changes(name):
    opt = ALL[name](0.1)
    sparse, dense = fresh = opt.init_fn(PARAMS), opt.init_fn(named(PARAMS))
    for i in range(2):
        sparse, dense = map(opt.update_fn, (i, i), gradients(i), (sparse, dense))
    for slot in minopt.slot_names(sparse):
        got, old = (jax.device_get(minopt.get_slot(s, slot)) for s in (sparse, fresh[0]))
        assert_close(named(got), minopt.get_slot(dense, slot))
        for key in ("table", "small"):
            assert_same_bits(np.delete(got[key], NAMED, 0), np.delete(old[key], NAMED, 0))
    whole = {"param_norm": minopt.l2_norm(opt.params_fn(sparse))} if name == "monitored" else {}
    assert_close(minopt.counters(sparse), minopt.counters(dense) | whole)


@pytest.mark.parametrize("name", sorted(set(ALL) - TAKE_ROWS - {"partition"}))
def test_an_optimizer_that_cannot_take_rows_refuses_them_by_name(name):
    opt = ALL[name](0.1)
    with pytest.raises(TypeError, match=r"^\w+ cannot take the rows\(...\) of \['(small|table)'\]"):
        jax.eval_shape(opt.update_fn, 0, gradients(0)[0], jax.eval_shape(opt.init_fn, PARAMS))


def test_adam_on_rows_is_torchs_sparse_adam():
    """The formula of torch.optim.SparseAdam, whose eps comes before the bias correction."""
    x = PARAMS["table"].astype(float)
    m, v, grads = np.zeros_like(x), np.zeros_like(x), []
    for t in range(1, 6):
        ids, values, g = RNG.integers(8, size=4), RNG.normal(size=(4, 3)), np.zeros_like(x)
        np.add.at(g, ids, values)
        grads.append(rows(ids, values))
        m[ids], v[ids] = 0.9 * m[ids] + 0.1 * g[ids], 0.999 * v[ids] + 0.001 * g[ids] ** 2
        size = 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        x[ids] = x[ids] - size * m[ids] / (np.sqrt(v[ids]) + 1e-8)
    assert_close(path(ADAM, PARAMS["table"], grads)[-1], x)


def test_every_row_named_is_the_dense_update_in_any_dtype_with_per_row_step_sizes():
    sizes = minopt.per_leaf(np.linspace(0.1, 1, 3000)[:, None])
    opt = minopt.partition({0: minopt.adamw(sizes), 1: minopt.lookahead(ADAM)}, [0, 1])
    x, order = (
        [jnp.asarray(PARAMS["table"], jnp.bfloat16)] * 2,
        RNG.permutation(3000).astype("uint16"),
    )
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = opt.update_fn(0, [rows(order, x[0][order]), x[1]], opt.init_fn(x))
    assert_close(got, opt.update_fn(0, x, opt.init_fn(x)))


def test_no_rows_or_bad_rows_change_nothing():
    opt, x = minopt.unfused(minopt.guarded(ADAM)), PARAMS["small"]
    grads = [rows(np.zeros(0, int), np.zeros((0, 3))), rows([1], [[1.0, np.inf, 1.0]])]
    assert_same_bits(path(opt, x, grads), [x, x])


def test_derivatives_and_vmap_pass_through():
    def final(rate, ids):
        return path(minopt.momentum(rate, 0.5), PARAMS["table"], [rows(ids, jnp.ones((2, 3)))] * 2)[
            -1
        ].sum()

    slopes = jax.jit(jax.vmap(jax.grad(final), (None, 0)))(0.1, jnp.array([[0, 1], [4, -1]]))
    assert_close(slopes, np.array([-15, -7.5]))


TABLE = jax.ShapeDtypeStruct((1_000_000, 32), "float32")


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.sampled(1)
def test_the_table_is_never_copied_or_gathered(kind):
    opt = minopt.guarded(minopt.clipped(ADAM, global_norm=1.0))
    mesh = jax.make_mesh((4 if kind else 1,), ("d",), axis_types=(kind or AxisType.Auto,))
    with set_mesh(mesh):
        placement = minopt.state_shardings(
            jax.eval_shape(opt.init_fn, TABLE), NamedSharding(mesh, P("d"))
        )
        state = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s),
            jax.eval_shape(opt.init_fn, TABLE),
            placement,
        )
        grads = rows(np.arange(1024), np.ones((1024, 32), "float32"))
        update = jax.jit(opt.update_fn, donate_argnums=2, out_shardings=placement)
        compiled = update.lower(0, grads, state).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4e6
        assert not re.search(r"0000,32\]\S* (copy|all-\w+)\(", compiled.as_text())
        x = jax.device_put(PARAMS["table"], NamedSharding(mesh, P("d")))
        got = np.asarray(path(ADAM, x, [rows([2999, 0], np.ones((2, 3)))])[0])
    assert_close((PARAMS["table"] - got)[[0, 1, 2999], 0], np.array([0.1, 0, 0.1]))


@pytest.mark.parametrize(
    ("name", "given", "error", "message"),
    [
        (
            "table",
            rows([1], np.ones((2, 3))),
            ValueError,
            r"must have shape \(1, 3\), got \(2, 3\)",
        ),
        ("small", rows([1.0], np.ones((1, 3))), TypeError, "must be integers, got float32"),
        ("small", rows([True], np.ones((1, 3))), TypeError, "must be integers"),
        ("table", rows([1], np.ones((1, 3), "complex64")), TypeError, "has dtype complex64"),
        ("table", rows("first", np.ones(3)), TypeError, "must be an array"),
        ("table", None, TypeError, "is missing: None is only for a frozen leaf"),
    ],
)
def test_bad_rows_are_refused_by_their_leafs_name(name, given, error, message):
    with pytest.raises(error, match=rf"\['{name}'\] {message}"):
        ADAM.update_fn(0, PARAMS | {name: given}, ADAM.init_fn(PARAMS))


def test_a_norm_of_rows_is_refused_outside_an_optimizer():
    with pytest.raises(TypeError, match=r"\['small'\] is rows.*clipped"):
        minopt.clip_grads(gradients(0)[0], 1.0)


LORA = {
    "base": {"w": np.ones((100, 100), "float32"), "b": np.ones(3), "n": 1},
    "a": np.ones((2, 2)),
}
GROUPS = minopt.partition({0: minopt.frozen(), 1: ADAM}, {"base": 0, "a": 1})


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "partition"])
@pytest.mark.sampled(4)
def test_none_for_frozen_leaves_counts_as_zeros(name):
    opt = WRAPPERS[name](GROUPS)
    zeros = {"w": 0 * LORA["base"]["w"], "b": np.zeros(3), "n": 0}

    def step(base):
        return opt.update_fn(0, {"base": base, "a": 3 * LORA["a"]}, opt.init_fn(LORA))

    assert_close(*jax.jit(lambda: (step(None), step(zeros)))())


def test_none_for_frozen_leaves_costs_no_arithmetic():
    def flops(opt, params, grads):
        opt = minopt.guarded(minopt.lookahead(minopt.clipped(opt, global_norm=1.0)))
        update = jax.jit(opt.update_fn, donate_argnums=2)
        return update.lower(0, grads, opt.init_fn(params)).compile().cost_analysis()["flops"]

    alone = flops(ADAM, LORA["a"], LORA["a"])
    assert flops(GROUPS, LORA, {"base": {"w": None, "b": None, "n": None}, "a": LORA["a"]}) == alone


@minopt.optimizer(slots=("params", "total"))
def rowwise_adagrad(step_size: minopt.kit.Rate):
    def update(i, g, slots):
        total = slots[1] + jnp.mean(g**2)
        return slots[0] - step_size * g / jnp.sqrt(total), total

    return lambda x: (x, 0.0), update, minopt.kit.first_slot


ROWWISE = minopt.per_matrix(
    rowwise_adagrad(0.1), minopt.by_path({"bias": None}, default="bo"), ADAM
)


@pytest.mark.parametrize("mesh", [None, AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.sampled(1)
def test_a_rule_on_each_row_takes_rows(mesh):
    opt, params = minopt.guarded(minopt.trace(ROWWISE, 0.0)), PARAMS
    x, total = PARAMS["table"].astype(float), np.zeros(3000)
    if mesh:
        mesh = jax.make_mesh((4,), ("d",), axis_types=(mesh,))
        specs = {name: NamedSharding(mesh, P("d" if name == "table" else None)) for name in PARAMS}
        params = jax.device_put(params, specs)
    with set_mesh(mesh) if mesh else contextlib.nullcontext():
        state = opt.init_fn(params)
        for i in range(2):
            sparse, summed = gradients(i)
            state = opt.update_fn(i, sparse, state)
            total[NAMED] += np.mean(summed["table"] ** 2, 1)
            x[NAMED] -= 0.1 * summed["table"] / np.sqrt(total[NAMED, None])
        assert_close(opt.params_fn(state)["table"], x)
        totals = minopt.get_slot(state, "total")
    assert_close([totals["table"], totals["small"]], [total, total[:7]])


def test_a_rule_on_each_row_copies_no_table_and_needs_a_b_on_axis_0():
    table = jax.ShapeDtypeStruct((50_000, 32), "float32")
    grads = rows(np.arange(8), np.ones((8, 32), "float32"))
    opt = minopt.per_matrix(rowwise_adagrad(0.1), "bo")
    update = jax.jit(opt.update_fn, donate_argnums=2)
    compiled = update.lower(0, grads, jax.eval_shape(opt.init_fn, table)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50_000
    opt = minopt.per_matrix(rowwise_adagrad(0.1), "ob")
    with pytest.raises(
        TypeError, match=r"rows\(...\) of params, whose axes are 'ob': axis 0 must be a b"
    ):
        jax.eval_shape(opt.update_fn, 0, grads, jax.eval_shape(opt.init_fn, table))


# A table with a buffer of its own, and one that shares a buffer.
each_length = pytest.mark.parametrize("length", [2000, 20], ids=["alone", "shared"])


def table_with_a_large_last_row(length):
    return {"table": jnp.ones((length, 8)).at[-1].set(100), "other": jnp.zeros(2)}


def row_gradient(ids, value):
    return {"table": rows(ids, jnp.full((len(ids), 8), value)), "other": jnp.zeros(2)}


@each_length
@pytest.mark.sampled(1)
def test_padding_and_unnamed_rows_stay_out_of_a_norm_inside_decayed(length):
    opt = minopt.decayed(
        minopt.monitored(minopt.clipped(minopt.sgd(1.0), global_norm=1)), 0.1, coupled=True
    )
    state = opt.init_fn(table_with_a_large_last_row(length))
    state = opt.update_fn(0, row_gradient([0, 0], 0.05), state)
    assert_close(opt.params_fn(state)["table"][:2, 0], np.array([0.8, 1]))
    assert_close(minopt.counters(state)["grad_norm"], 0.2 * 8**0.5)


@each_length
@pytest.mark.sampled(1)
def test_padding_and_unnamed_rows_stay_out_of_a_norm_inside_trace(length):
    opt = minopt.trace(minopt.monitored(minopt.sgd(1.0)), 0.5)
    state = opt.init_fn(table_with_a_large_last_row(length))
    state = opt.update_fn(0, row_gradient([length - 1], 100.0), state)
    state = opt.update_fn(1, row_gradient([0, -1], 1.0), state)
    assert_close(minopt.counters(state)["grad_norm"], 8**0.5)


@each_length
def test_the_weights_norm_survives_a_row_that_held_nearly_all_of_it(length):
    opt = minopt.monitored(minopt.sgd(1.0))
    params = {"table": jnp.full((length, 8), 1e-3).at[3].set(1e4), "other": jnp.zeros(2)}
    state = opt.update_fn(0, row_gradient([3], 1e4), opt.init_fn(params))
    assert_close(minopt.counters(state)["param_norm"], 1e-3 * (8 * (length - 1)) ** 0.5)


@pytest.mark.parametrize("form", [np.array, list, lambda ids: np.array(ids, "uint64")])
def test_an_id_beyond_32_bits_is_padding(form):
    grads = rows(form([2**32 + 3, 1]), jnp.ones(2))
    assert path(minopt.sgd(1.0), jnp.zeros(5), [grads])[0].tolist() == [0, -1, 0, 0, 0]


@pytest.mark.parametrize("compiled", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_ids_of_rows_take_no_arithmetic_but_move_as_any_array(compiled):
    g = rows([1], [1.0])
    for change in (
        lambda g: jax.tree.map(jnp.add, g, g),
        functools.partial(jax.tree.map, lambda x: 2 * x),
    ):
        with pytest.raises(TypeError, match=r"ids of rows\(\.\.\.\)"):
            compiled(change)(g)
    joined = compiled(lambda g: jax.tree.map(lambda x: jnp.concatenate([x, x]), g))(g)
    assert path(minopt.sgd(1.0), jnp.zeros(3), [joined])[0].tolist() == [0, -2, 0]
