"""A state seen one parameter at a time, and put together again.

A parameter's view is the state's nest of nodes with that parameter's part of each slot,
and every counter. Its outermost node has the parameter's shape and dtype as its form.
Where a lone rule's plain cell says enough, users see that, and the rest is a hint.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from .._base.arrays import (
    copy_aliased,
    is_inexact,
    is_key,
    is_narrow,
    shape_ends_with,
    shapes_and_dtypes,
)
from .array_states import to_array_state, to_entries
from .host import collector_paused
from .layout import Layout, Leaf, sharing_key
from .node import Node, map_nodes, optimizer_name


class PackingHint(NamedTuple):
    """What a round trip needs to rebuild the very same pytree."""

    group: Hashable = None
    empty_view: Node | None = None  # For a plain cell: its view, without the arrays.


_UNNAMED = Node(Node(slots={"state": None}), {"params": None}, form=(None, None))


def to_views(layout: Layout, root: Node) -> list[Node]:
    def views(node: Node) -> list[Node]:
        slots = {name: layout.split(buffers) for name, buffers in node.slots.items()}
        inner = {label: views(child) for label, child in node.children.items()}
        return [
            node.replace(slots={name: values[n] for name, values in slots.items()}).with_children(
                {label: children[n] for label, children in inner.items()}
            )
            for n in range(len(layout.leaves))
        ]

    pairs = zip(views(root), layout.leaves, strict=True)
    return [view.replace(form=(leaf.shape, leaf.dtype)) for view, leaf in pairs]


def from_views(
    tree_def: PyTreeDef, views: Sequence[Node], groups: Sequence[Hashable]
) -> tuple[Layout, Node]:
    """Shares buffers as `groups` says, wherever the arrays still allow it."""
    views = views or [_UNNAMED]
    if len(rules := {optimizer_name(view.inner) for view in views}) > 1:
        raise TypeError(f"cannot pack states of different optimizers: {sorted(rules)}")
    given = views
    # Every view has the same counters, so only the first one's are needed.
    views = [views[0], *(map_nodes(lambda node: node.replace(counters={}), v) for v in views[1:])]
    views = [jax.tree.map(_on_device, view) for view in views]
    layout = Layout(tree_def, [_leaf(*pair) for pair in zip(views, groups, strict=False)])

    def merge(*nodes: Node) -> Node:
        slots = {name: layout.join([node.slots[name] for node in nodes]) for name in nodes[0].slots}
        return nodes[0].replace(slots=slots)

    return layout, copy_aliased(map_nodes(merge, *views).replace(form=None), given)


def _on_device(x: Any) -> Any:
    """A JAX array from a NumPy one, unless JAX would round it."""
    numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return jnp.asarray(x) if numeric and jnp.result_type(x) == x.dtype else x


def _leaf(view: Node, group: Hashable) -> Leaf:
    """Describes a parameter anew, since the user may have edited its arrays."""
    shape, dtype = view.leaf_type
    found = jax.tree.leaves([node.slots.get("params") for node in view.walk()])
    if shape is None or not found or not isinstance(x := found[0], jax.Array):
        return Leaf(shape, dtype)
    if dtype and is_inexact(x.dtype) and not is_narrow(dtype):
        dtype = x.dtype.name
    if x.shape[x.ndim - len(shape) :] != shape:
        return Leaf(x.shape, dtype)
    arrays, structure = jax.tree.flatten([node.slots for node in view.walk()])
    keys = tuple(sharing_key(a) if shape_ends_with(a, x.shape) else None for a in arrays)
    if group is None or None in keys:
        return Leaf(shape, dtype)
    lead = x.shape[: x.ndim - len(shape)]
    return Leaf(shape, dtype, (group, dtype, lead, structure, keys))


@collector_paused()
def to_subtrees(layout: Layout, root: Node) -> list[tuple[Any, PackingHint]]:
    """What users see of each parameter's state, with the hint that goes with it."""
    results: list[tuple[Any, PackingHint]] = []
    hints: dict[Leaf, PackingHint] = {}  # Equal leaves share one, which a pickle then holds once.
    copied = copy_aliased(root, root)  # So that they outlive a step that donates the state.
    for view, leaf in zip(to_views(layout, copied), layout.leaves, strict=True):
        rule = view.inner
        narrow = leaf.dtype and is_narrow(leaf.dtype)
        more = view.counters or view.slots["params"] is not None
        if narrow or more or rule.children or not rule.slots:
            results.append((view, PackingHint(leaf.group)))
        else:
            if leaf not in hints:
                hints[leaf] = PackingHint(leaf.group, _blank(view))
            results.append((to_array_state(rule.rule_form, rule.entries), hints[leaf]))
    return results


