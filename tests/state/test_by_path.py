"""`by_path`, wherever a function from the parameters to a tree is taken."""

import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, by_hand, path
from clients import client

import minopt
from minopt import by_path

optax = client("optax")
linen, nnx = client("flax.linen"), client("flax.nnx")

PARAMS = {
    "head": {"kernel": jnp.ones((2, 2))},
    "layers": [{"bias": 1.0, "kernel": jnp.ones((2, 2))}],
}
ONES = [jax.tree.map(jnp.ones_like, PARAMS)]
DECAYS = by_path({"bias$": False, "^head/": False}, default=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    value: object


def paths_of(params):
    opt = minopt.sgd(1)
    return [row["path"] for row in minopt.summary(opt, 0, opt.init_fn(params))]


def test_every_kind_of_tree_has_one_spelling():
    assert paths_of({"a": [Layer({3: 1.0}), (2.0,)], "value": 1.0}) == [
        "a/0/value/3",
        "a/1/0",
        "value",
    ]
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    assert paths_of(nnx.state(model)) == ["layers/0/bias", "layers/0/kernel"]
    boxed = {"kernel": linen.Partitioned(jnp.ones(2), ("d",))}
    assert paths_of(boxed) == ["kernel"]
    assert jax.tree.leaves(by_path({"^kernel$": 7})(boxed)) == [7]


def test_the_first_pattern_that_is_found_decides():
    labels = by_path({"0/k": "first", "kernel": None}, default="other")(PARAMS)
    assert labels == {"head": {"kernel": None}, "layers": [{"bias": "other", "kernel": "first"}]}


def test_by_path_serves_as_a_mask_for_minopt_and_for_optax():
    ours = minopt.adamw(0.1, weight_decay=1.0, mask=DECAYS)
    theirs = by_hand(optax.adamw(0.1, weight_decay=1.0, mask=DECAYS))
    [moved] = path(ours, PARAMS, ONES)
    assert_close([moved], path(theirs, PARAMS, ONES))
    assert_close([moved["head"]["kernel"][0, 0], moved["layers"][0]["kernel"][0, 0]], [0.9, 0.8])


def test_by_path_serves_for_labels_axes_and_per_leaf_values():
    sizes = minopt.per_leaf(by_path({"bias": 0.5, "kernel": np.array([0.0, 1.0])}))
    groups = {"a": minopt.sgd(sizes), "b": minopt.frozen()}
    [moved] = path(minopt.partition(groups, by_path({"head": "b"}, default="a")), PARAMS, ONES)
    assert_close(moved["layers"], [{"bias": 0.5, "kernel": np.array([[1, 0], [1, 0]])}])
    assert_close(moved["head"], PARAMS["head"])
    muon = minopt.muon(0.1, axes=by_path({"^head/": None, "kernel$": "io"}, default=None))
    has_v = jax.tree.leaves_with_path(minopt.get_slot(muon.init_fn(PARAMS), "v"))
    assert [where[-1].key for where, _ in has_v] == ["kernel", "bias"]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: by_path({"bais": 0}, default=1)(PARAMS), "'bais'.*none matches.*'layers/0/bias'"),
        (lambda: by_path({"": 0, "bias": 1})(PARAMS), "'bias'.*earlier patterns"),
        (lambda: by_path({"kernel": 0})(PARAMS), "matches 'layers/0/bias'.*default"),
        (lambda: by_path({"(": 0}), r"'\(' is no regular expression"),
        (lambda: by_path({0: 0}), "patterns must be a string"),
        (lambda: by_path("bias"), "patterns must map"),
        (lambda: minopt.sgd(by_path({"": 0.1})), r"no schedule.*per_leaf\(by_path"),
        (lambda: minopt.product(0.1, by_path({"": 0.1})), r"per_leaf\(by_path"),
    ],
)
def test_by_path_names_a_mistake(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.parametrize("default", [{}, {"default": None}])
def test_by_path_compares_pickles_and_keeps_its_order_through_sorted_json(default):
    def make(*patterns):
        return minopt.muon(0.1, axes=by_path(dict(patterns), **default))

    opt = make(("z", "io"), ("a", None))
    assert opt == make(("z", "io"), ("a", None)) != make(("a", None), ("z", "io"))
    assert pickle.loads(pickle.dumps(opt)) == opt
    text = json.dumps(minopt.get_config(opt), sort_keys=True)
    assert minopt.from_config(json.loads(text)) == opt
    assert by_path({"a": 1}) != by_path({"a": 1}, default=None)


@pytest.mark.parametrize("patterns", [{"bias$": 0}, {"bias|^b": 0}, {"^b": 0, "b$": 2}])
def test_without_strict_a_pattern_may_decide_nothing(patterns):
    with pytest.raises(ValueError, match="strict=False"):
        by_path(patterns, default=1)({"b": 1.0, "w": 1.0})
    assert by_path(patterns, default=1, strict=False)({"w": 1.0}) == {"w": 1}
    with pytest.raises(ValueError, match="give a default"):
        by_path(patterns, strict=False)({"w": 1.0})


def test_strict_is_stored_only_when_it_is_false():
    strict, lax = (minopt.adamw(0.1, mask=by_path({"b": False}, strict=x)) for x in (True, False))
    assert strict == minopt.adamw(0.1, mask=by_path({"b": False})) != lax
    assert b"strict" not in pickle.dumps(strict) + json.dumps(minopt.get_config(strict)).encode()
    assert pickle.loads(pickle.dumps(lax)) == minopt.from_config(minopt.get_config(lax)) == lax


def test_equal_triples_with_by_path_share_their_compiled_code(compilations):
    path(minopt.adamw(0.1, mask=DECAYS), PARAMS, ONES)
    compilations.clear()
    path(minopt.adamw(0.2, mask=pickle.loads(pickle.dumps(DECAYS))), PARAMS, ONES)
    assert compilations == []


@pytest.mark.parametrize("rename", [{"fc": "head/out"}, {"['fc']": "['head']['out']"}])
def test_rename_takes_either_spelling(rename):
    opt, layer = minopt.momentum(0.1, 0.5), {"w": jnp.ones(2)}
    old = opt.update_fn(0, {"fc": layer, "fc2": layer}, opt.init_fn({"fc": layer, "fc2": layer}))
    new = minopt.carry_over(old, opt.init_fn({"head": {"out": layer}, "fc2": layer}), rename)
    assert_close(minopt.get_slot(new, "velocity"), {"head": {"out": layer}, "fc2": layer})
