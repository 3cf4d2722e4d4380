"""Reads and checks the `take` of `carry_over`, which says where each new row came from."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import is_traced
from .._base.checks import describe
from .._base.paths import is_box, is_function
from .._base.types import Params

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
