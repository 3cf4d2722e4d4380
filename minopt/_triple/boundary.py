"""Runs a stage on the user's pytrees.

Above this module are pytrees in the user's dtypes, and below it are buffers and nodes. So `init`,
`update` and `params` check and cast the leaves, join them into buffers, call the template's stage,
and split the result again. `triple.py` jits the last two.

The root node of a state belongs to this module. Its slot "params" holds the weights that no rule
moves, its counters are the adjustable values, and its `inner` is the stage's node.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._arguments.recipe import Recipe
from .._arguments.template import SplitRecipe
from .._matrices.owners import mesh_of
from .._numerics import workarounds
from .._numerics.arrays import (
    cast,
    copy_aliased,
    is_inexact,
    is_traced,
    known_sharding,
    widen,
    with_sharding,
)
from .._numerics.leaves import as_arrays, is_rows
from .._numerics.paths import flatten_like_params, leaf_names
from .._numerics.types import Buffers, Params, Step, Updates
from .._stages import meshes, rows
from .._stages.context import StageContext
from .._stages.meshes import has_slots_sharded_unlike_weights, spec_of
from .._stages.stage import with_counts
from .._state import counts, unpacked
from .._state.layout import Layout, Leaf, plan_layout
from .._state.node import Node, map_nodes, named_entries
from .._state.state import OptimizerState, layout_and_root, make_state
from .gradients import gradient_buffers
from .regrouping import divided_layout, regrouped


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
        all_weights = {key: cast(x, x.dtype) for key, x in layout.join(leaves).items()}
        floats = {key: widen(x) for key, x in all_weights.items() if is_inexact(x.dtype)}
    else:
        layout = stored_layout = Layout(tree_def, [Leaf()] * len(leaves))
        all_weights, floats, context = {}, layout.join(leaves), StageContext(layout, {}, inputs, {})
    adjustables = {name: jnp.array(x, jnp.result_type(float)) for name, x in adjustables.items()}
    shard_axes = meshes.shard_axes(floats) if checked else {}
    # Which weights are fixed is known only after `stage.init`, so the context has them all.
    context = context._replace(
        layout=layout, fixed_weights=all_weights, adjustables=adjustables, shard_axes=shard_axes
    )
    with jax.numpy_dtype_promotion("standard"):
        # This is not jitted, since only an eager `zeros_like` gives a slot its leaf's sharding.
        node = stage.init(context, floats)
        trained = stage.params(context, node) if checked else {}
    fixed_weights = {key: x for key, x in all_weights.items() if key not in trained}
    root = _with_counters_on_mesh(Node(node, {"params": fixed_weights}, adjustables), all_weights)
    if clashes := [name for name, _, _ in named_entries(node, "counters") if name in adjustables]:
        raise ValueError(f"the adjustable {clashes[0]!r} has the name of a counter: choose another")
    return regrouped(make_state(layout, copy_aliased(root, leaves)), stored_layout)


def update(
    template: Recipe,
    inputs: list[Any],
    i: Step,
    grads: Updates,
    state: OptimizerState,
    given: dict[str, Any],
) -> OptimizerState:
    """Returns the state after one update. This is the function that `opt_update` compiles.

    Three unusual states are converted first, and then come here again: one that was packed from
    plain tuples, one whose slots are sharded unlike its weights, and one with a buffer whose leaves
    have different options.
    """
    (layout, root), stage, checked = layout_and_root(state), template.built, is_checked(template)
    if checked and root.inner.maker_name is None:
        if not layout.leaves:
            return state
        named_state = _adopt_unnamed_state(template, inputs, state)
        if i is None and counts.COUNT in layout_and_root(named_state)[1].inner.counters:
            raise TypeError("i is None, but a state of plain tuples has no count of its updates")
        packed, tree_def, subtree_defs = update(template, inputs, i, grads, named_state, given)
        # The result is unnamed again, since the carry of a `scan` must keep its structure. A plain
        # tuple lacks the hints from which `OptimizerState` would restore the names.
        return OptimizerState(list(packed), tree_def, tuple(list(subtree_defs)))
    if checked and has_slots_sharded_unlike_weights(root):
        mesh, specs = mesh_of(jax.tree.leaves(state)), jax.tree.map(spec_of, state)
        run = workarounds.with_automatic_axes(functools.partial(update, template), mesh, specs)
        return run(inputs, i, grads, state, given)
    context = root_context(template, layout, root, inputs)._replace(step=i, given=given)
    if (divided := divided_layout(template, context)) != layout:
        new_state = update(template, inputs, i, grads, regrouped(state, divided), given)
        return regrouped(new_state, layout)

    node = _completed(template, root.inner)
    with jax.numpy_dtype_promotion("standard"):
        if checked:
            trained = stage.params(context, node)
            context = context._replace(shard_axes=meshes.shard_axes(trained))
            buffers, selections = gradient_buffers(context, trained, grads, stage.needs_gradients)
        else:
            buffers, selections = layout.join(_bare_gradient_leaves(node, layout, grads)), {}
        context = context._replace(gradients=buffers, rows=selections)
        if selections:
            node = rows.update(stage.update, context, buffers, node)
        else:
            node = stage.update(context, buffers, node)
    return make_state(layout, root.replace(inner=node))


def weight_buffers(template: Recipe, inputs: list[Any], state: OptimizerState) -> Buffers:
    """Returns the buffers of all current weights, trained or fixed, in the user's dtypes."""
    layout, root = layout_and_root(state)
    context = root_context(template, layout, root, inputs)
    if (divided := divided_layout(template, context)) != layout:
        divided_weights = weight_buffers(template, inputs, regrouped(state, divided))
        return layout.join(divided.split(divided_weights))
    with jax.numpy_dtype_promotion("standard"):
        trained = template.built.params(context, root.inner) if layout.leaves else {}
    return layout.to_user_dtypes(root.slots["params"] | trained)


