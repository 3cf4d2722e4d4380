"""How one parameter's old arrays continue in a new state, whose leaf may have another shape."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import arrays
from .._numerics.types import Array
from .._state.layout import Leaf
from .._state.node import Node
from .matching import Ids, fits_inside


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

    def continued(self, old: Array, new: Array) -> Array:
        """Returns one of the new state's arrays for this leaf, with the old values that it has."""
        if not self.ids:
            return embed(old, new)
        if not old.size:
            return new
        old = arrays.with_sharding(old, _replicated_on_mesh_of(old))
        has_source = jnp.ones(new.shape, bool)
        for axis, ids in enumerate(self.ids):
            if ids is not None:
                other_axes = [n for n in range(new.ndim) if n != axis]
                has_source &= jnp.expand_dims((ids >= 0) & (ids < old.shape[axis]), other_axes)
                old = jnp.take(old, ids, axis, mode="clip")
        if arrays.is_explicitly_sharded(new):
            has_source = arrays.with_sharding(has_source, arrays.known_sharding(new))
        return jnp.where(has_source, embed(old, new), new)

    def _after_take(self, tree: Any) -> Any:
        """Returns the types that old arrays of the leaf's shape have after their rows are taken."""
        if not self.ids:
            return tree
        pairs = itertools.zip_longest(self.ids, self.shapes[0])
        shape = tuple(length if ids is None else len(ids) for ids, length in pairs)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), tree)

    def _follows_ids(self, old: Any, new: Any, node: Node, is_exact: bool) -> bool:
        """Returns whether a slot holds one value for each weight, in both states.

        The Gram matrix of square weights has their shape too, so a slot that may be one does not.
        """
        is_elementwise = node.children or (node.roles.sparse and isinstance(new, jax.Array))
        are_square = all(len(x) >= 2 and x[-1] == x[-2] for x in self.shapes)
        if is_exact and are_square and not is_elementwise:
            return False
        pairs = zip((old, new), self.shapes, strict=True)
        return all(jnp.shape(x) == shape for slot, shape in pairs for x in jax.tree.leaves(slot))

    def _grew_with_weights(self, old: Any, new: Any, is_exact: bool) -> bool:
        """Returns whether a slot's axes grew as the weights' did, and stand for the same ones.

        A rule may choose axes by their length, as Adafactor does. So a slot with fewer axes than
        the weights changes its meaning when another axis becomes the longest, unless it is "exact".
        """
        old_shape, shape = self.old_leaf.shape, self.new_leaf.shape
        if old_shape == shape or None in (old_shape, shape):
            return True
        growth = set(zip(old_shape, shape, strict=False))
        old_order, order = (np.argsort(x, kind="stable").tolist() for x in (old_shape, shape))
        for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
            lengths = set(zip(np.shape(a), np.shape(b), strict=True))
            if any(m != n for m, n in lengths - growth):
                return False
            if old_order != order and not is_exact and 0 < np.ndim(b) < len(shape):
                return False
        return True

    def can_continue(self, old_slots: dict[str, Any], slots: dict[str, Any], node: Node) -> bool:
        """Returns whether the slots that `node` keeps for this leaf still mean what they did.

        They belong together, so all go on or none does: a first moment without its second would
        take huge steps. Only a rule's sole moment may be added or removed by itself.
        """
        in_both, in_one = old_slots.keys() & slots.keys(), old_slots.keys() ^ slots.keys()
        moments = {name for name in node.slots if node.role(name) == "moment"}
        if in_one and (in_one - moments or in_both & moments):
            return False
        for name in in_both:
            old, new, is_exact = old_slots[name], slots[name], node.role(name) == "exact"
            if self.ids and name != "params" and not self._follows_ids(old, new, node, is_exact):
                return False
            if not fits_inside(self._after_take(old), new):
                return False
            if not self.ids and not self._grew_with_weights(old, new, is_exact):
                return False
        return True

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
