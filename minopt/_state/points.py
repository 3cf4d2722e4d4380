"""Changes the weights in a tree of nodes, and keeps the slots that refer to them consistent.

A "point" is another position in the space of the weights, such as lookahead's slow weights. A slot
stores it as it is, or relative to the weights, as the slot's role says (see `roles.py`).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.arrays import is_traced, widen_tree
from .._numerics.coding import decode_tree, encode_like
from .._numerics.types import Array, Buffers, Step
from . import counts
from .node import Node, map_buffers, read_params

# `(is_relative, sign)` for each role that describes a point. The point is `weights + sign · slot`
# if the slot is relative to the weights, and otherwise the slot itself.
_POINT_ROLES = {"point": (False, 1), "offset": (True, 1), "travel": (True, -1)}


def _decoded(value: Any) -> Any:
    """Returns what a slot holds for one buffer, decoded and in float32 at least."""
    return widen_tree(decode_tree(value))


def write_slots(function: Callable[..., Any], root: Node, step: Step = None) -> Node:
    """Returns `map_buffers(function, root)`, but each new value is stored as the old one was.

    It takes that one's dtype or encoding, and is rounded without bias. `step` seeds the rounding;
    if it is None, the values do.
    """

    def write(node: Node, name: str, key: str, old: Any) -> Any:
        new = function(node, name, key, old)
        return old if new is old else encode_like(old, new, step, f"{key} {name}")

    return map_buffers(write, root)


def move_params(root: Node, params: Buffers, step: Step = None) -> Node:
    """Returns `root` with `params` as its live weights.

    Slots with the role "point" or "offset" keep their values, so a point that is stored as an
    offset moves along with the weights. A "travel" slot grows by the move, so that the point it
    measures from stays fixed. Where it is zero, the weight has not moved from its initial value,
    and it stays zero.
    """
    old = read_params(root)
    moved = {key for key, x in params.items() if x is not old.get(key)}

    def after_move(node: Node, name: str, key: str, value: Any) -> Any:
        if key in moved and node.role(name) == "travel":
            travel = _decoded(value)
            move = params[key].astype(travel.dtype) - old[key].astype(travel.dtype)
            return jnp.where(travel == 0, travel, travel + move)
        return params[key] if key in moved and name == "params" else value

    return write_slots(after_move, root, step)


def move_fresh_points(root: Node) -> Node:
    """Returns `root` with each point at the weights, in every node that has not been called yet."""
    weights = widen_tree(read_params(root))

    def follow(calls: Array, key: str, point: Array) -> Array:
        if not is_traced(calls) and not calls.any():  # Then no array is copied.
            return jnp.broadcast_to(weights[key], point.shape)
        # A stack of runs has a count for each.
        is_fresh = jnp.expand_dims(calls == 0, range(calls.ndim, point.ndim))
        return jnp.where(is_fresh, jnp.broadcast_to(weights[key], point.shape), point)

    def may_be_fresh(node: Node) -> bool:
        calls = node.counters.get(counts.CALLS)
        return calls is not None and (is_traced(calls) or not calls.all())

    def at_weights(node: Node, name: str, key: str, value: Any) -> Any:
        if node not in fresh_nodes or node.role(name) != "point":
            return value
        calls = node.counters[counts.CALLS]
        return jax.tree.map(functools.partial(follow, calls, key), _decoded(value))

    fresh_nodes = set(filter(may_be_fresh, root.walk()))
    return write_slots(at_weights, root)


def map_points(root: Node, function: Callable[[Buffers], Buffers], step: Step = None) -> Node:
    """Returns `root` with `function` applied to the weights, and to each point that a slot holds.

    `function` always gets all the buffers. Where a buffer has no such point, its weights stand in.
    """
    old = widen_tree(read_params(root))
    new = function(old)
    changes = {(node, "params", key): x for node in root.walk() for key, x in new.items()}
    for point_set in _point_sets(root, old):
        values, points = {}, dict(old)
        for key, (node, name) in point_set.items():
            is_relative, sign = _POINT_ROLES[node.role(name)]
            values[key] = value = _decoded(node.slots[name][key])
            points[key] = old[key] + sign * value if is_relative else value
        moved = function(points)
        for key, (node, name) in point_set.items():
            is_relative, sign = _POINT_ROLES[node.role(name)]
            # Adding the change, rather than subtracting the new weights from the new point, leaves
            # a small offset exact wherever nothing moved.
            relative_move = (moved[key] - points[key]) - (new[key] - old[key])
            value = values[key] + sign * relative_move if is_relative else moved[key]
            changes[node, name, key] = value
    return write_slots(lambda node, name, key, x: changes.get((node, name, key), x), root, step)


def _point_sets(root: Node, weights: Buffers) -> list[dict[str, tuple[Node, str]]]:
    """Returns the slots that hold points, in sets that each have at most one for every buffer.

    A set maps a buffer's key to a node and a slot's name. Set `n` has the `n`-th point of each
    buffer of `weights`, so it spans parameter groups. The points that `eval_params` reads come
    first.
    """
    slots = [(node, name) for node in root.walk() for name in node.slots]
    point_slots = [(node, name) for node, name in slots if node.role(name) in _POINT_ROLES]
    point_sets: dict[int, dict[str, Any]] = {}
    evaluated_first = sorted(point_slots, key=lambda entry: entry[1] not in entry[0].evaluate)
    for node, name in evaluated_first:
        for key in filter(weights.__contains__, node.slots[name]):
            earlier_points = sum(key in point_set for point_set in point_sets.values())
            point_sets.setdefault(earlier_points, {})[key] = node, name
    return list(point_sets.values())
