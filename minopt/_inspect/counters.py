"""Reads and sets what a state keeps once for the whole tree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.arrays import copy_aliased
from .._numerics.checks import as_whole_step
from .._numerics.types import Array, Step
from .._state import counts
from .._state.node import Node, map_nodes, named_entries, optimizer_name
from .._state.roles import VERDICT, WINDOW
from .._state.state import OptimizerState, layout_and_root, make_state


def _as_shown(node: Node, name: str) -> Any:
    """Returns a counter's value, without the marks that a stored count or clock may have."""
    x = node.counters[name]
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    if name == counts.COUNT:
        return counts.latest(x)
    if name != node.clock:
        return x
    marks = (counts.CARRIED, counts.FRESH) if node.roles.period else (counts.CARRIED,)
    return jnp.where(jnp.isin(x, jnp.array(marks).astype(x.dtype)), jnp.zeros_like(x), x)


def counters(state: OptimizerState) -> dict[str, Any]:
    """The scalars in `state` by name: counts, adjustable values and the last skip report.

    A rule's `update_count` is -1 while it is unknown, and a clock is 0 until it has started.

    A counter `norms` that is a dict gives each entry as `norms/a`, and as `a` too if those names
    are free. One that is named `report` gives only the short names, or else stays a dict.

    >>> state = minopt.lookahead(minopt.sgd(0.1)).init_fn(jnp.ones(2))
    >>> minopt.counters(state)
    {'steps_since_sync': Array(0, dtype=int32)}
    """
    _, root = layout_and_root(state)
    entries = [entry for entry in named_entries(root.inner, "counters") if entry[2] != counts.CALLS]
    found = {public: _as_shown(node, name) for public, node, name in entries} | root.counters
    for public, node, name in entries:
        if not isinstance(tree := found[public], dict):
            continue
        prefix, _, suffix = public.rpartition(name)
        short = {f"{prefix}{key}{suffix}": value for key, value in tree.items()}
        # As in optax, a report repeats the verdict.
        verdicts = {f"{prefix}{verdict}{suffix}" for verdict in node.counters_with(VERDICT)}
        if not (short.keys() & found.keys()) - verdicts:
            del found[public]
            found = short | found
        if name != "report":
            found = {f"{public}/{key}": value for key, value in tree.items()} | found
    return copy_aliased(found, root)


def _update_flags(node: Node) -> list[Array]:
    """Returns whether the last call ran the rule, for each innermost wrapper that may skip it.

    Parameter groups may each have one, and a flag is true only if all the wrappers around it let
    the update through too.
    """
    inner_flags = [flag for child in node.children.values() for flag in _update_flags(child)]
    # The last call made no update if a window is not empty, or if a verdict is true.
    signs = node.counters_with(WINDOW) | node.counters_with(VERDICT)
    if not (node.clock and signs):
        return inner_flags
    has_run = node.counters[node.clock] > 0
    for sign in signs.values():
        has_run &= jnp.logical_not(sign)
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
            'has_updated needs a wrapper with a clock, and a counter whose role is "window" or '
            f'"verdict", as accumulate and guarded have, got {optimizer_name(root.inner)}'
        )
    return functools.reduce(jnp.logical_or, flags)


def set_step(state: OptimizerState, step: Step) -> OptimizerState:
    """`state`, told that it has made `step` updates. It works under `jit`.

    This sets the clock of `accumulate`, `guarded` and any wrapper with `clock=`, which the
    schedules inside them read, though inside `guarded` they read `i` if that is less. It also sets
    the count of each rule that is not fresh, which bias correction reads. A fresh rule has no
    moments yet, so its count stays 0.

    >>> opt = minopt.guarded(minopt.sgd(minopt.warmup(1.0, 100)))
    >>> minopt.hyperparams(opt, None, minopt.set_step(opt.init_fn(0.0), 25))
    {'step_size': 0.25}
    """
    layout, root = layout_and_root(state)
    step = as_whole_step(step)

    def with_step(node: Node) -> Node:
        new = {}
        if clock := node.clock:
            # Built on the old array, the new one has its dtype and its place on a mesh.
            old = node.counters[clock]
            new[clock] = jnp.zeros_like(old) + jnp.asarray(step, jnp.result_type(old))
        if (count := node.counters.get(counts.COUNT)) is not None:
            new[counts.COUNT] = counts.replaced(count, step, where=count != 0)
        return node.with_counters(new)

    return make_state(layout, root.replace(inner=map_nodes(with_step, root.inner)))
