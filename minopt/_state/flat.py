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

from .._numerics import workarounds
from .._numerics.arrays import is_traced
from .._numerics.types import Array

Shape = tuple[int, ...]


def _ravel(xp: Any, array: Any, shape: Shape) -> Any:
    """Returns `array` with its trailing axes, which have this `shape`, flattened into one.

    `xp` is the module that does the reshape: `numpy` or `lax`.
    """
    batch_shape = array.shape[: array.ndim - len(shape)]
    return xp.reshape(array, (*batch_shape, math.prod(shape)))


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(arrays: list[Array], shapes: tuple[Shape, ...]) -> Array:
    """Returns the arrays flattened and joined end to end, by one compiled program."""
    rows = [_ravel(lax, *pair) for pair in zip(arrays, shapes, strict=True)]
    return lax.concatenate(rows, rows[0].ndim - 1)


def join(arrays: Sequence[Any], shapes: tuple[Shape, ...]) -> Array:
    """Returns one buffer that holds the arrays end to end. `shapes` leave out any batch axes.

    Tracers and arrays that are committed to a device are joined by JAX, and others by NumPy.
    """
    if any(is_traced(array) or getattr(array, "committed", False) for array in arrays):
        return _concatenate(list(arrays), shapes)
    # Nothing ties these to a device, and on the host there is nothing to compile.
    return jnp.asarray(join_on_host(arrays, shapes))


def join_on_host(arrays: Sequence[Any], shapes: tuple[Shape, ...]) -> np.ndarray:
    """Returns what `join` does, but as a NumPy array, so that nothing is compiled."""
    rows = [_ravel(np, np.asarray(x), shape) for x, shape in zip(arrays, shapes, strict=True)]
    return np.concatenate(rows, axis=-1)


@functools.partial(jax.jit, static_argnums=2)
def piece(buffer: Array, start: Any, shape: Shape) -> Array:
    """Returns the array of this shape that begins at the offset `start` in `buffer`."""
    row = lax.dynamic_slice_in_dim(
        buffer, start, math.prod(shape), axis=-1, allow_negative_indices=False
    )
    return row.reshape(buffer.shape[:-1] + shape)


@functools.partial(jax.jit, static_argnums=3)  # Traced once for each shape.
def _piece_at_sum(buffer: Array, high: Array, low: Array, shape: Shape) -> Array:
    """Returns the `piece` at offset `high[0] + low[0]`, a pair from `workarounds.hide_offsets`."""
    return piece(buffer, high[0] + low[0], shape)


def _split_at_hidden_offsets(
    buffer: Array, starts: list[int], shapes: tuple[Shape, ...]
) -> list[Array]:
    """Returns the arrays in `buffer`, sliced at offsets that XLA cannot see.

    On a CPU, this lets leaves of equal shape share one compiled kernel.
    """
    return [
        _piece_at_sum(buffer, high, low, shape)
        for (high, low), shape in zip(workarounds.hide_offsets(starts), shapes, strict=True)
    ]


def split(buffer: Any, shapes: tuple[Shape, ...]) -> list[Any]:
    """Returns the arrays of these shapes that lie in `buffer`. This is the inverse of `join`.

    `buffer` may also be a NumPy array or a `ShapeDtypeStruct`, and then so are the results.
    """
    batch_shape = buffer.shape[:-1]
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    starts = [0, *ends[:-1]]

    def split_on_device(buffer: Array) -> list[Array]:
        return [
            piece(buffer, np.int32(start), shape)
            for start, shape in zip(starts, shapes, strict=True)
        ]

    if is_traced(buffer):
        on_cpu = functools.partial(_split_at_hidden_offsets, starts=starts, shapes=shapes)
        return lax.platform_dependent(buffer, cpu=on_cpu, default=split_on_device)
    if isinstance(buffer, jax.Array):
        return split_on_device(buffer)
    if isinstance(buffer, np.ndarray):
        rows = np.split(buffer, ends[:-1], axis=-1)
        return [row.reshape(batch_shape + shape) for row, shape in zip(rows, shapes, strict=True)]
    return [jax.ShapeDtypeStruct(batch_shape + shape, buffer.dtype) for shape in shapes]
