"""Runs a stage on the user's pytrees: checks, casts, joins and splits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._base import workarounds
from .._base.arrays import cast, copy_aliased, is_inexact, widen
from .._base.leaves import as_arrays, is_rows
from .._base.owners import mesh_of
from .._base.paths import flatten_like_params, leaf_paths
from .._base.types import Buffers, Params, Step, Updates
from .._recipes.recipe import Recipe
from .._recipes.stage import StageContext, same_tag_for_all
from .._recipes.template import SplitRecipe
from .._state import unpacked
from .._state.layout import Layout, Leaf, plan_layout
from .._state.node import Node, named_entries
from .._state.state import OptimizerState, layout_and_root, make_state
from . import rows
from .explicit import has_slots_sharded_apart, spec_of
from .gradients import gradient_buffers
from .options import divided_layout, regrouped


def init(
    template: Recipe,
    inputs_for_init: Any,
    adjustables: dict[str, Any],
    params: Params,
    share_buffers: bool = True,
) -> OptimizerState:
    """Returns a fresh state. A bare rule's leaves may be anything, and stay as they are."""
    stage, checked = template.built, is_checked(template)
    values, tree_def = jax.tree.flatten(params)
    if checked:
        values = as_arrays(values, lambda: leaf_paths(tree_def), "the parameter")
        tags = stage.sharing_tags if share_buffers else same_tag_for_all(None)
        stored_layout = plan_layout(tree_def, values, tags(tree_def.unflatten(values)))
        by_path = dict(zip(stored_layout.paths, values, strict=True))
        layout = divided_layout(template, StageContext(stored_layout, by_path, (), {}))
        given = {key: cast(x, x.dtype) for key, x in layout.join(values).items()}
        floats = {key: widen(x) for key, x in given.items() if is_inexact(x.dtype)}
    else:
        layout = stored_layout = Layout(tree_def, [Leaf()] * len(values))
        given, floats = {}, layout.join(values)
    held = {name: jnp.array(x, jnp.result_type(float)) for name, x in adjustables.items()}
    context = StageContext(
        layout, given, (), held, shard_axes=_shard_axes(floats) if checked else {}
    )
    with jax.numpy_dtype_promotion("standard"):
        inputs = inputs_for_init(lambda x: stage.init(context._replace(inputs=x), floats))
        context = context._replace(inputs=inputs)
        # Not compiled: run eagerly, `zeros_like` gives each slot its leaf's sharding.
        node = stage.init(context, floats)
        moving = stage.params(context, node) if checked else {}
    root = Node(node, {"params": {k: x for k, x in given.items() if k not in moving}}, held)
    if taken := [name for name, _, _ in named_entries(node, "counters") if name in held]:
        raise ValueError(f"the adjustable {taken[0]!r} has the name of a counter: choose another")
    return regrouped(make_state(layout, copy_aliased(root, values)), stored_layout)


def _shard_axes(weights: Buffers) -> dict[str, frozenset[Any]]:
    """Returns, inside `shard_map`, the mesh axes along which each buffer of weights differs."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return {}
    return {key: workarounds.varying_axes(x) for key, x in weights.items()}


def match_varying_axes(split: SplitRecipe, state: OptimizerState) -> OptimizerState:
    """In `shard_map`, lets each entry differ between shards if updates will make it so.

    That is part of its type, which the carry of a `scan` must have from the start.
    """
    template = split.template
    found: list[frozenset[Any]] = []

    def step(state: OptimizerState) -> None:
        weights = params(template, split.constant_inputs, state)
        grads = jax.tree.map(lambda x: x if is_inexact(x.dtype) else None, weights)
        given = dict.fromkeys(split.givens, 0.0)
        new = update(template, split.constant_inputs, jnp.int32(0), grads, state, given)
        found[:] = map(workarounds.varying_axes, jax.tree.leaves(new))

    leaves, structure = jax.tree.flatten(state)
    if not any(map(workarounds.varying_axes, leaves)):
        return state
    jax.make_jaxpr(functools.partial(step, state))()
    if all(axes <= workarounds.varying_axes(x) for axes, x in zip(found, leaves, strict=True)):
        return state
    return match_varying_axes(
        split, structure.unflatten(map(workarounds.mark_varying, leaves, found))
    )


def is_checked(recipe: Recipe) -> bool:
    """False for a bare rule, whose leaves are neither checked nor cast, as in JAX's module."""
    return not recipe.maker.bare and (recipe.maker.has_node or is_checked(recipe.inner[""]))


