"""A state as plain containers of trees like the parameters, for libraries that walk them."""

from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import is_narrow, shapes_and_dtypes
from .._base.coding import Coded, is_coded
from .._base.types import Buffers, Params
from .._state.layout import Layout
from .._state.node import Node, named_entries, read_params, require_params
from .._state.state import OptimizerState, layout_and_root, make_state


def is_box(value: Any) -> bool:
    """Whether this is one of Flax's wrappers around an array, which carry its sharding."""
    return hasattr(value, "unbox") or hasattr(value, "get_metadata")


def _columns(layout: Layout, root: Node) -> dict[str, list[Any]]:
    """Each slot's value for each leaf. Of the weights, only master copies are kept."""
    merged: dict[str, dict[str, Any]] = {}
    for public, node, name in named_entries(root.inner, "slots"):
        merged[public] = merged.get(public, {}) | node.slots[name]
    weights = merged.pop("params", {})
    masters = {k: x for k, x in weights.items() if _is_master(x, layout.leaf(k).dtype)}
    merged |= {"master": masters} if masters else {}
    columns = {}
    for name, buffers in merged.items():
        columns[name] = layout.split(_part("codes", buffers))
        if scales := _part("scales", buffers):
            columns[f"{name}_scales"] = layout.split(scales)
    return columns


def _part(field: str, buffers: Buffers) -> Buffers:
    """The codes or the scales of a compact slot. A plain array is its own codes."""
    coded = jax.tree.map(lambda x: x if is_coded(x) else Coded(x), buffers, is_leaf=is_coded)
    parts = jax.tree.map(lambda x: getattr(x, field), coded, is_leaf=is_coded)
    return {key: part for key, part in parts.items() if jax.tree.leaves(part) or field == "codes"}


def _is_master(x: Any, dtype: str | None) -> bool:
    return bool(dtype) and is_narrow(dtype) and not is_narrow(x.dtype)


def _boxed(values: list[Any], params: Params) -> Any:
    """A tree of `values`, in which each array of its parameter's shape has that one's box."""
    places, structure = jax.tree.flatten(params, is_leaf=is_box)
    remaining = iter(values)

    def fill(place: Any) -> Any:
        arrays, box = jax.tree.flatten(place)
        own = [next(remaining) for _ in arrays]
        if len(own) != 1:
            return box.unflatten(own)
        shape = jnp.shape(arrays[0])
        return jax.tree.map(lambda x: box.unflatten([x]) if x.shape == shape else x, own[0])

    return structure.unflatten(map(fill, places))


def to_optax_dicts(state: OptimizerState, params: Params) -> dict[str, Any]:
    """`{"slots": ..., "counters": ...}` of a state with no shared buffers, without `params`."""
    layout, root = layout_and_root(state)
    require_params(root)
    entries = named_entries(root.inner, "counters")
    counters = {public: node.counters[name] for public, node, name in entries}
    slots = {name: _boxed(values, params) for name, values in _columns(layout, root).items()}
    return {"slots": slots, "counters": counters | root.counters}


def _arrays(plain: dict[str, Any]) -> dict[tuple[str, str], list[Any]]:
    parts = ("slots", "counters")
    return {(part, name): jax.tree.leaves(x) for part in parts for name, x in plain[part].items()}


def from_optax_dicts(plain: dict[str, Any], params: Params, like: OptimizerState) -> OptimizerState:
    """The inverse. It goes by position, since Flax NNX hands the trees back without boxes."""
    layout, root = layout_and_root(like)
    root = shapes_and_dtypes(root)  # Each leaf is now an object of its own, which marks one place.
    given, places = _arrays(plain), _arrays(to_optax_dicts(make_state(layout, root), params))
    if jax.tree.map(jnp.shape, given) != jax.tree.map(lambda x: x.shape, places):
        raise TypeError("this state was made by another optimizer, or for other parameters")
    weights = layout.join(jax.tree.leaves(params))
    arrays = {id(x): jnp.asarray(weights[key], x.dtype) for key, x in read_params(root).items()}
    arrays |= zip(map(id, jax.tree.leaves(places)), jax.tree.leaves(given), strict=True)
    return make_state(layout, jax.tree.map(lambda place: arrays[id(place)], root))
