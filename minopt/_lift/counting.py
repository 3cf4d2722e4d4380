"""Gives a node the counts that it needs, and advances them around the author's `update`."""

from typing import Any

import jax
import numpy as np

from .._base.arrays import as_strongly_typed, is_narrow, is_traced
from .._base.coding import is_coded
from .._base.types import Step
from .._recipes.recipe import Recipe
from .._recipes.stage import StageContext
from .._recipes.template import SeedPlaceholder
from .._state import counts
from .._state.node import Node
from .._state.roles import ROUNDINGS


def has_slots_that_need_calls(node: Node) -> bool:
    """Returns whether a node keeps a point, or a slot that is rounded to a narrow dtype."""
    arrays = jax.tree.leaves([x for name, x in node.slots.items() if name != "params"], is_coded)
    is_rounded = any(not is_coded(x) and is_narrow(getattr(x, "dtype", bool)) for x in arrays)
    return is_rounded or any(node.role(name) == "point" for name in node.slots)


def _needed_counts(template: Recipe, node: Node) -> list[str]:
    """Returns the names of the counts that a node of this maker must have."""
    if template.maker.bare:
        return []
    names = [counts.COUNT] if template.maker.roles.reads_count else []
    has_seed = any(isinstance(x, SeedPlaceholder) for x in template.arguments.values())
    return [*names, counts.CALLS] if has_seed or has_slots_that_need_calls(node) else names


def with_counts(template: Recipe, node: Node, start: int) -> Node:
    """Returns the node with each count that it needs. One that it lacks begins at `start`."""
    lacking = [name for name in _needed_counts(template, node) if name not in node.counters]
    return node.with_counts(as_strongly_typed(dict.fromkeys(lacking, np.float32(start))))


def advanced_counts(context: StageContext, node: Node) -> tuple[StageContext, dict[str, Any]]:
    """Returns the context with a node's counts for this update, and those to store after it."""
    passed = {counts.COUNT: context.update_count}
    new_counts = {
        name: counts.advanced(x, context.step, passed.get(name)) for name, x in node.counts.items()
    }
    # If the update read the old counts, a GPU would copy them before it overwrites them.
    now = {name: counts.decode(x) - 1 for name, x in new_counts.items()}
    context = context._replace(
        update_count=now.get(counts.COUNT, context.update_count),
        call_count=now.get(counts.CALLS, context.step),
    )
    return context, new_counts


def latest_call(node: Node) -> Step:
    """Returns the number of a nest's last update, by the first count in it, or else None.

    A nest that has a rounded slot has such a count, and a wrapper that writes the slot draws its
    noise from that.
    """
    for part in node.walk():
        for name, x in part.counters.items():
            if name == counts.CALLS:
                return counts.decode(x) - 1
            if part.role(name) == ROUNDINGS:
                return x - 1
    return None


def require_known_counts(node: Node) -> None:
    """Raises if a rule must take its count from `i`, in an update whose `i` is None.

    Under `jit` that cannot be seen.
    """
    count = node.counters.get(counts.COUNT, 0)
    if not is_traced(count) and np.any(np.asarray(count) == counts.UNKNOWN):
        raise TypeError(
            f"i is None, but {node.maker_name} does not know how many updates its moments have "
            "had: pass that number as i once, or use set_step(state, updates)"
        )
    for child in () if node.roles.clock else node.children.values():
        require_known_counts(child)
