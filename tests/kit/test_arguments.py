"""What a maker is called with: each kind with each field of `Argument`, in each sort of maker."""

import pickle
import warnings
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits, path, train

import minopt
from minopt import kit

PARAMS = {"a": jnp.zeros((2, 2)), "b": jnp.zeros((2, 2))}
# Each kind, and a value that it takes.
NUMBERS = {name: 0.5 for name in ("Rate", "Number", "Fraction", "NonNegative", "Positive")}
FIXED = {"Flag": True, "Count": 3, "DType": "float16", "Function": abs}
VALUES = NUMBERS | FIXED | {"Mask": True, "Axes": "io", "Seed": 7}
MAY_VARY = {*NUMBERS, "Count"}
each_kind = pytest.mark.parametrize("kind", VALUES)


def recording(annotation, sort="rule", **keywords):
    """A maker that changes nothing, and the list of what it has been called with."""
    seen = []

    def rule(value=None):
        seen.append(value)
        return lambda x: x, lambda i, g, x: x, lambda x: x

    def wrapper(inner, value=None):
        seen.append(value)
        return lambda x: (inner.init(x), {}), lambda i, g, state, own: (state, own)

    rule.__annotations__ = wrapper.__annotations__ = {"value": annotation}
    if sort == "wrapper":
        return lambda *args: kit.wrapper(**keywords)(wrapper)(minopt.sgd(1.0), *args), seen
    keywords |= {"slots": ("params",), "whole_tree": sort == "whole_tree"}
    return kit.optimizer(**keywords)(rule), seen


def refined(kind, **fields):
    return Annotated[getattr(kit, kind), kit.Argument(**fields)]


def use(opt):
    state = train(opt, PARAMS, 1)
    opt.params_fn(state)
    return state


@each_kind
def test_check_is_called_and_only_a_fixed_argument_keeps_its_result(kind):
    calls = []
    maker, seen = recording(refined(kind, check=lambda *call: calls.append(call) or 99))
    opt = maker(VALUES[kind])
    use(opt)
    assert ("value", VALUES[kind]) in calls
    is_kept = kind in (*FIXED, "Seed")
    assert (minopt.get_config(opt)["args"]["value"] == 99) == is_kept
    assert {type(value) is int and value == 99 for value in seen} == {kind in FIXED}


@each_kind
def test_a_check_that_raises_refuses(kind):
    def refuse(name, value):
        raise ValueError(f"no {name}")

    maker, _ = recording(refined(kind, check=refuse))
    with pytest.raises(ValueError, match="no value"):
        maker(VALUES[kind])


def test_a_check_takes_the_place_of_the_kinds_range():
    maker, seen = recording(refined("Fraction", check=lambda name, value: None))
    use(maker(5.0))
    assert set(seen) == {5.0}


@each_kind
@pytest.mark.parametrize(
    "field", [{"varies_by": "leaf"}, {"apart": True}, {"reported": False}], ids=lambda f: [*f][0]
)
def test_only_a_number_says_how_it_varies(kind, field):
    if kind not in MAY_VARY:
        with pytest.raises(TypeError, match="to say how it varies"):
            recording(refined(kind, **field))
        return
    maker, seen = recording(refined(kind, **field))
    opt = maker(minopt.per_leaf({"a": VALUES[kind], "b": VALUES[kind]}))
    reported = minopt.hyperparams(opt, 0, use(opt))
    assert ("value" in reported) == ("reported" not in field)
    assert {isinstance(value, tuple) for value in seen} == {"apart" in field}


@pytest.mark.parametrize("kind", sorted(MAY_VARY))
@pytest.mark.parametrize(
    ("varies_by", "most"), [("nothing", 1), ("step", 2), ("leaf", 3), ("element", 4)]
)
def test_varies_by_sets_how_much_a_number_may_vary(kind, varies_by, most):
    maker, _ = recording(refined(kind, varies_by=varies_by))
    value = VALUES[kind]
    forms = [value, lambda i: value, minopt.per_leaf(value), minopt.per_leaf(np.full(2, value))]
    for form in forms[:most]:
        maker(form).init_fn(PARAMS)
    for form in forms[most:]:
        with pytest.raises((TypeError, ValueError), match="value"):
            maker(form).init_fn(PARAMS)


@each_kind
def test_entry_turns_any_kind_into_a_python_value_for_each_leaf(kind):
    annotation = refined(kind, entry=lambda name, value, shape: [value, len(shape)])
    maker, seen = recording(annotation, elementwise=True)
    use(maker({"a": 1, "b": "one"}))
    assert {repr(value) for value in seen} == {"[1, 2]", "['one', 2]"}


Option = Annotated[object, kit.Argument(entry=lambda name, value, shape: value)]


@pytest.mark.parametrize("sort", ["rule", "wrapper", "whole_tree"])
@pytest.mark.parametrize("values", [(1, 2), ("x", "y"), (1, 1.0)], ids=str)
def test_options_that_differ_between_small_leaves_stay_python_values(sort, values):
    maker, seen = recording(Option, sort, elementwise=True)
    state = use(maker(dict(zip(PARAMS, values, strict=True))))
    assert {repr(value) for value in jax.tree.leaves(seen)} == set(map(repr, values))
    assert [x.shape for x in jax.tree.leaves(state) if x.ndim] == [
        (8,)
    ]  # As the releases stored it.


