"""How one parameter's old arrays continue in a new state, whose leaf may have another shape."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics import arrays
from .._numerics.types import Array
from .._state.layout import Leaf
from .._state.node import Node
from .matching import Ids, fits_inside, slots_are_compatible


def _replicated_on_mesh_of(x: Any) -> Any:
    """Returns the sharding that replicates `x` if it is explicitly sharded, and else None."""
    if not arrays.is_explicitly_sharded(x):
        return None
    return arrays.known_sharding(x).update(spec=jax.P())


def embed(old: Any, new: Any) -> Any:
    """Returns the array `new` with its first corner replaced by `old`, which is no larger."""
    old = old if arrays.is_key(old) else jnp.asarray(old, jnp.result_type(new))
    # On an explicit mesh, arrays of two shapes can meet only if they are replicated, and arrays of
    # one shape only if they are sharded alike.
    replicated = _replicated_on_mesh_of(new) or _replicated_on_mesh_of(old)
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
    ids: Ids = ()  # From `take`. Without any, each old element stays where it was.

    @property
    def shapes(self) -> tuple[Any, Any]:
        """Returns the shapes of the old and the new weights. A bare rule's leaves have none."""
        return jnp.shape(self.old_weights), jnp.shape(self.new_weights)

    def _has_source(self, shape: tuple[int, ...]) -> Any:
        """Returns, for an array of the new shape, where the ids name an element of the old leaf."""
        has_source = jnp.ones(shape, bool)
        for axis, (ids, length) in enumerate(zip(self.ids, self.shapes[0], strict=False)):
            if ids is not None:
                other_axes = [n for n in range(len(shape)) if n != axis]
                has_source &= jnp.expand_dims((ids >= 0) & (ids < length), other_axes)
        return has_source

    def _taken_shape(self) -> tuple[int, ...]:
        """Returns the shape that the old leaf has after its rows are taken."""
        pairs = itertools.zip_longest(self.ids, self.shapes[0])
        return tuple(length if ids is None else len(ids) for ids, length in pairs)

    def continued(self, old: Array, new: Array) -> Array:
        """Returns one of the new state's arrays for this leaf, with the old values that it has."""
        if not self.ids:
            return embed(old, new)
        if not old.size:
            return new
        old = arrays.with_sharding(old, _replicated_on_mesh_of(old))
        for axis, ids in enumerate(self.ids):
            old = old if ids is None else jnp.take(old, ids, axis, mode="clip")
        has_source = self._has_source(new.shape)
        if arrays.is_explicitly_sharded(new):
            has_source = arrays.with_sharding(has_source, arrays.known_sharding(new))
        return jnp.where(has_source, embed(old, new), new)

    def _follows_ids(self, old: Any, new: Any, may_be_gram: bool) -> bool:
        """Returns whether a slot holds one value for each weight, in both states.

        The Gram matrix of square weights has their shape too, so a slot that may be one does not.
        """
        old_shape, shape = self.shapes
        are_square = all(len(x) >= 2 and x[-1] == x[-2] for x in self.shapes)
        return (
            jax.tree.structure(old) == jax.tree.structure(new)
            and all(jnp.shape(x) == old_shape for x in jax.tree.leaves(old))
            and all(jnp.shape(x) == shape for x in jax.tree.leaves(new))
            and not (may_be_gram and are_square)
        )

    def _after_take(self, tree: Any) -> Any:
        """Returns the types that old arrays of the leaf's shape have after their rows are taken."""
        if not self.ids:
            return tree
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(self._taken_shape(), x.dtype), tree)

    def can_continue(self, old_slots: dict[str, Any], slots: dict[str, Any], node: Node) -> bool:
        """Returns whether the slots that `node` keeps for this leaf still mean what they did."""
        for name in old_slots.keys() & slots.keys() - {"params"} if self.ids else ():
            is_one_array = isinstance(slots[name], jax.Array)
            is_elementwise = node.children or (node.roles.sparse and is_one_array)
            may_be_gram = node.role(name) == "exact" and not is_elementwise
            if not self._follows_ids(old_slots[name], slots[name], may_be_gram):
                return False
        shapes = self.old_leaf.shape, self.new_leaf.shape
        if self.ids:
            shapes = self._taken_shape(), self.shapes[1]
        return slots_are_compatible(self._after_take(old_slots), slots, node, shapes)

    def is_unchanged(self) -> Any:
        """Returns where a new weight is the old one, as far as the dtype of either can show.

        The result is plain False if the two cannot be compared at all.
        """
        old, new = self.old_weights, self.new_weights
        are_floats = self.new_leaf.dtype and old is not None and arrays.is_inexact(old.dtype)
        if not (are_floats and fits_inside(self._after_take(old), new)):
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
