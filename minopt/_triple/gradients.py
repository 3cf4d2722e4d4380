"""Checks the user's gradients, or new weights, against the parameters, and puts them in buffers.

Throughout, `n` is a leaf's position in the layout, `weights` is the buffer that holds that leaf,
and `what` starts an error's sentence, as "the gradient of" does.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import cast, compute_dtype, is_explicitly_sharded, is_inexact
from .._numerics.leaves import Rows, as_arrays, is_none, is_rows
from .._numerics.paths import flatten_like_params, format_path, leaf_name
from .._numerics.types import Array, Buffers, Updates
from .._stages import rows
from .._stages.context import RowSelection, StageContext
from .._state.layout import Layout
from .._state.node import Node


def gradient_leaves(layout: Layout, grads: Updates) -> list[Any]:
    """Returns the gradient of each parameter, in order, as an array, a `Rows` or None.

    One None in `grads` may stand for a whole subtree. Any other difference in structure raises.
    """
    values, structure = jax.tree.flatten(grads, is_leaf=is_rows)
    if structure != layout.tree_def:
        # Put each gradient's position in its place, and expand each None to a subtree of -1.
        position_tree = structure.unflatten(range(len(values)))
        all_missing = layout.tree_def.unflatten([-1] * len(layout.leaves))

        def expand(n: int | None, missing: Any) -> Any:
            return missing if n is None else n

        with contextlib.suppress(ValueError):  # Then `flatten_like_params` names the difference.
            position_tree = jax.tree.map(expand, position_tree, all_missing, is_leaf=is_none)
        positions = flatten_like_params(layout.tree_def, position_tree, "the gradients")
        values = [None if n < 0 else values[n] for n in positions]
    for n, value in enumerate(values):
        arrays, structure = jax.tree.flatten(value)  # A `Rows` has two, and None has none.
        if not all(isinstance(x, jax.Array) for x in arrays):
            paths = [layout.names[n]] * len(arrays)
            values[n] = structure.unflatten(as_arrays(arrays, paths.copy, "the gradient of"))
    return values


def gradient_buffers(
    context: StageContext, trained: Buffers, grads: Updates, required: bool
) -> tuple[Buffers, dict[str, RowSelection]]:
    """Returns each float buffer's checked gradient, and a `RowSelection` for each sparse one.

    `trained` holds the weights that the optimizer moves. A gradient of None for one of those is an
    error if gradients are `required`, and otherwise becomes zeros. The gradients of frozen and
    integer leaves are checked and then dropped, and a frozen buffer gets None.
    """
    layout, all_weights = context.layout, context.fixed_weights | trained
    values, selections = gradient_leaves(layout, grads), {}
    buffers: Buffers = {}
    for key, indices in layout.leaf_indices.items():
        weights = all_weights[key]
        layout.check_buffer_length(key, weights)
        for n in indices:
            if values[n] is None and key in trained and required:
                raise TypeError(
                    f"the gradient of {layout.names[n]} is missing: None is only for a frozen leaf"
                )
            if is_rows(values[n]):
                values[n] = _check_and_cast_rows(layout, n, weights, values[n])
            elif values[n] is not None:
                values[n] = _check_and_cast(layout, key, n, weights, values[n], "the gradient of")
        leaf_grads = [values[n] for n in indices]
        if not is_inexact(weights.dtype):
            continue
        if key not in trained:
            buffers[key] = None
        elif all(g is None for g in leaf_grads):
            buffers[key] = jnp.zeros_like(weights)
        elif len(indices) == 1 and is_rows(leaf_grads[0]):
            buffers[key], selections[key] = rows.select(leaf_grads[0], weights, leaf_name(key))
        elif len(indices) == 1:
            buffers[key] = leaf_grads[0]
        else:  # A shared buffer. Its leaves may have dense gradients and sparse ones.
            dtype = compute_dtype(weights.dtype)
            buffers[key], is_named = rows.join_gradients(leaf_grads, layout.shapes(key), dtype)
            if is_named is not None:
                path = next(layout.names[n] for n in indices if is_rows(values[n]))
                selections[key] = RowSelection(path, is_named)
    return buffers, selections


def bare_gradient_buffers(rule: Node, layout: Layout, grads: Updates) -> Buffers:
    """Returns the gradient's leaves for a bare rule, which may be anything but `rows(...)`."""
    for path, value in jax.tree.leaves_with_path(grads, is_leaf=is_rows):
        if is_rows(value):
            raise TypeError(
                f"{rule.maker_name} cannot take the rows(...) of {leaf_name(format_path(path))}: "
                "only a rule with elementwise=True can"
            )
    return layout.join(flatten_like_params(layout.tree_def, grads, "the gradients"))


