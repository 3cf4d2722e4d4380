"""Runs a function of one matrix on many, and chooses how."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import workarounds
from .arrays import is_explicitly_sharded
from .jaxprs import FACTORIZATIONS, uses_any
from .owners import (
    Arrays,
    Function,
    Shape,
    map_as_one_stack,
    map_on_owners,
    map_with_automatic_axes,
    mesh_of,
    with_fallback_under_transforms,
)
from .types import Array

K = TypeVar("K", bound=Hashable)

# With more devices than this for each matrix, most owners would work on padding.
MAX_DEVICES_A_MATRIX = 4
# A CPU compiles each work anew. From this many of one shape, a loop is worth its copies.
MANY_WORKS = 16


def map_matrices(
    function: Callable[..., Any],
    works: Mapping[K, Any],
    *,
    stack_axes: Mapping[K, int] | None = None,
) -> dict[K, Any]:
    """`function` of each matrix of each work, with the results stacked as the matrices were.

    A work is an array, or a tuple of arguments, which may be trees. The last two axes of its
    first array are a matrix, and those before are a stack. Its other arrays begin with that
    stack, or are scalars, which the stack shares. What is no array is passed as it is. Put
    traced values in the work: on an explicit mesh, `function` may not close over them.

    On a mesh, each device gets whole matrices of its own, and a result is sharded like the array
    in the same place of the work, if it has that shape. Under `vmap`, `grad`, `shard_map` or
    `pmap`, or with few matrices of a shape, nothing is moved.

    Args:
        stack_axes: for each work, how many axes are the stack, if not all but two.

    >>> works = {"layers": jnp.ones((3, 2, 2)), "head": jnp.ones((4, 4))}
    >>> print(*minopt.kit.ops.map_matrices(jnp.trace, works).values())
    [2. 2. 2.] 4.0
    """
    groups: dict[Any, dict[K, Arrays]] = {}
    for key, work in works.items():
        leaves, structure = jax.tree.flatten(work if isinstance(work, tuple) else (work,))
        arrays = [jnp.asarray(x) for x in leaves if _is_array(x)]
        static = tuple(None if _is_array(x) else (x, type(x)) for x in leaves)
        stack = _stack(key, arrays, None if stack_axes is None else stack_axes[key])
        types = tuple((x.shape, x.dtype) for x in arrays)
        groups.setdefault((structure, static, stack, types, mesh_of(arrays)), {})[key] = arrays
    results: dict[K, Any] = {}
    for (structure, static, stack, *_), group in groups.items():
        of_arrays = jax.jit(functools.partial(_call, function, structure, static))
        results |= zip(group, _map_group(of_arrays, stack, list(group.values())), strict=True)
    return {key: results[key] for key in works}


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.number)


def _call(function: Function, structure: Any, static: tuple[Any, ...], *arrays: Array) -> Any:
    rest = iter(arrays)
    return function(*structure.unflatten(next(rest) if x is None else x[0] for x in static))


def _stack(key: Hashable, arrays: Arrays, axes: int | None) -> Shape:
    shapes = [x.shape for x in arrays]
    if not shapes or len(shapes[0]) < (2 if axes is None else axes):
        raise ValueError(f"the work {key!r} must begin with matrices, but has the shapes {shapes}")
    stack = shapes[0][: -2 if axes is None else axes]
    if any(shape and shape[: len(stack)] != stack for shape in shapes):
        raise ValueError(
            f"each array of the work {key!r} must begin with the axes {stack}, or be a scalar, "
            f"but their shapes are {shapes}"
        )
    return stack


def _map_group(function: Function, stack: Shape, works: list[Arrays]) -> list[Any]:
    """The results of works that have equal shapes."""
    one = [
        jax.ShapeDtypeStruct(x.shape[len(stack) :], x.dtype, weak_type=jax.typeof(x).weak_type)
        for x in works[0]
    ]
    trace, result = jax.make_jaxpr(function, return_shape=True)(*one)
    if uses_any(trace, FACTORIZATIONS):  # That is slow to compile, so one call serves all works.
        each: Function = functools.partial(workarounds.vmap_without_batches_on_cpu, function)
        in_place = functools.partial(map_as_one_stack, each, stack)
    else:
        each = jax.vmap(function)
        way = _looped_on_cpu if len(works) >= MANY_WORKS else _apart
        in_place = functools.partial(way, function, stack)
    if any(map(is_explicitly_sharded, jax.tree.leaves(works))):
        in_place = functools.partial(map_with_automatic_axes, in_place, stack, result)
    mesh, count = mesh_of(works[0]), len(works) * math.prod(stack)
    few = mesh is None or min(count, mesh.size) < 2 or mesh.size > MAX_DEVICES_A_MATRIX * count
    if few or trace.effects:  # A print or a check must not see the padding.
        return in_place(works)
    dealt = functools.partial(map_on_owners, each, stack)
    if mesh.explicit_axes:
        dealt = functools.partial(map_with_automatic_axes, dealt, stack, result)
    return jax.jit(functools.partial(with_fallback_under_transforms, dealt, in_place))(works)


def _in_turn(function: Function, *arrays: Array) -> Any:
    return lax.map(lambda one: function(*one), arrays)


def _looped_on_cpu(function: Function, stack: Shape, works: list[Arrays]) -> list[Any]:
    looped = functools.partial(map_as_one_stack, functools.partial(_in_turn, function), stack)
    apart = functools.partial(_apart, function, stack)
    return lax.platform_dependent(works, cpu=looped, default=apart)


def _apart(function: Function, stack: Shape, works: list[Arrays]) -> list[Any]:
    """Each work by itself, which copies nothing."""
    for _ in stack:
        function = jax.vmap(function, [0 if x.ndim else None for x in works[0]])
    return [function(*arrays) for arrays in works]
