"""Moves what still applies from one state into another."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base.arrays import (
    cast,
    is_explicitly_sharded,
    is_inexact,
    is_key,
    is_narrow,
    is_traced,
    known_sharding,
    widen,
    with_sharding,
)
from .._base.coding import decode_tree, encode, is_coded
from .._base.paths import leaf_paths
from .._base.rounding import NEAREST
from .._state.layout import Layout, Leaf
from .._state.node import Node, map_nodes, read_params, require_params
from .._state.roles import AGE
from .._state.state import OptimizerState, layout_and_root, make_state
from .matching import fits_inside, rename_paths, slots_are_compatible
from .slots import eval_params, match_placement


class _Part(NamedTuple):
    """One rule's or wrapper's node, by parameter path."""

    node: Node
    depth: int  # How many wrappers of its own kind are around it.
    slots: dict[str, dict[str, Any]]  # Path, then slot.
    serves: set[Any]  # Its counters count for these: paths, or paths with their rules.


def _parts(node: Node, layout: Layout, paths: list[Any], above: tuple[Any, ...]) -> Iterator[_Part]:
    inside = [
        part
        for child in node.children.values()
        for part in _parts(child, layout, paths, (*above, node.maker_name))
    ]
    slots: dict[str, dict[str, Any]] = {}
    for name, buffers in node.slots.items():
        for path, value in zip(paths, layout.split(buffers), strict=True):
            if value is not None and path is not None:
                slots.setdefault(path, {})[name] = value
    yield _Part(node, above.count(node.maker_name), slots, set(slots) or _rules(inside))
    yield from inside


def _rules(parts: list[_Part]) -> set[Any]:
    return {(path, p.node.maker_name) for p in parts if not p.node.children for path in p.slots}


def _grown(old: Any, new: Any) -> Any:
    """`new`, with `old` in its first corner."""
    old = old if is_key(old) else jnp.asarray(old, jnp.result_type(new))
    # On an explicit mesh, arrays of two shapes meet only whole, and others only if sharded alike.
    whole = next(
        (known_sharding(x).update(spec=jax.P()) for x in (new, old) if is_explicitly_sharded(x)),
        None,
    )
    if old.shape != jnp.shape(new):
        old = (
            with_sharding(new, whole)
            .at[tuple(map(slice, old.shape))]
            .set(with_sharding(old, whole))
        )
    return with_sharding(old, known_sharding(new) if is_explicitly_sharded(new) else whole)


def _stored_like(like: Any, tree: Any) -> Any:
    """Decoded values in the form of `like`'s. Done once, rounding is best to the nearest."""

    def store(old: Any, x: Any) -> Any:
        if is_coded(old):
            return encode(x, old.bits, NEAREST)
        return x if x is old or is_key(x) else cast(jnp.asarray(x), jnp.result_type(old))

    return jax.tree.map(store, like, tree, is_leaf=is_coded)


class _Weights:
    """The old weights beside the new ones, by the new paths."""

    def __init__(self, old: OptimizerState, old_paths: list[Any], like: OptimizerState) -> None:
        self.old, self.new = self._by_path(old, old_paths), self._by_path(like, None)

    @staticmethod
    def _by_path(state: OptimizerState, paths: list[Any] | None) -> dict[str, tuple[Any, Leaf]]:
        layout, root = layout_and_root(state)
        pairs = zip(layout.split(read_params(root)), layout.leaves, strict=True)
        return dict(zip(paths or layout.paths, pairs, strict=True))

    def shapes(self, path: str) -> tuple[Any, Any]:
        return self.old[path][1].shape, self.new[path][1].shape

    def unchanged(self, path: str) -> Any:
        """Where a new weight is the old one, as far as the dtype of either shows."""
        (old, before), (new, after) = (x.get(path, (None, Leaf())) for x in (self.old, self.new))
        if not (
            after.dtype and old is not None and is_inexact(old.dtype) and fits_inside(old, new)
        ):
            return False
        new = new.astype(after.dtype)
        seen = old.astype(before.dtype or old.dtype)  # What `get_params` gave.
        by_master, by_seen = (widen(_grown(x, new)) == widen(new) for x in (old, widen(seen)))
        return by_master | by_seen


