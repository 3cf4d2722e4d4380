"""Tells which of an old state's paths and arrays still mean the same in a new one."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._base.checks import describe
from .._state.node import Node

Shape = tuple[int, ...]


def _beginnings(path: str) -> Iterator[str]:
    """The path, and then each shorter one that leads to it."""
    yield path
    yield from (path[:end] for end in reversed(range(len(path))) if path[end] in "[.")


def rename_paths(old: list[str], new: list[str], rename: Any) -> list[str | None]:
    """Each old path's new name, or None if a renamed path has taken that."""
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
    """Whether each of the old arrays is a corner of the new one."""
    return jax.tree.structure(old) == jax.tree.structure(new) and all(
        jnp.ndim(a) == jnp.ndim(b)
        and all(m <= n for m, n in zip(jnp.shape(a), jnp.shape(b), strict=True))
        and jnp.iscomplexobj(a) <= jnp.iscomplexobj(b)
        for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    )


def _by_length(shape: Shape) -> list[int]:
    return sorted(range(len(shape)), key=shape.__getitem__)


def _follows(old: Any, new: Any, before: Shape, after: Shape, exact: bool) -> bool:
    """Whether a slot's axes grew as its weights' did, and still stand for the same ones."""
    if before == after or None in (before, after):
        return True
    growth = set(zip(before, after, strict=False))
    # A rule may choose axes by their length, as Adafactor does.
    reordered = _by_length(before) != _by_length(after)
    for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        pairs = set(zip(jnp.shape(a), jnp.shape(b), strict=True))
        if any(m != n for m, n in pairs - growth):
            return False
        if reordered and not exact and 0 < jnp.ndim(b) < len(after):
            return False
    return True


def slots_are_compatible(
    old: dict[str, Any], new: dict[str, Any], node: Node, before: Shape, after: Shape
) -> bool:
    """Whether one leaf's old slots may go on. They belong together, so all do or none does.

    A first moment without its second would take huge steps. Only a rule's sole moment may come
    or go alone.
    """
    kept, others = old.keys() & new.keys(), old.keys() ^ new.keys()
    moments = {name for name in node.slots if node.role(name) == "moment"}
    if others and (others - moments or kept & moments):
        return False
    return all(
        fits_inside(old[name], new[name])
        and _follows(old[name], new[name], before, after, node.role(name) == "exact")
        for name in kept
    )
