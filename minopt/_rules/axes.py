"""Reads a leaf as a stack of matrices, by a letter for each of its axes."""

import math
from typing import Annotated, Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..kit import (
    Argument,
    Array,
)


def _entry(name: str, axes: Any, shape: tuple[int, ...]) -> str:
    """The leaf's letters, or none for a leaf that gets AdamW."""
    if axes is None:
        return ""
    if not isinstance(axes, str):
        raise TypeError(f'{name} must be a string such as "bio", or None, got {axes!r}')
    if len(axes) != len(shape) or set(axes) - {"b"} != {"i", "o"}:
        raise ValueError(
            f"{name} must have one of the letters b, i and o for each axis of {shape}, with "
            f"an i and an o among them, got {axes!r}"
        )
    return axes


Axes: TypeAlias = Annotated[Any, Argument(entry=_entry, added=True)]


def _order(axes: str) -> list[int]:
    return sorted(range(len(axes)), key=lambda axis: axes[axis])  # b, then i, then o.


def to_matrices(x: Array, axes: str) -> Array:
    """`x` with its `b` axes first, then one axis of rows and one of columns."""
    b, i, o = ([n for n, a in zip(x.shape, axes, strict=True) if a == letter] for letter in "bio")
    return jnp.transpose(x, _order(axes)).reshape(*b, math.prod(i), math.prod(o))


def from_matrices(matrices: Array, axes: str, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_matrices`."""
    order = _order(axes)
    return matrices.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
