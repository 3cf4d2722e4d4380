"""Collects what an optimizer does to each leaf. `summary_table.py` prints it."""

import math
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.kinds import LeafOption
from .._arguments.recipe import Recipe
from .._numerics.arrays import is_inexact, is_traced, shapes_and_dtypes
from .._numerics.checks import as_python_scalar, as_step
from .._numerics.coding import decode_tree
from .._numerics.paths import simple_paths
from .._numerics.types import Array, Buffers, Step
from .._stages.array_rule import ArrayRule
from .._stages.context import StageContext
from .._stages.maker_arguments import MakerArguments
from .._state.layout import Layout
from .._state.node import Node, map_nodes, named_entries, read_params
from .._state.state import OptimizerState, layout_and_root
from .._triple.boundary import root_context
from .._triple.triple import Optimizer, triple_of
from .counters import counters
from .hyperparams import reported_names, template_of
from .summary_table import FROZEN, Rows, Summary

_UNKNOWN = math.nan  # Stands for an adjustable value of an abstract state.


def _arguments_by_leaf(
    template: Recipe, context: StageContext, leaves: list[int]
) -> dict[int, dict[str, Any]]:
    """Returns one maker's hyperparameters, masks and other options for each of these leaves."""
    if template.maker.bare or not leaves:
        return {}
    unknown = [name for name, value in context.adjustables.items() if value is _UNKNOWN]
    hyperparams, maker = reported_names(template, unknown), template.maker
    # Labels are no argument of a leaf's: the name of its rule shows them.
    has_groups = any(getattr(kind, "by_label", False) for kind in maker.kinds.values())
    options = {
        name: context.per_leaf(template.arguments[name])
        for name, kind in maker.kinds.items()
        if isinstance(kind, LeafOption) and template.arguments[name] is not None and not has_groups
    }
    arguments, by_leaf = MakerArguments(template, context), {}
    for n in leaves:
        own = arguments.for_leaf(n)
        values = {name: arguments.common[name] * own.get(name, 1) for name in hyperparams}
        values |= {
            k: entries[n] if entries[n] is None or own[k] is None else own[k]
            for k, entries in options.items()
        }
        by_leaf[n] = {name: as_python_scalar(value) for name, value in values.items()}
    return by_leaf


def _add_rules_and_arguments(
    rows: Rows, template: Recipe, context: StageContext, node: Node, outer_steps: tuple[str, ...]
) -> None:
    """Fills in "rule" and "arguments" for the leaves that this node trains, from the outside in.

    `outer_steps` names the wrappers around the node, each with the label of the group, if any.
    """
    template = template_of(node, template)
    keys = [key for rule in node.walk() if not rule.children for key in rule.buffer_keys]
    name, leaves = template.maker.name, [n for k in keys for n in context.layout.leaf_indices[k]]
    repeats = Counter(step.partition("[")[0] for step in outer_steps)[name]
    prefix = "" if not node.children else f"{name}_{repeats + 1}/" if repeats else f"{name}/"
    for n, arguments in _arguments_by_leaf(template, context, leaves).items():
        rows[n]["arguments"] |= {prefix + key: value for key, value in arguments.items()}
    for label, child in node.children.items():
        step = f"{name}[{label}]" if label else name
        _add_rules_and_arguments(rows, template.inner[label], context, child, (*outer_steps, step))
    if not node.children:
        rule = template.built
        has_variants = isinstance(rule, ArrayRule) and callable(rule.elementwise)
        variants = rule.elementwise_per_leaf(context) if has_variants else [None] * len(rows)
        for n in leaves:
            variant = f" ({variants[n]})" if isinstance(variants[n], str) else ""
            rows[n]["rule"] = " > ".join((*outer_steps, name + variant))


def _slots_by_buffer(root: Node) -> dict[str, dict[str, Any]]:
    """Returns the stored arrays of each buffer, by the slots' public names."""
    slots: list[tuple[str, Buffers]] = list(root.slots.items())
    slots += [(public, node.slots[own]) for public, node, own in named_entries(root.inner, "slots")]
    by_buffer: dict[str, dict[str, Any]] = {}
    for name, buffers in slots:
        for key, value in buffers.items():
            if jax.tree.leaves(value):
                by_buffer.setdefault(key, {})[name] = value
    return by_buffer


def _not_finite(slot: Any) -> list[Array]:
    """Returns a mask of the NaNs and infinities in each floating-point array of a slot."""
    arrays = map(jnp.asarray, jax.tree.leaves(decode_tree(slot)))
    return [~jnp.isfinite(x) for x in arrays if is_inexact(x.dtype)]


@jax.jit
def _any_not_finite(slots: dict[str, Any]) -> dict[str, Any]:
    """Returns, for each slot of one buffer, whether it holds a NaN or an infinity."""
    return {name: sum(x.any() for x in _not_finite(slot)) > 0 for name, slot in slots.items()}


