"""Decides which leaves of a parameter tree share a buffer, and converts between the two."""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from .._numerics import workarounds
from .._numerics.arrays import is_explicitly_sharded, is_inexact, is_traced
from .._numerics.paths import leaf_name, leaf_paths
from .._numerics.types import Array, Buffers
from . import flat

# Orbax checkpoints depend on these three numbers.
# The most elements in a leaf that shares a buffer, chosen with benchmarks/sweep.py. Well above it,
# copying a leaf in and out of a buffer costs more than launching its own kernels.
SHARE_LIMIT = 8192
# The limits of one shared buffer. Compile time grows faster than its number of leaves, and its
# number of elements bounds the size of temporary copies.
MAX_LEAVES, MAX_ELEMENTS = 256, 2**18
# XLA takes milliseconds to compile each result, so more leaves than this are split in rounds.
MAX_RESULTS = 1024


class Leaf(NamedTuple):
    """The static description of one parameter.

    All three fields are None for a bare rule, whose parameters are not inspected, as in JAX's
    module.
    """

    shape: Any = None
    dtype: str | None = None  # The user's dtype, if it is a float or complex one.
    group: Hashable = None  # Leaves of one group share a buffer; None stays alone.


def sharing_key(x: Array) -> Hashable:
    """Returns a key that is equal for arrays that may share a buffer, or None if `x` may not.

    It reads only the abstract value, so that eager, jitted and abstract inits agree. The key
    includes the `shard_map` axes along which `x` varies, because joining a varying array with an
    invariant one would drop a `psum` from the gradient.
    """
    if not is_inexact(x.dtype) or is_explicitly_sharded(x):
        return None
    return x.dtype, workarounds.varying_axes(x)


def shared_key(paths_and_shapes: list[tuple[str, flat.Shape]]) -> str:
    """Returns the key of the buffer that these leaves share."""
    return "shared-" + hashlib.sha256(repr(paths_and_shapes).encode()).hexdigest()[:16]


def plan_layout(tree_def: PyTreeDef, arrays: list[Array], tags: Sequence[Hashable]) -> "Layout":
    """Returns a layout in which small leaves of equal type and equal sharing tag share buffers.

    `tags` has one for each leaf. A leaf whose tag is None gets a buffer of its own.
    """
    leaves = []
    # For each tag and type, the group being filled: its first leaf's index, its number of leaves,
    # and its number of elements.
    open_groups: dict[Hashable, tuple[int, int, int]] = {}
    for n, (x, tag) in enumerate(zip(arrays, tags, strict=True)):
        group = None
        if tag is not None and 0 < x.size <= SHARE_LIMIT and (key := sharing_key(x)):
            group, count, size = open_groups.get((tag, key), (n, 0, 0))
            if count == MAX_LEAVES or size + x.size > MAX_ELEMENTS:
                group, count, size = n, 0, 0
            open_groups[tag, key] = group, count + 1, size + x.size
        leaves.append(Leaf(x.shape, x.dtype.name if is_inexact(x.dtype) else None, group))
    return Layout(tree_def, leaves)


