"""Sums over a whole tree: its norm, clipping by that, and what is not finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from . import workarounds
from .arrays import is_inexact, is_key, real_dtype, sqrt, square, widen
from .checks import check_nonnegative
from .leaves import as_arrays, is_rows
from .paths import leaf_paths
from .types import Array, AxisName, Scalar, Updates


def _total(sums: list[Array], axis_name: AxisName) -> Array:
    """Adds sums over the leaves, and over the shards along `axis_name`."""
    if axis_name is not None:
        for axis in axis_name if isinstance(axis_name, tuple) else (axis_name,):
            # `shard_map` knows which leaves are only replicated: those count once.
            tracked = axis in workarounds.varying_axes(lax.axis_index(axis))
            split = [s for s in sums if not tracked or axis in workarounds.varying_axes(s)]
            whole = [s for s in sums if tracked and axis not in workarounds.varying_axes(s)]
            sums = [*lax.psum(split, axis), *whole]
    return functools.reduce(jnp.add, sums)


@jax.jit  # Traced once for each shape.
def _leaf_squares(x: Array, scale: Scalar) -> Array:
    return jnp.sum(square(widen(x) * scale))


@jax.jit
def _rescale(x: Array, scale: Array, factor: Array) -> Array:
    return (widen(x) * scale * factor).astype(x.dtype)


def _sum_of_squares(leaves: list[Array], scale: Scalar = 1, axis_name: AxisName = None) -> Array:
    sums = [_leaf_squares(x, scale) for x in leaves]
    return _total(sums, axis_name) if sums else jnp.zeros((), jnp.float32)


def _sum_each(parts: list[Array]) -> list[Array]:
    """The sum of each of these arrays, which have one shape, in a single reduction."""
    zeros = [jnp.zeros((), part.dtype) for part in parts]
    return lax.reduce(parts, zeros, functools.partial(jax.tree.map, lax.add), range(parts[0].ndim))


def _shift(dtype: Any) -> float:
    """A power of two that brings the square of any huge or tiny number within range."""
    return 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)


def _with_retry(leaves: list[Array], axis_name: AxisName) -> tuple[Array, Array]:
    """A plain sum, in a loop that runs again only if that overflows or underflows."""
    zero = jnp.zeros_like(_sum_of_squares(leaves, 1, axis_name))
    shift = _shift(zero.dtype)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, _, scale = carry
        total = _sum_of_squares(leaves, scale, axis_name)
        retry = jnp.where(jnp.isinf(total), 1 / shift, jnp.where(total < 2**10 / shift, shift, 1))
        return total, scale, jnp.where(scale == 1, retry, scale)

    # The carry is the sum, the scale that it was made with, and the scale to try next.
    first = zero, zero, zero + 1
    total, scale, _ = lax.while_loop(
        lambda c: workarounds.unbatch_predicate(c[1] != c[2])[0], attempt, first
    )
    return total, scale


@functools.partial(jax.jit, static_argnums=1)
def _squares_by_size(x: Array, dtype: Any) -> list[Array]:
    """The sums of squares of the tiny, middling and huge elements, each at its own scale."""
    shift, size = _shift(dtype), jnp.abs(widen(x)).astype(dtype)
    tiny, huge = size < shift**-0.5, size > shift**0.5
    squares = square(size * jnp.where(tiny, shift, jnp.where(huge, 1 / shift, 1)))
    parts = [jnp.where(among, squares, 0) for among in (tiny, ~(tiny | huge), huge)]
    # One reduction, since a GPU would finish three with a kernel for each.
    return _sum_each(parts)


def _in_one_pass(leaves: list[Array], axis_name: AxisName) -> tuple[Array, Array]:
    """Three sums at once (Blue, 1978): more arithmetic, but no loop and no overflow."""
    dtype = jnp.result_type(jnp.float32, *{real_dtype(x.dtype) for x in leaves})
    columns = zip(*(_squares_by_size(x, dtype) for x in leaves), strict=True)
    total, middling, huge = (_total(list(column), axis_name) for column in columns)
    scale = jnp.asarray(_shift(dtype), dtype)
    for larger, its_scale in ((middling, 1), (huge, 1 / _shift(dtype))):
        new_scale = jnp.where(larger == 0, scale, its_scale)
        shrink = new_scale / scale
        total, scale = total * shrink * shrink + larger, new_scale
    return total, scale


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scaled_squares(leaves: list[Array], axis_name: AxisName) -> tuple[Array, Array]:
    """`(total, scale)`: the sum of squares of `leaves * scale`, safely within range."""
    if not leaves:
        return jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32)
    one_pass = functools.partial(_in_one_pass, axis_name=axis_name)
    # Run eagerly, an attempt that overflows would set off `jax_debug_infs`.
    if jax.config.values["jax_disable_jit"]:
        return one_pass(leaves)
    # A loop makes the host wait for an accelerator, where arithmetic is nearly free.
    retry = functools.partial(_with_retry, axis_name=axis_name)
    return lax.platform_dependent(leaves, cpu=retry, default=one_pass)


@_scaled_squares.defjvp
def _scaled_squares_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> Any:
    total, scale = _scaled_squares(*primals, axis_name)
    _, slope = jax.jvp(lambda xs: _sum_of_squares(xs, scale, axis_name), primals, tangents)
    return (total, scale), (slope, jnp.zeros_like(scale))


@functools.partial(jax.jit, static_argnums=1)
def _norm(leaves: list[Array], axis_name: AxisName) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        floats = [x if is_inexact(x.dtype) else x.astype(jnp.float32) for x in leaves]
        total, scale = _scaled_squares(floats, axis_name)
        return sqrt(total) / scale


@functools.partial(jax.jit, static_argnums=2)
def _clip_leaves(leaves: list[Array], max_norm: Scalar, axis_name: AxisName = None) -> list[Array]:
    with jax.numpy_dtype_promotion("standard"):
        total, scale = _scaled_squares(leaves, axis_name)
        root = sqrt(total)
        # The norm itself may overflow, so the scale goes to whichever side it makes smaller.
        over = root / jnp.maximum(scale, 1) > max_norm * jnp.minimum(scale, 1)
        # Two factors, since their product may be too small for a float.
        scale = jnp.where(over, scale, 1)
        factor = jnp.where(over, max_norm, 1) / jnp.where(over, root, 1)
        return [_rescale(x, scale, factor) for x in leaves]


@jax.jit  # Traced once for each shape.
def _count_not_finite(g: Array) -> Array:
    def in_two_sums(g: Array) -> Array:
        """For a sum of one operand, a CPU would first store an array of the gradient's size."""
        parts = [x.astype(jnp.int32) for x in (jnp.isnan(g), jnp.isinf(g) & ~jnp.isnan(g))]
        return lax.add(*_sum_each(parts))

    return lax.platform_dependent(
        widen(g), cpu=in_two_sums, default=lambda g: jnp.sum(~jnp.isfinite(g), dtype=jnp.int32)
    )


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    values, tree_def = jax.tree.flatten(tree, is_leaf=is_rows)
    if found := [n for n, value in enumerate(values) if is_rows(value)]:
        raise TypeError(
            f"{leaf_paths(tree_def)[found[0]]} is rows(...), whose repeats and padding only the "
            "optimizer can tell: use the wrappers clipped, monitored or guarded"
        )
    return values, tree_def