def _with_roles(template: Recipe, node: Node) -> Node:
    """The nest with the roles that its makers declare, which a released pickle lacks."""
    if not template.maker.has_node:
        return _with_roles(template.inner[""], node)
    if node.maker_name != template.maker.name or node.children.keys() != template.inner.keys():
        return node  # The stage will say what is wrong.
    inner = {label: _with_roles(x, node.children[label]) for label, x in template.inner.items()}
    return node.with_children(inner).replace(roles=template.maker.roles)


def _context(layout: Layout, root: Node, inputs: list[Any], i: Step = None) -> StageContext:
    return StageContext(layout, root.slots["params"], inputs, root.counters, i, i)


def update(
    template: Recipe,
    inputs: list[Any],
    i: Step,
    grads: Updates,
    state: OptimizerState,
    given: dict[str, Any],
) -> OptimizerState:
    (layout, root), stage, checked = layout_and_root(state), template.built, is_checked(template)
    if checked and root.inner.maker_name is None:
        if not layout.leaves:
            return state
        # Handing it back unnamed keeps the structure of a `scan` carry.
        new = update(template, inputs, i, grads, _named(template, inputs, state), given)
        packed, tree_def, subtree_defs = new
        return OptimizerState(packed, tree_def, tuple(list(subtree_defs)))
    if checked and has_slots_sharded_apart(root):
        mesh, specs = mesh_of(jax.tree.leaves(state)), jax.tree.map(spec_of, state)
        run = workarounds.with_automatic_axes(functools.partial(update, template), mesh, specs)
        return run(inputs, i, grads, state, given)
    context = _context(layout, root, inputs, i)._replace(given=given)
    if (divided := divided_layout(template, context)) != layout:
        return regrouped(
            update(template, inputs, i, grads, regrouped(state, divided), given), layout
        )
    node = _with_roles(template, root.inner)
    with jax.numpy_dtype_promotion("standard"):
        if checked:
            moving = stage.params(context, node)
            context = context._replace(shard_axes=_shard_axes(moving))
            buffers, selections = gradient_buffers(context, moving, grads, stage.needs_gradients)
        else:
            buffers, selections = layout.join(_bare_leaves(node, layout, grads)), {}
        context = context._replace(gradients=buffers, rows=selections)
        node = (
            rows.update(stage, context, buffers, node)
            if selections
            else stage.update(context, buffers, node)
        )
    return make_state(layout, root.replace(inner=node))


def _bare_leaves(node: Node, layout: Layout, grads: Updates) -> list[Any]:
    for path, value in jax.tree.leaves_with_path(grads, is_leaf=is_rows):
        if is_rows(value):
            raise TypeError(
                f"{node.maker_name} cannot take the rows(...) of {jax.tree_util.keystr(path)}: only a "
                "rule with elementwise=True can"
            )
    return flatten_like_params(layout.tree_def, grads, "the gradients")


def weights(template: Recipe, inputs: list[Any], state: OptimizerState) -> Buffers:
    """The buffers of the live weights, in the user's dtypes."""
    layout, root = layout_and_root(state)
    context = _context(layout, root, inputs)
    if (divided := divided_layout(template, context)) != layout:
        return layout.join(divided.split(weights(template, inputs, regrouped(state, divided))))
    with jax.numpy_dtype_promotion("standard"):
        moving = template.built.params(context, root.inner) if layout.leaves else {}
    return layout.narrow(root.slots["params"] | moving)


def params(template: Recipe, inputs: list[Any], state: OptimizerState) -> Params:
    return layout_and_root(state)[0].tree(weights(template, inputs, state))


def _named(template: Recipe, inputs: list[Any], state: OptimizerState) -> OptimizerState:
    """A state packed from plain cells, checked and cast as the stage would have it."""

    def fresh(state: OptimizerState) -> OptimizerState:
        weights = params(template, inputs, state)
        return init(template, lambda _: inputs, {}, weights, share_buffers=False)

    like = jax.eval_shape(fresh, state)
    array_states = [array_state for array_state, _ in unpacked.to_subtrees(*layout_and_root(state))]
    hints = [unpacked.PackingHint()] * len(array_states)
    return make_state(*unpacked.from_subtrees_like(*layout_and_root(like), array_states, hints))