def _add_not_finite(rows: Rows, layout: Layout, by_buffer: dict[str, dict[str, Any]]) -> None:
    """Fills in "not_finite". Only flags come to the host, and never the slots themselves."""
    flags = jax.device_get({key: _any_not_finite(slots) for key, slots in by_buffer.items()})
    for key, slots in by_buffer.items():
        indices = layout.leaf_indices[key]
        for name in (name for name in slots if flags[key][name]):
            is_bad: Any = [True]
            if len(indices) > 1:
                masks = jax.device_get(_not_finite(slots[name]))  # A shared buffer is small.
                by_element = sum(x.reshape(-1, x.shape[-1]).sum(0) for x in masks)
                is_bad = np.add.reduceat(by_element, np.cumsum([0, *layout.sizes(key)[:-1]]))
            for n in np.compress(is_bad, indices):
                rows[n]["not_finite"].append(name)


def _add_bytes(rows: Rows, layout: Layout, by_buffer: dict[str, dict[str, Any]]) -> None:
    """Sets `row["bytes"][slot]` for each slot of each leaf.

    The bytes of a shared buffer are divided among its leaves in proportion to their sizes.
    """
    for key, slots in by_buffer.items():
        indices = layout.leaf_indices[key]
        sizes = layout.sizes(key) if len(indices) > 1 else [1]
        for name, slot in slots.items():
            total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes_and_dtypes(slot)))
            for n, size in zip(indices, sizes, strict=True):
                rows[n]["bytes"][name] = total // sum(sizes) * size


def _partition_spec(weights: Any, is_shared: bool) -> Any:
    """Returns the spec of a buffer of weights on a mesh, or None if it says nothing of a leaf."""
    sharding = getattr(weights, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return None
    return None if is_shared and any(sharding.spec) else sharding.spec


def _rows_as_if_frozen(opt: Optimizer, state: OptimizerState, is_abstract: bool) -> Rows:
    """Returns a row for each leaf, with what the layout knows of it, as if it were frozen."""
    layout, root = layout_and_root(state)
    weights, types = read_params(root), [(leaf.shape, leaf.dtype) for leaf in layout.leaves]
    if any(shape is None for shape, _ in types):  # Only a bare rule itself knows its weights.
        types = [(x.shape, x.dtype) for x in jax.tree.leaves(jax.eval_shape(opt[2], state))]
    rows: list[Any] = list(simple_paths(layout.tree_def))
    for key, indices in layout.leaf_indices.items():
        for n in indices:
            shape, dtype = types[n]
            if np.ndim(weights.get(key, 0)) > (len(shape) if len(indices) == 1 else 1):
                raise ValueError("summary takes one run, but this state is a stack: index it first")
            rows[n] = {
                "path": rows[n],
                "shape": shape,
                "dtype": np.dtype(dtype) if isinstance(dtype, str) else dtype or weights[key].dtype,
                "rule": FROZEN,
                "arguments": {},
                "bytes": {},
                "sharding": _partition_spec(weights.get(key), is_shared=len(indices) > 1),
                "not_finite": None if is_abstract else [],
            }
    return rows


def summary(opt: Optimizer, i: Step, state: OptimizerState) -> Summary:
    """What `opt` will do to each leaf of `state` at step `i`, what that costs, and any NaN.

    Printed, the result is a table. It is also a list with a dict for each leaf, which pandas takes:

    - `path`, `shape` and `dtype`. The path is spelled as `by_path` spells it.
    - `rule`: the wrappers, the group's label and the rule that the leaf passes through, or else
      "frozen".
    - `arguments`: the leaf's own hyperparameters, masks and axes. A wrapper's are named as
      `clipped/global_norm` is.
    - `bytes`: what each slot stores for the leaf, by name.
    - `sharding`: the partition spec of the weights, or None.
    - `not_finite`: the names of the slots that hold a NaN or an infinity.

    `state` may come from `jax.eval_shape`. Then `i` stands for every count, `not_finite` is None,
    and arguments that are `adjustable` are left out.

    >>> opt = minopt.adamw(0.1, mask=minopt.by_path({"bias": False}, default=True))
    >>> bias, _ = minopt.summary(opt, 0, opt.init_fn({"bias": jnp.ones(2), "kernel": jnp.ones(4)}))
    >>> bias["path"], bias["rule"], bias["arguments"]["mask"], bias["bytes"]
    ('bias', 'adamw', False, {'params': 8, 'm': 8, 'v': 8})
    """
    triple, i = triple_of(opt), as_step(i)
    layout, root = triple.checked_layout_and_root(state)
    arrays = jax.tree.leaves(root)
    if any(map(is_traced, [i, *arrays])):
        raise TypeError(
            "summary reads values, so call it outside jit, or on jax.eval_shape's result"
        )
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays)
    rows = _rows_as_if_frozen(opt, state, is_abstract)

    nest, adjustables = root.inner, dict.fromkeys(root.counters, _UNKNOWN)
    if is_abstract:
        nest = map_nodes(lambda node: node.with_counters({node.clock or "": i}), nest)
    else:
        adjustables = jax.tree.map(as_python_scalar, root.counters)
    # With Python numbers, a value for each leaf takes no call to the device.
    inputs = [as_python_scalar(x) for x in triple.split_recipe.inputs(i, nest)]
    template = triple.split_recipe.template
    context = root_context(template, layout, root.replace(counters=adjustables), inputs)
    with jax.numpy_dtype_promotion("standard"):
        _add_rules_and_arguments(rows, template, context, nest, ())
        by_buffer = _slots_by_buffer(root)
        _add_bytes(rows, layout, by_buffer)
        if not is_abstract:
            _add_not_finite(rows, layout, by_buffer)
    return Summary(rows, counters(state))