def _carried(old: dict[str, Any], new: dict[str, Any], node: Node, unchanged: Any) -> Any:
    """One leaf's slots. Those that refer to a weight, such as its average, change with it."""
    slots = {
        name: jax.tree.map(_grown, old[name], new[name])
        for name in old.keys() & new.keys() - {"params"}
    }
    for name in slots:
        if node.role(name) in ("point", "offset", "travel"):
            slots[name] = jnp.where(unchanged(), slots[name], new[name])
    return slots


def _late_joiners(parts: list[_Part], earlier: list[_Part]) -> list[str]:
    """The leaves that have no moments yet, in a wrapper whose own age goes on."""
    aging = [p for p in parts if any(p.node.role(name) == AGE for name in p.node.counters)]
    going_on = {(p.node.maker_name, rule) for p in earlier for rule in p.serves}
    shared = [
        p.serves for p in aging if any((p.node.maker_name, rule) in going_on for rule in p.serves)
    ]
    rules = _rules(earlier)
    return sorted(path for path, _ in set().union(*shared) & _rules(parts) - rules)


def _counter(old: Any, new: Any) -> Any:
    """The new counter, with each array of the old one that has its path and fits."""
    (olds, before), (news, after) = jax.tree.flatten(old), jax.tree.flatten(new)
    found = dict(zip(leaf_paths(before), olds, strict=True))
    pairs = [(found.get(path), x) for path, x in zip(leaf_paths(after), news, strict=True)]
    return after.unflatten(_grown(*pair) if fits_inside(*pair) else pair[1] for pair in pairs)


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


def _counters(part: _Part, earlier: list[_Part]) -> dict[str, Any]:
    """The counters of the old node that served the most of the same leaves."""
    best = max(earlier, key=lambda other: len(other.serves & part.serves), default=None)
    if best is None:
        return {}
    names: Any = part.node.counters
    if not best.serves & part.serves:
        # A node that serves only new leaves starts afresh, but a wrapper's clock joins the others.
        names = part.node.lasting if part.node.children else ()
    old = best.node.counters
    if "given" in names:
        _warn_if_window_lacks_given(part.node, old)
    return {n: _counter(old.get(n), x) for n, x in part.node.counters.items() if n in names}


def _evaluated(
    old: OptimizerState, old_paths: list[Any], like: OptimizerState, weights: _Weights
) -> Any:
    """What `eval_params` gave for the leaves that are frozen now, where that was no live weight."""
    (old_layout, old_root), (layout, root) = layout_and_root(old), layout_and_root(like)
    keys = {key for node in old_root.walk() for name in node.evaluate for key in node.slots[name]}
    keys |= old_root.slots.get("evaluated", {}).keys()
    had = {old_paths[n] for key in keys for n in old_layout.leaf_indices[key]}
    served = {key for node in root.walk() for name in node.evaluate for key in node.slots[name]}
    frozen = {key: x for key, x in root.slots["params"].items() if layout.leaf(key).dtype}
    frozen = {
        key: x
        for key, x in frozen.items()
        if key not in served and any(layout.paths[n] in had for n in layout.leaf_indices[key])
    }
    if not frozen:
        return {}
    before = dict(zip(old_paths, jax.tree.leaves(eval_params(old)), strict=True))

    def kept(path: str, x: Any) -> Any:
        unchanged = x is not None and path in had and weights.unchanged(path)
        return x if unchanged is False else jnp.where(unchanged, _grown(before[path], x), x)

    return {"evaluated": layout.join(list(map(kept, layout.paths, layout.split(frozen))))}


