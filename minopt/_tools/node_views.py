"""The nodes of a state with their slots listed by parameter, and how their counters carry over."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import is_traced
from .._base.paths import leaf_paths
from .._state.host import to_numpy
from .._state.layout import Layout
from .._state.node import Node
from .._state.roles import AGE
from .clocks import clock_name
from .continuing import embed
from .matching import fits_inside


class NodeView(NamedTuple):
    """One rule's or wrapper's node, with its slots split out of their buffers."""

    node: Node
    # The maker's name, and how many wrappers of that name are around this one. The nodes of two
    # states correspond if these are equal, whatever other wrappers and labels there are.
    identity: tuple[str | None, int]
    slots: dict[str, dict[str, Any]]  # By the parameter's path, and then by the slot's name.
    # What its counters count for: the paths that it has slots for or, if there are none, the
    # pairs of a path and a rule's name inside it.
    serves: set[Any]


def views_of(
    node: Node, layout: Layout, paths: list[Any], outer_names: tuple[Any, ...] = ()
) -> Iterator[NodeView]:
    """Yields a view of this node and of each node inside it, outermost first.

    `paths` has the path under which to list each leaf, or None to leave that leaf out.
    """
    inner_views = [
        view
        for child in node.children.values()
        for view in views_of(child, layout, paths, (*outer_names, node.maker_name))
    ]
    slots: dict[str, dict[str, Any]] = {}
    for name, buffers in node.slots.items():
        for path, value in zip(paths, layout.split(buffers), strict=True):
            if value is not None and path is not None:
                slots.setdefault(path, {})[name] = value
    identity = node.maker_name, outer_names.count(node.maker_name)
    yield NodeView(node, identity, slots, set(slots) or _paths_with_rules(inner_views))
    yield from inner_views


def _paths_with_rules(views: list[NodeView]) -> set[tuple[str, str | None]]:
    """Returns the path of each leaf that these nodes train, paired with the name of its rule."""
    rules = [view for view in views if not view.node.children]
    return {(path, rule.node.maker_name) for rule in rules for path in rule.slots}


def leaves_joining_late(views: list[NodeView], old_views: list[NodeView]) -> list[str]:
    """Returns the leaves that have no moments yet, but join a wrapper whose own age goes on.

    Bias correction is then over before their moments have filled, so their steps are too large.
    """
    served_before = {(old.node.maker_name, rule) for old in old_views for rule in old.serves}
    under_old_age: set[Any] = set()
    for view in views:
        has_age = any(view.node.role(name) == AGE for name in view.node.counters)
        if has_age and any((view.node.maker_name, rule) in served_before for rule in view.serves):
            under_old_age |= view.serves
    newly_trained = _paths_with_rules(views) - _paths_with_rules(old_views)
    return sorted(path for path, _ in under_old_age & newly_trained)


def wrappers_rewinding_schedules(views: list[NodeView], old_views: list[NodeView]) -> list[Any]:
    """Returns the names of the new wrappers whose count is 0, around a rule that goes on."""
    old_identities, old_rules = {old.identity for old in old_views}, _paths_with_rules(old_views)
    names = []
    for view in views:
        clock = clock_name(view.node)
        if clock is None or view.identity in old_identities or is_traced(view.node.counters[clock]):
            continue
        inside = {id(node) for node in view.node.walk()}
        rules = _paths_with_rules([inner for inner in views if id(inner.node) in inside])
        if rules & old_rules and not np.any(to_numpy(view.node.counters[clock])):
            names.append(view.node.maker_name)
    return names


def _continued_counter(old: Any, new: Any) -> Any:
    """Returns the counter `new`, which may be a pytree, with each old array that fits in it."""
    old_arrays, old_structure = jax.tree.flatten(old)
    old_by_path = dict(zip(leaf_paths(old_structure), old_arrays, strict=True))
    new_arrays, structure = jax.tree.flatten(new)
    pairs = zip(map(old_by_path.get, leaf_paths(structure)), new_arrays, strict=True)
    return structure.unflatten(embed(a, b) if fits_inside(a, b) else b for a, b in pairs)


def _warn_if_window_lacks_given(node: Node, old_counters: dict[str, Any]) -> None:
    """Warns if a half-finished accumulation now needs a `given` value that it has not summed."""
    added = sorted(node.counters["given"].keys() - old_counters.get("given", {}).keys())
    mini_step = old_counters.get("mini_step", 0)
    if added and (is_traced(mini_step) or jnp.any(mini_step)):
        warnings.warn(
            f"{node.maker_name} may be in the middle of a window, whose earlier calls had no given "
            f"{added[0]!r}. They count as 0 in the next update: carry the state over just after "
            "an update",
            stacklevel=4,
        )


def continued_counters(view: NodeView, old_views: list[NodeView]) -> dict[str, Any]:
    """Returns a node's counters, taken from the old node that served most of the same leaves.

    `old_views` are the old nodes that correspond to this one. Parameter groups may have several.
    """
    if not old_views:
        return {}
    closest = max(old_views, key=lambda old: len(old.serves & view.serves))
    node, old_counters = view.node, closest.node.counters
    names: Any = node.counters
    if not closest.serves & view.serves:
        # A node that serves only new leaves starts afresh, but a wrapper's clock joins the others.
        names = node.lasting if node.children else ()
    if "given" in names and isinstance(node.counters["given"], dict):
        _warn_if_window_lacks_given(node, old_counters)
    return {
        name: _continued_counter(old_counters.get(name), counter)
        for name, counter in node.counters.items()
        if name in names
    }
