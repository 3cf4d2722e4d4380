"""Checks, on a trace of its update, that a rule keeps the promise `elementwise=True`."""

from collections.abc import Callable
from typing import Any

from .._base import workarounds
from .._base.jaxprs import equations, mixes_elements
from .._base.types import Array, Slots
from .._state.array_states import to_array_state, to_entries
from .._state.node import Node


def require_elementwise(rule_name: str, jaxpr: Any, size: int) -> None:
    """Raises if the traced update of a buffer with `size` elements mixes those elements."""
    if mixing := next((e for e in equations(jaxpr) if mixes_elements(e, size)), None):
        raise TypeError(
            f"{rule_name} is declared elementwise, but its update applies {mixing.primitive.name} "
            "to the array. That mixes the small leaves which share a buffer: remove "
            "elementwise=True"
        )


def check_scalar_slots(
    update_group: Callable[..., Slots], options: Any, group: dict[str, Any], node: Node
) -> None:
    """Refuses a scalar slot that each buffer would compute differently.

    An elementwise rule's scalar slot, such as a count, is stored once for all buffers, as a
    counter. So it must not depend on a buffer's gradient, arrays or arguments.

    `update_group(options, group)` updates a group of one buffer, whose key is "".
    """
    form, (traced, gradient, array_state) = node.rule_form, group[""]

    def new_scalars(traced: Any, gradient: Array, arrays: dict[str, Any]) -> list[Any]:
        call = traced, gradient, to_array_state(form, arrays | node.counters)
        new_state = update_group(options, {"": call})[""]
        return [to_entries(form, new_state)[name] for name in node.counters]

    arrays = {name: x for name, x in to_entries(form, array_state).items() if name in node.slots}
    if workarounds.depends_on(new_scalars, traced, gradient, arrays):
        raise TypeError(
            f"a scalar slot of {node.maker_name}, among {list(node.counters)}, depends on the "
            "arrays, a per_leaf value or a seed. For a sum over the tree, use whole_tree=True"
        )
