"""Moves what still applies from one state into another."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base.arrays import is_inexact, is_key, is_narrow
from .._base.checks import describe
from .._base.coding import decoded
from .._state.layout import Layout
from .._state.node import Node, map_nodes, read_params, require_params
from .._state.state import OptimizerState, make_state, open_state
from .slots import stored_like


class _Part(NamedTuple):
    """One rule's or wrapper's node, by parameter path."""

    node: Node
    depth: int  # How many wrappers of its own kind are around it.
    slots: dict[str, dict[str, Any]]  # Path, then slot.
    serves: set[Any]  # Its counters count for these: paths, or paths with their rules.


def _parts(node: Node, layout: Layout, paths: list[str], above: tuple[Any, ...]) -> Iterator[_Part]:
    inside = [
        part
        for child in node.children.values()
        for part in _parts(child, layout, paths, (*above, node.kind))
    ]
    slots: dict[str, dict[str, Any]] = {}
    for name, buffers in node.slots.items():
        for path, value in zip(paths, layout.split(buffers), strict=True):
            if value is not None:
                slots.setdefault(path, {})[name] = value
    yield _Part(node, above.count(node.kind), slots, set(slots) or _rules(inside))
    yield from inside


def _rules(parts: list[_Part]) -> set[Any]:
    return {(path, p.node.kind) for p in parts if not p.node.children for path in p.slots}


def _renamed(paths: list[str], rename: Any) -> list[str]:
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old paths to new ones, got {describe(rename)}")

    def starts(path: str, start: Any) -> bool:
        return path == start or path.startswith((f"{start}[", f"{start}."))

    for start in rename:
        if not any(starts(path, start) for path in paths):
            raise ValueError(f"rename has {start!r}, but the old paths are like {paths[:3]}")
    found = [max((s for s in rename if starts(p, s)), key=len, default="") for p in paths]
    return [rename.get(s, "") + p[len(s) :] for p, s in zip(paths, found, strict=True)]


def _fits(old: Any, new: Any) -> bool:
    """Whether each of the old arrays is a corner of the new one."""
    return jax.tree.structure(old) == jax.tree.structure(new) and all(
        jnp.ndim(a) == jnp.ndim(b)
        and all(m <= n for m, n in zip(jnp.shape(a), jnp.shape(b), strict=True))
        and jnp.iscomplexobj(a) <= jnp.iscomplexobj(b)
        for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    )


def _grown(old: Any, new: Any) -> Any:
    old = old if is_key(old) else jnp.asarray(old, jnp.result_type(new))
    return old if old.shape == jnp.shape(new) else new.at[tuple(map(slice, old.shape))].set(old)


def _unchanged(old: Any, new: Any, dtype: str | None) -> Any:
    """Where the new weights are the old ones, as far as the user's dtype shows."""
    if not (dtype and old is not None and is_inexact(old.dtype) and _fits(old, new)):
        return False
    return _grown(old, new).astype(dtype) == new.astype(dtype)


def _carried(old: dict[str, Any], new: dict[str, Any], node: Node, unchanged: Any) -> Any:
    """One leaf's slots. Those that stand for a weight, such as its average, change with it."""
    slots = {name: jax.tree.map(_grown, x, new[name]) for name, x in old.items()}
    for name in slots.keys() & node.evaluate:
        slots[name] = jnp.where(unchanged, slots[name], new[name])
    return slots


def _late_joiners(parts: list[_Part], earlier: list[_Part]) -> list[str]:
    """The leaves that have no moments yet, in a `restarted` whose count goes on."""
    going_on = {rule for part in earlier if part.node.kind == "restarted" for rule in part.serves}
    shared = [p.serves for p in parts if p.node.kind == "restarted" and p.serves & going_on]
    return sorted(path for path, _ in set().union(*shared) - _rules(earlier))


def _counters(part: _Part, earlier: list[_Part]) -> dict[str, Any]:
    """The counters of the old node that served the most of the same leaves."""
    best = max(earlier, key=lambda other: len(other.serves & part.serves), default=None)
    if best is None:
        return {}
    # A node that serves only new leaves starts afresh, but its clock joins the others.
    names = part.node.counters if best.serves & part.serves else part.node.lasting
    pairs = {n: (best.node.counters.get(n), x) for n, x in part.node.counters.items() if n in names}
    return {n: jax.tree.map(_grown, *pair) for n, pair in pairs.items() if _fits(*pair)}


