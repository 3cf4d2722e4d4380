"""Runs a stage on the user's pytrees.

Above this module are pytrees in the user's dtypes, and below it are buffers and nodes. So `init`,
`step` and `params` check and cast the leaves, join them into buffers, call the template's stage,
and split the result again. `triple.py` jits the last two, and `unusual_states.py` converts the few
states that `step` cannot take as they are.

The root node of a state belongs to this module. Its slot "params" holds the weights that no rule
moves, its counters are the adjustable values, and its `inner` is the stage's node.
"""

from typing import Any

import jax
import jax.numpy as jnp

from .._arguments.recipe import Recipe
from .._arguments.template import SplitRecipe
from .._numerics import workarounds
from .._numerics.arrays import cast, copy_aliased, is_inexact, widen
from .._numerics.leaves import as_arrays
from .._numerics.paths import leaf_names
from .._numerics.types import Buffers, Params, Step, Updates
from .._stages import meshes, rows
from .._stages.context import StageContext
from .._stages.stage import is_checked
from .._state.layout import Layout, Leaf, plan_layout
from .._state.node import Node, named_counters
from .._state.state import OptimizerState, layout_and_root, make_state
from .gradients import bare_gradient_buffers, gradient_buffers
from .regrouping import divided_layout, regrouped
from .unusual_states import node_for_update, on_automatic_mesh, on_named_state


def init(
    template: Recipe,
    inputs: list[Any],
    adjustables: dict[str, Any],
    params: Params,
    share_buffers: bool = True,
) -> OptimizerState:
    """Returns a fresh state for `params`, with a layout that is planned here.

    `inputs` and `adjustables` hold the values at step 0. A bare rule's
    leaves may be anything, so they are neither checked, cast nor joined.
    """
    stage, checked = template.built, is_checked(template)
    leaves, tree_def = jax.tree.flatten(params)
    if checked:
        leaves = as_arrays(leaves, lambda: leaf_names(tree_def), "the parameter")
        apart = plan_layout(tree_def, leaves, [None] * len(leaves))
        by_path = dict(zip(apart.paths, leaves, strict=True))
        context = StageContext(apart, by_path, inputs, {}).with_options(template)
        tags = stage.sharing_tags(context)
        stored_layout = plan_layout(tree_def, leaves, tags) if share_buffers else apart
        layout = divided_layout(template, context._replace(layout=stored_layout))
        weights = {key: cast(x, x.dtype) for key, x in layout.join(leaves).items()}
        floats = {key: widen(x) for key, x in weights.items() if is_inexact(x.dtype)}
    else:
        layout = stored_layout = Layout(tree_def, [Leaf()] * len(leaves))
        weights, floats, context = {}, layout.join(leaves), StageContext(layout, {}, inputs, {})
    adjustables = {name: jnp.array(x, jnp.result_type(float)) for name, x in adjustables.items()}
    shard_axes = meshes.shard_axes(floats) if checked else {}
    # Which weights are fixed is known only after `stage.init`, so the context has them all.
    context = context._replace(
        layout=layout, fixed_weights=weights, adjustables=adjustables, shard_axes=shard_axes
    )
    with jax.numpy_dtype_promotion("standard"):
        # This is not jitted, since only an eager `zeros_like` gives a slot its leaf's sharding.
        node = stage.init(context, floats)
        trained = stage.params(context, node) if checked else {}
    fixed_weights = {key: x for key, x in weights.items() if key not in trained}
    root = meshes.with_counters_on_mesh(Node(node, {"params": fixed_weights}, adjustables), weights)
    if clashes := [name for name in named_counters(node) if name in adjustables]:
        raise ValueError(f"the adjustable {clashes[0]!r} has the name of a counter: choose another")
    return regrouped(make_state(layout, copy_aliased(root, leaves)), stored_layout)


