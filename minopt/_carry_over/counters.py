"""How counters, counts and clocks go on in `carry_over`, and the changes that they cannot follow.

Each of them is kept once for many leaves, so it can go on only if it is right for all of those.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import is_traced
from .._numerics.paths import leaf_name
from .._stages.optax_states import FROM_OPTAX
from .._state import counts
from .._state.host import to_numpy
from .._state.roles import GATHERED, SUM, UPDATES, WINDOW
from .matching import fits_inside
from .node_views import NodeView, closest
from .slots import embed


def _listed(paths: Iterable[str]) -> str:
    """Returns the first of these leaves' names, and how many more there are."""
    first, *others = sorted(paths)
    return f"{leaf_name(first)} and {len(others)} more" if others else leaf_name(first)


def _may_differ(a: Any, b: Any) -> bool:
    """Returns whether two counters differ, or are traced, so that they may."""
    return is_traced(a) or is_traced(b) or bool(np.any(to_numpy(a) != to_numpy(b)))


def _continued_counter(old: Any, new: Any) -> Any:
    """Returns the counter `new`, which may be a pytree, with each old array that fits in it."""
    old_arrays = dict(jax.tree.leaves_with_path(old))
    pairs = ((old_arrays.get(path), x) for path, x in jax.tree.leaves_with_path(new))
    arrays = (embed(a, b) if fits_inside(a, b) else b for a, b in pairs)
    return jax.tree.structure(new).unflatten(arrays)


def _require_one_count(
    view: NodeView, counter: str, old_views: list[NodeView], continued: set[str]
) -> None:
    """Raises unless all of a node's leaves have moments of one age, as bias correction needs."""
    name = view.node.maker_name
    if fresh := view.trains - continued:
        raise ValueError(
            f"{_listed(fresh)} would start with fresh moments in a group whose {name} has a count "
            "of its updates, so the first steps would have the wrong size. Give what is fresh a "
            'group of its own: partition({"old": opt, "new": opt}, labels)'
        )
    sources = [old for old in old_views if old.trains & continued]
    for first, other in itertools.pairwise(sources):
        if _may_differ(*(x.node.counters.get(counter, counts.UNKNOWN) for x in (first, other))):
            raise ValueError(
                f"{_listed(other.trains & continued)} would join a group whose {name} may have "
                "made another number of updates: keep the groups apart. If their counts are "
                "equal, call carry_over outside jit"
            )


def _require_whole_window(view: NodeView, old: NodeView, was_trained: set[str]) -> None:
    """Raises if a half-finished accumulation would now need something that it has not summed."""
    now, before = (set().union(*x.node.counters_with(GATHERED).values()) for x in (view, old))
    joining, new_givens = view.trains - (old.serves & was_trained), now - before
    windows = old.node.counters_with(WINDOW).values()
    if (joining or new_givens) and any(_may_differ(x, 0) for x in windows):
        lacked = f"gradient for {_listed(joining)}" if joining else f"given {min(new_givens)!r}"
        raise ValueError(
            f"{view.node.maker_name} may be in the middle of a window, whose earlier calls had no "
            f"{lacked}: call carry_over outside jit, when has_updated(state) is true"
        )


def _rules(views: list[NodeView]) -> list[NodeView]:
    """Returns those of the views that are of rules."""
    return [view for view in views if not view.node.children]


def refuse_misfit_of_optax_counters(
    view: NodeView, namesakes: list[NodeView], moved: set[str]
) -> None:
    """Raises if a node is `from_optax`'s, and its old counters may be wrong for its new slots.

    Only their names are known, so any of them may be the count of a bias correction. One that is no
    scalar may hold the moments of all leaves, as under `optax.flatten`. `moved` has the paths of
    the leaves that have another name, shape or order of rows.
    """
    node, old = view.node, closest(namesakes, view.trains)
    going_on = node.counters.keys() & old.node.counters.keys() if old else set()
    if node.maker_name != FROM_OPTAX or not old or not going_on:
        return
    old_slots = {path: slots for other in namesakes for path, slots in other.slots.items()}
    vectors = [name for name, x in node.counters.items() if x.ndim]
    fresh = [repr(name) for name in vectors if name not in going_on]
    for path, slots in view.slots.items():
        new_names = slots.keys() - old_slots.get(path, {}).keys() - {"params"}
        fresh += [f"{name!r} of {leaf_name(path)}" for name in new_names]
    if fresh:
        raise ValueError(
            f"{min(fresh)} would start fresh in from_optax while its counter {min(going_on)!r} "
            "goes on, so the first steps may have the wrong size. Give what is fresh -1 in take=, "
            'and a group of its own if other leaves go on: partition({"old": from_optax(tx), '
            '"new": from_optax(tx)}, labels)'
        )
    for name in vectors:
        is_resized = node.counters[name].shape != old.node.counters[name].shape
        if is_resized or list(view.slots) != list(old.slots) or moved & view.trains:
            raise ValueError(
                f"the counter {name!r} of from_optax is no scalar, so it may hold values for the "
                "leaves, and cannot follow a change of them or of their rows: start it anew, by "
                "giving all its leaves -1 in take="
            )


