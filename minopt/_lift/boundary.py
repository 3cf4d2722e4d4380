"""Runs a stage on the user's pytrees: checks, casts, joins and splits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import cast, is_inexact, is_split, unshared, wide_dtype, widen
from .._base.leaves import as_arrays
from .._base.paths import leaf_paths, leaves_like
from .._base.types import Array, Buffers, Params, Step, Updates
from .._recipes.stage import Scope, Stage, all_tagged
from .._state import unpacked
from .._state.layout import Layout, Leaf, plan
from .._state.node import Node, named_entries
from .._state.state import OptimizerState, make_state, open_state


def init(
    stage: Stage, checked: bool, inputs: list[Any], adjustables: dict[str, Any], params: Params
) -> OptimizerState:
    """Unless `checked`, as for a bare rule, the leaves may be anything and stay as they are."""
    values, tree_def = jax.tree.flatten(params)
    if checked:
        values = as_arrays(values, lambda: leaf_paths(tree_def), "the parameter")
        layout = plan(tree_def, values, stage.tags(tree_def.unflatten(values)))
        given = {key: cast(x, x.dtype) for key, x in layout.join(values).items()}
        floats = {key: widen(x) for key, x in given.items() if is_inexact(x.dtype)}
    else:
        layout = Layout(tree_def, [Leaf()] * len(values))
        given, floats = {}, layout.join(values)
    held = {name: jnp.array(x, jnp.result_type(float)) for name, x in adjustables.items()}
    scope = Scope(layout, given, inputs, held)
    with jax.numpy_dtype_promotion("standard"):
        # Not compiled: run eagerly, `zeros_like` gives each slot its leaf's sharding.
        node = stage.init(scope, floats)
        moving = stage.params(scope, node) if checked else {}
    root = Node(node, {"params": {k: x for k, x in given.items() if k not in moving}}, held)
    if taken := [name for name, _, _ in named_entries(node, "counters") if name in held]:
        raise ValueError(f"the adjustable {taken[0]!r} has the name of a counter: choose another")
    return make_state(layout, unshared(root, values))


def fit_leaves(layout: Layout, weights: Buffers, values: list[Any], what: str) -> list[Any]:
    """Checks values for the parameters against `weights`, and gives floats their types.

    A half-precision value stays so if it is a buffer of its own, of its parameter's dtype.
    """
    values = as_arrays(values, lambda: layout.paths, what)
    for key, group in layout.members.items():
        layout.check(key, x := weights[key])
        for n in group:
            value, path = values[n], layout.paths[n]
            shape = x.shape if len(group) == 1 else x.shape[:-1] + layout.leaves[n].shape
            if value.shape != shape:
                raise ValueError(f"{what} {path} must have shape {shape}, got {value.shape}")
            if not _takes(x.dtype, value.dtype):
                raise TypeError(
                    f"{what} {path} has dtype {value.dtype}, which does not fit a "
                    f"parameter of dtype {layout.leaves[n].dtype or x.dtype}"
                )
            if is_inexact(x.dtype):
                keeps = len(group) == 1 and value.dtype == layout.leaves[n].dtype
                dtype = value.dtype if keeps else wide_dtype(x.dtype)
                values[n] = _placed_like(cast(value, dtype), x)
    return values


def _takes(parameter: Any, given: Any) -> bool:
    if not is_inexact(parameter):
        return not is_inexact(given)
    if jnp.issubdtype(given, jnp.complexfloating):
        return bool(jnp.issubdtype(parameter, jnp.complexfloating))
    return bool(jnp.issubdtype(given, jnp.number) or given == np.bool_)


def _placed_like(value: Array, x: Array) -> Array:
    """On an explicit mesh, sharding is part of the type that a state must keep."""
    if not is_split(value):
        return value
    mine = jax.typeof(value).sharding
    spec = jax.typeof(x).sharding.spec if is_split(x) else jax.sharding.PartitionSpec()
    return value if mine.spec == spec else jax.sharding.reshard(value, mine.update(spec=spec))


def _scope(layout: Layout, root: Node, inputs: list[Any], i: Step = None) -> Scope:
    return Scope(layout, root.slots["params"], inputs, root.counters, i, i)


def update(
    stage: Stage, checked: bool, inputs: list[Any], i: Step, grads: Updates, state: OptimizerState
) -> OptimizerState:
    layout, root = open_state(state)
    if checked and root.inner.kind is None:
        if not layout.leaves:
            return state
        # Handing it back unnamed keeps the structure of a `scan` carry.
        new = update(stage, checked, inputs, i, grads, _named(stage, inputs, state))
        packed, tree_def, subtree_defs = new
        return OptimizerState(packed, tree_def, tuple(list(subtree_defs)))
    scope = _scope(layout, root, inputs, i)
    with jax.numpy_dtype_promotion("standard"):
        if grads is None and not stage.needs_gradients:
            grads = jax.tree.map(jnp.zeros_like, params(stage, inputs, state))
        values = leaves_like(layout.tree_def, grads, "the gradients")
        if checked:
            weights = scope.fixed | stage.params(scope, root.inner)
            values = fit_leaves(layout, weights, values, "the gradient of")
            values = [g if x.dtype else None for g, x in zip(values, layout.leaves, strict=True)]
        scope = scope._replace(gradients=layout.join(values))
        node = stage.update(scope, scope.gradients, root.inner)
    return make_state(layout, root.replace(inner=node))


def params(stage: Stage, inputs: list[Any], state: OptimizerState) -> Params:
    layout, root = open_state(state)
    with jax.numpy_dtype_promotion("standard"):
        moving = stage.params(_scope(layout, root, inputs), root.inner) if layout.leaves else {}
    return layout.tree(layout.narrow(root.slots["params"] | moving))


def _named(stage: Stage, inputs: list[Any], state: OptimizerState) -> OptimizerState:
    """A state packed from plain cells, checked and cast as the stage would have it."""
    alone = stage._replace(tags=all_tagged(None))
    like = jax.eval_shape(lambda s: init(alone, True, inputs, {}, params(stage, inputs, s)), state)
    cells = [cell for cell, _ in unpacked.to_subtrees(*open_state(state))]
    hints = [unpacked.Hint()] * len(cells)
    return make_state(*unpacked.from_subtrees_like(*open_state(like), cells, hints))
