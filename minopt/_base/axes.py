"""Reads a leaf as a stack of matrices, by a letter for each of its axes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from .types import Array


def as_letters(name: str, axes: Any, shape: tuple[int, ...], required: str = "io") -> str:
    """One leaf's letters, checked, or none for None."""
    if axes is None:
        return ""
    if not isinstance(axes, str):
        raise TypeError(f'{name} must be a string such as "bio", or None, got {axes!r}')
    if len(axes) != len(shape) or not set(required) <= set(axes) <= set("bio"):
        raise ValueError(
            f"{name} must have one of the letters b, i and o for each axis of {shape}, with "
            f"an {' and an '.join(required)} among them, got {axes!r}"
        )
    return axes


def _order(axes: str) -> list[int]:
    return sorted(range(len(axes)), key=lambda axis: axes[axis])  # b, then i, then o.


def matrices_shape(shape: tuple[int, ...], axes: str) -> tuple[int, ...]:
    b, i, o = ([n for n, a in zip(shape, axes, strict=True) if a == letter] for letter in "bio")
    return (*b, *(math.prod(side) for side in (i, o) if side))


def to_matrices(x: Array, axes: str) -> Array:
    """`x` with its `b` axes first, then one axis of rows, if it has an `i`, and one of columns."""
    return jnp.transpose(x, _order(axes)).reshape(matrices_shape(x.shape, axes))


def from_matrices(matrices: Array, axes: str, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_matrices`, for a leaf of this shape."""
    order = _order(axes)
    return matrices.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
