"""Takes a state apart into one piece for each parameter, and puts it together again.

A parameter's "view" is the state's tree of nodes, with only that parameter's value in each slot,
and with every counter. The `leaf_type` of its outermost node is the parameter's shape and dtype.

A parameter's "subtree" is what users see in a `JoinPoint`. For a rule without wrappers, that is
usually the plain array state, such as `(x, m, v)`, as in JAX's module. What this leaves out travels
beside it in a `PackingHint`. In all other cases the subtree is the view.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from .._numerics import arrays
from . import counts
from .array_states import to_array_state, to_entries
from .layout import Layout, Leaf, sharing_key
from .node import Node, map_nodes, map_slots, optimizer_name, read_params


class PackingHint(NamedTuple):
    """What packing needs, besides a parameter's subtree, to rebuild the very same pytree."""

    group: Hashable = None  # Parameters of one group shared a buffer.
    empty_view: Node | None = None  # For a plain array state: its view, without the arrays.
    counts: Any = None  # And the dict of its rule's counts, if they are known.


# The empty view of a rule about which nothing is known, as for a state of JAX's own module.
_UNNAMED = Node(Node(slots={"state": None}), {"params": None}, leaf_type=(None, None))


def to_views(layout: Layout, root: Node) -> list[Node]:
    """Returns the view of each parameter, in the order of the leaves."""
    by_leaf = map_slots(layout.split, root)
    views = [map_slots(operator.itemgetter(n), by_leaf) for n in range(len(layout.leaves))]
    pairs = zip(views, layout.leaves, strict=True)
    return [view.replace(leaf_type=(leaf.shape, leaf.dtype)) for view, leaf in pairs]


def from_views(
    tree_def: PyTreeDef, views: Sequence[Node], groups: Sequence[Hashable]
) -> tuple[Layout, Node]:
    """Returns the layout and the root node of the state that has these views.

    Parameters with equal `groups` share a buffer, wherever their arrays still allow it. The result
    shares no array with the views, so it is safe to donate.
    """
    views = views or [_UNNAMED]
    if len(rules := {optimizer_name(view.inner) for view in views}) > 1:
        raise TypeError(f"cannot pack states of different optimizers: {sorted(rules)}")
    original_views = views
    # Every view has the same counters, so only the first one's are needed.
    others = [map_nodes(lambda node: node.replace(counters={}), view) for view in views[1:]]
    views = [views[0], *others]
    views = [jax.tree.map(_to_jax_if_exact, view) for view in views]
    layout = Layout(tree_def, [_describe_leaf(*pair) for pair in zip(views, groups, strict=False)])
    root = map_slots(lambda *values: layout.join(values), *views).replace(leaf_type=None)
    return layout, arrays.copy_aliased(_with_batched_counts(layout, root), original_views)


def _with_batched_counts(layout: Layout, root: Node) -> Node:
    """Returns `root` with a count for each run, if its weights are those of `vmap(opt_init)`."""
    batch_shapes = {
        x.shape[: x.ndim - (len(leaf.shape) if len(layout.leaf_indices[key]) == 1 else 1)]
        for key, x in read_params(root).items()
        if (leaf := layout.first_leaf(key)).shape is not None
    }
    if len(batch_shapes) != 1 or not (shape := batch_shapes.pop()):
        return root

    def broadcast(node: Node) -> Node:
        return node.with_counts({k: jnp.broadcast_to(x, shape) for k, x in node.counts.items()})

    return map_nodes(broadcast, root)


def _to_jax_if_exact(x: Any) -> Any:
    """Returns a numeric NumPy value as a JAX array, unless JAX would narrow its dtype.

    Anything else is returned as it is.
    """
    numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return jnp.asarray(x) if numeric and jnp.result_type(x) == x.dtype else x