def _blank(view: Node) -> Node:
    return map_nodes(lambda node: node.with_entries(dict.fromkeys(node.entries)), view)


def _filled(blank: Node, array_state: Any) -> Node:
    rule = blank.inner
    return blank.replace(inner=rule.with_entries(to_entries(rule.rule_form, array_state)))


@collector_paused()
def from_subtrees(
    tree_def: PyTreeDef, subtrees: Sequence[Any], hints: Sequence[PackingHint]
) -> tuple[Layout, Node]:
    known = [
        subtree if isinstance(subtree, Node) else hint.empty_view
        for subtree, hint in zip(subtrees, hints, strict=True)
    ]
    # A cell that the user built takes its rule from the other parameters.
    sibling = _blank(next((node for node in known if node is not None), _UNNAMED))
    views = []
    for subtree, node in zip(subtrees, known, strict=True):
        if isinstance(subtree, Node):
            views.append(subtree)
        elif node is not None:
            views.append(_filled(node, subtree))
        elif sibling.inner.children:
            raise TypeError(f"a plain state cannot be packed with {optimizer_name(sibling.inner)}")
        else:
            view = _filled(sibling, subtree)
            x = view.inner.slots.get("params")
            if x is not None and sibling.leaf_type[0] is not None:
                view = view.replace(form=(jnp.shape(x), jnp.result_type(x).name))
            views.append(view)
    return from_views(tree_def, views, [hint.group for hint in hints])


@collector_paused()
def from_subtrees_like(
    layout: Layout, root: Node, subtrees: Sequence[Any], hints: Sequence[PackingHint]
) -> tuple[Layout, Node]:
    """Packs into the rule, dtypes and buffers of another state, which may be abstract."""
    if not subtrees:
        return layout, root
    # Plain cells hold no adjustable values, so those stay as they are.
    kept = {} if isinstance(subtrees[0], Node) else copy_aliased(root.counters, root)
    wanted = to_views(layout, shapes_and_dtypes(root.replace(counters={}) if kept else root))
    views = [_fit(*row) for row in zip(layout.paths, subtrees, hints, wanted, strict=True)]
    layout, root = from_views(layout.tree_def, views, [leaf.group for leaf in layout.leaves])
    return layout, root.replace(counters=root.counters | kept)


def _fit(path: str, subtree: Any, hint: PackingHint, wanted: Node) -> Node:
    known, rule = subtree if isinstance(subtree, Node) else hint.empty_view, wanted.inner
    made_by = known.inner if known is not None else _UNNAMED.inner
    if (made_by.maker_name or rule.children) and optimizer_name(made_by) != optimizer_name(rule):
        raise TypeError(
            f"{path} has a state of {optimizer_name(made_by)}, not of {optimizer_name(rule)}"
        )

    def one(x: Any, like: Any) -> Any:
        x = x if is_key(x) else jnp.asarray(x)
        # JAX's sm3 keeps a scalar with shape (1,).
        if x.shape != like.shape and (x.shape, like.shape) != ((1,), ()):
            raise ValueError(f"expected shape {like.shape}, got {x.shape}")
        if is_inexact(like.dtype) and x.dtype.itemsize > like.dtype.itemsize:
            raise ValueError(f"expected dtype {like.dtype}, got {x.dtype}")
        return x if is_key(x) else x.astype(like.dtype).reshape(like.shape)

    try:
        if isinstance(subtree, Node):
            view = subtree.replace(form=wanted.leaf_type)
        else:
            view = _filled(_blank(wanted), _without_shape(subtree, rule.rule_form))
            if wanted.slots["params"] is not None:  # JAX keeps moments for integers too.
                view = wanted.with_slots({"params": view.inner.slots["params"]})
        return jax.tree.map(one, view, wanted)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"the state of {path} does not fit {optimizer_name(rule)}: {error}"
        ) from None


def _without_shape(array_state: Any, form: Any) -> Any:
    """Drops the parameter's shape, which JAX's sm3 keeps as a last entry."""
    named = isinstance(form, tuple) and isinstance(array_state, tuple)
    if named and len(array_state) == len(form) + 1 and isinstance(array_state[-1], tuple):
        return array_state[:-1]
    return array_state