def check_and_cast_leaves(
    layout: Layout, weights: Buffers, values: list[Any], what: str
) -> list[Any]:
    """Returns a new value for each parameter, checked and cast as a gradient would be."""
    values = as_arrays(values, lambda: layout.names, what)
    for key, indices in layout.leaf_indices.items():
        layout.check_buffer_length(key, weights[key])
        for n in indices:
            values[n] = _check_and_cast(layout, key, n, weights[key], values[n], what)
    return values


def _check_and_cast(
    layout: Layout, key: str, n: int, weights: Array, value: Array, what: str
) -> Array:
    """Checks the shape and dtype of one leaf's value, and returns it ready for its buffer.

    A float gets the weights' sharding, and their precision but float32 at least. The exception is a
    value that has its parameter's dtype and a buffer to itself. It may stay in half precision, so
    that no wide copy of a large array is made before it is used.
    """
    is_alone, leaf = len(layout.leaf_indices[key]) == 1, layout.leaves[n]
    # A state from `vmap(opt_init)` has batch axes in front, which the layout does not know of.
    shape = weights.shape if is_alone else weights.shape[:-1] + leaf.shape
    if value.shape != shape:
        raise ValueError(f"{what} {layout.names[n]} must have shape {shape}, got {value.shape}")
    _check_dtype(layout, n, weights, value, what)
    if not is_inexact(weights.dtype):
        return value
    keeps_dtype = is_alone and value.dtype == leaf.dtype
    dtype = value.dtype if keeps_dtype else compute_dtype(weights.dtype)
    return _reshard_like_weights(cast(value, dtype), weights)


def _check_and_cast_rows(layout: Layout, n: int, weights: Array, gradient: Rows) -> Rows:
    """Checks a `rows(...)` gradient against its leaf, and returns it in float32 at least."""
    leaf, path = layout.leaves[n], layout.names[n]
    ids, values = gradient.plain_ids(), gradient.values
    if not leaf.dtype or not leaf.shape or not leaf.shape[0]:
        raise TypeError(f"{path} has no rows of floats, so its gradient cannot be rows(...)")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"the ids of the rows of {path} must be integers, got {ids.dtype}")
    if values.shape != (shape := ids.shape + leaf.shape[1:]):
        raise ValueError(
            f"the values of the rows of {path} must have shape {shape}, got {values.shape}"
        )
    _check_dtype(layout, n, weights, values, "the gradient of")
    return Rows(ids, cast(values, compute_dtype(weights.dtype)))


def _check_dtype(layout: Layout, n: int, weights: Array, value: Array, what: str) -> None:
    """Raises an error that names the leaf if the dtype of `value` does not fit its parameter."""
    if not _dtype_fits(weights.dtype, value.dtype):
        raise TypeError(
            f"{what} {layout.names[n]} has dtype {value.dtype}, which does not fit a "
            f"parameter of dtype {layout.leaves[n].dtype or weights.dtype}"
        )


def _dtype_fits(param_dtype: Any, value_dtype: Any) -> bool:
    """Returns whether a parameter of the first dtype may get a value of the second.

    A float takes any real number or boolean, and only a complex parameter takes a complex value. An
    integer or a key takes anything that is not a float, which includes JAX's `float0` gradients.
    """
    if not is_inexact(param_dtype):
        return not is_inexact(value_dtype)
    if jnp.issubdtype(value_dtype, jnp.complexfloating):
        return bool(jnp.issubdtype(param_dtype, jnp.complexfloating))
    return bool(jnp.issubdtype(value_dtype, jnp.number) or value_dtype == np.bool_)


def _reshard_like_weights(value: Array, weights: Array) -> Array:
    """Returns an explicitly sharded `value` with the weights' sharding, and any other unchanged.

    On an explicit mesh, a sharding is part of an array's type. A gradient with another sharding
    would pass that on to the state, whose type must not change.
    """
    if not is_explicitly_sharded(value):
        return value
    sharding = jax.typeof(value).sharding
    spec = jax.typeof(weights).sharding.spec if is_explicitly_sharded(weights) else jax.P()
    if sharding.spec == spec:
        return value
    return jax.sharding.reshard(value, sharding.update(spec=spec))