def continued_counters(
    view: NodeView, old_views: list[NodeView], continued: set[str], with_ids: set[str]
) -> dict[str, Any]:
    """Returns a node's counters, taken from the old node that served most of the same leaves.

    `continued` has the paths of the leaves whose slots in this node go on, and `with_ids` of
    those whose rows `take` has chosen.
    """
    node, namesakes = view.node, [old for old in old_views if old.identity == view.identity]
    if not (old := closest(namesakes, view.serves if node.children else continued)):
        return {}
    for name in node.counters:
        may_be_count = node.maker_name == FROM_OPTAX and node.counters[name].dtype == "int32"
        if name == counts.COUNT or node.role(name) == UPDATES or may_be_count:
            _require_one_count(view, name, namesakes, continued & old_views[0].trains)
        if node.role(name) == SUM and not old.trains <= view.trains - with_ids:
            raise ValueError(
                f"{name} of {node.maker_name} is a sum over leaves or rows that are now gone or "
                "frozen, so it cannot go on: start it anew, by giving its leaves -1 in take="
            )
    _require_whole_window(view, old, old_views[0].trains)
    old_counters = dict.fromkeys(node.counts, np.float32(counts.UNKNOWN)) | old.node.counters
    return {
        name: _continued_counter(old_counters.get(name), x) for name, x in node.counters.items()
    }


def _time_read_by(rule: NodeView) -> Any:
    """Returns the clock that a rule's schedules read, or the mark that stands for `i`."""
    if not rule.clocks:
        return counts.CARRIED
    return rule.clocks[-1].counters[rule.clocks[-1].clock or ""]


def _slower_clocks(rule: NodeView) -> list[Any]:
    """Returns the names of the wrappers around a rule whose clocks tick only at some calls."""
    return [node.maker_name for node in rule.clocks if node.roles.period not in (None, 1)]


def continued_clock(
    view: NodeView, views: list[NodeView], old_views: list[NodeView], counters: dict[str, Any]
) -> dict[str, Any]:
    """Returns a wrapper's clock, if it has one, at the time that the schedules inside were reading.

    `counters` are those that the wrapper has continued, if any. A new wrapper keeps a time that
    `set_step` gave it, and stays fresh if all its leaves are new.
    """
    if not (name := view.node.clock):
        return {}
    governed = set().union(*(x.trains for x in _rules(views) if view.node in x.clocks[-1:]))
    sources = [old for old in _rules(old_views) if old.trains & governed]
    for first, other in itertools.pairwise(sources if any(map(_slower_clocks, sources)) else ()):
        times = _time_read_by(first), _time_read_by(other)
        if first.clocks != other.clocks and _may_differ(*times):
            raise ValueError(
                f"the schedules of {_listed(first.trains)} and of {_listed(other.trains)} may be "
                f"at different steps, which one {view.node.maker_name} cannot keep: give each "
                "group its own"
            )
    if old_rule := closest(sources, governed):
        time = _time_read_by(old_rule)
    elif not counters and view.trains & old_views[0].trains:
        time = counts.CARRIED
    else:
        return {}
    own = view.node.counters[name]
    was_set = own != counts.FRESH if view.node.roles.period else own > 0
    time = embed(jnp.asarray(time).astype(own.dtype), own)
    return {name: time if counters else jnp.where(was_set, own, time)}


def refuse_jump_of_schedules(views: list[NodeView], old_views: list[NodeView]) -> None:
    """Raises if a rule's schedules would read `i`, where they read a clock that runs slower."""
    unclocked = set().union(*(rule.trains for rule in _rules(views) if not rule.clocks))
    for old in (old for old in _rules(old_views) if old.trains & unclocked):
        for wrapper_name in _slower_clocks(old):
            raise ValueError(
                f"without {wrapper_name}, the schedules of {_listed(old.trains & unclocked)} "
                "would jump from the count of its updates to that of its calls. Put guarded(...) "
                "in its place, which goes on counting updates"
            )
