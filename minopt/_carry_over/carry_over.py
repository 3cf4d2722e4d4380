"""Moves what still applies from one state into another.

`matching.py` decides which old leaf and which old slots belong to a new one, `slots.py` fits a
leaf's old arrays into its new ones, and `counters.py` does the same for the counters.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._inspect.slots_and_params import evaluated_buffers, evaluated_keys, match_shardings
from .._numerics.arrays import cast, is_key, is_narrow
from .._numerics.coding import decode_tree, encode, is_coded
from .._numerics.paths import leaf_name, simple_paths
from .._numerics.rounding import NEAREST
from .._numerics.types import Buffers
from .._state import counts
from .._state.node import Node, map_nodes, read_params, require_findable_weights
from .._state.state import OptimizerState, layout_and_root, make_state
from . import counters, node_views
from .matching import checked_ids, dropped, rename_paths, starts_fresh, take_by_path
from .node_views import NodeView
from .slots import LeafPair, embed


def _leaf_pairs(
    old: OptimizerState, old_paths: list[str], like: OptimizerState, take: dict[str, Any]
) -> dict[str, LeafPair]:
    """Returns each new leaf beside the old one that has its path, and with its ids from `take`."""

    def weights_and_leaves(state: OptimizerState) -> list[Any]:
        layout, root = layout_and_root(state)
        return list(zip(layout.split(read_params(root)), layout.leaves, strict=True))

    old_sides, pairs = dict(zip(old_paths, weights_and_leaves(old), strict=True)), {}
    for (path, entry), new_side in zip(take.items(), weights_and_leaves(like), strict=True):
        pairs[path] = pair = LeafPair(*new_side, *old_sides.get(path, ()))
        if pair.old_weights is not None and entry is not None:
            pairs[path] = pair._replace(ids=checked_ids(leaf_name(path), entry, *pair.shapes))
    return pairs


def _has_other_axes(path: str, view: NodeView, old: NodeView, pair: LeafPair) -> bool:
    """Returns whether a leaf has slots that belong to its sides, and those are now other ones."""
    shape, letters = pair.new_leaf.shape or (), {view.axes[path], old.axes[path]}
    by_default = "io" if len(shape) == 2 else ""
    if node_views.UNRECORDED in letters or len({x or by_default for x in letters}) == 1:
        return False
    return any(getattr(x, "shape", None) != shape for x in view.slots[path].values())


def _continue_slots(
    view: NodeView, old_views: list[NodeView], pairs: dict[str, LeafPair], evaluated: dict[str, Any]
) -> set[str]:
    """Fills the old values into `view.slots`, master copies included.

    It returns the paths of the leaves whose slots go on, and raises if a leaf has some that cannot.

    Args:
        old_views: the old nodes that correspond to this one.
        evaluated: by path, the slow or averaged weights that the old state kept for frozen leaves.
    """
    node, sources = view.node, {path: old for old in old_views for path in old.slots}
    for path, slots in view.slots.items():
        pair = pairs[path]
        if old := sources.get(path):
            has_other_axes = _has_other_axes(path, view, old, pair)
            if has_other_axes or not pair.can_continue(old.slots[path], slots, node):
                raise ValueError(
                    f"the slots that {node.maker_name} keeps for {leaf_name(path)} cannot go on: "
                    "the leaf shrank, or its slots changed their shape or meaning, or cannot "
                    "follow take. Say in take= which rows it keeps, or give it -1 there to start "
                    "it fresh"
                )
            slots |= pair.continued_slots(old.slots[path], slots, node)
        elif path in evaluated and node.evaluate and pair.is_unchanged() is not False:
            # The leaf is unfrozen. The evaluated slot may be an offset from the other ones.
            *others, name = node.evaluate
            value = pair.continued(evaluated[path], slots[name]) - sum(slots[x] for x in others)
            slots[name] = jnp.where(pair.is_unchanged(), value, slots[name])
        if "params" in slots and is_narrow(pair.new_leaf.dtype or float):  # It is a master copy.
            slots["params"] = pair.continued_if_unchanged(pair.old_weights, slots["params"])
    return view.slots.keys() & sources.keys()


def _evaluated_of_frozen_leaves(
    old: OptimizerState, old_paths: list[str], like: OptimizerState, pairs: dict[str, LeafPair]
) -> Buffers:
    """Returns the slow or averaged weights that the old state had for leaves that are now frozen.

    No rule keeps those any more, so the root does, in order that `eval_params` still gives them.
    """
    (old_layout, old_root), (layout, root) = layout_and_root(old), layout_and_root(like)
    old_keys = evaluated_keys(old_root) | old_root.slots.get("evaluated", {}).keys()
    paths = {old_paths[n] for key in old_keys for n in old_layout.leaf_indices[key]}
    frozen = {
        key: root.slots["params"][key]
        for key in sorted(root.slots["params"].keys() - evaluated_keys(root))
        if layout.first_leaf(key).dtype
        and any(layout.paths[n] in paths for n in layout.leaf_indices[key])
    }
    if not frozen:
        return {}
    old_values = old_layout.split(evaluated_buffers(old_layout, old_root))
    values = dict(zip(layout.paths, layout.split(frozen), strict=True))
    for path, x in zip(old_paths, old_values, strict=True):
        if path in paths and values.get(path) is not None:
            values[path] = pairs[path].continued_if_unchanged(x, values[path])
    return layout.join(list(values.values()))


def _encode_to_nearest(tree: Any, like: Any) -> Any:
    """Returns decoded values in the dtypes and codes that `like` has.

    They are rounded only this once, so rounding to the nearest is better than at random.
    """

    def encode_array(stored: Any, x: Any) -> Any:
        if is_coded(stored):
            return encode(x, stored.bits, NEAREST)
        return x if x is stored or is_key(x) else cast(jnp.asarray(x), jnp.result_type(stored))

    return jax.tree.map(encode_array, like, tree, is_leaf=is_coded)


def carry_over(
    old: OptimizerState,
    like: OptimizerState,
    rename: Mapping[str, str] | None = None,
    *,
    take: Any = None,
) -> OptimizerState:
    """The fresh state `like`, with all that still applies from `old`.

    The weights are `like`'s. An unchanged one keeps its master copy and its slow or averaged
    value. Slots match by parameter path, rule and name, whatever wrappers and labels are around
    them. A grown axis keeps its old part. A leaf whose slots no longer mean the same, as when it
    shrank, is refused unless `take` covers it. Counters, adjustable values and schedules go on.

    A rule such as Adam has one count for all its leaves. So a leaf that starts fresh beside others
    that go on is refused: give it a group of its own, with `partition`.

    Args:
        rename: maps old paths, or their beginnings, to new ones: `{"fc": "head/out"}`. They
            are spelled as `by_path` spells them, or as a checkpoint does: `"['fc']"`. A pair that
            carries no leaf is refused.
        take: for leaves whose rows were pruned, cloned, reordered or reset. It is a tree like the
            parameters of `like`, a prefix of one, or a function that gives one. An entry is None,
            a vector of integers for axis 0, or a tuple with None or a vector for each axis. Row `j`
            of the new leaf continues row `ids[j]` of the old one, and an id of -1 starts fresh.
            An entry that is just -1 starts its whole leaf fresh.

    >>> opt = minopt.momentum(0.1, 0.9)
    >>> state = opt.update_fn(0, jnp.array([1.0, 2.0]), opt.init_fn(jnp.zeros(2)))
    >>> print(minopt.get_slot(minopt.carry_over(state, opt.init_fn(jnp.zeros(3))), "velocity"))
    [1. 2. 0.]
    >>> cloned = minopt.carry_over(state, opt.init_fn(jnp.zeros(3)), take=jnp.array([1, 1, -1]))
    >>> print(minopt.get_slot(cloned, "velocity"))
    [2. 2. 0.]
    """
    (old_layout, old_root), (layout, like_root) = layout_and_root(old), layout_and_root(like)
    if old_root.inner.maker_name is None:
        require_findable_weights(old_root)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like_root)):
        raise TypeError("like must hold values, as opt_init(params) does, not only shapes")
    old_root, root = decode_tree(old_root), decode_tree(like_root)
    old_paths = rename_paths(old_layout, layout, {} if rename is None else rename)
    if old_paths and layout.paths and not set(old_paths) & set(layout.paths):
        old_path, path = (simple_paths(x.tree_def)[0] for x in (old_layout, layout))
        raise ValueError(
            f"the states have no path in common: the old ones are like {old_path!r}, and the new "
            f"ones like {path!r}. Map them, or their beginnings, with rename={{old: new}}"
        )
    entries = take_by_path(take, layout, like_root)
    old_paths = [dropped(path) if starts_fresh(entries.get(path)) else path for path in old_paths]
    pairs = _leaf_pairs(old, old_paths, like, entries)
    with_ids = {path for path, pair in pairs.items() if pair.ids}
    moved = with_ids | {path for path, x in pairs.items() if x.old_leaf.shape != x.new_leaf.shape}
    moved |= {path for path, own in zip(old_paths, old_layout.paths, strict=True) if path != own}
    old_views = list(node_views.views_of(old_root.inner, old_layout, old_paths))
    views = list(node_views.views_of(root.inner, layout, layout.paths))
    kept = zip(old_paths, old_layout.split(old_root.slots.get("evaluated", {})), strict=True)
    evaluated = {path: x for path, x in kept if x is not None}

    counters.refuse_jump_of_schedules(views, old_views)
    new_nodes: dict[int, Node] = {}  # By the id of the node in `like` that each replaces.
    for view in views:
        namesakes = [old_view for old_view in old_views if old_view.identity == view.identity]
        counters.refuse_misfit_of_optax_counters(view, namesakes, moved)
        continued = _continue_slots(view, namesakes, pairs, evaluated)
        buffers = {
            name: layout.join([view.slots.get(path, {}).get(name) for path in layout.paths])
            for name in view.node.slots
        }
        values = counters.continued_counters(view, old_views, continued, with_ids)
        values |= counters.continued_clock(view, views, old_views, values)
        if view.node.evaluate and evaluated.keys() & view.slots.keys():  # Its average has begun.
            values.setdefault(counts.CALLS, jnp.float32(counts.UNKNOWN))
        new_nodes[id(view.node)] = view.node.with_slots(buffers).with_counters(values)

    adjustables = {n: embed(old_root.counters.get(n, x), x) for n, x in root.counters.items()}
    inner = map_nodes(lambda node: new_nodes[id(node)], root.inner)
    new_root = _encode_to_nearest(root.replace(inner=inner, counters=adjustables), like_root)
    new_root = match_shardings(new_root, like_root, (old, like))
    if frozen := _evaluated_of_frozen_leaves(old, old_paths, like, pairs):
        new_root = new_root.replace(slots=new_root.slots | {"evaluated": frozen})
    return make_state(layout, new_root)
