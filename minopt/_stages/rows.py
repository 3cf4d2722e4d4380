"""Runs a stage on some rows of a leaf.

Those rows are gathered from every slot, the stage updates them as if they were the whole leaf,
and they are scattered back. So no rule knows of it, and a branch never holds the table.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._matrices.owners import mesh_of
from .._numerics import workarounds
from .._numerics.arrays import sqrt, widen
from .._numerics.leaves import Rows, is_rows
from .._numerics.types import Array, Buffers
from .._state import flat
from .._state.layout import Layout
from .._state.node import Node, map_buffers
from .context import RowSelection, StageContext
from .meshes import spec_of


def _run_with_automatic_axes(
    function: Callable[..., Any], *args: Any, like: Array | None = None
) -> Any:
    """Returns `function(*args)`. On an explicit mesh, XLA chooses how the rows travel.

    The result is then replicated, or sharded as `like` is.
    """
    mesh = mesh_of(jax.tree.leaves(args))
    if not mesh.explicit_axes:
        return function(*args)
    spec = jax.P() if like is None else spec_of(like)
    return workarounds.with_automatic_axes(function, mesh, spec)(*args)


def _sum_repeats(rows: Rows, shape: tuple[int, ...]) -> Rows:
    """Returns each id once and in order, with the sum of its values, for a leaf of this shape.

    The number of rows stays the same, so padding follows, with distinct ids past the leaf's end.
    """
    count, length = rows.ids.size, shape[0]
    ids = rows.ids.reshape(count)
    ids = ids if ids.dtype.itemsize > 4 else ids.astype(jnp.int32)
    ids = jnp.where((ids < 0) | (ids >= length), length, ids).astype(jnp.int32)
    values = rows.values.reshape(count, *shape[1:])
    if not count:
        return Rows(ids, values)
    # `jnp.unique` sorts the ids together with their places, which takes a CPU far longer.
    ordered = jnp.sort(ids)
    distinct = jnp.sort(jnp.where(jnp.diff(ordered, prepend=-1) > 0, ordered, length))
    places = jnp.searchsorted(distinct, ids, method="scan_unrolled")
    # Padding is added to no row, whatever it holds.
    sums = jax.ops.segment_sum(values, jnp.where(ids < length, places, count), count)
    spare = length + jnp.arange(count, dtype=jnp.int32)
    return Rows(jnp.where(distinct < length, distinct, spare), sums)


def select(rows: Rows, table: Array, path: str) -> tuple[Array, RowSelection]:
    """Returns the named rows' gradient and their selection, for a leaf with its own buffer."""
    summed = _run_with_automatic_axes(lambda rows: _sum_repeats(rows, table.shape), rows)
    named = (summed.ids < len(table)).reshape(-1, *[1] * (table.ndim - 1))
    return summed.values, RowSelection(path, named, summed.ids, table)


def join_gradients(
    grads: list[Any], shapes: tuple[flat.Shape, ...], dtype: Any
) -> tuple[Array, Any]:
    """Returns a shared buffer's gradient, and a mask of the named elements or None for all.

    These leaves are small, so their rows are written into a dense gradient, and not gathered.
    """

    def spread(rows: Rows, shape: tuple[int, ...]) -> tuple[Array, Array]:
        summed = _sum_repeats(rows, shape)
        dense = jnp.zeros(shape, dtype).at[summed.ids].set(summed.values, mode="drop")
        return dense, jnp.zeros(shape, bool).at[summed.ids].set(True, mode="drop")

    dense, named = [], {}
    for n, (g, shape) in enumerate(zip(grads, shapes, strict=True)):
        if is_rows(g):
            g, named[n] = _run_with_automatic_axes(functools.partial(spread, shape=shape), g)
        dense.append(jnp.zeros(shape, dtype) if g is None else g)
    if not named:
        return flat.join(dense, shapes), None
    masks = [named[n] if n in named else np.ones(shape, bool) for n, shape in enumerate(shapes)]
    return flat.join(dense, shapes), flat.join(masks, shapes)


def _gather(selection: RowSelection, axis: int, x: Array) -> Array:
    """Returns the selected rows of `x`, which lie along this axis. Padding repeats the last row."""
    if not jnp.ndim(x):  # Its rule has no rows, and is about to refuse them.
        return x
    take = functools.partial(jnp.take, axis=axis, mode="clip")
    return _run_with_automatic_axes(take, x, selection.ids)


