"""Checks that an author's functions keep the promises that their decorator made.

All of them run at `init` or while an update is traced, so none is part of the compiled step.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import workarounds
from .._numerics.arrays import as_strongly_typed
from .._numerics.mixing import mixing_primitives
from .._numerics.types import Array, Slots
from .._state.array_states import SlotNames, find_form, to_array_state, to_entries
from .._state.node import Node
from .context import StageContext


def require_params_slot(name: str, slot_names: SlotNames, state: Slots, get_params: Any) -> None:
    """Raises if the author's `get_params` returns another slot than the one named "params".

    `set_params` and `eval_params` take that slot for the weights, so they would be wrong.
    """
    one_leaf_per_slot = dict.fromkeys(to_entries(slot_names, state), 0)
    position = find_form([to_array_state(slot_names, one_leaf_per_slot, state)], get_params)
    if position is not None and slot_names[position] != "params":
        raise TypeError(
            f"the get_params of {name} returns the slot {slot_names[position]!r} and not "
            f'"params": give the slots {slot_names} in the order of the state'
        )


def require_shape_of_weights(name: str, state: Slots, weights: Any) -> None:
    """Refuses an elementwise rule whose state has arrays of another shape than the weights."""
    if any(x.shape != weights.shape for x in jax.tree.leaves(state)):
        raise TypeError(
            f"where {name} is elementwise, each array in its state must have the parameter's "
            "shape or, with elementwise=True, be a scalar in a named slot"
        )


def scalar_slots(name: str, slot_names: SlotNames | None, init: Any) -> dict[str, Array]:
    """Returns the initial values of those named slots of an elementwise rule that are scalars.

    They become the node's counters. They are found by calling `init` on a vector, since the real
    weights may be scalars themselves. All other slots must have that vector's shape.
    """
    probe = np.zeros(2, jax.dtypes.canonicalize_dtype(float))
    scalars = []
    for slot, entry in to_entries(slot_names, jax.eval_shape(init, probe)).items():
        if slot_names and {x.shape for x in jax.tree.leaves(entry)} == {()}:
            scalars.append(slot)
        else:
            require_shape_of_weights(name, entry, probe)
    entries = to_entries(slot_names, init(jnp.asarray(probe))) if scalars else {}
    return {slot: as_strongly_typed(entries[slot]) for slot in scalars}


def require_common_scalars(node: Node, update: Callable[..., Slots], call: Any) -> None:
    """Refuses a scalar slot that each buffer would compute differently.

    An elementwise rule's scalar slot, such as a count, is stored once for all buffers, as a
    counter. So it must not depend on a buffer's gradient, arrays or arguments. `update(*call)`
    updates one buffer.
    """
    options, traced, gradient, state = call

    def new_scalars(traced: Any, gradient: Array, arrays: dict[str, Any]) -> list[Any]:
        new = update(options, traced, gradient, to_array_state(node.form, arrays | node.counters))
        return [to_entries(node.form, new)[name] for name in node.counters]

    arrays = {name: x for name, x in to_entries(node.form, state).items() if name in node.slots}
    if workarounds.depends_on(new_scalars, traced, gradient, arrays):
        raise TypeError(
            f"a scalar slot of {node.maker_name}, among {list(node.counters)}, depends on the "
            "arrays, a per_leaf value or a seed. For a sum over the tree, use whole_tree=True"
        )


def require_elementwise(node: Node, jaxpr: Any, size: int, allowed: Iterable[str] = ()) -> None:
    """Raises if the traced update of a buffer with `size` elements mixes those elements."""
    found = mixing_primitives(jaxpr, lambda x: x.size == size)
    for primitive in (name for name in found if name not in allowed):
        raise TypeError(
            f"{node.maker_name} is declared elementwise, but its update applies {primitive} to the "
            "array. That mixes the small leaves which share a buffer: remove elementwise=True"
        )


def require_elementwise_leaves(context: StageContext, node: Node, tags: list[Any]) -> None:
    """Raises if a leaf without a sharing tag shares a buffer, or has a `rows(...)` gradient."""
    layout = context.layout
    for key in node.buffer_keys:
        for n in (n for n in layout.leaf_indices[key] if not tags[n]):
            if key in context.rows:
                raise TypeError(
                    f"{node.maker_name} cannot take the rows(...) of {layout.names[n]}, which it "
                    "does not treat elementwise: give it an elementwise rule, or a dense gradient"
                )
            if len(layout.leaf_indices[key]) > 1:
                raise TypeError(
                    f"{layout.names[n]} shares a buffer in this state, but {node.maker_name} does "
                    "not treat it elementwise: use pack_optimizer_state("
                    "unpack_optimizer_state(state), like=opt_init(params))"
                )
