"""Reads and writes the parts of any state by name."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._base import workarounds
from .._base.arrays import (
    cast,
    compute_dtype,
    copy_aliased,
    is_inexact,
    is_key,
    is_narrow,
    is_traced,
)
from .._base.coding import decode_tree
from .._base.leaves import as_arrays
from .._base.paths import flatten_like_params
from .._base.types import Buffers, Params
from .._lift.gradients import check_and_cast_leaves
from .._state.layout import Layout
from .._state.node import Node, named_entries, read_params, require_params, write_params
from .._state.points import move_params, write_slots
from .._state.state import OptimizerState, layout_and_root, make_state


def _named_slots(root: Node) -> Iterator[tuple[str, Node, str]]:
    for public, node, name in named_entries(root.inner, "slots"):
        if name != "state" or node.slot_order or node.children:  # Else it is a cell's unnamed rest.
            yield public, node, name
    if root.slots["params"]:
        yield "params", root, "params"


def _slots(root: Node) -> dict[str, Buffers]:
    slots: dict[str, Buffers] = {}
    for public, node, name in _named_slots(root):
        slots[public] = slots.get(public, {}) | node.slots[name]
    return slots


def _tree(layout: Layout, buffers: Buffers, root: Node) -> Params:
    # Copies, so that the result outlives a step that donates the state.
    return layout.tree(copy_aliased(buffers, root))


def slot_names(state: OptimizerState) -> tuple[str, ...]:
    """The names that `get_slot` takes for `state`: the rule's, then each wrapper's, outwards.

    >>> minopt.slot_names(minopt.adam(0.1).init_fn(jnp.ones(2)))
    ('params', 'm', 'v')
    """
    return tuple(_slots(layout_and_root(state)[1]))


def _required(root: Node, name: str) -> Buffers:
    slots = _slots(root)
    if name not in slots:
        require_params(root)
        raise ValueError(f"no slot is named {name!r}; this state has {tuple(slots)}")
    return slots[name]


def get_slot(state: OptimizerState, name: str) -> Params:
    """The slot `name` of `state` as a tree like the parameters, with None where a leaf lacks it.

    >>> minopt.get_slot(minopt.adam(0.1).init_fn({"w": jnp.ones(2)}), "m")
    {'w': Array([0., 0.], dtype=float32)}
    """
    layout, root = layout_and_root(state)
    return _tree(layout, decode_tree(_required(root, name)), root)


def match_placement(tree: Any, like: Any, given: Any) -> Any:
    """`tree` on the devices of `like`, and sharing no array with `given`."""

    def place(x: Any, old: Any) -> Any:
        if x is old or is_traced(x) or is_traced(old) or not getattr(old, "committed", False):
            return x
        return workarounds.device_put_without_gathering(x, old.sharding, may_alias=False)

    return copy_aliased(jax.tree.map(place, tree, like), given)


def set_slot(state: OptimizerState, name: str, tree: Params) -> OptimizerState:
    """`state` with `tree` in the slot `name`: the inverse of `get_slot`.

    Entries for leaves that lack the slot are ignored, so the moments of a whole model fit a
    state in which some leaves are frozen. A slot of fewer bits is rounded without bias.

    >>> state = minopt.set_slot(minopt.adam(0.1).init_fn([0.0]), "v", [4.0])
    >>> print(*minopt.get_slot(state, "v"))
    4.0
    """
    layout, root = layout_and_root(state)
    old = _required(root, name)
    if name == "params":
        return set_params(state, tree)
    try:
        given = layout.tree_def.flatten_up_to(tree)
    except ValueError as error:
        raise TypeError(f"the slot {name} must be a tree like the parameters: {error}") from None
    wanted = layout.split(jax.eval_shape(decode_tree, old))
    values = [
        _fitted(f"{name} of {path}", *pair)
        for path, *pair in zip(layout.paths, given, wanted, strict=True)
    ]
    new = layout.join(values)
    changes = {(id(node), own): new for public, node, own in _named_slots(root) if public == name}
    return make_state(layout, match_placement(write_slots(root, changes), root, given))


def _fitted(what: str, value: Any, like: Any) -> Any:
    def one(like: Any, x: Any) -> Any:
        [x] = as_arrays([x], lambda: [what], "the slot")
        if x.shape != like.shape:
            raise ValueError(f"the slot {what} must have shape {like.shape}, got {x.shape}")
        if jnp.iscomplexobj(x) and not jnp.issubdtype(like.dtype, jnp.complexfloating):
            raise TypeError(f"the slot {what} must be real, got {x.dtype}")
        return x if is_key(x) or x.dtype == like.dtype else x.astype(compute_dtype(like.dtype))

    return None if like is None else jax.tree.map(one, like, value)


def eval_params(state: OptimizerState) -> Params:
    """The weights to evaluate with: the outermost slow, averaged or schedule-free ones.

    Where there are none, these are the live weights of `state`.

    >>> opt_init, opt_update, _ = minopt.lookahead(minopt.sgd(1.0))
    >>> print(minopt.eval_params(opt_update(0, 1.0, opt_init(5.0))))
    5.0
    """
    layout, root = layout_and_root(state)
    require_params(root)
    weights = read_params(root) | root.slots.get("evaluated", {})
    for node in reversed(list(root.walk())):
        if node.evaluate:
            terms = [decode_tree(node.slots[name]) for name in node.evaluate]
            for key in terms[0]:
                parts = (term[key].astype(weights[key].dtype) for term in terms)
                weights[key] = functools.reduce(operator.add, parts)
    return _tree(layout, layout.narrow(weights), root)


def set_params(state: OptimizerState, params: Params) -> OptimizerState:
    """`state` with `params` as its live weights. Moments, and slow or averaged weights, stay.

    Where a half-precision weight is unchanged, its float32 master copy is kept too. For a
    constraint that `eval_params` must meet as well, use `projected`.

    >>> opt_init, _, get_params = minopt.adam(0.1)
    >>> state = opt_init(jnp.array([-2.0, 3.0]))
    >>> print(get_params(minopt.set_params(state, get_params(state).clip(min=0))))
    [0. 3.]
    """
    layout, root = layout_and_root(state)
    require_params(root)
    old = read_params(root)
    given = flatten_like_params(layout.tree_def, params, "params")
    if any(leaf.shape is None for leaf in layout.leaves):  # A bare rule checks nothing.
        return make_state(layout, write_params(root, copy_aliased(layout.join(given), given)))
    new = layout.join(check_and_cast_leaves(layout, old, given, "the new value of"))
    for key, x in old.items():
        dtype = layout.leaf(key).dtype
        if dtype and is_narrow(dtype) and x.dtype != dtype:
            wide = cast(new[key], x.dtype)
            new[key] = jnp.where(cast(x.astype(dtype), x.dtype) == wide, x, wide)
        elif key in root.slots["params"] and is_inexact(x.dtype):
            new[key] = cast(new[key], x.dtype)  # No steps add up in it, so to the nearest.
        elif not is_inexact(x.dtype) and new[key].dtype != x.dtype:
            raise TypeError(
                f"the new value of {key} must have dtype {x.dtype}, got {new[key].dtype}"
            )
    root = move_params(root, new)
    if evaluated := root.slots.get("evaluated"):  # A frozen weight that is replaced has no past.
        kept = {key: jnp.where(new[key] == old[key], x, new[key]) for key, x in evaluated.items()}
        root = root.with_slots({"evaluated": kept})
    return make_state(layout, copy_aliased(root, given))