def _describe_leaf(view: Node, group: Hashable) -> Leaf:
    """Returns a parameter's `Leaf`, read off its view, since the user may have edited the arrays.

    The parameter stays in its `group` only if all its slots can still be joined. The new group
    includes the slots' types, so parameters that now differ get different buffers.
    """
    shape, dtype = view.leaf_type or (None, None)
    weights = jax.tree.leaves([node.slots.get("params") for node in view.walk()])
    if shape is None or not weights or not isinstance(x := weights[0], jax.Array):
        return Leaf(shape, dtype)
    if dtype and arrays.is_inexact(x.dtype) and not arrays.is_narrow(dtype):
        dtype = x.dtype.name
    if x.shape[x.ndim - len(shape) :] != shape:
        return Leaf(x.shape, dtype)
    slot_arrays, structure = jax.tree.flatten([node.slots for node in view.walk()])
    sharing_keys = tuple(
        sharing_key(a) if arrays.shape_ends_with(a, x.shape) else None for a in slot_arrays
    )
    if group is None or None in sharing_keys:
        return Leaf(shape, dtype)
    batch_shape = x.shape[: x.ndim - len(shape)]
    return Leaf(shape, dtype, (group, dtype, batch_shape, structure, sharing_keys))


def to_subtrees(layout: Layout, root: Node) -> list[tuple[Any, PackingHint]]:
    """Returns what users see of each parameter's state, with the hint for packing it again.

    That is the rule's plain array state. It is the whole view if there is a wrapper or an
    adjustable value, or if the parameter is in half precision or no rule moves it.
    """
    results: list[tuple[Any, PackingHint]] = []
    hints: dict[Leaf, PackingHint] = {}  # Equal leaves share one, which a pickle then holds once.
    copied = arrays.copy_aliased(root, root)  # So that they outlive a step that donates the state.
    for view, leaf in zip(to_views(layout, copied), layout.leaves, strict=True):
        rule = view.inner
        is_half_precision = leaf.dtype and arrays.is_narrow(leaf.dtype)
        root_has_entries = view.counters or view.slots["params"] is not None
        if is_half_precision or root_has_entries or rule.children or not rule.slots:
            results.append((view, PackingHint(leaf.group)))
        else:
            if leaf not in hints:
                hints[leaf] = PackingHint(leaf.group, _empty_view(view), rule.counts)
            results.append((to_array_state(rule.form, rule.entries), hints[leaf]))
    return results


def _empty_view(view: Node) -> Node:
    """Returns `view` with None in place of every slot's and counter's value."""
    return map_nodes(lambda node: node.with_entries(dict.fromkeys(node.entries)), view)


def _fill_view(empty_view: Node, array_state: Any, known_counts: dict[str, Any]) -> Node:
    """Returns the view that has this array state's entries in the rule's node of `empty_view`."""
    rule = empty_view.inner
    entries = dict.fromkeys(rule.counts, np.float32(counts.UNKNOWN)) | known_counts
    entries |= to_entries(rule.form, array_state)
    return empty_view.replace(inner=rule.with_entries(entries))


def _agreed_counts(hints: Sequence[PackingHint]) -> dict[str, Any]:
    """Returns the counts in these hints, or none if they may come from different states."""
    distinct = {id(hint.counts): hint.counts for hint in hints if hint.counts}
    if not distinct:
        return {}
    first, *others = distinct.values()

    def are_equal(a: Any, b: Any) -> bool:
        return a is b or not (arrays.is_traced(a) or arrays.is_traced(b) or np.any(a != b))

    is_agreed = all(are_equal(first[k], x[k]) for x in others for k in x.keys() & first.keys())
    return first if is_agreed else {}


def from_subtrees(
    tree_def: PyTreeDef, subtrees: Sequence[Any], hints: Sequence[PackingHint]
) -> tuple[Layout, Node]:
    """Returns the layout and the root node of the state with these subtrees.

    This is the inverse of `to_subtrees`. The user may have edited or replaced any of them.
    """
    known_views = [
        subtree if isinstance(subtree, Node) else hint.empty_view
        for subtree, hint in zip(subtrees, hints, strict=True)
    ]
    # An array state that the user built takes its rule from the other parameters.
    default_view = _empty_view(next((view for view in known_views if view is not None), _UNNAMED))
    in_views: dict[str, Any] = next((x.inner.counts for x in subtrees if isinstance(x, Node)), {})
    views, known_counts = [], _agreed_counts(hints) or in_views
    for subtree, known_view in zip(subtrees, known_views, strict=True):
        if isinstance(subtree, Node):
            views.append(subtree)
        elif known_view is not None:
            views.append(_fill_view(known_view, subtree, known_counts))
        elif default_view.inner.children:
            raise TypeError(
                f"a plain state cannot be packed with {optimizer_name(default_view.inner)}"
            )
        else:
            view = _fill_view(default_view, subtree, known_counts)
            x = view.inner.slots.get("params")
            if x is not None and default_view.leaf_type != _UNNAMED.leaf_type:
                view = view.replace(leaf_type=(jnp.shape(x), jnp.result_type(x).name))
            views.append(view)
    return from_views(tree_def, views, [hint.group for hint in hints])