def test_per_leaf_options_give_each_leaf_its_own_step():
    @kit.optimizer(elementwise=True, slots=("params", "m"))
    def powers(power: Option):
        def update(i, g, slots):
            m = slots[1] + jax.lax.integer_pow(g, power)
            return slots[0] - m, m

        return lambda x: (x, jnp.zeros_like(x)), update, kit.first_slot

    opt, ones = minopt.guarded(minopt.lookahead(powers([1, 2, 1, 3]), 9)), np.ones(2)
    weights = path(opt, [0 * ones] * 4, [[2 * ones] * 4] * 2)[-1]
    assert_close(weights, [-3 * 2**power * ones for power in (1, 2, 1, 3)])


@pytest.mark.parametrize("lift", [lambda rule: rule, lambda rule: minopt.per_matrix(rule, "*")])
def test_an_integer_option_can_slice(lift):
    @kit.optimizer(slots=("params",))
    def first_rows(rank: Option):
        return lambda x: x, lambda i, g, x: x.at[:rank].add(-g[:rank]), lambda x: x

    ones = jax.tree.map(jnp.ones_like, PARAMS)
    moved = path(lift(first_rows({"a": 1, "b": 2})), PARAMS, [ones])[0]
    assert (moved["a"].sum(), moved["b"].sum()) == (-2, -4)


@pytest.mark.parametrize(
    "lift",
    [
        lambda rule: rule,
        lambda rule: minopt.per_matrix(rule, "*"),
        lambda rule: minopt.partition({0: rule, 1: rule}, 0),  # One group has no leaves.
    ],
    ids=["plain", "per_matrix", "empty_group"],
)
@pytest.mark.parametrize("elementwise", [False, True])
def test_a_maker_never_sees_a_whole_mask_or_unprepared_arguments(lift, elementwise):
    def split_pair(arguments):
        return arguments | {"size": arguments["pair"][0], "pair": None}

    @kit.optimizer(elementwise=elementwise, slots=("params",), prepare=split_pair)
    def masked(pair, mask: kit.Mask, size: kit.Number = None):
        step = 1.0 * mask * size
        return lambda x: x, lambda i, g, x: x - step * g, lambda x: x

    ones = jax.tree.map(jnp.ones_like, PARAMS)
    moved = path(lift(masked((0.5,), {"a": True, "b": False})), PARAMS, [ones])[0]
    assert_close(moved, {"a": -0.5 * ones["a"], "b": PARAMS["b"]})


def test_a_reduction_over_an_axis_of_ones_own_is_elementwise():
    @kit.optimizer(elementwise=True, slots=("params",))
    def largest():
        return lambda x: x, lambda i, g, x: jnp.stack([x, g]).max(0), lambda x: x

    with warnings.catch_warnings(action="error"):
        assert path(largest(), [0.0, 2.0], [[1.0, 1.0]]) == [[1, 2]]


def test_a_scalar_slot_that_depends_on_the_gradient_is_refused_even_with_one_buffer():
    @kit.optimizer(elementwise=True, slots=("params", "last"))
    def remembering():
        return lambda x: (x, 0.0), lambda i, g, slots: (slots[0], g[0]), kit.first_slot

    with pytest.raises(TypeError, match="scalar slot of remembering"):
        train(remembering(), jnp.ones(3), 1)


def rule_with_role(role):
    @kit.optimizer(slots=("params", "other"), roles={"other": role} if role else None)
    def edited():
        return lambda x: (x, x), lambda i, g, slots: slots, kit.first_slot

    return edited()


@pytest.mark.parametrize("roles", [(None, "travel"), ("travel", "moment")], ids=str)
def test_two_rules_of_one_name_keep_their_own_roles_through_one_jit(roles):
    set_params = jax.jit(lambda state: minopt.set_params(state, 3.0))
    for role in roles:
        state = rule_with_role(role).init_fn(1.0)
        assert minopt.get_slot(set_params(state), "other") == (3 if role == "travel" else 1)
        assert_same_bits(pickle.loads(pickle.dumps(state)), state)


def test_has_updated_does_not_guess_for_a_users_wrapper():
    @kit.wrapper(clock="gradient_step")
    def lazy(inner):
        own = {"gradient_step": 1}
        return lambda x: (inner.init(x), own), lambda i, g, state, own: (state, own)

    with pytest.raises(TypeError, match="needs a wrapper with a clock"):
        minopt.has_updated(lazy(minopt.sgd(1.0)).init_fn(1.0))


def test_when_keeps_the_dtype_with_and_without_jit():
    def widening(due):
        return kit.ops.when(due, lambda x: x.astype(jnp.float32) + 1, jnp.ones(2, jnp.bfloat16))

    assert_same_bits(widening(True), jax.jit(widening)(True))
    with pytest.raises(TypeError, match="from shape"):
        kit.ops.when(True, jnp.sum, jnp.ones(2))