def carry_over(
    old: OptimizerState, like: OptimizerState, rename: Mapping[str, str] | None = None
) -> OptimizerState:
    """The fresh state `like`, with all that still applies from `old`.

    The weights are `like`'s. An unchanged one keeps its master copy and its slow or averaged
    value. Slots match by parameter path, rule and name, whatever wrappers and labels are around
    them. A grown axis keeps its old part. A leaf whose slots no longer mean the same, as when it
    shrank, starts fresh, with a warning. Counters and adjustable values go on. Wrap a rule in
    `restarted` for leaves that have no moments yet.

    Args:
        rename: maps old paths, or their beginnings, to new ones: `{"['fc']": "['head']"}`.

    >>> opt = minopt.momentum(0.1, 0.9)
    >>> state = opt.update_fn(0, jnp.array([1.0, 2.0]), opt.init_fn(jnp.zeros(2)))
    >>> print(minopt.get_slot(minopt.carry_over(state, opt.init_fn(jnp.zeros(3))), "velocity"))
    [1. 2. 0.]
    """
    (old_layout, old_root), (layout, like_root) = layout_and_root(old), layout_and_root(like)
    if old_root.inner.maker_name is None:
        require_params(old_root)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like_root)):
        raise TypeError("like must hold values, as opt_init(params) does, not only shapes")
    old_root, root = decode_tree(old_root), decode_tree(like_root)
    old_paths = rename_paths(old_layout.paths, layout.paths, {} if rename is None else rename)
    earlier = list(_parts(old_root.inner, old_layout, old_paths, ()))
    weights = _Weights(old, old_paths, like)
    kept = zip(old_paths, old_layout.split(old_root.slots.get("evaluated", {})), strict=True)
    thawed = {
        path: x
        for path, x in kept
        if path and x is not None and weights.unchanged(path) is not False
    }
    parts = list(_parts(root.inner, layout, layout.paths, ()))
    carried: dict[int, Node] = {}
    fresh: dict[str, None] = {}  # Paths, in order and without repeats.

    for part in parts:
        same = [
            p for p in earlier if (p.node.maker_name, p.depth) == (part.node.maker_name, part.depth)
        ]
        found = {path: slots for other in same for path, slots in other.slots.items()}
        for path, slots in part.slots.items():
            unchanged = functools.partial(weights.unchanged, path)
            if path in found and slots_are_compatible(
                found[path], slots, part.node, *weights.shapes(path)
            ):
                slots |= _carried(found[path], slots, part.node, unchanged)
            elif path in found:
                fresh[path] = None
            if path in thawed and path not in found and part.node.evaluate:
                *base, name = part.node.evaluate
                value = _grown(thawed[path], slots[name]) - sum(slots[other] for other in base)
                slots[name] = jnp.where(unchanged(), value, slots[name])
            is_master = "params" in slots and is_narrow(weights.new[path][1].dtype or float)
            if is_master and (same_digits := unchanged()) is not False:
                x = slots["params"]  # It gets the old digits wherever they round to the same.
                slots["params"] = jnp.where(same_digits, _grown(weights.old[path][0], x), x)
        buffers = {
            name: layout.join([part.slots.get(path, {}).get(name) for path in layout.paths])
            for name in part.node.slots
        }
        carried[id(part.node)] = part.node.with_slots(buffers).with_counters(_counters(part, same))

    if fresh:
        warnings.warn(
            f"{', '.join(fresh)} shrank, or its slots changed their shape or meaning, and starts "
            "with fresh slots",
            stacklevel=2,
        )
    if late := _late_joiners(parts, earlier):
        warnings.warn(
            f"{', '.join(late)} has no moments yet, but joins a restarted rule whose count goes "
            "on, so its first steps will be too large: give it a group of its own",
            stacklevel=2,
        )
    if old_paths and layout.paths and not weights.old.keys() & set(layout.paths):
        warnings.warn(
            f"no slot was carried over, since the old paths are like {old_paths[0]} and the new "
            f"ones like {layout.paths[0]}: use rename",
            stacklevel=2,
        )
    adjusted = {n: _grown(old_root.counters.get(n, x), x) for n, x in root.counters.items()}
    inner = map_nodes(lambda node: carried[id(node)], root.inner)
    new = _stored_like(like_root, root.replace(inner=inner, counters=adjusted))
    new = match_placement(new, like_root, (old, like))
    return make_state(
        layout, new.replace(slots=new.slots | _evaluated(old, old_paths, like, weights))
    )
