"""Views a leaf as a stack of matrices, given a letter for each of its axes.

The `b` axes index the stack. The `i` axes are merged into the rows, and the `o` axes into the
columns.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._numerics.types import Array

BY_RANK = "*"  # In place of a leaf's letters, it lets the rule go by the number of axes.


def as_axis_letters(
    name: str, axes: Any, shape: tuple[int, ...], required: str = "io"
) -> str | None:
    """Returns one leaf's string of axis letters after checking it, or "" if `axes` is None.

    It must have a letter for each axis of `shape`, and contain every letter of `required`. For
    `BY_RANK` the result is None, as if no axes had been given.
    """
    if axes == BY_RANK:
        return None
    if axes is None:
        return ""
    if axes is ...:
        raise TypeError(
            f"{name} is still ...: write one of the letters b, i and o for each axis of {shape}, "
            "or None for a leaf that is no matrix"
        )
    if not isinstance(axes, str):
        raise TypeError(f'{name} must be a string such as "bio", or None, got {axes!r}')
    if len(axes) != len(shape) or not set(required) <= set(axes) <= set("bio"):
        raise ValueError(
            f"{name} must have one of the letters b, i and o for each axis of {shape}, with "
            f"an {' and an '.join(required)} among them, got {axes!r}"
        )
    return axes


def _matrix_axis_order(axes: str) -> list[int]:
    """Returns the permutation that puts the `b` axes first, then the `i` axes, then the `o`."""
    return sorted(range(len(axes)), key=lambda axis: axes[axis])  # The letters sort as b, i, o.


def matrices_shape(shape: tuple[int, ...], axes: str) -> tuple[int, ...]:
    """Returns the shape that `to_matrices` gives to a leaf of this shape."""
    stack, rows, columns = (
        [size for size, letter in zip(shape, axes, strict=True) if letter == wanted]
        for wanted in "bio"
    )
    return (*stack, *(math.prod(sizes) for sizes in (rows, columns) if sizes))


def to_matrices(x: Array, axes: str) -> Array:
    """`x` with its `b` axes first, then one axis of rows, if it has an `i`, and one of columns."""
    return jnp.transpose(x, _matrix_axis_order(axes)).reshape(matrices_shape(x.shape, axes))


def from_matrices(matrices: Array, axes: str, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_matrices`, for a leaf of this shape."""
    order = _matrix_axis_order(axes)
    return matrices.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