def carry_over(
    old: OptimizerState, like: OptimizerState, rename: Mapping[str, str] | None = None
) -> OptimizerState:
    """The fresh state `like`, with all that still applies from `old`.

    The weights are `like`'s. An unchanged one keeps its master copy and its slow or averaged
    value. Slots match by parameter path, rule and name, whatever wrappers and labels are around
    them. A grown axis keeps its old part; a shrunk or reshaped leaf starts fresh, with a warning.
    Counters and adjustable values go on. Wrap a rule in `restarted` for leaves that have no
    moments yet.

    Args:
        rename: maps old paths, or their beginnings, to new ones: `{"['fc']": "['head']"}`.

    >>> opt = minopt.momentum(0.1, 0.9)
    >>> state = opt.update_fn(0, jnp.array([1.0, 2.0]), opt.init_fn(jnp.zeros(2)))
    >>> print(minopt.get_slot(minopt.carry_over(state, opt.init_fn(jnp.zeros(3))), "velocity"))
    [1. 2. 0.]
    """
    (old_layout, old_root), (layout, like_root) = open_state(old), open_state(like)
    if old_root.inner.kind is None:
        require_params(old_root)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like_root)):
        raise TypeError("like must hold values, as opt_init(params) does, not only shapes")
    old_root, root = decoded(old_root), decoded(like_root)
    old_paths = _renamed(old_layout.paths, {} if rename is None else rename)
    earlier = list(_parts(old_root.inner, old_layout, old_paths, ()))
    weights = dict(zip(old_paths, old_layout.split(read_params(old_root)), strict=True))
    dtypes = {path: leaf.dtype for path, leaf in zip(layout.paths, layout.leaves, strict=True)}
    given = zip(layout.paths, layout.split(read_params(root)), strict=True)
    unchanged = {path: _unchanged(weights.get(path), x, dtypes[path]) for path, x in given}
    parts = list(_parts(root.inner, layout, layout.paths, ()))
    carried: dict[int, Node] = {}
    fresh: dict[str, None] = {}  # Paths, in order and without repeats.

    for part in parts:
        same = [p for p in earlier if (p.node.kind, p.depth) == (part.node.kind, part.depth)]
        found = {path: slots for other in same for path, slots in other.slots.items()}
        for path, slots in part.slots.items():
            shared = {name: x for name, x in found.get(path, {}).items() if name in slots}
            # Slots belong together, as SOAP's `v` does to its bases: all fit, or none is used.
            if all(_fits(x, slots[name]) for name, x in shared.items()):
                shared.pop("params", None)
                slots |= _carried(shared, slots, part.node, unchanged[path])
            else:
                fresh[path] = None
            if "params" in slots and unchanged[path] is not False and is_narrow(dtypes[path]):
                x = slots["params"]  # It gets the old digits wherever they round to the same.
                slots["params"] = jnp.where(unchanged[path], _grown(weights[path], x), x)
        buffers = {
            name: layout.join([part.slots.get(path, {}).get(name) for path in layout.paths])
            for name in part.node.slots
        }
        carried[id(part.node)] = part.node.put(None, **buffers, **_counters(part, same))

    if fresh:
        warnings.warn(
            f"{', '.join(fresh)} shrank or changed shape, and starts with fresh slots", stacklevel=2
        )
    if late := _late_joiners(parts, earlier):
        warnings.warn(
            f"{', '.join(late)} has no moments yet, but joins a restarted rule whose count goes "
            "on, so its first steps will be too large: give it a group of its own",
            stacklevel=2,
        )
    if old_paths and layout.paths and not weights.keys() & set(layout.paths):
        warnings.warn(
            f"no slot was carried over, since the old paths are like {old_paths[0]} and the new "
            f"ones like {layout.paths[0]}: use rename",
            stacklevel=2,
        )
    adjusted = {n: _grown(old_root.counters.get(n, x), x) for n, x in root.counters.items()}
    inner = map_nodes(lambda node: carried[id(node)], root.inner)
    new = root.replace(inner=inner, counters=adjusted)
    return make_state(layout, stored_like(new, like_root, (old, like)))
