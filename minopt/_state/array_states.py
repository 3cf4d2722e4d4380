"""Converts between a rule's state for one array, such as `(x, m, v)`, and named slots.

A rule's own functions see such an "array state", but a node stores its entries by name. The rule's
`Form` says how the two correspond.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from .._numerics.leaves import is_none
from .._numerics.types import Slots

# The three forms that an array state can have.
SlotNames: TypeAlias = tuple[str, ...]  # A tuple, with a name for each entry.
WeightsPosition: TypeAlias = int  # Any pytree, whose leaf at this index is the weights.
Opaque: TypeAlias = None  # Any pytree, from which only the rule can compute the weights.
Form: TypeAlias = SlotNames | WeightsPosition | Opaque


def slot_names_of(form: Form) -> SlotNames:
    """Returns the names under which a node stores an array state of this form."""
    if form is None:
        return ("state",)
    return ("params", "state") if isinstance(form, int) else form


def to_entries(form: Form, array_state: Slots) -> dict[str, Any]:
    """Returns the entries of an array state, by slot name.

    If the rule does not name its slots, the weights go under "params" where their position is
    known, and all the rest of the pytree goes under "state".
    """
    if form is None:
        return {"state": array_state}
    if isinstance(form, int):
        leaves, structure = jax.tree.flatten(array_state, is_leaf=is_none)
        params, leaves[form] = leaves[form], None
        return {"params": params, "state": structure.unflatten(leaves)}
    values = array_state if isinstance(array_state, tuple | list) else (array_state,)
    if len(values) != len(form):
        raise TypeError(f"expected a tuple with the slots {form}, got {len(values)} entries")
    return dict(zip(form, values, strict=True))


def to_array_state(form: Form, entries: dict[str, Any], like: Slots = None) -> Slots:
    """Returns the array state that has these entries. This is the inverse of `to_entries`.

    Named slots go into a sequence of the same type as `like`, such as a named tuple. If `like` is
    no sequence, they go into a plain tuple, and a single slot is returned bare.
    """
    if form is None:
        return entries["state"]
    if isinstance(form, int):
        leaves, structure = jax.tree.flatten(entries["state"], is_leaf=is_none)
        leaves[form] = entries["params"]
        return structure.unflatten(leaves)
    values = tuple(entries[name] for name in form)
    if isinstance(like, tuple | list):
        return type(like)(*values) if hasattr(like, "_fields") else type(like)(values)
    return values if len(values) > 1 else values[0]


def find_form(
    array_states: list[Slots], get_params: Callable[[Slots], Any]
) -> WeightsPosition | Opaque:
    """Returns the index of the leaf that `get_params` returns from each of these array states.

    It calls `get_params` on a pytree of marker objects, and sees which comes back. The result is
    None if `get_params` computes the weights, or if the index differs between the states.
    """
    positions = set()
    structures = {jax.tree.structure(state, is_leaf=is_none) for state in array_states}
    for structure in structures:
        markers = [object() for _ in range(structure.num_leaves)]
        try:
            chosen = get_params(structure.unflatten(markers))
        except Exception:  # It computes with its state, so there is no such position.
            return None
        positions.add(next((n for n, marker in enumerate(markers) if marker is chosen), None))
    return None if len(positions) > 1 else next(iter(positions), 0)


def check_structure(new: Slots, old: Slots) -> Slots:
    """Returns `new`, or raises if an update gave it another pytree structure than `old` has."""
    before, after = jax.tree.structure(old), jax.tree.structure(new)
    if before != after:
        raise TypeError(f"an update changed the structure of its state from {before} to {after}")
    return new
