"""Converts between a state and the dicts that `to_optax` keeps.

Flax and optax walk an optimizer's state to find the trees that are like the parameters. So in
this form each slot is such a tree, and the weights themselves are left to the model.
"""

from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.arrays import is_narrow, shapes_and_dtypes
from .._numerics.coding import Coded, is_coded
from .._numerics.paths import by_keys, is_box, unboxed
from .._numerics.types import Buffers, Params
from .._state.layout import Layout
from .._state.node import Node, named_entries, read_params, require_findable_weights
from .._state.state import OptimizerState, layout_and_root, make_state

MISMATCH = "this state was made by another optimizer, or for other parameters"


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
    entries = named_entries(root.inner, "counters")
    counters = {public: node.counters[name] for public, node, name in entries}
    slots = {
        name: _in_boxes_of(values, params) for name, values in _slots_by_leaf(layout, root).items()
    }
    return {"slots": slots, "counters": counters | root.counters}


def arrays_by_path(dicts: Any) -> dict[tuple[str, ...], Any]:
    """Returns the arrays of the slots and counters by their paths, without Flax's boxes."""
    return by_keys(unboxed({part: dicts[part] for part in ("slots", "counters")}))


def require_same_arrays(given: dict[Any, Any], wanted: dict[Any, Any], advice: str = "") -> None:
    """Raises, naming one that differs, unless both have arrays of one shape at the same paths."""
    for path in sorted(given.keys() | wanted.keys()):
        if path not in given or path not in wanted or jnp.shape(given[path]) != wanted[path].shape:
            raise TypeError(f"{MISMATCH}: it differs at {'/'.join(path)}{advice}")


def from_optax_dicts(dicts: Any, params: Params, like: OptimizerState) -> OptimizerState:
    """Returns the state that `to_optax_dicts` was given, in the form of the abstract `like`."""
    layout, root = layout_and_root(like)
    root = shapes_and_dtypes(root)  # Each leaf is now an object of its own, which marks one place.
    given = arrays_by_path(dicts)
    wanted = arrays_by_path(to_optax_dicts(make_state(layout, root), params))
    advice = ". If an earlier minopt stored it, use minopt.migrate(tx.init(params), opt_state)"
    require_same_arrays(given, wanted, advice)
    weights = layout.join(jax.tree.leaves(params))
    arrays = {id(x): given[path] for path, x in wanted.items()}
    for key, x in read_params(root).items():
        if id(x) not in arrays:
            arrays[id(x)] = jnp.asarray(weights[key], x.dtype)
    return make_state(layout, jax.tree.map(lambda place: arrays[id(place)], root))