def params(template: Recipe, inputs: list[Any], state: OptimizerState) -> Params:
    """Returns the current weights as the user's pytree. `get_params` compiles this function."""
    layout, _ = layout_and_root(state)
    return layout.tree(weight_buffers(template, inputs, state))


def is_checked(recipe: Recipe) -> bool:
    """Returns whether the optimizer's leaves are checked and cast.

    They are, except for a bare rule, alone or in `unfused`, which works as in JAX's module.
    """
    return not recipe.maker.bare and (recipe.maker.has_node or is_checked(recipe.inner[""]))


def match_varying_axes(split: SplitRecipe, state: OptimizerState) -> OptimizerState:
    """Returns a fresh state whose arrays vary along the `shard_map` axes that updates will add.

    Inside `shard_map`, an array's type says along which axes it may differ between shards. A slot
    of zeros starts the same on all shards, but varies once a gradient is added. The carry of a
    `scan` must keep its type, so this traces an update and marks the arrays in advance. It repeats
    until nothing changes, since one varying array can make another vary in the next update.
    """
    template = split.template
    axes_after_update: list[frozenset[Any]] = []

    def record_axes_after_update(state: OptimizerState) -> None:
        weights = params(template, split.constant_inputs, state)
        # Each replica has a gradient of its own.
        replicas = meshes.replica_axes(template) & set(jax.sharding.get_abstract_mesh().manual_axes)
        grads = jax.tree.map(
            lambda x: workarounds.mark_varying(x, replicas) if is_inexact(x.dtype) else None,
            weights,
        )
        given = dict.fromkeys(split.givens, 0.0)
        new_state = update(template, split.constant_inputs, jnp.int32(0), grads, state, given)
        axes_after_update[:] = map(workarounds.varying_axes, jax.tree.leaves(new_state))

    leaves, structure = jax.tree.flatten(state)
    if not any(map(workarounds.varying_axes, leaves)):
        return state
    jax.make_jaxpr(functools.partial(record_axes_after_update, state))()
    pairs = zip(axes_after_update, leaves, strict=True)
    if all(axes <= workarounds.varying_axes(x) for axes, x in pairs):
        return state
    marked = structure.unflatten(map(workarounds.mark_varying, leaves, axes_after_update))
    return match_varying_axes(split, marked)


def _with_counters_on_mesh(root: Node, weights: Buffers) -> Node:
    """Returns a fresh `root` with its scalar counters replicated over the mesh of the weights.

    That is where an update puts them, and where Orbax must restore them.
    """
    shardings = [known_sharding(x) for x in weights.values() if not is_traced(x)]
    if not (mesh := next((sharding.mesh for sharding in shardings if sharding), None)):
        return root

    def replicate(x: Any) -> Any:
        return x if is_traced(x) or x.ndim else with_sharding(x, jax.NamedSharding(mesh, jax.P()))

    return map_nodes(lambda node: node.with_counters(jax.tree.map(replicate, node.counters)), root)


def root_context(template: Recipe, layout: Layout, root: Node, inputs: list[Any]) -> StageContext:
    """Returns the context for the outermost stage of a state."""
    return StageContext(layout, root.slots["params"], inputs, root.counters).with_options(template)


def _completed(template: Recipe, node: Node) -> Node:
    """Returns `node` and those inside it with their roles and counts, which a pickle may lack."""
    if not template.maker.has_node:
        return _completed(template.inner[""], node)
    if node.maker_name != template.maker.name or node.children.keys() != template.inner.keys():
        return node  # It is another optimizer's state, which the stage will refuse.
    children = {
        label: _completed(inner, node.children[label]) for label, inner in template.inner.items()
    }
    roles = template.maker.roles.with_axes(node.roles.axes)
    node = node.with_children(children).replace(roles=roles)
    return with_counts(template, node, counts.UNKNOWN)


def _bare_gradient_leaves(node: Node, layout: Layout, grads: Updates) -> list[Any]:
    """Returns the gradient's leaves for a bare rule, which may be anything but `rows(...)`."""
    for path, value in jax.tree.leaves_with_path(grads, is_leaf=is_rows):
        if is_rows(value):
            name = jax.tree_util.keystr(path) or "params"
            raise TypeError(
                f"{node.maker_name} cannot take the rows(...) of {name}: "
                "only a rule with elementwise=True can"
            )
    return flatten_like_params(layout.tree_def, grads, "the gradients")


def _adopt_unnamed_state(
    template: Recipe, inputs: list[Any], state: OptimizerState
) -> OptimizerState:
    """Returns an unnamed state with the slot names and dtypes that this optimizer would give it.

    A state is unnamed if it was packed from plain tuples such as `(x, m, v)`, as those of JAX's
    module are. It is checked against an abstract fresh state, and packed like that one.
    """

    def fresh_state(state: OptimizerState) -> OptimizerState:
        weights = params(template, inputs, state)
        return init(template, inputs, {}, weights, share_buffers=False)

    like = jax.eval_shape(fresh_state, state)
    subtrees = [subtree for subtree, _ in unpacked.to_subtrees(*layout_and_root(state))]
    hints = [unpacked.PackingHint()] * len(subtrees)
    return make_state(*unpacked.from_subtrees_like(*layout_and_root(like), subtrees, hints))
