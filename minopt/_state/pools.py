"""Splits out thousands of small leaves outside `jit`, without compiling for each of them.

XLA takes milliseconds to compile each result of a program. So the shared buffers are concatenated
into one array, a "pool". A short program then slices leaves out of it, and is called many times
with different offsets.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array
from . import flat

# Pools are used only above this many leaves. Up to here, a plain split compiles in two seconds, and
# then runs a little faster.
MIN_LEAVES = 1024
# The largest mean size of a pooled buffer's leaves. The pool is one more copy, which up to this
# size costs little beside making an array for each leaf.
MEAN_SIZE_LIMIT = 1024
_LEAVES_PER_CALL = 256  # A call's overhead is about that of a few leaves.


class SliceProgram(NamedTuple):
    """One compiled program that slices leaves out of a pool, with the offsets for each call."""

    shapes: tuple[flat.Shape, ...]  # Of the results of each call.
    starts: np.ndarray  # `starts[call, result]` is an offset in the pool.
    leaves: list[list[int]]  # `leaves[call][result]` is the index of a leaf.


def plan(shapes: Mapping[int, flat.Shape]) -> list[SliceProgram]:
    """Returns programs that together slice out every leaf of a pool, given the shapes by index.

    All calls of a program return the same shapes, so it takes an equal share of each shape's leaves
    in each call. The remainder goes to the next program, which is called fewer times.
    """
    remaining: dict[flat.Shape, list[tuple[int, int]]] = {}
    start = 0
    for n, shape in shapes.items():
        remaining.setdefault(shape, []).append((n, start))
        start += math.prod(shape)
    programs, num_calls = [], max(len(shapes) // _LEAVES_PER_CALL, 1)
    while any(remaining.values()):
        call_shapes = tuple(
            shape for shape, rest in remaining.items() for _ in range(len(rest) // num_calls)
        )
        if call_shapes:
            rows = np.array(
                [[remaining[s].pop() for s in call_shapes] for _ in range(num_calls)], np.int32
            )
            programs.append(SliceProgram(call_shapes, rows[..., 1].copy(), rows[..., 0].tolist()))
        num_calls = max(num_calls // 8, 1)
    return programs


@functools.partial(jax.jit, static_argnums=3)
def _slice_leaves(
    pool: Array, starts: Array, call: Array, shapes: tuple[flat.Shape, ...]
) -> list[Array]:
    """Returns the arrays of these shapes that begin at the offsets `starts[call]` in the pool."""
    # This is `starts[call]`, written as arithmetic. XLA's CPU backend runs a program that has next
    # to no arithmetic synchronously, so the caller would wait for each call.
    row = jnp.where(jnp.arange(len(starts))[:, None] == call, starts, 0).max(0)
    offsets = flat.split(row, ((),) * len(shapes))  # So that equal shapes share a kernel.
    return [flat.piece(pool, *pair) for pair in zip(offsets, shapes, strict=True)]


def fill(values: list[Any], pool: Array, programs: list[SliceProgram]) -> None:
    """Runs the programs, and writes each leaf of the pool into `values` at that leaf's index."""
    for shapes, starts, leaves in programs:
        for call, positions in enumerate(leaves):
            for n, x in zip(positions, _slice_leaves(pool, starts, call, shapes), strict=True):
                values[n] = x
