"""Reads and changes hyperparameters from outside the update."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._base.checks import as_step, check_number, describe
from .._base.types import Scalar, Step
from .._lift.triple import Optimizer
from .._recipes.arguments import MakerArguments
from .._recipes.kinds import Hyperparam, check_entry
from .._recipes.recipe import Recipe, recipe_of
from .._recipes.stage import StageContext
from .._recipes.template import HyperparamPlaceholder
from .._state.node import Node, named_entries
from .._state.state import OptimizerState, layout_and_root, make_state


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
            raise ValueError(f"no adjustable is named {name!r}; this state has {tuple(held)}")
        check_entry(check_number, name, value)
        if jnp.shape(value) not in ((), held[name].shape):
            raise TypeError(
                f"{name} must be a number, or have the shape {held[name].shape} that it has in "
                f"the state, got {describe(value)}"
            )
        # Built on the old array, the new one has its dtype and its place on a mesh.
        held[name] = jnp.zeros_like(held[name]) + jnp.asarray(value, held[name].dtype)
    return make_state(layout, root.replace(counters=held))


def _values(template: Recipe, context: StageContext, node: Node) -> Iterator[tuple[str, Any]]:
    arguments = MakerArguments(template, context)
    keys = {key for part in node.walk() for key in part.buffer_keys}
    members = [n for key in keys for n in context.layout.leaf_indices[key]]
    for name, value in template.arguments.items():
        kind, common = template.maker.kind(name, value), arguments.common.get(name)
        if isinstance(value, HyperparamPlaceholder) and value.givens:
            continue  # Only the update will know.
        if isinstance(value, HyperparamPlaceholder) and value.trees:
            own = {n: common * arguments.for_leaf(n)[name] for n in members}
            common = context.layout.tree_def.unflatten(
                map(own.get, range(len(context.layout.leaves)))
            )
        declared = isinstance(kind, Hyperparam) and value is not None
        if (declared or isinstance(value, HyperparamPlaceholder)) and getattr(
            kind, "reported", True
        ):
            yield name, common


def _as_counters(template: Recipe, context: StageContext, node: Node) -> Node:
    """Nodes like the state's, with hyperparameters for counters, so that they are named alike."""
    if not template.maker.has_node:
        return _as_counters(template.inner[""], context, node)
    if (
        node.maker_name not in (None, template.maker.name)
        or node.children.keys() != template.inner.keys()
    ):
        raise TypeError(f"{template.maker.name} was given a state made by another optimizer")
    inner = {k: _as_counters(x, context, node.children[k]) for k, x in template.inner.items()}
    values = {} if template.maker.bare else dict(_values(template, context, node))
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
    if recipe_of(opt) is None:
        raise TypeError(f"expected a triple made by minopt, got {describe(opt)}")
    triple = opt[0].__self__  # type: ignore[attr-defined]
    layout, root = triple.checked_layout_and_root(state)
    inputs = triple.split_recipe.inputs(as_step(i), root.inner)
    context = StageContext(
        layout, root.slots["params"], inputs, jax.tree.map(jnp.copy, root.counters)
    )
    with jax.numpy_dtype_promotion("standard"):
        nodes = _as_counters(triple.split_recipe.template, context, root.inner)
    return {public: node.counters[name] for public, node, name in named_entries(nodes, "counters")}
