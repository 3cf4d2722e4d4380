"""Tells which of an old state's paths and arrays still mean the same in a new one."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._base.checks import describe
from .._state.node import Node

Shape = tuple[int, ...]


def _beginnings(path: str) -> Iterator[str]:
    """Yields the path, and then each shorter path that leads to it."""
    yield path
    yield from (path[:end] for end in reversed(range(len(path))) if path[end] in "[.")


def rename_paths(old: list[str], new: list[str], rename: Any) -> list[str | None]:
    """Returns each old leaf's path in the new tree, or None if a renamed leaf has taken that."""
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old paths to new ones, got {describe(rename)}")
    for side, paths, starts in (("old", old, rename.keys()), ("new", new, rename.values())):
        known = {start for path in paths for start in _beginnings(path)} if rename else set()
        for start in starts:
            if not isinstance(start, str) or start not in known:
                raise ValueError(f"rename has {start!r}, but the {side} paths are like {paths[:3]}")
    taken: dict[str, str] = {}  # The old path that each new one comes from.
    for path in old if rename else ():
        start = next((start for start in _beginnings(path) if start in rename), None)
        if start is not None:
            target = rename[start] + path[len(start) :]
            if taken.setdefault(target, path) != path:
                raise ValueError(f"rename takes both {taken[target]} and {path} to {target}")
    targets = {path: target for target, path in taken.items()}
    return [targets.get(path, None if path in taken else path) for path in old]


def fits_inside(old: Any, new: Any) -> bool:
    """Returns whether two pytrees match, and each old array fits in a corner of its new one."""
    return jax.tree.structure(old) == jax.tree.structure(new) and all(
        jnp.ndim(a) == jnp.ndim(b)
        and all(m <= n for m, n in zip(jnp.shape(a), jnp.shape(b), strict=True))
        and jnp.iscomplexobj(a) <= jnp.iscomplexobj(b)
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
        lengths = set(zip(jnp.shape(a), jnp.shape(b), strict=True))
        if any(m != n for m, n in lengths - growth):
            return False
        if is_reordered and not is_exact and 0 < jnp.ndim(b) < len(new_shape):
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
