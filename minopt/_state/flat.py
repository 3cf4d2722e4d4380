"""Joins arrays into one flat buffer and splits them out again.

Both work on the last axis, so a state may have leading axes from `vmap` or `scan`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base import workarounds
from .._base.arrays import is_traced
from .._base.types import Array

Shape = tuple[int, ...]


def _flat(xp: Any, array: Any, shape: Shape) -> Any:
    lead = array.shape[: array.ndim - len(shape)]
    return xp.reshape(array, (*lead, math.prod(shape)))


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(arrays: list[Array], shapes: tuple[Shape, ...]) -> Array:
    rows = [_flat(lax, *pair) for pair in zip(arrays, shapes, strict=True)]
    return lax.concatenate(rows, rows[0].ndim - 1)


def join(arrays: Sequence[Any], shapes: tuple[Shape, ...]) -> Array:
    if any(is_traced(a) or getattr(a, "committed", False) for a in arrays):
        return _concatenate(list(arrays), shapes)
    # Nothing ties these to a device, and on the host there is nothing to compile.
    return jnp.asarray(join_on_host(arrays, shapes))


def join_on_host(arrays: Sequence[Any], shapes: tuple[Shape, ...]) -> np.ndarray:
    rows = [_flat(np, np.asarray(a), s) for a, s in zip(arrays, shapes, strict=True)]
    return np.concatenate(rows, axis=-1)


@functools.partial(jax.jit, static_argnums=2)
def piece(buffer: Array, start: Any, shape: Shape) -> Array:
    row = lax.dynamic_slice_in_dim(
        buffer, start, math.prod(shape), axis=-1, allow_negative_indices=False
    )
    return row.reshape(buffer.shape[:-1] + shape)


@functools.partial(jax.jit, static_argnums=3)  # Traced once for each shape.
def _piece_at_sum(buffer: Array, high: Array, low: Array, shape: Shape) -> Array:
    return piece(buffer, high[0] + low[0], shape)


def _hidden_pieces(buffer: Array, starts: list[int], shapes: tuple[Shape, ...]) -> list[Array]:
    """Returns the arrays in `buffer`, sliced at offsets that XLA cannot see."""
    return [
        _piece_at_sum(buffer, high, low, shape)
        for (high, low), shape in zip(workarounds.hide_offsets(starts), shapes, strict=True)
    ]


def split(buffer: Any, shapes: tuple[Shape, ...]) -> list[Any]:
    """The arrays in `buffer`, which may also be a NumPy array or only a shape and dtype."""
    lead = buffer.shape[:-1]
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    starts = [0, *ends[:-1]]

    def pieces(buffer: Array) -> list[Array]:
        return [piece(buffer, np.int32(n), s) for n, s in zip(starts, shapes, strict=True)]

    if is_traced(buffer):
        on_cpu = functools.partial(_hidden_pieces, starts=starts, shapes=shapes)
        return lax.platform_dependent(buffer, cpu=on_cpu, default=pieces)
    if isinstance(buffer, jax.Array):
        return pieces(buffer)
    if isinstance(buffer, np.ndarray):
        rows = np.split(buffer, ends[:-1], axis=-1)
        return [row.reshape(lead + s) for row, s in zip(rows, shapes, strict=True)]
    return [jax.ShapeDtypeStruct(lead + shape, buffer.dtype) for shape in shapes]
