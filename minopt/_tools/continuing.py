"""How one parameter's old arrays continue in a new state, whose leaf may have another shape."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base import arrays
from .._base.types import Array
from .._state.layout import Leaf
from .._state.node import Node
from .matching import fits_inside, slots_are_compatible


def embed(old: Any, new: Any) -> Any:
    """Returns the array `new` with its first corner replaced by `old`, which is no larger."""
    old = old if arrays.is_key(old) else jnp.asarray(old, jnp.result_type(new))
    # On an explicit mesh, arrays of two shapes can meet only if they are replicated, and arrays of
    # one shape only if they are sharded alike.
    sharded = [x for x in (new, old) if arrays.is_explicitly_sharded(x)]
    replicated = arrays.known_sharding(sharded[0]).update(spec=jax.P()) if sharded else None
    if old.shape != jnp.shape(new):
        corner = tuple(map(slice, old.shape))
        background = arrays.with_sharding(new, replicated)
        old = background.at[corner].set(arrays.with_sharding(old, replicated))
    is_sharded = arrays.is_explicitly_sharded(new)
    return arrays.with_sharding(old, arrays.known_sharding(new) if is_sharded else replicated)


class LeafPair(NamedTuple):
    """One parameter in the old state and in the new one. The old side may be empty."""

    new_weights: Any
    new_leaf: Leaf
    old_weights: Any = None
    old_leaf: Leaf = Leaf()

    def continued(self, old: Array, new: Array) -> Array:
        """Returns one of the new state's arrays for this leaf, with the old values that it has."""
        return embed(old, new)

    def can_continue(self, old_slots: dict[str, Any], slots: dict[str, Any], node: Node) -> bool:
        """Returns whether the slots that `node` keeps for this leaf still mean what they did."""
        shapes = self.old_leaf.shape, self.new_leaf.shape
        return slots_are_compatible(old_slots, slots, node, *shapes)

    def is_unchanged(self) -> Any:
        """Returns where a new weight is the old one, as far as the dtype of either can show.

        The result is plain False if the two cannot be compared at all.
        """
        old, new = self.old_weights, self.new_weights
        are_floats = self.new_leaf.dtype and old is not None and arrays.is_inexact(old.dtype)
        if not (are_floats and fits_inside(old, new)):
            return False
        new = new.astype(self.new_leaf.dtype)
        rounded = old.astype(self.old_leaf.dtype or old.dtype)  # What `get_params` gave.
        as_master_copy, as_rounded = (
            arrays.widen(self.continued(x, new)) == arrays.widen(new)
            for x in (old, arrays.widen(rounded))
        )
        return as_master_copy | as_rounded

    def continued_if_unchanged(self, old: Array, new: Array) -> Array:
        """Returns `continued(old, new)` where the weight is unchanged, and `new` elsewhere.

        This is for what refers to a weight, such as its master copy or its average.
        """
        if (is_unchanged := self.is_unchanged()) is False:
            return new
        return jnp.where(is_unchanged, self.continued(old, new), new)

    def continued_slots(
        self, old_slots: dict[str, Any], slots: dict[str, Any], node: Node
    ) -> dict[str, Any]:
        """Returns the slots, other than the weights, that go on from their old values."""
        continued = {}
        for name in old_slots.keys() & slots.keys() - {"params"}:
            refers_to_weights = node.role(name) in ("point", "offset", "travel")
            function = self.continued_if_unchanged if refers_to_weights else self.continued
            continued[name] = jax.tree.map(function, old_slots[name], slots[name])
        return continued