def _floats(tree: Any) -> list[Array]:
    return [jnp.asarray(x) for x in _flatten(tree)[0] if is_inexact(jnp.result_type(x))]


def count_not_finite(tree: Any) -> Array:
    """How many elements of `tree` are NaN or infinite, with no array of their size."""
    return sum(map(_count_not_finite, _floats(tree)), jnp.int32(0))


def squared_norm(tree: Any) -> Array:
    """The plain sum of squares of the floats in `tree`. Unlike `l2_norm`, it may overflow."""
    return _sum_of_squares(_floats(tree))


def _leaves(tree: Any) -> tuple[list[Array], Any]:
    values, tree_def = _flatten(tree)
    return as_arrays(values, lambda: leaf_paths(tree_def), "the leaf"), tree_def


def l2_norm(tree: Any, axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all the leaves of `tree` together, in float32 at least.

    Inside `shard_map` or `pmap`, `axis_name` adds up the shards along that axis.

    >>> print(minopt.l2_norm({"a": 3e20, "b": 4e20}))
    5e+20
    """
    leaves, _ = _leaves(tree)
    return _norm([x for x in leaves if x.dtype != jax.dtypes.float0 and not is_key(x)], axis_name)


def clip_grads(grad_tree: Updates, max_norm: Scalar, axis_name: AxisName = None) -> Updates:
    """`grad_tree` scaled down to a norm of at most `max_norm`.

    Each leaf keeps its dtype, integer leaves are passed over, and a gradient that is not
    finite stays so. `axis_name` is as in `l2_norm`.

    >>> print(minopt.clip_grads(jnp.array([6.0, 8.0]), 5.0))
    [3. 4.]
    """
    check_nonnegative(max_norm=max_norm)
    leaves, tree_def = _leaves(grad_tree)
    clipped = iter(_clip_leaves([x for x in leaves if is_inexact(x.dtype)], max_norm, axis_name))
    return tree_def.unflatten(next(clipped) if is_inexact(x.dtype) else x for x in leaves)
