"""Reads and changes hyperparameters from outside the update."""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp

from .._arguments.kinds import Hyperparam, check_entry
from .._arguments.recipe import Recipe
from .._arguments.template import HyperparamPlaceholder
from .._numerics.checks import as_step, check_number, describe
from .._numerics.types import Scalar, Step
from .._stages.context import StageContext
from .._stages.maker_arguments import MakerArguments
from .._state.node import Node, named_counters
from .._state.state import OptimizerState, layout_and_root, make_state
from .._triple.boundary import root_context
from .._triple.triple import Optimizer, triple_of


def adjust(state: OptimizerState, /, **values: Scalar) -> OptimizerState:
    """`state` with these `values` for its adjustables. It works in `jit`, and compiles nothing.

    For states from `vmap(opt_init)`, a value may have one entry for each. No range is checked.

    >>> opt_init, opt_update, get_params = minopt.sgd(minopt.adjustable("rate", 1.0))
    >>> print(get_params(opt_update(0, 4.0, minopt.adjust(opt_init(0.0), rate=0.5))))
    -2.0
    """
    layout, root = layout_and_root(state)
    held = dict(root.counters)
    for name, value in values.items():
        if name not in held:
            raise ValueError(
                f"no adjustable is named {name!r}; this state has {tuple(held)}. To make one, give "
                f"the optimizer minopt.adjustable({name!r}, value) in place of a number"
            )
        check_entry(check_number, name, value)
        if jnp.shape(value) not in ((), held[name].shape):
            raise TypeError(
                f"{name} must be a number, or have the shape {held[name].shape} that it has in "
                f"the state, got {describe(value)}"
            )
        # Built on the old array, the new one has its dtype and its place on a mesh.
        held[name] = jnp.zeros_like(held[name]) + jnp.asarray(value, held[name].dtype)
    return make_state(layout, root.replace(counters=held))


def reported_names(template: Recipe, unknown_adjustables: Container[str] = ()) -> list[str]:
    """Returns the names of a maker's hyperparameters whose values can be told before an update.

    That leaves out one that is None, one that is `given`, and one with an unknown `adjustable`.
    """
    names = []
    for name, value in {} if template.maker.bare else template.arguments.items():
        kind = template.maker.kind(name)
        if isinstance(value, HyperparamPlaceholder):
            is_unknown = any(label in unknown_adjustables for label in value.adjustables)
            is_known = not value.givens and not is_unknown
        else:
            is_known = isinstance(kind, Hyperparam) and value is not None
        if is_known and getattr(kind, "reported", True):
            names.append(name)
    return names


def template_of(node: Node, template: Recipe) -> Recipe:
    """Returns the outermost part of a template that has a node. It must be what made this one."""
    while not template.maker.has_node:
        template = template.inner[""]
    is_same_maker = node.maker_name in (None, template.maker.name)
    if not is_same_maker or node.children.keys() != template.inner.keys():
        raise TypeError(f"{template.maker.name} was given a state made by another optimizer")
    return template


def _reported_values(template: Recipe, context: StageContext, node: Node) -> dict[str, Any]:
    """Returns one maker's hyperparameters. A `per_leaf` one is a tree like the parameters."""
    arguments, layout = MakerArguments(template, context), context.layout
    values = {name: arguments.common[name] for name in reported_names(template)}
    if per_leaf := [name for name in values if getattr(template.arguments[name], "trees", ())]:
        keys = {key for inner in node.walk() for key in inner.buffer_keys}
        factors = {n: arguments.for_leaf(n) for key in keys for n in layout.leaf_indices[key]}
        for name in per_leaf:
            by_leaf = {n: values[name] * factors[n][name] for n in factors}
            values[name] = layout.tree_def.unflatten(map(by_leaf.get, range(len(layout.leaves))))
    return values


def _nodes_of_hyperparams(template: Recipe, context: StageContext, node: Node) -> Node:
    """Returns nodes like the state's, whose counters are the hyperparameters.

    `named_counters` then gives those the same kind of name that it gives to real counters.
    """
    template, children = template_of(node, template), node.children
    inner = {k: _nodes_of_hyperparams(x, context, children[k]) for k, x in template.inner.items()}
    values = _reported_values(template, context, node)
    return Node(inner, counters=values, form=tuple(values))


def hyperparams(opt: Optimizer, i: Step, state: OptimizerState) -> dict[str, Any]:
    """The hyperparameters that `opt` will use in its update of `state` at step `i`.

    They are named as in `counters`: `"step_size"`, `"head/b1"` in a group, and `"decay_2"` for
    the inner one of two. A `per_leaf` value is a tree like the parameters. One that is `given` is
    left out.

    >>> opt = minopt.momentum(minopt.warmup(1.0, 4), 0.9)
    >>> minopt.hyperparams(opt, 2, opt.init_fn(0.0))
    {'step_size': 0.5, 'mass': 0.9}
    """
    triple, i = triple_of(opt), as_step(i)
    layout, root = triple.checked_layout_and_root(state)
    inputs = triple.split_recipe.inputs(i, root.inner)
    root = root.replace(counters=jax.tree.map(jnp.copy, root.counters))
    context = root_context(triple.split_recipe.template, layout, root, inputs)
    with jax.numpy_dtype_promotion("standard"):
        nodes = _nodes_of_hyperparams(triple.split_recipe.template, context, root.inner)
    return named_counters(nodes)
