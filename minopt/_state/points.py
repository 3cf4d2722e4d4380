"""Moves the weights in a nest of nodes, and keeps right all that refers to them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from .._base.arrays import widen_tree
from .._base.coding import decode_tree, encode_like
from .._base.types import Array, Buffers, Step
from .node import Node, map_nodes, read_params

# A point is `share · weights + sign · slot`.
_POINTS = {"point": (0, 1), "offset": (1, 1), "travel": (1, -1)}

Changes = dict[tuple[int, str], Buffers]  # New values, by the id of a node and the slot's name.


def _read(node: Node, name: str) -> Buffers:
    return widen_tree(decode_tree(node.slots[name]))


def write_slots(node: Node, changes: Changes, step: Step = None) -> Node:
    """The nest with these values, each rounded without bias to the form that it is stored in."""

    def write(part: Node) -> Node:
        slots = {}
        for name, old in part.slots.items():
            new = changes.get((id(part), name), {})
            slots[name] = {
                key: encode_like(x, new[key], step, f"{key} {name}") if key in new else x
                for key, x in old.items()
            }
        return part.replace(slots=slots)

    return map_nodes(write, node)


def move_params(node: Node, params: Buffers, step: Step = None) -> Node:
    """Replaces the weights. Points stay, and so do offsets, so those points move along.

    The way travelled grows by the move, except for a weight that has not set out yet.
    """
    old = read_params(node)

    def further(key: str, way: Array) -> Array:
        move = params[key].astype(way.dtype) - old[key].astype(way.dtype)
        return jnp.where(way == 0, way, way + move)

    changes: Changes = {}
    for part in node.walk():
        changes[id(part), "params"] = params
        for name in part.slots:
            if part.role(name) == "travel":
                ways = _read(part, name)
                changes[id(part), name] = {k: further(k, ways[k]) for k in ways if k in params}
    return write_slots(node, changes, step)


def map_points(node: Node, function: Callable[[Buffers], Buffers], step: Step = None) -> Node:
    """Applies `function` to the weights, and to each point among them."""
    old = widen_tree(read_params(node))
    new = function(old)
    changes: Changes = {(id(part), "params"): new for part in node.walk()}
    for layer in _layers(node, old):
        values, points = {}, dict(old)
        for key, (part, name) in layer.items():
            share, sign = _POINTS[part.role(name)]
            values[key] = value = widen_tree(decode_tree(part.slots[name][key]))
            points[key] = old[key] + sign * value if share else value
        moved = function(points)
        for key, (part, name) in layer.items():
            share, sign = _POINTS[part.role(name)]
            # In this form, an offset keeps its digits wherever nothing moved.
            apart = (moved[key] - points[key]) - (new[key] - old[key])
            value = values[key] + sign * apart if share else moved[key]
            changes.setdefault((id(part), name), {})[key] = value
    return write_slots(node, changes, step)


def _layers(node: Node, weights: Buffers) -> list[dict[str, tuple[Node, str]]]:
    """The points, joined across parameter groups. The first is the one that is evaluated."""
    found = [(part, n) for part in node.walk() for n in part.slots if part.role(n) in _POINTS]
    layers: dict[int, dict[str, Any]] = {}
    depths: Counter[str] = Counter()
    for part, name in sorted(found, key=lambda entry: entry[1] not in entry[0].evaluate):
        for key in filter(weights.__contains__, part.slots[name]):
            layers.setdefault(depths[key], {})[key] = part, name
            depths[key] += 1
    return list(layers.values())