def from_subtrees_like(
    layout: Layout, root: Node, subtrees: Sequence[Any], hints: Sequence[PackingHint]
) -> tuple[Layout, Node]:
    """Returns a layout and a root node like the given ones, with the values of these subtrees.

    The given state, which may be abstract, decides the optimizer, the dtypes and the shared
    buffers.
    """
    if not subtrees:
        return layout, root
    # Plain array states hold no adjustable values, so those stay as they are.
    adjustables = {} if isinstance(subtrees[0], Node) else arrays.copy_aliased(root.counters, root)
    like_root = root.replace(counters={}) if adjustables else root
    like_views = to_views(layout, arrays.shapes_and_dtypes(like_root))
    rows = zip(layout.names, subtrees, hints, like_views, strict=True)
    known_counts = _agreed_counts(hints)
    views = [_conform_view(*row, known_counts) for row in rows]
    layout, root = from_views(layout.tree_def, views, [leaf.group for leaf in layout.leaves])
    return layout, root.replace(counters=root.counters | adjustables)


def _conform_view(
    path: str, subtree: Any, hint: PackingHint, like_view: Node, known_counts: dict[str, Any]
) -> Node:
    """Returns one parameter's subtree as a view with the structure and dtypes of `like_view`.

    It raises, naming `path`, if the subtree is of another optimizer, or has other shapes or wider
    floats.
    """
    known_view = subtree if isinstance(subtree, Node) else hint.empty_view
    rule = like_view.inner
    made_by = known_view.inner if known_view is not None else _UNNAMED.inner
    if (made_by.maker_name or rule.children) and optimizer_name(made_by) != optimizer_name(rule):
        raise TypeError(
            f"{path} has a state of {optimizer_name(made_by)}, not of {optimizer_name(rule)}"
        )

    def conform_array(x: Any, like: Any) -> Any:
        x = x if arrays.is_key(x) else jnp.asarray(x)
        # JAX's sm3 keeps a scalar with shape (1,).
        if x.shape != like.shape and (x.shape, like.shape) != ((1,), ()):
            raise ValueError(f"expected shape {like.shape}, got {x.shape}")
        if arrays.is_inexact(like.dtype) and x.dtype.itemsize > like.dtype.itemsize:
            raise ValueError(f"expected dtype {like.dtype}, got {x.dtype}")
        return x if arrays.is_key(x) else x.astype(like.dtype).reshape(like.shape)

    def conform_counts(node: Node, like: Node) -> Node:
        unknown = {k: np.full(x.shape, counts.UNKNOWN, x.dtype) for k, x in like.counts.items()}
        known = {k: x for k, x in node.counts.items() if k in unknown and x is not None}
        return node.without_counts().with_counts(unknown | known)

    try:
        if isinstance(subtree, Node):
            view = subtree.replace(leaf_type=like_view.leaf_type)
        else:
            array_state = _drop_sm3_shape(subtree, rule.form)
            rule_counts = dict.fromkeys(rule.counts) | known_counts
            view = _fill_view(_empty_view(like_view), array_state, rule_counts)
            if like_view.slots["params"] is not None:  # JAX keeps moments for integers too.
                weights = {"params": view.inner.slots["params"]}
                inner = rule.with_counts(view.inner.counts)
                view = like_view.with_slots(weights).replace(inner=inner)
        view = map_nodes(conform_counts, view, like_view)
        return jax.tree.map(conform_array, view, like_view)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"the state of {path} does not fit {optimizer_name(rule)}: {error}"
        ) from None


def _drop_sm3_shape(array_state: Any, form: Any) -> Any:
    """Returns `array_state` without the parameter's shape, which JAX's sm3 keeps as last entry."""
    named = isinstance(form, tuple) and isinstance(array_state, tuple)
    if named and len(array_state) == len(form) + 1 and isinstance(array_state[-1], tuple):
        return array_state[:-1]
    return array_state