def step(
    template: Recipe,
    inputs: list[Any],
    i: Step,
    grads: Updates,
    state: OptimizerState,
    given: dict[str, Any],
) -> OptimizerState:
    """Returns an ordinary state after one update. `update`, below, is this for any state."""
    context, root = _context_and_root(template, inputs, state)
    stage, node = template.built, node_for_update(template, root.inner, i)
    with jax.numpy_dtype_promotion("standard"):
        if is_checked(template):
            trained = stage.params(context, node)
            context = context._replace(shard_axes=meshes.shard_axes(trained))
            buffers, selections = gradient_buffers(context, trained, grads, stage.needs_gradients)
        else:
            buffers, selections = bare_gradient_buffers(node, context.layout, grads), {}
        context = context._replace(step=i, given=given, gradients=buffers, rows=selections)
        if selections:
            node = rows.update(stage.update, context, buffers, node)
        else:
            node = stage.update(context, buffers, node)
    new_state = make_state(context.layout, root.replace(inner=node))
    return regrouped(new_state, layout_and_root(state)[0])


def weight_buffers(template: Recipe, inputs: list[Any], state: OptimizerState) -> Buffers:
    """Returns the buffers of all current weights, trained or fixed, in the user's dtypes."""
    layout, _ = layout_and_root(state)
    context, root = _context_and_root(template, inputs, state)
    with jax.numpy_dtype_promotion("standard"):
        trained = template.built.params(context, root.inner) if layout.leaves else {}
    weights = context.layout.to_user_dtypes(root.slots["params"] | trained)
    return weights if context.layout == layout else layout.join(context.layout.split(weights))


def params(template: Recipe, inputs: list[Any], state: OptimizerState) -> Params:
    """Returns the current weights as the user's pytree. `get_params` compiles this function."""
    layout, _ = layout_and_root(state)
    return layout.tree(weight_buffers(template, inputs, state))


def _init_like(template: Recipe, inputs: list[Any], state: OptimizerState) -> OptimizerState:
    """Returns a fresh state for the weights of this one, with no shared buffers."""
    return init(template, inputs, {}, params(template, inputs, state), share_buffers=False)


# This is the function that `opt_update` compiles.
update = on_named_state(on_automatic_mesh(step), _init_like)


def match_varying_axes(split: SplitRecipe, state: OptimizerState) -> OptimizerState:
    """Returns a fresh state whose arrays vary along the `shard_map` axes that updates will add.

    Inside `shard_map`, an array's type says along which axes it may differ between shards. A slot
    of zeros starts the same on all shards, but varies once a gradient is added. The carry of a
    `scan` must keep its type, so this traces an update and marks the arrays in advance. It repeats
    until nothing changes, since one varying array can make another vary in the next update.
    """
    template = split.template

    def updated_state() -> OptimizerState:
        weights = params(template, split.constant_inputs, state)
        # Each replica has a gradient of its own.
        replicas = meshes.replica_axes(template) & set(jax.sharding.get_abstract_mesh().manual_axes)

        def gradient(x: Any) -> Any:
            return workarounds.mark_varying(x, replicas) if is_inexact(x.dtype) else None

        grads = jax.tree.map(gradient, weights)
        given = dict.fromkeys(split.givens, 0.0)
        return update(template, split.constant_inputs, jnp.int32(0), grads, state, given)

    leaves, structure = jax.tree.flatten(state)
    if not any(map(workarounds.varying_axes, leaves)):
        return state
    types = jax.make_jaxpr(updated_state)().out_avals
    axes_after_update = list(map(workarounds.varying_axes, types))
    pairs = zip(axes_after_update, leaves, strict=True)
    if all(axes <= workarounds.varying_axes(x) for axes, x in pairs):
        return state
    marked = structure.unflatten(map(workarounds.mark_varying, leaves, axes_after_update))
    return match_varying_axes(split, marked)


def root_context(template: Recipe, layout: Layout, root: Node, inputs: list[Any]) -> StageContext:
    """Returns the context for the outermost stage of a state."""
    return StageContext(layout, root.slots["params"], inputs, root.counters).with_options(template)


def _context_and_root(
    template: Recipe, inputs: list[Any], state: OptimizerState
) -> tuple[StageContext, Node]:
    """Returns the context and the root node of a state, in the layout that a stage needs.

    That is the stored one, unless the leaves of a buffer have different options.
    """
    layout, root = layout_and_root(state)
    context = root_context(template, layout, root, inputs)
    layout, root = layout_and_root(regrouped(state, divided_layout(template, context)))
    return context._replace(layout=layout, fixed_weights=root.slots["params"]), root
