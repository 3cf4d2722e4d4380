"""The nodes of a state, with their slots listed by parameter, for `carry_over`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._state.layout import Layout
from .._state.node import Node

UNRECORDED = "?"


class NodeView(NamedTuple):
    """One rule's or wrapper's node, with its slots split out of their buffers."""

    node: Node
    # The maker's name, and how many wrappers of that name are around this one. The nodes of two
    # states correspond if these are equal, whatever other wrappers and labels there are.
    identity: tuple[str | None, int]
    slots: dict[str, dict[str, Any]]  # By path, in the leaves' order, and then by the slot's name.
    trains: set[str]  # The paths of the leaves that it trains, or that the rules inside it do.
    serves: set[str]  # The paths of the leaves that its counters count for.
    clocks: tuple[Node, ...]  # The wrappers around it that have a clock, outermost first.
    axes: dict[str, str]  # The letters that it or `per_matrix` was told, by path.


def views_of(
    node: Node, layout: Layout, paths: list[str], around: tuple[Node, ...] = ()
) -> Iterator[NodeView]:
    """Yields a view of this node and of each node inside it, outermost first.

    `paths` has the path under which to list each leaf. `around` holds the node's wrappers.
    """
    inner_views = [
        view
        for child in node.children.values()
        for view in views_of(child, layout, paths, (*around, node))
    ]
    columns = {name: layout.split(buffers) for name, buffers in node.slots.items()}
    rows = ({k: x[n] for k, x in columns.items() if x[n] is not None} for n in range(len(paths)))
    slots = {path: row for path, row in zip(paths, rows, strict=True) if row}
    trains = set().union(*(view.trains for view in inner_views)) if node.children else set(slots)
    is_outside_groups = all(len(outer.children) == 1 for outer in around)
    serves = set(paths) if node.children and is_outside_groups else trains | slots.keys()
    identity = node.maker_name, [outer.maker_name for outer in around].count(node.maker_name)
    told = {path: x for part in (*around, node) for path, x in (part.roles.axes or {}).items()}
    # An old pickle has no record, and is taken to agree with any axes.
    unknown = UNRECORDED if node.roles.axes is None else ""
    axes = {path: told.get(own, unknown) for path, own in zip(paths, layout.paths, strict=True)}
    clocks = tuple(outer for outer in around if outer.clock)
    yield NodeView(node, identity, slots, trains, serves, clocks, axes)
    yield from inner_views


def closest(views: list[NodeView], paths: set[str]) -> NodeView | None:
    """Returns the view that serves most of these paths, or None if none serves any."""
    best = max(views, key=lambda view: len(view.serves & paths), default=None)
    return best if best and best.serves & paths else None
