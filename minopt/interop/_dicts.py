"""Converts between a state and the dicts that `to_optax` keeps.

Flax and optax walk an optimizer's state to find the trees that are like the parameters. So in
this form each slot is such a tree, and the weights themselves are left to the model.
"""

import re
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import is_narrow
from .._numerics.coding import Coded, is_coded
from .._numerics.paths import by_keys, is_box, unboxed
from .._numerics.types import Buffers, Params
from .._state import counts
from .._state.layout import Layout
from .._state.node import Node, named_counters, named_entries, read_params, require_findable_weights
from .._state.state import OptimizerState, layout_and_root, make_state

# The counters in which the dicts of an earlier release differ from today's. Those had no counts.
_COUNT = "|".join(counts.NAMES)
_CHANGED_COUNTER = re.compile(rf"counters/(.*/)?({_COUNT}|age|since_restart|skipped)(_\w+)?")
OTHER_OPTIMIZER, OTHER_PARAMETERS = "by another optimizer", "for other parameters or groups"


def _slots_by_leaf(layout: Layout, root: Node) -> dict[str, list[Any]]:
    """Returns a list with each leaf's value, or None, for each slot's public name.

    Of the weights, only master copies are kept, as the slot "master". An 8-bit slot becomes two:
    its codes, and its scales.
    """
    merged: dict[str, dict[str, Any]] = {}
    for public, node, name in named_entries(root.inner, "slots"):
        merged[public] = merged.get(public, {}) | node.slots[name]
    weights = merged.pop("params", {})
    masters = {k: x for k, x in weights.items() if _is_master_copy(x, layout.first_leaf(k).dtype)}
    merged |= {"master": masters} if masters else {}
    by_leaf = {}
    for name, buffers in merged.items():
        by_leaf[name] = layout.split(_coded_field("codes", buffers))
        if scales := _coded_field("scales", buffers):
            by_leaf[f"{name}_scales"] = layout.split(scales)
    return by_leaf


def _coded_field(field: str, buffers: Buffers) -> Buffers:
    """Returns the "codes" or the "scales" of a slot's buffers. A plain array is its own codes."""
    coded = jax.tree.map(lambda x: x if is_coded(x) else Coded(x), buffers, is_leaf=is_coded)
    parts = jax.tree.map(lambda x: getattr(x, field), coded, is_leaf=is_coded)
    return {key: part for key, part in parts.items() if jax.tree.leaves(part) or field == "codes"}


def _is_master_copy(x: Any, dtype: str | None) -> bool:
    """Returns whether `x` is the float32 copy of a parameter that has this half-precision dtype."""
    return bool(dtype) and is_narrow(dtype) and not is_narrow(x.dtype)


def _in_boxes_of(values: list[Any], params: Params) -> Any:
    """Returns the leaves' `values` as a tree like `params`, which may hold Flax's boxes.

    An array that has its parameter's shape gets that parameter's box, and so its sharding.
    """
    placeholders, structure = jax.tree.flatten(params, is_leaf=is_box)
    remaining = iter(values)

    def fill(place: Any) -> Any:
        arrays, box = jax.tree.flatten(place)
        own = [next(remaining) for _ in arrays]
        if len(own) != 1:
            return box.unflatten(own)
        shape = jnp.shape(arrays[0])
        return jax.tree.map(lambda x: box.unflatten([x]) if x.shape == shape else x, own[0])

    return structure.unflatten(map(fill, placeholders))


def to_optax_dicts(state: OptimizerState, params: Params) -> dict[str, Any]:
    """Returns `{"slots": ..., "counters": ...}` for a state that has no shared buffers.

    `params` only gives the trees their structure and their boxes.
    """
    layout, root = layout_and_root(state)
    require_findable_weights(root, ", or pass like_params=False to to_optax")
    slots = {
        name: _in_boxes_of(values, params) for name, values in _slots_by_leaf(layout, root).items()
    }
    return {"slots": slots, "counters": named_counters(root.inner) | root.counters}


def arrays_by_path(dicts: Any) -> dict[tuple[str, ...], Any]:
    """Returns the arrays of the slots and counters by their paths, without Flax's boxes."""
    return by_keys(unboxed({part: dicts[part] for part in ("slots", "counters")}))


def require_same_arrays(stored: dict[Any, Any], wanted: dict[Any, Any]) -> None:
    """Raises an error that names the cause, unless both have the same shapes at the same paths."""
    shapes = [{(path, np.shape(x)) for path, x in arrays.items()} for arrays in (stored, wanted)]
    differences = sorted("/".join(path) for path, _ in shapes[0] ^ shapes[1])
    if not differences:
        return
    has_counts = any(re.search(_COUNT, path[1]) for path in stored)
    if not has_counts and all(map(_CHANGED_COUNTER.fullmatch, differences)):
        raise TypeError(
            "an earlier minopt stored this state: use minopt.migrate(tx.init(params), opt_state)"
        )
    # Whether there are master copies depends on the parameters.
    entries = {path[:2] for path in stored} ^ {path[:2] for path in wanted}
    if entries := entries - {("slots", "master")}:
        raise mismatch(OTHER_OPTIMIZER, "/".join(min(entries)))
    raise mismatch(OTHER_PARAMETERS, differences[0])


def mismatch(cause: str, place: str) -> TypeError:
    """Returns the error for a state of `to_optax` that does not fit an optimizer or a model."""
    return TypeError(
        f"the state of to_optax was made {cause}: it differs at {place}. Pass those that made it. "
        "To go on with others, give set_state the result of minopt.carry_over(state, like)"
    )


def in_structure_of(old: Any, new: Any) -> Any:
    """Returns the arrays of `new` in the containers and boxes of `old`, matched by their paths.

    Their orders may differ: `msgpack_restore` makes a dict of a list, where "10" comes before "2".
    """
    arrays = by_keys(unboxed(new))
    return jax.tree.structure(old).unflatten(arrays[keys] for keys in by_keys(unboxed(old)))


def from_optax_dicts(dicts: Any, params: Params, like: OptimizerState) -> OptimizerState:
    """Returns the state that `to_optax_dicts` was given, in the form of the abstract `like`."""
    layout, root = layout_and_root(like)
    # Blanks go through the conversion, which shows where each one's array is stored.
    root = jax.tree.map(lambda x: SimpleNamespace(shape=x.shape, dtype=x.dtype), root)
    blanks = arrays_by_path(to_optax_dicts(make_state(layout, root), params))
    require_same_arrays(stored := arrays_by_path(dicts), blanks)
    for path, blank in blanks.items():
        blank.array = stored[path]
    weights = layout.join(jax.tree.leaves(params))
    for key, blank in read_params(root).items():
        if not hasattr(blank, "array"):
            blank.array = jnp.asarray(weights[key], blank.dtype)
    return make_state(layout, jax.tree.map(lambda blank: blank.array, root))
