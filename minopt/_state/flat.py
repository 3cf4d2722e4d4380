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
def _piece(buffer: Array, start: Any, shape: Shape) -> Array:
    """Returns the array of this shape that begins at the offset `start` in `buffer`."""
    size = math.prod(shape)
    row = lax.dynamic_slice_in_dim(buffer, start, size, axis=-1, allow_negative_indices=False)
    return row.reshape(buffer.shape[:-1] + shape)


@functools.partial(jax.jit, static_argnums=3)  # Traced once for each shape.
def _piece_at_sum(buffer: Array, high: Array, low: Array, shape: Shape) -> Array:
    """Returns the `_piece` at offset `high[0] + low[0]`, a pair from `workarounds.hide_offsets`."""
    return _piece(buffer, high[0] + low[0], shape)


def _starts(shapes: Sequence[Shape]) -> list[int]:
    """Returns the offset of each array, when arrays of these shapes lie end to end."""
    return list(itertools.accumulate(map(math.prod, shapes[:-1]), initial=0))


def split(buffer: Any, shapes: tuple[Shape, ...]) -> list[Any]:
    """Returns the arrays of these shapes that lie in `buffer`. This is the inverse of `join`.

    `buffer` may also be a NumPy array or a `ShapeDtypeStruct`, and then so are the results.
    """
    batch_shape, starts = buffer.shape[:-1], _starts(shapes)

    def at_offsets(buffer: Array) -> list[Array]:
        return [_piece(buffer, np.int32(n), shape) for n, shape in zip(starts, shapes, strict=True)]

    def at_hidden_offsets(buffer: Array) -> list[Array]:
        """On a CPU, offsets that XLA cannot see let leaves of equal shape share one kernel."""
        terms = zip(workarounds.hide_offsets(starts), shapes, strict=True)
        return [_piece_at_sum(buffer, high, low, shape) for (high, low), shape in terms]

    if is_traced(buffer):
        return lax.platform_dependent(buffer, cpu=at_hidden_offsets, default=at_offsets)
    if isinstance(buffer, jax.Array):
        return at_offsets(buffer)
    if isinstance(buffer, np.ndarray):
        rows = np.split(buffer, starts[1:], axis=-1)
        return [row.reshape(batch_shape + shape) for row, shape in zip(rows, shapes, strict=True)]
    return [jax.ShapeDtypeStruct(batch_shape + shape, buffer.dtype) for shape in shapes]


@functools.partial(jax.jit, static_argnums=2)
def _pieces(buffer: Array, starts: Array, shapes: tuple[Shape, ...]) -> list[Array]:
    """Returns the `_piece` of each of these shapes, at its offset in `starts`."""
    offsets = split(starts, ((),) * len(shapes))  # Unlike indexing, this lets kernels be shared.
    return [_piece(buffer, start, shape) for start, shape in zip(offsets, shapes, strict=True)]


def split_in_rounds(buffers: list[Array], shapes: list[Shape]) -> list[Array]:
    """Returns the arrays that lie in these buffers, for thousands of them outside `jit`.

    A call for each array would be slow to run, and one call for all would be slow to compile. So
    one short program is called in rounds, each of which takes an equal share of every shape.
    """
    by_shape: dict[Shape, list[int]] = {}
    for n, shape in enumerate(shapes):
        by_shape.setdefault(shape, []).append(n)
    rounds = math.ceil(len(shapes) / max(128, 2 * len(by_shape)))
    # A row for each round. Where the arrays of a shape run out, `resize` takes some again.
    table = np.hstack([np.resize(x, (rounds, -(-len(x) // rounds))) for x in by_shape.values()])
    joined = _concatenate(buffers, tuple(x.shape[-1:] for x in buffers))
    starts, row_shapes = np.array(_starts(shapes), np.int32), tuple(shapes[n] for n in table[0])
    pieces = [x for row in table for x in _pieces(joined, starts[row], row_shapes)]
    return [pieces[n] for n in np.unique(table, return_index=True)[1].tolist()]
