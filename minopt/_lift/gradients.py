"""Checks the user's gradients, or new weights, and puts them in buffers."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import cast, compute_dtype, is_explicitly_sharded, is_inexact
from .._base.leaves import Rows, as_arrays, is_rows
from .._base.paths import flatten_like_params
from .._base.types import Array, Buffers, Updates
from .._recipes.stage import RowSelection, StageContext
from .._state.layout import Layout
from . import rows


def gradient_leaves(layout: Layout, grads: Updates) -> list[Any]:
    """An array, some `Rows` or None for each parameter. One None may stand for a subtree."""
    values, structure = jax.tree.flatten(grads, is_leaf=is_rows)
    if structure != layout.tree_def:
        numbered = structure.unflatten(range(len(values)))
        skeleton = layout.tree_def.unflatten([-1] * len(layout.leaves))
        with contextlib.suppress(ValueError):  # Then `leaves_like` names the difference.
            numbered = jax.tree.map(
                lambda n, part: part if n is None else n, numbered, skeleton, is_leaf=_is_none
            )
        places = flatten_like_params(layout.tree_def, numbered, "the gradients")
        values = [None if n < 0 else values[n] for n in places]
    for n, value in enumerate(values):
        parts, structure = jax.tree.flatten(value)
        if not all(isinstance(part, jax.Array) for part in parts):
            named = [layout.paths[n]] * len(parts)
            values[n] = structure.unflatten(as_arrays(parts, named.copy, "the gradient of"))
    return values


def _is_none(value: Any) -> bool:
    return value is None


def gradient_buffers(
    context: StageContext, moving: Buffers, grads: Updates, required: bool
) -> tuple[Buffers, dict[str, RowSelection]]:
    """The gradient of each float buffer, and the rows of those that have only some.

    A frozen buffer with no gradient has None. So may any other, unless they are `required`.
    """
    layout, weights = context.layout, context.fixed_weights | moving
    values, buffers, selections = gradient_leaves(layout, grads), {}, {}
    for key, group in layout.leaf_indices.items():
        layout.check(key, x := weights[key])
        for n in group:
            if values[n] is None and key in moving and required:
                raise TypeError(
                    f"the gradient of {layout.paths[n]} is missing: None is only for a frozen leaf"
                )
            if is_rows(values[n]):
                values[n] = _fit_rows(layout, n, x, values[n])
            elif values[n] is not None:
                values[n] = _fit(layout, key, n, x, values[n], "the gradient of")
        mine = [values[n] for n in group]
        if not is_inexact(x.dtype):
            continue
        if all(g is None for g in mine):
            buffers[key] = jnp.zeros_like(x) if key in moving else None
        elif len(group) == 1 and is_rows(mine[0]):
            buffers[key], selections[key] = rows.select(mine[0], x, key)
        elif len(group) == 1:
            buffers[key] = mine[0]
        else:
            buffers[key], named = rows.join(mine, layout.shapes(key), compute_dtype(x.dtype))
            if named is not None:
                path = next(layout.paths[n] for n in group if is_rows(values[n]))
                selections[key] = RowSelection(path, named)
    return buffers, selections


def check_and_cast_leaves(
    layout: Layout, weights: Buffers, values: list[Any], what: str
) -> list[Any]:
    """Checks values for the parameters against `weights`, and gives floats their types."""
    values = as_arrays(values, lambda: layout.paths, what)
    for key, group in layout.leaf_indices.items():
        layout.check(key, weights[key])
        for n in group:
            values[n] = _fit(layout, key, n, weights[key], values[n], what)
    return values


def _fit(layout: Layout, key: str, n: int, x: Array, value: Array, what: str) -> Array:
    """A half-precision value stays so if it is a buffer of its own, of its parameter's dtype."""
    alone, leaf = len(layout.leaf_indices[key]) == 1, layout.leaves[n]
    shape = x.shape if alone else x.shape[:-1] + leaf.shape
    if value.shape != shape:
        raise ValueError(f"{what} {layout.paths[n]} must have shape {shape}, got {value.shape}")
    _check_dtype(layout, n, x, value, what)
    if not is_inexact(x.dtype):
        return value
    keeps = alone and value.dtype == leaf.dtype
    return _placed_like(cast(value, value.dtype if keeps else compute_dtype(x.dtype)), x)


def _fit_rows(layout: Layout, n: int, x: Array, given: Rows) -> Rows:
    leaf, path, ids, values = layout.leaves[n], layout.paths[n], given.ids, given.values
    if not leaf.dtype or not leaf.shape or not leaf.shape[0]:
        raise TypeError(f"{path} has no rows of floats, so its gradient cannot be rows(...)")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"the ids of the rows of {path} must be integers, got {ids.dtype}")
    if values.shape != (shape := ids.shape + leaf.shape[1:]):
        raise ValueError(
            f"the values of the rows of {path} must have shape {shape}, got {values.shape}"
        )
    _check_dtype(layout, n, x, values, "the gradient of")
    return Rows(ids, cast(values, compute_dtype(x.dtype)))


def _check_dtype(layout: Layout, n: int, x: Array, value: Array, what: str) -> None:
    if not _takes(x.dtype, value.dtype):
        raise TypeError(
            f"{what} {layout.paths[n]} has dtype {value.dtype}, which does not fit a "
            f"parameter of dtype {layout.leaves[n].dtype or x.dtype}"
        )


def _takes(parameter: Any, given: Any) -> bool:
    if not is_inexact(parameter):
        return not is_inexact(given)
    if jnp.issubdtype(given, jnp.complexfloating):
        return bool(jnp.issubdtype(parameter, jnp.complexfloating))
    return bool(jnp.issubdtype(given, jnp.number) or given == np.bool_)


def _placed_like(value: Array, x: Array) -> Array:
    """On an explicit mesh, sharding is part of the type that a state must keep."""
    if not is_explicitly_sharded(value):
        return value
    mine = jax.typeof(value).sharding
    spec = jax.typeof(x).sharding.spec if is_explicitly_sharded(x) else jax.sharding.PartitionSpec()
    return value if mine.spec == spec else jax.sharding.reshard(value, mine.update(spec=spec))
