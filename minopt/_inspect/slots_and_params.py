"""Reads and writes the slots and the weights of any state."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._numerics import arrays, workarounds
from .._numerics.coding import decode_tree
from .._numerics.leaves import as_arrays
from .._numerics.paths import flatten_like_params, leaf_name
from .._numerics.types import Buffers, Params
from .._stages.optax_states import FROM_OPTAX
from .._state import counts
from .._state.layout import Layout
from .._state.node import (
    Node,
    map_nodes,
    named_entries,
    read_params,
    require_findable_weights,
    write_params,
)
from .._state.points import move_fresh_points, move_params, write_slots
from .._state.state import OptimizerState, layout_and_root, make_state
from .._triple.gradients import check_and_cast_leaves


def _named_slots(root: Node) -> Iterator[tuple[str, Node, str]]:
    """Yields `(public name, node, name in that node)` for each slot that users can ask for.

    It skips the slot "state" of a rule that names no slots, which is the rest of its array state.
    """
    for public_name, node, name in named_entries(root.inner, "slots"):
        is_unnamed_rest = name == "state" and not node.slot_order and not node.children
        if not is_unnamed_rest:
            yield public_name, node, name
    if root.slots["params"]:
        yield "params", root, "params"


def _copy_as_tree(layout: Layout, buffers: Buffers, root: Node) -> Params:
    """Returns the buffers as a pytree like the parameters, which shares no array with `root`.

    So the result outlives a step that donates the state.
    """
    return layout.tree(arrays.copy_aliased(buffers, root))


def slot_names(state: OptimizerState) -> tuple[str, ...]:
    """The names that `get_slot` takes for `state`: the rule's, then each wrapper's, outwards.

    >>> minopt.slot_names(minopt.adam(0.1).init_fn(jnp.ones(2)))
    ('params', 'm', 'v')
    """
    return tuple(dict.fromkeys(name for name, _, _ in _named_slots(layout_and_root(state)[1])))


def _slot_buffers(state: OptimizerState, name: str) -> Buffers:
    """Returns the buffers of the slot with this public name, from all parameter groups."""
    _, root = layout_and_root(state)
    parts = [node.slots[own] for public, node, own in _named_slots(root) if public == name]
    if not parts:
        require_findable_weights(root)
        raise ValueError(f"no slot is named {name!r}; this state has {slot_names(state)}")
    return {key: x for buffers in parts for key, x in buffers.items()}


def get_slot(state: OptimizerState, name: str) -> Params:
    """The slot `name` of `state` as a tree like the parameters, with None where a leaf lacks it.

    >>> minopt.get_slot(minopt.adam(0.1).init_fn({"w": jnp.ones(2)}), "m")
    {'w': Array([0., 0.], dtype=float32)}
    """
    layout, root = layout_and_root(state)
    return _copy_as_tree(layout, decode_tree(_slot_buffers(state, name)), root)


def match_shardings(tree: Any, like: Any, given: Any) -> Any:
    """Returns `tree` with the shardings of `like`, and sharing no array with the pytree `given`.

    A leaf is moved only outside `jit`, and only if the leaf of `like` is committed to its devices.
    """

    def put_like(x: Any, old: Any) -> Any:
        is_traced = arrays.is_traced(x) or arrays.is_traced(old)
        if x is old or is_traced or not getattr(old, "committed", False):
            return x
        return workarounds.device_put_without_gathering(x, old.sharding, may_alias=False)

    return arrays.copy_aliased(jax.tree.map(put_like, tree, like), given)


def _is_masked(value: Any) -> bool:
    """Returns whether this is what optax keeps in place of another group's leaves."""
    return type(value).__name__ == "MaskedNode"


def set_slot(state: OptimizerState, name: str, tree: Params) -> OptimizerState:
    """`state` with `tree` in the slot `name`: the inverse of `get_slot`.

    Entries for leaves that lack the slot are ignored, so the moments of a whole model fit a
    state in which some leaves are frozen. A leaf keeps its value where `tree` has optax's
    `MaskedNode`. A slot of fewer bits is rounded without bias.

    If this gives moments to a fresh rule, its next update takes `i` for the number of updates that
    they have had.

    >>> state = minopt.set_slot(minopt.adam(0.1).init_fn([0.0]), "v", [4.0])
    >>> print(*minopt.get_slot(state, "v"))
    4.0
    """
    layout, root = layout_and_root(state)
    old = _slot_buffers(state, name)
    if name == "params":
        return set_params(state, tree)
    try:
        if any(map(_is_masked, jax.tree.leaves(tree, _is_masked))):
            current = get_slot(state, name)
            tree = jax.tree.map(
                lambda new, old: old if _is_masked(new) else new, tree, current, is_leaf=_is_masked
            )
        given = layout.tree_def.flatten_up_to(tree)
    except ValueError as error:
        raise TypeError(f"the slot {name} must be a tree like the parameters: {error}") from None
    expected = layout.split(jax.eval_shape(decode_tree, old))
    values = [
        _conform_slot_value(f"{name} of {path}", *pair)
        for path, *pair in zip(layout.names, given, expected, strict=True)
    ]
    new = layout.join(values)
    changes = {(node, own): new for public, node, own in _named_slots(root) if public == name}
    written = write_slots(lambda node, own, key, x: changes.get((node, own), {}).get(key, x), root)
    written = map_nodes(_with_unknown_counts_if_changed, written, root)
    return make_state(layout, match_shardings(written, root, given))


def _with_unknown_counts_if_changed(new: Node, old: Node) -> Node:
    """Returns `new`, with unknown counts if it was fresh, and its slots now differ from `old`'s."""
    pairs = zip(jax.tree.leaves(new.slots), jax.tree.leaves(old.slots), strict=True)
    differences = [jnp.any(a != b) for a, b in pairs if a is not b and new.counts]
    if not differences:
        return new
    is_changed = functools.reduce(operator.or_, differences)
    return new.with_counts(counts.unknown_if_fresh(new.counts, where=is_changed))


