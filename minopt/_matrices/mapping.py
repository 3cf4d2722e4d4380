"""Applies a function of one matrix to many matrices: by `vmap`, in a loop, or across a mesh.

A *group* is a list of entries of `map_matrices` that have equal shapes and dtypes, each flattened
to a list of arrays. `stack` is the shape of the leading axes, which index an entry's matrices.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._numerics import workarounds
from .._numerics.arrays import is_explicitly_sharded
from .._numerics.jaxprs import FACTORIZATIONS, uses_any
from .._numerics.types import Array
from . import owners
from .owners import Arrays, Function, Shape

K = TypeVar("K", bound=Hashable)

# With more devices than this for each matrix, most devices would only compute padding.
MAX_DEVICES_PER_MATRIX = 4
# XLA's CPU backend compiles each leaf's program separately. From this many leaves of one shape on,
# we stack them and loop instead, although that copies them.
MIN_LEAVES_TO_LOOP = 16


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
    # Entries that differ only in the values of their arrays are traced once, and mapped together.
    groups: dict[Any, dict[K, Arrays]] = {}
    for key, entry in works.items():
        leaves, structure = jax.tree.flatten(entry if isinstance(entry, tuple) else (entry,))
        arrays = [jnp.asarray(x) for x in leaves if _is_array(x)]
        static = tuple(None if _is_array(x) else (x, type(x)) for x in leaves)
        stack = _stack_shape(key, arrays, None if stack_axes is None else stack_axes[key])
        types = tuple((x.shape, x.dtype) for x in arrays)
        signature = structure, static, stack, types, owners.mesh_of(arrays)
        groups.setdefault(signature, {})[key] = arrays
    results: dict[K, Any] = {}
    for (structure, static, stack, *_), group in groups.items():
        jitted = jax.jit(functools.partial(_call_with_static_leaves, function, structure, static))
        results |= zip(group, _map_group(jitted, stack, list(group.values())), strict=True)
    return {key: results[key] for key in works}


def _is_array(x: Any) -> bool:
    """Returns whether `x` is mapped over as an array. Any other leaf is passed as a constant."""
    return isinstance(x, jax.Array | np.ndarray | np.number)


def _call_with_static_leaves(
    function: Function, structure: Any, static: tuple[Any, ...], *arrays: Array
) -> Any:
    """Calls `function` on arguments that are put together again from arrays and static leaves.

    `static` has an item for each leaf of `structure`: `(value, type)` for a leaf that is no array,
    and None where the next of `arrays` belongs.
    """
    remaining = iter(arrays)
    leaves = (next(remaining) if entry is None else entry[0] for entry in static)
    return function(*structure.unflatten(leaves))


def _stack_shape(key: Hashable, arrays: Arrays, axes: int | None) -> Shape:
    """Returns the shape of the leading axes that index one entry's matrices.

    These are the first `axes` axes of its first array, or by default all but the last two. It
    raises a `ValueError` unless every other array begins with them too, or is a scalar.
    """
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


def _map_group(function: Function, stack: Shape, group: list[Arrays]) -> list[Any]:
    """Returns the stacked results of `function` for each entry of a group, and chooses how.

    On a mesh with enough matrices for its devices, each device gets whole matrices to compute.
    Otherwise, and under `vmap` or `grad`, they are computed in place, wherever they are.
    """
    matrix_types = [
        jax.ShapeDtypeStruct(x.shape[len(stack) :], x.dtype, weak_type=jax.typeof(x).weak_type)
        for x in group[0]
    ]
    trace, result_shapes = jax.make_jaxpr(function, return_shape=True)(*matrix_types)
    if uses_any(trace, FACTORIZATIONS):
        # A factorization is slow to compile, so one call serves the whole group.
        batched: Function = functools.partial(workarounds.vmap_without_batches_on_cpu, function)
        in_place = functools.partial(owners.map_as_one_stack, batched, stack)
    else:
        batched = jax.vmap(function)
        strategy = _map_in_loop_on_cpu if len(group) >= MIN_LEAVES_TO_LOOP else _map_separately
        in_place = functools.partial(strategy, function, stack)
    if any(map(is_explicitly_sharded, jax.tree.leaves(group))):
        in_place = functools.partial(owners.map_with_automatic_axes, in_place, stack, result_shapes)
    mesh, count = owners.mesh_of(group[0]), len(group) * math.prod(stack)
    not_worth_moving = min(count, mesh.size) < 2 or mesh.size > MAX_DEVICES_PER_MATRIX * count
    if not_worth_moving or trace.effects:  # A print or a check must not see the padding.
        return in_place(group)
    on_owners = functools.partial(owners.map_on_owners, batched, stack)
    if mesh.explicit_axes:
        on_owners = functools.partial(
            owners.map_with_automatic_axes, on_owners, stack, result_shapes
        )
    run = functools.partial(owners.with_fallback_under_transforms, on_owners, in_place)
    return jax.jit(run)(group)


def _map_in_loop_on_cpu(function: Function, stack: Shape, group: list[Arrays]) -> list[Any]:
    """Maps `function` over a group: in one loop on a CPU, and entry by entry elsewhere.

    A CPU then compiles `function` once rather than once for each entry.
    """
    sequentially = functools.partial(workarounds.map_in_loop, function)
    looped = functools.partial(owners.map_as_one_stack, sequentially, stack)
    separately = functools.partial(_map_separately, function, stack)
    return lax.platform_dependent(group, cpu=looped, default=separately)


def _map_separately(function: Function, stack: Shape, group: list[Arrays]) -> list[Any]:
    """Maps `function` over each entry of a group with its own `vmap`, so that nothing is copied."""
    for _ in stack:
        function = jax.vmap(function, [0 if x.ndim else None for x in group[0]])
    return [function(*arrays) for arrays in group]
