"""Decides which old leaf, which of its rows, and which of its slots belong to a new leaf."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import is_traced
from .._numerics.checks import describe
from .._numerics.paths import is_box, is_function, simple_paths
from .._numerics.types import Params
from .._state.layout import Layout
from .._state.node import Node

Shape = tuple[int, ...]


def _beginnings(path: str, separators: str) -> Iterator[str]:
    """Yields the path, and then each shorter one that leads to it and ends before a separator."""
    yield path
    yield from (path[:end] for end in reversed(range(len(path))) if path[end] in separators)


class _Spelling:
    """The paths of the old and the new tree, in one of the two spellings of `rename`."""

    def __init__(self, old: Sequence[str], new: Sequence[str], separators: str) -> None:
        self.old, self.new, self._separators = old, new, separators
        self.old_starts, self.new_starts = (
            {start for path in paths for start in _beginnings(path, separators)}
            for paths in (old, new)
        )

    def renamed(self, rename: Mapping[str, str]) -> Iterator[tuple[int, str]]:
        """Yields the index and the new path of each old leaf that is renamed in this spelling."""
        for n, path in enumerate(self.old):
            starts = _beginnings(path, self._separators)
            start = next((start for start in starts if start in rename), None)
            if start is not None and rename[start] in self.new_starts:
                yield n, rename[start] + path[len(start) :]


def rename_paths(old: Layout, new: Layout, rename: Any) -> list[str | None]:
    """Returns each old leaf's path in the new tree, or None if a renamed leaf has taken that.

    Each pair of `rename` may be spelled as in a checkpoint, or as `by_path` spells a path.
    """
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old paths to new ones, got {describe(rename)}")
    if not rename and old.paths == new.paths:
        return list(old.paths)
    stored = _Spelling(old.paths, new.paths, "[.")
    simple = _Spelling(simple_paths(old.tree_def), simple_paths(new.tree_def), "/")
    for start, target in rename.items():
        spelling = stored if start in stored.old_starts or str(start)[:1] in "[." else simple
        if start not in spelling.old_starts:
            raise ValueError(
                f"rename has {start!r}, but the old paths are like {simple.old[:3]}, or in the "
                f"other spelling {stored.old[:3]}"
            )
        if not isinstance(target, str) or target not in spelling.new_starts:
            raise ValueError(
                f"rename takes {start!r} to {target!r}, but the new paths are like "
                f"{simple.new[:3]}, or in the other spelling {stored.new[:3]}. Both sides of a "
                "pair must be spelled alike"
            )
    as_stored = dict(zip(simple.new, new.paths, strict=True))
    targets = {n: as_stored.get(path, path) for n, path in simple.renamed(rename)}
    targets |= stored.renamed(rename)
    # A key may have become a string, or a Flax box may have come or gone.
    unclaimed = set(new.paths) - set(old.paths) - set(targets.values())
    for n, path in enumerate(simple.old):
        if (
            n not in targets
            and old.paths[n] not in stored.new_starts
            and as_stored.get(path) in unclaimed
        ):
            targets[n] = as_stored[path]
    sources: dict[str, int] = {}
    for n, target in targets.items():
        if (other := sources.setdefault(target, n)) != n:
            raise ValueError(f"rename takes both {old.paths[other]} and {old.paths[n]} to {target}")
    return [targets.get(n, None if path in sources else path) for n, path in enumerate(old.paths)]


def _is_complex(x: Any) -> bool:
    """Returns whether an array, a number or a `ShapeDtypeStruct` is complex."""
    return bool(jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.complexfloating))


def fits_inside(old: Any, new: Any) -> bool:
    """Returns whether two pytrees match, and each old array fits in a corner of its new one."""
    return jax.tree.structure(old) == jax.tree.structure(new) and all(
        np.ndim(a) == np.ndim(b)
        and all(m <= n for m, n in zip(np.shape(a), np.shape(b), strict=True))
        and _is_complex(a) <= _is_complex(b)
        for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    )


def _axes_by_length(shape: Shape) -> list[int]:
    """Returns the axes of a shape, from the shortest to the longest."""
    return sorted(range(len(shape)), key=shape.__getitem__)


def _grew_with_weights(
    old: Any, new: Any, old_shape: Shape, new_shape: Shape, is_exact: bool
) -> bool:
    """Returns whether a slot's axes grew as those of its weights did, and stand for the same ones.

    `old_shape` and `new_shape` are the weights'. A rule may choose axes by their length, as
    Adafactor does. So a slot with fewer axes than the weights changes its meaning when another
    axis becomes the longest, unless its role is "exact".
    """
    if old_shape == new_shape or None in (old_shape, new_shape):
        return True
    growth = set(zip(old_shape, new_shape, strict=False))
    is_reordered = _axes_by_length(old_shape) != _axes_by_length(new_shape)
    for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        lengths = set(zip(np.shape(a), np.shape(b), strict=True))
        if any(m != n for m, n in lengths - growth):
            return False
        if is_reordered and not is_exact and 0 < np.ndim(b) < len(new_shape):
            return False
    return True


def slots_are_compatible(
    old: dict[str, Any], new: dict[str, Any], node: Node, old_shape: Shape, new_shape: Shape
) -> bool:
    """Returns whether one leaf's old slots may go on as its new ones, which `node` keeps.

    A leaf's slots belong together, so all go on or none does: a first moment without its second
    would take huge steps. Only a rule's sole moment may be added or removed by itself.
    """
    in_both, in_one = old.keys() & new.keys(), old.keys() ^ new.keys()
    moments = {name for name in node.slots if node.role(name) == "moment"}
    if in_one and (in_one - moments or in_both & moments):
        return False
    return all(
        fits_inside(old[name], new[name])
        and _grew_with_weights(
            old[name], new[name], old_shape, new_shape, node.role(name) == "exact"
        )
        for name in in_both
    )


# For each of a leaf's first axes, the old index of each new one, or None if nothing moved.
Ids = tuple[Any, ...]


def _is_vector(value: Any) -> bool:
    """Returns whether this is an array, or a list of numbers that stands for one."""
    if isinstance(value, list | range):
        return all(isinstance(x, int | float | np.generic) for x in value)
    return isinstance(value, jax.Array | np.ndarray)


def starts_fresh(entry: Any) -> bool:
    """Returns whether an entry of `take` is -1, which says that a whole leaf has no source."""
    return type(entry) is int and entry == -1


def _entries(take: Any, params: Any) -> Iterator[Any]:
    """Yields the entry of `take` that covers each leaf of `params`.

    A tuple is an entry at a leaf, but a subtree above one. So both trees are walked together.
    """
    children, structure = jax.tree.flatten(params, is_leaf=lambda child: child is not params)
    is_leaf = jax.tree_util.all_leaves([params]) or (is_box(params) and not is_box(take))
    if take is None or _is_vector(take) or starts_fresh(take) or is_leaf:
        yield from [take] * len(jax.tree.leaves(params))
        return
    try:
        subtrees = structure.flatten_up_to(take)
    except ValueError as error:
        raise ValueError(f"take does not fit the parameters of like: {error}") from None
    for subtree, child in zip(subtrees, children, strict=True):
        yield from _entries(subtree, child)


def take_per_leaf(take: Any, params: Params) -> list[Any]:
    """Returns an entry for each of the abstract `params`, from a tree, a prefix or a function."""
    return list(_entries(take(params) if is_function(take) else take, params))


def _checked_vector(what: str, ids: Any, old_length: int, length: int) -> Any:
    """Returns the ids for one axis as an array, or raises an error that begins with `what`."""
    if not _is_vector(ids):
        raise TypeError(f"{what} must be None or a vector of integers, got {describe(ids)}")
    if not is_traced(ids):
        ids = np.asarray(ids) if np.size(ids) else np.zeros(np.shape(ids), "int32")
    if ids.dtype == bool:
        raise TypeError(f"{what} must be integers, not booleans: use jnp.flatnonzero(keep)")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{what} must be integers, got {describe(ids)}")
    if ids.shape != (length,):
        raise ValueError(f"{what} must have the shape ({length},) of that axis, got {ids.shape}")
    if not is_traced(ids) and (bad := ids[(ids < -1) | (ids >= old_length)]).size:
        raise ValueError(f"{what} must be -1 or below the old length {old_length}, got {bad[0]}")
    return ids.astype(jnp.int32)


def checked_ids(name: str, entry: Any, old_shape: Any, shape: tuple[int, ...]) -> Ids:
    """Returns the ids for each axis from one leaf's entry of `take`, or `()` if it has none."""
    by_axis = entry if isinstance(entry, tuple) else (entry,)
    if all(ids is None for ids in by_axis):
        return ()
    if len(old_shape) != len(shape) or not shape:
        raise ValueError(
            f"take has ids for {name}, which has no rows to follow: its shape was {old_shape}, "
            f"and is {shape}"
        )
    if isinstance(entry, tuple) and len(entry) != len(shape):
        raise ValueError(
            f"the tuple in take for {name} must have None or a vector for each axis of {shape}, "
            f"got {len(entry)} entries"
        )
    return tuple(
        None
        if ids is None
        else _checked_vector(f"the ids in take for axis {n} of {name}", ids, old_shape[n], shape[n])
        for n, ids in enumerate(by_axis)
    )