def _conform_slot_value(what: str, value: Any, like: Any) -> Any:
    """Returns the user's `value` for one parameter's slot, checked against the abstract `like`.

    An array of another dtype is cast to that of `like`, but float32 at least, so that writing it
    can round without bias. The result is None if `like` is, since the parameter then lacks the
    slot. `what` names the slot and the parameter in errors.
    """

    def conform_array(like: Any, x: Any) -> Any:
        [x] = as_arrays([x], lambda: [what], "the slot")
        if x.shape != like.shape:
            raise ValueError(f"the slot {what} must have shape {like.shape}, got {x.shape}")
        if jnp.iscomplexobj(x) and not jnp.issubdtype(like.dtype, jnp.complexfloating):
            raise TypeError(f"the slot {what} must be real, got {x.dtype}")
        is_kept = arrays.is_key(x) or x.dtype == like.dtype
        return x if is_kept else x.astype(arrays.compute_dtype(like.dtype))

    return None if like is None else jax.tree.map(conform_array, like, value)


def evaluated_keys(root: Node) -> set[str]:
    """Returns the buffers for which some rule or wrapper keeps slow or averaged weights."""
    return {key for node in root.walk() for name in node.evaluate for key in node.slots[name]}


def evaluated_buffers(layout: Layout, root: Node) -> Buffers:
    """Returns the outermost slow or averaged weights, or else the live ones, as users get them."""
    require_findable_weights(root)
    weights = read_params(root) | root.slots.get("evaluated", {})
    for node in reversed(list(root.walk())):
        terms = [decode_tree(node.slots[name]) for name in node.evaluate]
        for key in terms[0] if terms else ():
            summands = (term[key].astype(weights[key].dtype) for term in terms)
            weights[key] = functools.reduce(operator.add, summands)
    return layout.to_user_dtypes(weights)


def eval_params(state: OptimizerState) -> Params:
    """The weights to evaluate with: the outermost slow, averaged or schedule-free ones.

    Where there are none, these are the live weights of `state`.

    >>> opt_init, opt_update, _ = minopt.lookahead(minopt.sgd(1.0))
    >>> print(minopt.eval_params(opt_update(0, 1.0, opt_init(5.0))))
    5.0
    """
    layout, root = layout_and_root(state)
    for node in (node for node in root.walk() if node.maker_name == FROM_OPTAX):
        is_schedule_free = {"weight_sum", "max_lr"} <= node.entries.keys()
        if is_schedule_free and node.slots["params"].keys() - evaluated_keys(root):
            raise TypeError(
                "eval_params cannot compute the average of optax's Schedule-Free. Use "
                "minopt.schedule_free_adamw, or with your b1: jax.tree.map(lambda y, z: "
                '(y - (1 - b1) * z) / b1, get_params(state), minopt.get_slot(state, "z"))'
            )
    return _copy_as_tree(layout, evaluated_buffers(layout, root), root)


def set_params(state: OptimizerState, params: Params) -> OptimizerState:
    """`state` with `params` as its live weights. Moments stay as they are.

    So do the slow weights of `lookahead` and the average of `average_params`, except before their
    first update, so that you may load a model after `opt_init`. Schedule-Free keeps its average as
    an offset from the weights, so that moves by as much as they do. For a constraint that
    `eval_params` must meet as well, use `projected`.

    Where a half-precision weight is unchanged, its float32 master copy is kept.

    >>> opt_init, _, get_params = minopt.adam(0.1)
    >>> state = opt_init(jnp.array([-2.0, 3.0]))
    >>> print(get_params(minopt.set_params(state, get_params(state).clip(min=0))))
    [0. 3.]
    """
    return arrays.copy_aliased(with_weights(state, params), params)


def with_weights(state: OptimizerState, params: Params) -> OptimizerState:
    """Returns what `set_params` does, but that may hold the very arrays of `params`."""
    layout, root = layout_and_root(state)
    require_findable_weights(root)
    old = read_params(root)
    given = flatten_like_params(layout.tree_def, params, "params")
    if any(leaf.shape is None for leaf in layout.leaves):  # A bare rule checks nothing.
        return make_state(layout, write_params(root, layout.join(given)))
    new = layout.join(check_and_cast_leaves(layout, old, given, "the new value of"))
    for key, x in old.items():
        dtype = layout.first_leaf(key).dtype
        if dtype and arrays.is_narrow(dtype) and x.dtype != dtype:
            wide = arrays.cast(new[key], x.dtype)
            is_unchanged = arrays.cast(x.astype(dtype), x.dtype) == wide
            is_whole = not arrays.is_traced(is_unchanged) and is_unchanged.all()
            new[key] = x if is_whole else jnp.where(is_unchanged, x, wide)
        elif key in root.slots["params"] and arrays.is_inexact(x.dtype):
            # No steps add up in a frozen weight, so it is rounded to the nearest value.
            new[key] = arrays.cast(new[key], x.dtype)
        elif not arrays.is_inexact(x.dtype) and new[key].dtype != x.dtype:
            raise TypeError(
                f"the new value of {leaf_name(key)} must have dtype {x.dtype}, got {new[key].dtype}"
            )
    root = move_fresh_points(move_params(root, new))
    if evaluated := root.slots.get("evaluated"):
        # Where a frozen weight is replaced, its earlier average no longer applies.
        kept = {key: jnp.where(new[key] == old[key], x, new[key]) for key, x in evaluated.items()}
        root = root.with_slots({"evaluated": kept})
    return make_state(layout, root)
