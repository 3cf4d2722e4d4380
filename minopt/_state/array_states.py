"""A cell is a rule's state for one array. This maps cells to named slots, and back."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from .._base.types import Slots

# The three forms that a cell can have.
SlotNames: TypeAlias = tuple[str, ...]  # A tuple, with a name for each entry.
WeightsPosition: TypeAlias = int  # Any tree, with the weights at this place among its leaves.
Opaque: TypeAlias = None  # Any tree, from which only the rule can compute the weights.
Form: TypeAlias = SlotNames | WeightsPosition | Opaque


def _is_none(value: Any) -> bool:
    return value is None


def slot_names_of(form: Form) -> SlotNames:
    if form is None:
        return ("state",)
    return ("params", "state") if isinstance(form, int) else form


def to_entries(form: Form, array_state: Slots) -> dict[str, Any]:
    """A cell's parts by slot name."""
    if form is None:
        return {"state": array_state}
    if isinstance(form, int):
        leaves, structure = jax.tree.flatten(array_state, is_leaf=_is_none)
        params, leaves[form] = leaves[form], None
        return {"params": params, "state": structure.unflatten(leaves)}
    parts = array_state if isinstance(array_state, tuple | list) else (array_state,)
    if len(parts) != len(form):
        raise TypeError(f"expected a tuple with the slots {form}, got {len(parts)} entries")
    return dict(zip(form, parts, strict=True))


def to_array_state(form: Form, entries: dict[str, Any], like: Slots = None) -> Slots:
    """The inverse of `to_entries`. Named slots go into the kind of tuple that `like` is."""
    if form is None:
        return entries["state"]
    if isinstance(form, int):
        leaves, structure = jax.tree.flatten(entries["state"], is_leaf=_is_none)
        leaves[form] = entries["params"]
        return structure.unflatten(leaves)
    parts = tuple(entries[name] for name in form)
    if isinstance(like, tuple | list):
        return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)
    return parts if len(parts) > 1 else parts[0]


def find_form(
    array_states: list[Slots], get_params: Callable[[Slots], Any]
) -> WeightsPosition | Opaque:
    """The position that `get_params` reads, if it is the same for all these cells."""
    positions = set()
    for structure in {
        jax.tree.structure(array_state, is_leaf=_is_none) for array_state in array_states
    }:
        markers = [object() for _ in range(structure.num_leaves)]
        try:
            chosen = get_params(structure.unflatten(markers))
        except Exception:  # It computes with its state, so there is no such position.
            return None
        positions.add(next((n for n, m in enumerate(markers) if m is chosen), None))
    return None if len(positions) > 1 else next(iter(positions), 0)


def check_structure(new: Slots, old: Slots) -> Slots:
    before, after = jax.tree.structure(old), jax.tree.structure(new)
    if before != after:
        raise TypeError(f"an update changed the structure of its state from {before} to {after}")
    return new
