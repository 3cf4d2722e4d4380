"""Which leaves of a parameter tree share a buffer."""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from .._base import workarounds
from .._base.arrays import is_explicitly_sharded, is_inexact, is_traced
from .._base.paths import leaf_paths
from .._base.types import Array, Buffers
from . import flat, pools

# Orbax checkpoints depend on these three numbers.
# Chosen with benchmarks/sweep.py: well above it, copying a leaf in and out of a buffer
# costs more than launching its own kernels.
SHARE_LIMIT = 8192
# Compiling grows faster than the count of leaves in one buffer. Its size bounds the copies.
MAX_LEAVES, MAX_ELEMENTS = 256, 2**18

Pools = dict[tuple[str, ...], Array]  # Buffers end to end, by their keys.


class Leaf(NamedTuple):
    """What is known of a parameter. A bare rule's parameters have all three None."""

    shape: Any = None
    dtype: str | None = None  # The user's dtype, if it is a float or complex one.
    group: Hashable = None  # Leaves of one group share a buffer; None stays alone.


def sharing_key(x: Array) -> Hashable:
    """Equal for arrays that may share a buffer, None for one that may not.

    It reads the type alone, so that eager, jitted and abstract inits agree. Joining a
    varying array with an invariant one would drop a `psum` from the gradient.
    """
    if not is_inexact(x.dtype) or is_explicitly_sharded(x):
        return None
    return x.dtype, workarounds.varying_axes(x)


def plan_layout(tree_def: PyTreeDef, arrays: list[Array], tags: Sequence[Hashable]) -> "Layout":
    """Groups the small leaves that have equal types and equal tags other than None."""
    leaves = []
    filling: dict[Hashable, tuple[int, int, int]] = {}  # First leaf, leaves, elements.
    for n, (x, tag) in enumerate(zip(arrays, tags, strict=True)):
        group = None
        if tag is not None and 0 < x.size <= SHARE_LIMIT and (key := sharing_key(x)):
            group, count, size = filling.get((tag, key), (n, 0, 0))
            if count == MAX_LEAVES or size + x.size > MAX_ELEMENTS:
                group, count, size = n, 0, 0
            filling[tag, key] = group, count + 1, size + x.size
        leaves.append(Leaf(x.shape, x.dtype.name if is_inexact(x.dtype) else None, group))
    return Layout(tree_def, leaves)


class Layout:
    """The static part of a state: maps between leaves and buffers."""

    def __init__(self, tree_def: PyTreeDef, leaves: Sequence[Leaf]) -> None:
        sizes = Counter(leaf.group for leaf in leaves if leaf.group is not None)
        numbers = {group: n for n, group in enumerate(g for g in sizes if sizes[g] > 1)}
        self.tree_def = tree_def
        self.leaves = tuple(Leaf(*leaf[:2], numbers.get(leaf.group)) for leaf in leaves)
        self._hash = hash((tree_def, self.leaves))
        self._rounds: dict[tuple[str, ...], list[pools.Rounds]] = {}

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
        return leaf_paths(self.tree_def)

    @cached_property
    def leaf_indices(self) -> dict[str, list[int]]:
        """The positions of the leaves in each buffer, by the buffer's key.

        A lone leaf's key is its path. A shared buffer's is a digest of its paths and
        shapes, so that a tool which restores by key notices a rename.
        """
        groups: dict[Hashable, list[int]] = {}
        for n, leaf in enumerate(self.leaves):
            groups.setdefault((n,) if leaf.group is None else leaf.group, []).append(n)

        def key(group: list[int]) -> str:
            if len(group) == 1:
                return self.paths[group[0]]
            text = repr([(self.paths[n], self.leaves[n].shape) for n in group])
            return "shared-" + hashlib.sha256(text.encode()).hexdigest()[:16]

        return {key(group): group for group in groups.values()}

    def leaf(self, key: str) -> Leaf:
        """The first leaf of a buffer; the others have its dtype."""
        return self.leaves[self.leaf_indices[key][0]]

    def sizes(self, key: str) -> list[int]:
        return [math.prod(shape) for shape in self.shapes(key)]

    def shapes(self, key: str) -> tuple[flat.Shape, ...]:
        return tuple(self.leaves[n].shape for n in self.leaf_indices[key])

    def check(self, key: str, array: Any) -> None:
        """Refuses a shared buffer that was indexed or mapped along its own axis."""
        if len(self.leaf_indices[key]) > 1 and array.shape[-1:] != (sum(self.sizes(key)),):
            raise ValueError(
                "this state was indexed or mapped along an axis of its parameters, which mixes "
                "the leaves that share a buffer. Make the state of stacked parameters with "
                "vmap(opt_init), or use minopt.unfused(opt)"
            )

    def join(self, values: Sequence[Any]) -> Buffers:
        """Buffers from one tree of arrays per leaf. None stands for no entry."""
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
        """The inverse of `join`."""
        pooled: Pools = {}
        if self.pooled_keys and not any(map(is_traced, jax.tree.leaves(buffers))):
            buffers, pooled = self.pool(buffers)
        values: list[Any] = [None] * len(self.leaves)
        for key, value in buffers.items():
            group = self.leaf_indices[key]
            if len(group) == 1:
                values[group[0]] = value
                continue
            arrays, structure = jax.tree.flatten(value)
            for array in arrays:
                self.check(key, array)
            columns = [flat.split(array, self.shapes(key)) for array in arrays]
            for row, n in enumerate(group):
                values[n] = structure.unflatten([column[row] for column in columns])
        return self.fill(values, pooled)

    @cached_property
    def pooled_keys(self) -> list[str]:
        """The buffers that are split through pools where nothing is traced."""
        keys = [
            key
            for key, group in self.leaf_indices.items()
            if len(group) > 1 and sum(self.sizes(key)) <= pools.MEAN_SIZE_LIMIT * len(group)
        ]
        return keys if sum(len(self.leaf_indices[key]) for key in keys) > pools.LEAST_LEAVES else []

    def pool(self, buffers: Buffers) -> tuple[Buffers, Pools]:
        """The buffers that stay as they are, and a pool for each type of the crowded ones."""
        rest = dict(buffers)
        groups: dict[Hashable, dict[str, Array]] = {}
        for key in self.pooled_keys:
            if isinstance(x := rest.get(key), jax.Array):
                self.check(key, x)
                kind = x.dtype, x.shape[:-1], None if is_traced(x) else x.sharding
                groups.setdefault(kind, {})[key] = rest.pop(key)
        return rest, {tuple(g): jnp.concatenate(list(g.values()), -1) for g in groups.values()}

    def fill(self, values: list[Any], pooled: Pools) -> list[Any]:
        """Puts the leaves of the pools into `values`, which has a place for every leaf."""
        for keys, pool in pooled.items():
            if keys not in self._rounds:
                shapes = {n: self.leaves[n].shape for key in keys for n in self.leaf_indices[key]}
                self._rounds[keys] = pools.plan(shapes)
            pools.fill(values, pool, self._rounds[keys])
        return values

    def tree(self, buffers: Buffers) -> Any:
        """The buffers as a tree shaped like the parameters."""
        return self.tree_def.unflatten(self.split(buffers))

    def narrow(self, buffers: Buffers) -> Buffers:
        """Weights in the dtypes that the user gave them."""
        return {
            key: x.astype(dtype) if (dtype := self.leaf(key).dtype) else x
            for key, x in buffers.items()
        }