def norms_of_other_rows(selection: RowSelection) -> Array:
    """Returns the norm of each row of the whole table, with 0 for the rows that are selected."""

    def norms(table: Array, ids: Array) -> Array:
        rows = widen(table).reshape(len(table), -1)
        # For a product, a CPU stores no squares of the table's size.
        return sqrt(jnp.vecdot(rows, rows, precision="highest").real).at[ids].set(0, mode="drop")

    return _run_with_automatic_axes(norms, selection.table, selection.ids)


def _scatter(selection: RowSelection, axis: int, rows: Array, x: Array) -> Array:
    """Returns `x` with `rows` written over its selected rows. Padding is dropped."""
    lead = (slice(None),) * axis

    def put(x: Array, rows: Array, ids: Array) -> Array:
        return x.at[*lead, ids].set(rows, mode="drop", indices_are_sorted=True, unique_indices=True)

    return _run_with_automatic_axes(put, x, rows, selection.ids, like=x)


def _map_selected_slots(
    function: Callable[..., Array],
    selections: Mapping[str, RowSelection],
    node: Node,
    *others: Node,
) -> Node:
    """Maps `function(selection, axis, *arrays)` over the slots' arrays of the selected buffers.

    `axis` is the one along which an array has the leaf's rows. In a rule's slots that is the first,
    even if there is only one number for each row. A wrapper's slots end in the leaf's shape, and
    may have more axes in front.
    """

    def visit(part: Node, name: str, key: str, value: Any, *other_values: Any) -> Any:
        def apply(x: Array, *other_arrays: Array) -> Array:
            axis = x.ndim - selections[key].is_named.ndim if part.children else 0
            return function(selections[key], axis, x, *other_arrays)

        return jax.tree.map(apply, value, *other_values) if key in selections else value

    return map_buffers(visit, node, *others)


def restore_unnamed_rows(selections: Mapping[str, RowSelection], new: Node, old: Node) -> Node:
    """Returns the new node, but with the old values for padding and for rows that are not named."""

    def choose(selection: RowSelection, axis: int, new: Array, old: Array) -> Array:
        if new is old:
            return new
        is_named = jax.lax.broadcast_in_dim(selection.is_named.ravel(), new.shape, [axis])
        return jnp.where(is_named, new, old)

    return _map_selected_slots(choose, selections, new, old)


def refuse_rows(context: StageContext, grads: Buffers, node: Node) -> None:
    """Raises if a rule or a wrapper that is not sparse has a `rows(...)` gradient among its own."""
    for selection in (selection for key, selection in context.rows.items() if key in grads):
        remedy = (
            f"put {node.maker_name} inside partition, around the other leaves' rule"
            if node.children
            else "give it an elementwise rule with partition"
        )
        raise TypeError(
            f"{node.maker_name} cannot take the rows(...) of {selection.path}: {remedy}, or pass a "
            "dense gradient"
        )


def _float_counters(node: Node) -> list[Array]:
    """Returns the floating-point scalars among the counters of the wrappers in this nest."""
    counters = jax.tree.leaves([part.counters for part in node.walk() if part.children])
    return [x for x in counters if jnp.issubdtype(x.dtype, jnp.floating) and not x.ndim]


def update(
    update_stage: Callable[..., Node], context: StageContext, grads: Buffers, node: Node
) -> Node:
    """Runs a stage's update on the rows that `context.rows` selects, and writes them back."""
    layout, leaves = context.layout, list(context.layout.leaves)
    tables = {
        key: selection for key, selection in context.rows.items() if selection.ids is not None
    }
    for key in tables:
        [n] = layout.leaf_indices[key]
        leaves[n] = leaves[n]._replace(shape=grads[key].shape)
    fixed = {
        k: _gather(tables[k], 0, x) if k in tables else x for k, x in context.fixed_weights.items()
    }
    context = context._replace(layout=Layout(layout.tree_def, leaves), fixed_weights=fixed)
    new = update_stage(context, grads, _map_selected_slots(_gather, tables, node))
    new = workarounds.compute_once(new)
    # A wrapper's counter may be a norm of the whole table, which the scatter must not overtake.
    tables = {
        key: x._replace(ids=workarounds.wait_for(x.ids, _float_counters(new)))
        for key, x in tables.items()
    }
    return _map_selected_slots(_scatter, tables, new, node)
