"""`per_matrix` gives each matrix what the rule gives it as a leaf of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ROOT, assert_close, finish, gradients, path, python, train
from recipes import normuon

import minopt
from minopt import kit

X = np.random.default_rng(0).normal(size=(3, 2, 4)).astype("float32")  # As "obi".
GRADS = [gradients(X, i) for i in range(3)]


@minopt.optimizer
def bare(step_size):
    """Its weights are computed, and one of its slots has the shape of the matrix's transpose."""

    def update(i, g, state):
        seen = state["seen"] + g.T
        return state | {"seen": seen, "unit": state["unit"] - step_size(i) * seen.T / seen.std()}

    def init(x):
        return {
            "size": jnp.abs(x).max(),
            "unit": x / jnp.abs(x).max(),
            "seen": jnp.zeros(x.T.shape),
        }

    return init, update, lambda state: state["size"] * state["unit"]


@kit.optimizer(slots=("params",))
def noise(seed: kit.Seed):
    return lambda x: x, lambda i, g, x: jax.random.normal(seed, x.shape), lambda x: x


def layers(x):
    return [x[:, n].T for n in range(2)]


@pytest.mark.parametrize(
    "rule",
    [
        bare(lambda i: 0.1 / (i + 1)),
        minopt.adafactor(minopt.cosine_decay(0.1, 5), 2),
        minopt.muon(0.1),
        minopt.adam(0.1),
    ],
    ids=["bare", "adafactor", "muon", "adam"],
)
@pytest.mark.sampled(1)
def test_a_stack_trains_as_its_layers_do(rule):
    got = path(minopt.per_matrix(rule, "obi"), X, GRADS)[-1]
    assert_close(layers(got), path(rule, layers(X), map(layers, GRADS))[-1])


def test_each_row_has_its_own_trust_ratio():
    x = jnp.array([[1.0], [10.0]])
    assert_close(path(minopt.per_matrix(minopt.lamb(0.1), "bo"), x, [x]), [0.9 * x])


def test_per_matrix_takes_per_leaf_values_masks_and_leaves_without_letters():
    def lamb(factors, mask):
        size = minopt.product(0.1, minopt.per_leaf(factors))
        return minopt.lamb(size, weight_decay=0.5, mask=mask)

    def apart(tree):
        return [layers(tree[0]), layers(tree[1]), tree[2]]

    params, by_layer = [X, X, X[0]], np.array([[1.0], [2.0]])
    opt = minopt.per_matrix(lamb([by_layer, 3, 0.5], [True, False, True]), ["obi", "obi", None])
    grads = [gradients(params, i) for i in range(2)]
    want = path(lamb([[1, 2], 3, 0.5], [True, False, True]), apart(params), map(apart, grads))
    assert_close(apart(path(opt, params, grads)[-1]), want[-1])


def test_each_matrix_has_its_own_key():
    params = [jnp.zeros((2, 1, 1))] * 2
    draws = path(minopt.per_matrix(noise(0), "bio"), params, [params] * 2)
    assert len(np.unique(draws)) == 8


def test_slots_have_the_leafs_shape_and_grow_with_it():
    opt = minopt.per_matrix(minopt.lamb(0.1), {"w": "obi", "b": None}, minopt.momentum(0.2, 0.5))
    state = train(opt, params := {"w": X, "b": X[0, 0]}, 1)
    assert_close(minopt.get_slot(state, "m")["w"], 0.1 * gradients(params, 0)["w"])
    assert minopt.hyperparams(opt, 0, state)["otherwise/step_size"] == 0.2
    grown = minopt.carry_over(state, opt.init_fn(params | {"w": np.ones((3, 5, 4))}))
    assert_close(minopt.get_slot(grown, "m")["w"][:, :2], minopt.get_slot(state, "m")["w"])


def test_compact_goes_by_the_rules_roles():
    opt = minopt.compact(minopt.per_matrix(minopt.soap(0.1), "bio"))
    state = jax.eval_shape(opt.init_fn, jnp.ones((4, 64, 64)))
    assert [x.dtype.name for x in jax.tree.leaves(state)].count("bfloat16") == 1  # Only `v`.


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (minopt.clipped(minopt.sgd(1), value=1), r"clipped\(per_matrix.*one norm.*kit.Axes"),
        (minopt.unfused(minopt.sgd(1)), r"unfused\(per_matrix"),
        (minopt.prodigy(), "per_matrix cannot lift prodigy.*otherwise="),
        (minopt.muon(1, axes="bio"), "per_matrix gives muon one matrix"),
    ],
)
def test_what_is_no_rule_on_one_matrix_is_refused(rule, message):
    with pytest.raises(TypeError, match=message):
        minopt.per_matrix(rule, "bio")


def test_the_guide_that_the_error_names_keeps_each_matrix_of_a_stack_at_its_own_norm():
    with pytest.raises(TypeError, match="kit.Axes") as refusal:
        minopt.per_matrix(minopt.projected(minopt.sgd(1), jnp.tanh), "obi")
    page, anchor = str(refusal.value).split()[-1].split("#")
    section = (ROOT / page).read_text().split(f"# {anchor.replace('-', ' ').capitalize()}\n")[1]
    names = {"jax": jax, "jnp": jnp, "minopt": minopt, "kit": kit, "__name__": "guide"}
    exec(section.split("```python")[1].split("\n\n\nparams = ")[0], names)

    x = X * np.float32([[1], [10]])
    opt = names["keeping_norms"](minopt.per_matrix(minopt.sgd(0.5), "obi"), "obi")
    for got, old, g in zip(*map(layers, (path(opt, x, GRADS[:1])[0], x, GRADS[0])), strict=True):
        moved = np.float64(old) - 0.5 * np.float64(g)
        assert_close(got, np.float32(moved * np.linalg.norm(old) / np.linalg.norm(moved)))


def test_wrong_letters_and_states_are_refused():
    def make(axes, *otherwise):
        return minopt.per_matrix(minopt.sm3(0.1), {"w": axes}, *otherwise)

    with pytest.raises(ValueError, match=r"axes of \['w'\].*\(3, 2, 4\)"):
        make("bii").init_fn({"w": X})
    for made, used in [
        (make("bio"), make("ibo")),
        (make(None, minopt.frozen()), make("bio", minopt.frozen())),
        (make("bio"), make("bio", minopt.frozen())),
    ]:
        with pytest.raises(TypeError, match="per_matrix was given a state made with"):
            used.update_fn(0, {"w": X}, made.init_fn({"w": X}))


@pytest.mark.sampled(0)
def test_a_rule_that_calls_eigh_does_not_hang():
    """As many batches of `eigh` at once as there are cores would wait for each other."""
    program = """
import os, numpy as np
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import minopt
from recipes import shampoo
opt, x = minopt.per_matrix(shampoo(0.1), "bio"), np.random.default_rng(0).random((8, 96, 96))
state = opt.init_fn(x)
for i in range(10):
    state = opt.update_fn(i, x, state)
print(np.isfinite(opt.params_fn(state)).all())
"""
    assert finish(python("-c", program, cwd=ROOT / "examples"), seconds=120) == "True\n"


@pytest.mark.parametrize("axes", ["*", {"w": "bo"}])
def test_an_error_of_the_rule_names_the_leaf(axes):
    with pytest.raises(IndexError, match=r"normuon was working on \['w'\], of shape"):
        minopt.per_matrix(normuon(0.1), axes).init_fn({"w": X[0, 0] if axes == "*" else X[0]})
