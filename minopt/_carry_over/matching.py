"""Decides which old leaf, which of its rows, and which of its slots belong to a new leaf."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import is_traced, shapes_and_dtypes
from .._numerics.checks import describe
from .._numerics.paths import is_box, is_function, simple_paths
from .._state.layout import Layout
from .._state.node import Node, read_params, require_findable_weights


def _beginnings(path: str, separators: str) -> Iterator[str]:
    """Yields the path, and then each shorter one that leads to it and ends before a separator."""
    yield path
    yield from (path[:end] for end in reversed(range(len(path))) if path[end] in separators)


def dropped(path: str) -> str:
    """Returns a path that no new leaf has, for an old leaf that does not go on."""
    return f"the old {path}"


def _renamed_leaves(old: Layout, new: Layout, rename: Mapping[str, str]) -> dict[int, str]:
    """Returns the new path of each old leaf that `rename` covers, by that leaf's index.

    Each pair may be spelled as `by_path` spells a path, or as a checkpoint does.
    """
    simple_old, simple_new = simple_paths(old.tree_def), simple_paths(new.tree_def)
    spellings = (simple_old, simple_new, "/"), (old.paths, new.paths, "[.")
    targets: dict[int, str] = {}
    carrying = set()
    for old_names, new_names, separators in spellings:
        new_paths = dict(zip(new_names, new.paths, strict=True))
        for n, name in enumerate(old_names):
            start = next((x for x in _beginnings(name, separators) if x in rename), None)
            if start is not None:
                targets.setdefault(n, dropped(old.paths[n]))
                if target := new_paths.get(f"{rename[start]}{name[len(start) :]}"):
                    targets[n] = target
                    carrying.add(start)
    for start in (start for start in rename if start not in carrying):
        raise ValueError(
            f"rename takes {start!r} to {rename[start]!r}, which carries no leaf: the old paths "
            f"are like {simple_old[:3]} or {old.paths[:3]}, and the new paths like "
            f"{simple_new[:3]} or {new.paths[:3]}. Both sides of a pair must be spelled alike"
        )
    return targets


def rename_paths(old: Layout, new: Layout, rename: Any) -> list[str]:
    """Returns each old leaf's path in the new tree. It is dropped if a renamed leaf takes that."""
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old paths to new ones, got {describe(rename)}")
    targets = _renamed_leaves(old, new, rename)
    # A key may have become a string, or a Flax box may have come or gone.
    as_stored = dict(zip(simple_paths(new.tree_def), new.paths, strict=True))
    only_old, only_new = set(old.paths) - set(new.paths), set(new.paths) - set(old.paths)
    unclaimed = only_new - set(targets.values())
    for n, name in enumerate(simple_paths(old.tree_def)):
        if old.paths[n] in only_old and as_stored.get(name) in unclaimed:
            targets.setdefault(n, as_stored[name])
    sources: dict[str, int] = {}
    for n, target in targets.items():
        if (other := sources.setdefault(target, n)) != n:
            raise ValueError(f"rename takes both {old.paths[other]} and {old.paths[n]} to {target}")
    return [targets.get(n, dropped(x) if x in sources else x) for n, x in enumerate(old.paths)]


def fits_inside(old: Any, new: Any) -> bool:
    """Returns whether two pytrees match, and each old array fits in a corner of its new one."""
    return jax.tree.structure(old) == jax.tree.structure(new) and all(
        np.ndim(a) == np.ndim(b)
        and all(m <= n for m, n in zip(np.shape(a), np.shape(b), strict=True))
        and jnp.iscomplexobj(a) <= jnp.iscomplexobj(b)
        for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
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


def _entries_of_take(take: Any, params: Any) -> Iterator[Any]:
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
        yield from _entries_of_take(subtree, child)


def take_by_path(take: Any, layout: Layout, root: Node) -> dict[str, Any]:
    """Returns the entry for each leaf of a state, from a tree, a prefix or a function."""
    if take is None:
        return dict.fromkeys(layout.paths)
    require_findable_weights(root)
    params = layout.tree(shapes_and_dtypes(read_params(root)))
    entries = _entries_of_take(take(params) if is_function(take) else take, params)
    return dict(zip(layout.paths, entries, strict=True))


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
