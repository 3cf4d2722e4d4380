"""`summary`: its rows, and the table that it prints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, each_optimizer, heavy_ball, mixed_tree, small_tree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt
from minopt import by_path

LAYER = {"bias": jnp.ones(3), "kernel": jnp.ones((3, 3), jnp.bfloat16)}
PARAMS = {"embed": jnp.ones((5, 3)), "layers": [LAYER] * 12, "steps": 7}
RATE = minopt.product(minopt.warmup(1.0, 10), minopt.per_leaf(by_path({"bias": 2.0}, default=1.0)))
RULE = minopt.adamw(RATE, mask=by_path({"bias": False}, default=True))
GROUPS = minopt.partition(
    {"train": RULE, "keep": minopt.frozen()}, by_path({"embed": "keep"}, default="train")
)
OPT = minopt.guarded(minopt.clipped(GROUPS, global_norm=minopt.adjustable("limit", 3.0)))


def rows_of(opt, state, i=0):
    return {row["path"]: row for row in minopt.summary(opt, i, state)}


def test_a_row_says_what_its_leaf_gets():
    rows = rows_of(OPT, minopt.adjust(minopt.set_step(OPT.init_fn(PARAMS), 5), limit=4.0), i=999)
    adam = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "eps_root": 0.0, "weight_decay": 1e-4}
    assert rows["layers/3/kernel"] == {
        "path": "layers/3/kernel",
        "shape": (3, 3),
        "dtype": jnp.bfloat16,
        "rule": "guarded > clipped > partition[train] > adamw",
        "arguments": adam | {"clipped/global_norm": 4.0, "step_size": 0.5, "mask": True},
        "bytes": {"params": 36, "m": 36, "v": 36},
        "sharding": None,
        "not_finite": [],
    }
    bias = rows["layers/0/bias"]["arguments"]
    assert (bias["step_size"], bias["mask"]) == (1.0, False)
    assert [(rows[k]["rule"], rows[k]["bytes"]) for k in ("embed", "steps")] == [
        ("frozen", {"params": 60}),
        ("frozen", {"params": 4}),
    ]


def test_an_abstract_state_takes_i_for_every_count_and_lacks_only_values():
    abstract = rows_of(OPT, jax.eval_shape(OPT.init_fn, PARAMS), i=5)
    for name, row in rows_of(OPT, minopt.set_step(OPT.init_fn(PARAMS), 5), i=5).items():
        row["arguments"].pop("clipped/global_norm", None)
        assert abstract[name] == row | {"not_finite": None}


@each_optimizer
@pytest.mark.sampled(4)
def test_the_bytes_add_up_to_the_states_and_the_arguments_are_hyperparams(name):
    opt, params = ALL[name](0.1), mixed_tree() | {"large": jnp.ones((3, 3000), jnp.bfloat16)}
    state = jax.eval_shape(opt.init_fn, params)
    summary = minopt.summary(opt, 3, state)
    in_counters = sum(
        x.size * x.dtype.itemsize
        for k, x in jax.tree.leaves_with_path(state)
        if "counters" in str(k)
    )
    total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert sum(sum(row["bytes"].values()) for row in summary) == total - in_counters
    assert [row["dtype"] for row in summary] == [
        jax.typeof(x).dtype for x in jax.tree.leaves(params)
    ]
    assert max(map(len, str(summary).splitlines())) <= 160
    if name != "changing":  # It has adjustable values, which an abstract state lacks.
        shown = {x for row in summary for x in row["arguments"].values() if type(x) is float}
        wanted = minopt.hyperparams(opt, 3, minopt.set_step(opt.init_fn({}), 3))
        assert shown == {x for x in wanted.values() if type(x) is float}


def test_wrappers_of_one_name_and_axes_have_their_own_keys():
    rule = minopt.per_matrix(
        minopt.lamb(0.1), by_path({"kernel": "bo"}, default=None), minopt.sgd(2)
    )
    opt = minopt.trace(minopt.trace(rule, 0.25), 0.5)
    rows = rows_of(opt, jax.eval_shape(opt.init_fn, LAYER))
    outer = {"trace/decay": 0.5, "trace_2/decay": 0.25}
    assert rows["bias"]["arguments"] == outer | {"per_matrix/axes": None, "step_size": 2}
    assert rows["kernel"]["arguments"]["per_matrix/axes"] == "bo"
    assert list(rows["bias"]["bytes"]) == ["params", "trace_2", "trace"]


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.sampled(1)
def test_summary_finds_the_leaf_and_the_slot_that_are_not_finite(bits):
    opt = minopt.compact(minopt.adam(0.1), moments=bits)
    params = {"large": [jnp.ones(9000)] * 2, "small": [jnp.ones(2)] * 3}
    state, bad = opt.init_fn(params), jax.tree.map(jnp.zeros_like, params)
    bad["large"][1], bad["small"][1] = bad["large"][1].at[7].set(jnp.inf), jnp.array([0, jnp.nan])
    summary = minopt.summary(opt, 0, minopt.set_slot(state, "v", bad))
    assert [row["not_finite"] for row in summary] == [[], ["v"], [], ["v"], []]
    lines = [line.split() for line in str(summary).splitlines()]
    assert ["small/1", "v"] in [[line[0], line[-1]] for line in lines if line]
    assert "small/{0,2}" in str(summary)


def test_the_table_folds_layers_and_says_once_what_they_share():
    text = str(minopt.summary(OPT, 0, minopt.set_step(OPT.init_fn(PARAMS), 5)))
    assert text == repr(minopt.summary(OPT, 0, minopt.set_step(OPT.init_fn(PARAMS), 5)))
    assert "layers/{0..11}/kernel  12" in text and len(text.splitlines()) < 20
    assert text.count("b2=0.999") == text.count("adamw") == 1 and "gradient_step=5" in text
    assert text.endswith("Total: 144 trained weights, 16 frozen weights, 1.79 kB")


def test_summary_gives_the_weights_spec():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    params = {"w": jax.device_put(jnp.ones((96, 96)), NamedSharding(mesh, P(None, "d")))}
    opt = minopt.adam(0.1)
    assert rows_of(opt, opt.init_fn(params))["w"]["sharding"] == P(None, "d")


def test_summary_takes_a_bare_rule_one_array_no_leaves_and_odd_names():
    opt = heavy_ball(0.1)
    [row] = summary = minopt.summary(opt, 0, opt.init_fn(jnp.array([np.nan, 1])))
    assert (row["path"], row["rule"], row["not_finite"]) == ("", "heavy_ball", ["params"])
    assert "  params  " in str(summary)
    assert str(minopt.summary(OPT, 0, OPT.init_fn({}))).endswith("0 frozen weights, 0 B")
    assert r"a\nb {0}" in str(minopt.summary(opt, 0, opt.init_fn({"a\nb {0}": 1.0})))


def test_summary_refuses_a_foreign_traced_or_stacked_state():
    opt, state = minopt.adam(0.1), minopt.adam(0.1).init_fn(small_tree())
    with pytest.raises(TypeError, match="another optimizer"):
        minopt.summary(minopt.sgd(0.1), 0, state)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda state: minopt.summary(opt, 0, state))(state)
    with pytest.raises(ValueError, match="index it first"):
        minopt.summary(opt, 0, jax.vmap(opt.init_fn)(jnp.ones((2, 3))))


def test_a_summary_prints_only_what_is_so():
    names = ["x07", "x08", "x09", "x10", "y1", "y3", "y5", "y7", "y9"]
    params = dict.fromkeys(names, 0.0) | {"l": {str(n): {str(n): 0.0} for n in range(3)}}
    params["grid"] = [[0.0, 0.0]] * 3
    opt = minopt.adam(0.1, b2=0.99999, b1=minopt.adjustable("b1", 0.9))
    text = str(minopt.summary(opt, 0, opt.init_fn(params)))
    for part in (
        "b1=0.9,",
        "b2=0.99999",
        "x{07..10}",
        "y{1,3,5,7,9}",
        "l/1/1",
        "grid/{0..2}/{0..1}",
    ):
        assert part in text