class Layout:
    """The static part of a state, which says which leaves of the parameters lie in which buffer."""

    def __init__(self, tree_def: PyTreeDef, leaves: Sequence[Leaf]) -> None:
        # Groups are renumbered in order, and those of one leaf dropped, so that layouts with the
        # same buffers are equal.
        sizes = Counter(leaf.group for leaf in leaves if leaf.group is not None)
        numbers = {group: n for n, group in enumerate(g for g in sizes if sizes[g] > 1)}
        self.tree_def = tree_def
        self.leaves = tuple(Leaf(*leaf[:2], numbers.get(leaf.group)) for leaf in leaves)
        self._hash = hash((tree_def, self.leaves))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and (self.tree_def, self.leaves) == (other.tree_def, other.leaves)
        )

    def __repr__(self) -> str:
        return f"Layout({self.tree_def}, buffers={list(self.leaf_indices)})"

    @cached_property
    def paths(self) -> list[str]:
        """Returns the path of each leaf as text, such as `['w']`."""
        return leaf_paths(self.tree_def)

    @cached_property
    def names(self) -> list[str]:
        """Returns what a message calls each leaf."""
        return list(map(leaf_name, self.paths))

    @cached_property
    def leaf_indices(self) -> dict[str, list[int]]:
        """Returns the indices of the leaves in each buffer, by the buffer's key.

        The key of a buffer with one leaf is that leaf's path. A shared buffer's key is a digest of
        its leaves' paths and shapes, so that a library which restores by key notices a rename.
        """
        groups: dict[Hashable, list[int]] = {}
        for n, leaf in enumerate(self.leaves):
            groups.setdefault((n,) if leaf.group is None else leaf.group, []).append(n)

        def buffer_key(group: list[int]) -> str:
            if len(group) == 1:
                return self.paths[group[0]]
            return shared_key([(self.paths[n], self.leaves[n].shape) for n in group])

        return {buffer_key(group): group for group in groups.values()}

    def first_leaf(self, key: str) -> Leaf:
        """Returns the description of a buffer's first leaf. The others have the same dtype."""
        return self.leaves[self.leaf_indices[key][0]]

    def sizes(self, key: str) -> list[int]:
        """Returns the number of elements of each leaf in a buffer."""
        return [math.prod(shape) for shape in self.shapes(key)]

    def shapes(self, key: str) -> tuple[flat.Shape, ...]:
        """Returns the shape of each leaf in a buffer."""
        return tuple(self.leaves[n].shape for n in self.leaf_indices[key])

    def check_buffer_length(self, key: str, array: Any) -> None:
        """Raises if `array` is for a shared buffer, but its last axis has another length.

        That happens when a user indexes or maps a state along an axis of its parameters.
        """
        if len(self.leaf_indices[key]) > 1 and array.shape[-1:] != (sum(self.sizes(key)),):
            raise ValueError(
                "this state was indexed or mapped along an axis of its parameters, which mixes "
                "the leaves that share a buffer. Make the state of stacked parameters with "
                "vmap(opt_init), or use minopt.unfused(opt)"
            )

    def join(self, values: Sequence[Any]) -> Buffers:
        """Returns buffers from a list that has a value for each leaf of the parameters.

        A value may be a pytree of arrays, which are then joined position by position. A buffer is
        left out if the value of its first leaf is None.
        """
        buffers = {}
        for key, group in self.leaf_indices.items():
            if values[group[0]] is None:
                continue
            if len(group) == 1:
                buffers[key] = values[group[0]]
                continue
            columns = zip(*(jax.tree.leaves(values[n]) for n in group), strict=True)
            joined = [flat.join(column, self.shapes(key)) for column in columns]
            buffers[key] = jax.tree.structure(values[group[0]]).unflatten(joined)
        return buffers

    def split(self, buffers: Buffers) -> list[Any]:
        """Returns a value for each leaf, or None if its buffer is absent. This inverts `join`."""
        values: list[Any] = [None] * len(self.leaves)
        keys_by_kind: dict[Hashable, list[str]] = {}
        for key, value in buffers.items():
            group = self.leaf_indices[key]
            if len(group) == 1:
                values[group[0]] = value
                continue
            arrays, structure = jax.tree.flatten(value)
            for array in arrays:
                self.check_buffer_length(key, array)
            if len(values) > MAX_RESULTS and isinstance(value, jax.Array) and not is_traced(value):
                # Buffers that agree in these can be joined, and their leaves still get them.
                kind = value.dtype, value.shape[:-1], value.sharding, value.committed
                keys_by_kind.setdefault(kind, []).append(key)
                continue
            columns = [flat.split(array, self.shapes(key)) for array in arrays]
            for row, n in enumerate(group):
                values[n] = structure.unflatten([column[row] for column in columns])
        for keys in keys_by_kind.values():
            group = [n for key in keys for n in self.leaf_indices[key]]
            shapes = [self.leaves[n].shape for n in group]
            pieces = flat.split_in_rounds([buffers[key] for key in keys], shapes)
            for n, piece in zip(group, pieces, strict=True):
                values[n] = piece
        return values

    def tree(self, buffers: Buffers) -> Any:
        """Returns the buffers split into a pytree with the structure of the parameters."""
        return self.tree_def.unflatten(self.split(buffers))

    def to_user_dtypes(self, buffers: Buffers) -> Buffers:
        """Returns buffers of weights cast back to the dtypes in which the user gave them."""
        return {
            key: x.astype(dtype) if (dtype := self.first_leaf(key).dtype) else x
            for key, x in buffers.items()
        }
