"""Checks, on a trace of its update, that a rule keeps the promise `elementwise=True`."""

import warnings
from collections.abc import Callable
from typing import Any

from .._base import workarounds
from .._base.jaxprs import equations
from .._base.types import Array, Slots
from .._state.array_states import to_array_state, to_entries
from .._state.node import Node

# The primitives whose result for one element depends on other elements.
_MIXING_PRIMITIVES = {
    *("argmax", "argmin", "reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or"),
    *("reduce_prod", "reduce_sum", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"),
    *("approx_top_k", "sort", "top_k", "conv_general_dilated", "dot_general", "fft", "rev"),
}


def _mixes_elements(equation: Any, size: int) -> bool:
    """Returns whether a jaxpr's equation reduces, sorts or contracts an array of this size."""
    name = equation.primitive.name
    if name not in _MIXING_PRIMITIVES or all(x.aval.size != size for x in equation.invars):
        return False
    if name.startswith("reduce"):  # A reduction over an axis of length 1 mixes nothing.
        return equation.outvars[0].aval.size < size
    return True


def warn_unless_elementwise(rule_name: str, jaxpr: Any, size: int) -> None:
    """Warns if the traced update of a buffer with `size` elements mixes those elements."""
    if mixing := next((e for e in equations(jaxpr) if _mixes_elements(e, size)), None):
        warnings.warn(
            f"{rule_name} is declared elementwise, but its update applies {mixing.primitive.name} "
            "to the array. That mixes the small leaves which share a buffer: remove "
            "elementwise=True",
            stacklevel=1,
        )


def check_scalar_slots(
    update: Callable[..., Slots],
    static: Any,
    traced: Any,
    gradient: Array,
    array_state: Slots,
    node: Node,
    has_other_buffers: bool,
) -> None:
    """Refuses a scalar slot that each buffer would compute differently.

    An elementwise rule's scalar slot, such as a count, is stored once for all buffers, as a
    counter. So it must not depend on a buffer's gradient, arrays or arguments. With only one buffer
    the result is still right, so this warns instead.

    `update` is called as `update(static, traced, gradient, array_state)`, where the first two are
    the buffer's arguments as `static_and_traced` returns them.
    """
    form = node.rule_form

    def new_scalars(traced: Any, gradient: Array, arrays: dict[str, Any]) -> list[Any]:
        new_state = update(static, traced, gradient, to_array_state(form, arrays | node.counters))
        return [to_entries(form, new_state)[name] for name in node.counters]

    arrays = {name: x for name, x in to_entries(form, array_state).items() if name in node.slots}
    if workarounds.depends_on(new_scalars, traced, gradient, arrays):
        message = (
            f"a scalar slot of {node.maker_name}, among {list(node.counters)}, depends on the "
            "arrays, a per_leaf value or a seed. For a sum over the tree, use whole_tree=True"
        )
        if has_other_buffers:
            raise TypeError(message)
        warnings.warn(message, stacklevel=1)
