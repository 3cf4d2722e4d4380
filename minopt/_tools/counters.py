"""Reads what a state keeps once for the whole tree."""

import functools
import warnings
from typing import Any

import jax.numpy as jnp

from .._base.arrays import copy_aliased
from .._base.types import Array
from .._recipes.recipe import BUILT_IN
from .._state.node import Node, named_entries, optimizer_name
from .._state.state import OptimizerState, layout_and_root


def counters(state: OptimizerState) -> dict[str, Any]:
    """The scalars in `state` by name: counts, adjustable values and the last skip report.

    A counter `norms` that is a dict gives each entry as `norms/a`, and as `a` too if those names
    are free. One that is named `report` gives only the short names, or else stays a dict.

    >>> state = minopt.lookahead(minopt.sgd(0.1)).init_fn(jnp.ones(2))
    >>> minopt.counters(state)
    {'steps_since_sync': Array(0, dtype=int32)}
    """
    _, root = layout_and_root(state)
    entries = list(named_entries(root.inner, "counters"))
    found = {public: node.counters[name] for public, node, name in entries} | root.counters
    for public, _, name in entries:
        if not isinstance(tree := found[public], dict):
            continue
        prefix, _, suffix = public.rpartition(name)
        short = {f"{prefix}{key}{suffix}": value for key, value in tree.items()}
        # As in optax, a report repeats the verdict.
        if not (short.keys() & found.keys()) - {f"{prefix}should_skip{suffix}"}:
            del found[public]
            found = short | found
        if name != "report":
            found = {f"{public}/{key}": value for key, value in tree.items()} | found
    return copy_aliased(found, root)


def _update_flags(node: Node) -> list[Array]:
    """Returns whether the last call ran the rule, for each innermost wrapper that may skip it.

    Such a wrapper is known by its counters `gradient_step` and `age`. Parameter groups may each
    have one, and a flag is true only if all the wrappers around it let the update through too.
    """
    inner_flags = [flag for child in node.children.values() for flag in _update_flags(child)]
    if not node.children or not {"gradient_step", "age"} <= node.counters.keys():
        return inner_flags
    if node.maker_name not in BUILT_IN:
        warnings.warn(
            f"has_updated guesses whether {node.maker_name} ran its rule from the counters "
            "mini_step and should_skip, as for accumulate. That may be wrong: compare its "
            "gradient_step before and after the update",
            stacklevel=1,
        )
    counts = node.counters
    has_run = (counts.get("mini_step", 0) == 0) & (counts["gradient_step"] > 0)
    has_run &= jnp.logical_not(counts.get("should_skip", False))
    return [has_run & flag for flag in inner_flags] or [has_run]


def has_updated(state: OptimizerState) -> Array:
    """Whether the last call of `accumulate` or `guarded` ran the rule inside it.

    With parameter groups in `state`, it tells whether any group with such a wrapper did.

    >>> opt_init, opt_update, _ = minopt.accumulate(minopt.sgd(1.0), 2)
    >>> print(minopt.has_updated(opt_update(0, 1.0, opt_init(0.0))))
    False
    """
    _, root = layout_and_root(state)
    if not (flags := _update_flags(root)):
        raise TypeError(
            f"has_updated needs a state of accumulate or guarded, got {optimizer_name(root.inner)}"
        )
    return functools.reduce(jnp.logical_or, flags)
