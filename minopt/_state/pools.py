"""Splits out thousands of small leaves without `jit`, and without compiling for each of them.

XLA takes milliseconds to compile each result of a program. So the shared buffers are joined
into a pool, and a short program cuts it up in rounds, at other offsets each time.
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

# This many leaves compile in two seconds as they are, and then run a little faster.
LEAST_LEAVES = 1024
# The pool is one more copy, which costs little beside making an array of up to this size.
MEAN_SIZE_LIMIT = 1024
_ROUND = 256  # Leaves. A call costs as much as a few of them.


class Rounds(NamedTuple):
    """One program's work, with a row of offsets and of leaves for each call."""

    shapes: tuple[flat.Shape, ...]
    starts: np.ndarray
    leaves: list[list[int]]


def plan(shapes: Mapping[int, flat.Shape]) -> list[Rounds]:
    """The programs for a pool of these leaves. Later ones take what the first leaves over."""
    waiting: dict[flat.Shape, list[tuple[int, int]]] = {}
    start = 0
    for n, shape in shapes.items():
        waiting.setdefault(shape, []).append((n, start))
        start += math.prod(shape)
    programs, calls = [], max(len(shapes) // _ROUND, 1)
    while any(waiting.values()):
        each = tuple(shape for shape, rest in waiting.items() for _ in range(len(rest) // calls))
        if each:
            rows = np.array([[waiting[s].pop() for s in each] for _ in range(calls)], np.int32)
            programs.append(Rounds(each, rows[..., 1].copy(), rows[..., 0].tolist()))
        calls = max(calls // 8, 1)
    return programs


@functools.partial(jax.jit, static_argnums=3)
def _cut(pool: Array, starts: Array, call: Array, shapes: tuple[flat.Shape, ...]) -> list[Array]:
    # Not an index: with next to no arithmetic, a CPU runs a program while its caller waits.
    row = jnp.where(jnp.arange(len(starts))[:, None] == call, starts, 0).max(0)
    offsets = flat.split(row, ((),) * len(shapes))  # So that equal shapes share a kernel.
    return [flat.piece(pool, *pair) for pair in zip(offsets, shapes, strict=True)]


def fill(values: list[Any], pool: Array, programs: list[Rounds]) -> None:
    """Puts each leaf of the pool at its position in `values`."""
    for shapes, starts, leaves in programs:
        for call, positions in enumerate(leaves):
            for n, x in zip(positions, _cut(pool, starts, call, shapes), strict=True):
                values[n] = x
