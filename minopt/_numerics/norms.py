"""Reductions over a whole pytree: its norm, clipping by that norm, and counting NaNs and infs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from . import workarounds
from .arrays import is_inexact, is_key, real_dtype, reduce_each, sqrt, square, widen
from .checks import check_nonnegative
from .leaves import as_arrays, is_rows
from .paths import leaf_names
from .types import Array, AxisName, Scalar, Updates


def _sum_over_leaves_and_shards(sums: list[Array], axis_name: AxisName) -> Array:
    """Returns the total of the leaves' `sums`, added over the shards along `axis_name` too."""
    if axis_name is not None:
        for axis in axis_name if isinstance(axis_name, tuple) else (axis_name,):
            # `shard_map` knows which leaves are only replicated: those count once.
            is_tracked = axis in workarounds.varying_axes(lax.axis_index(axis))
            sharded = [s for s in sums if not is_tracked or axis in workarounds.varying_axes(s)]
            replicated = [s for s in sums if is_tracked and axis not in workarounds.varying_axes(s)]
            sums = [*lax.psum(sharded, axis), *replicated]
    return functools.reduce(jnp.add, sums)


@jax.jit  # Traced once for each shape.
def _leaf_sum_of_squares(x: Array, scale: Scalar) -> Array:
    """Returns the sum of the squared moduli of `x * scale`, in float32 at least."""
    return jnp.sum(square(widen(x) * scale))


@jax.jit
def _rescale(x: Array, scale: Array, factor: Array) -> Array:
    """Returns `x * scale * factor`, computed in float32 at least and cast to the dtype of `x`."""
    return (widen(x) * scale * factor).astype(x.dtype)


def _sum_of_squares(leaves: list[Array], scale: Scalar = 1, axis_name: AxisName = None) -> Array:
    """Returns the sum of squares of all `leaves` times `scale`, with no guard against overflow."""
    sums = [_leaf_sum_of_squares(x, scale) for x in leaves]
    return _sum_over_leaves_and_shards(sums, axis_name) if sums else jnp.zeros((), jnp.float32)


def _rescaling_factor(dtype: Any) -> float:
    """Returns a large power of two, which keeps squares within the range of `dtype`.

    Huge numbers are divided by it before they are squared, and tiny ones are multiplied by it.
    """
    return 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)


def _squares_with_retry(leaves: list[Array], axis_name: AxisName) -> tuple[Array, Array]:
    """Returns the `(total, scale)` of `_scaled_sum_of_squares`, in the way that suits a CPU.

    It takes the plain sum of squares, and sums again at another scale only if that overflows or is
    so small that it may have underflowed.
    """
    zero = jnp.zeros_like(_sum_of_squares(leaves, 1, axis_name))
    factor = _rescaling_factor(zero.dtype)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, _, scale = carry
        total = _sum_of_squares(leaves, scale, axis_name)
        overflowed, is_tiny = jnp.isinf(total), total < 2**10 / factor
        next_scale = jnp.where(overflowed, 1 / factor, jnp.where(is_tiny, factor, 1))
        return total, scale, jnp.where(scale == 1, next_scale, scale)

    def has_new_scale(carry: tuple[Array, Array, Array]) -> Array:
        _, scale, next_scale = carry
        return workarounds.unbatch_predicate(scale != next_scale)[0]

    # The carry is the sum, the scale that it was made with, and the scale to try next.
    return lax.while_loop(has_new_scale, attempt, (zero, zero, zero + 1))[:2]


@functools.partial(jax.jit, static_argnums=1)
def _squares_by_size(x: Array, dtype: Any) -> list[Array]:
    """Returns three sums of squares: of the tiny, the middling and the huge elements of `x`.

    Tiny elements are first multiplied by `_rescaling_factor`, and huge ones are divided by it.
    """
    factor, size = _rescaling_factor(dtype), jnp.abs(widen(x)).astype(dtype)
    tiny, huge = size < factor**-0.5, size > factor**0.5
    squares = square(size * jnp.where(tiny, factor, jnp.where(huge, 1 / factor, 1)))
    # One reduction, since a GPU would finish three with a kernel for each.
    return reduce_each(lax.add, [jnp.where(m, squares, 0) for m in (tiny, ~(tiny | huge), huge)])


def _squares_in_one_pass(leaves: list[Array], axis_name: AxisName) -> tuple[Array, Array]:
    """Returns the `(total, scale)` of `_scaled_sum_of_squares`, in the way that suits a GPU or TPU.

    It sums tiny, middling and huge elements separately, each at a safe scale (Blue, 1978). That
    takes more arithmetic than a plain sum, but needs no loop and never overflows.
    """
    dtype = jnp.result_type(jnp.float32, *{real_dtype(x.dtype) for x in leaves})
    sums_by_size = zip(*(_squares_by_size(x, dtype) for x in leaves), strict=True)
    total, middling, huge = (
        _sum_over_leaves_and_shards(list(sums), axis_name) for sums in sums_by_size
    )
    # Start from the sum of the tiny elements, and move to the scale of each larger nonzero sum.
    scale = jnp.asarray(_rescaling_factor(dtype), dtype)
    for larger, scale_of_larger in ((middling, 1), (huge, 1 / _rescaling_factor(dtype))):
        new_scale = jnp.where(larger == 0, scale, scale_of_larger)
        shrink = new_scale / scale
        total, scale = total * shrink * shrink + larger, new_scale
    return total, scale


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scaled_sum_of_squares(leaves: list[Array], axis_name: AxisName) -> tuple[Array, Array]:
    """Returns `(total, scale)`, where `total` is the sum of squares of the leaves times `scale`.

    The scale is a power of two that keeps `total` from overflowing or underflowing. The leaves'
    norm is `sqrt(total) / scale`.
    """
    if not leaves:
        return jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32)
    one_pass = functools.partial(_squares_in_one_pass, axis_name=axis_name)
    # Run eagerly, an attempt that overflows would set off `jax_debug_infs`.
    if jax.config.values["jax_disable_jit"]:
        return one_pass(leaves)
    # A loop makes the host wait for an accelerator, where arithmetic is nearly free.
    retry = functools.partial(_squares_with_retry, axis_name=axis_name)
    return lax.platform_dependent(leaves, cpu=retry, default=one_pass)


@_scaled_sum_of_squares.defjvp
def _scaled_sum_of_squares_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> Any:
    """Differentiates the sum with its scale held constant, since a loop has no reverse mode."""
    total, scale = _scaled_sum_of_squares(*primals, axis_name)
    _, total_tangent = jax.jvp(lambda xs: _sum_of_squares(xs, scale, axis_name), primals, tangents)
    return (total, scale), (total_tangent, jnp.zeros_like(scale))


@functools.partial(jax.jit, static_argnums=1)
def _norm(leaves: list[Array], axis_name: AxisName) -> Array:
    """Returns the Euclidean norm of all `leaves` together, with integers taken as floats."""
    with jax.numpy_dtype_promotion("standard"):
        floats = [x if is_inexact(x.dtype) else x.astype(jnp.float32) for x in leaves]
        total, scale = _scaled_sum_of_squares(floats, axis_name)
        return sqrt(total) / scale


@functools.partial(jax.jit, static_argnums=2)
def _clip_leaves(leaves: list[Array], max_norm: Scalar, axis_name: AxisName = None) -> list[Array]:
    """Returns the floating-point `leaves`, scaled down if their joint norm exceeds `max_norm`."""
    with jax.numpy_dtype_promotion("standard"):
        total, scale = _scaled_sum_of_squares(leaves, axis_name)
        root = sqrt(total)
        # The norm itself may overflow, so the scale goes to whichever side it makes smaller.
        is_too_long = root / jnp.maximum(scale, 1) > max_norm * jnp.minimum(scale, 1)
        # Two factors, since their product may be too small for a float.
        scale = jnp.where(is_too_long, scale, 1)
        factor = jnp.where(is_too_long, max_norm, 1) / jnp.where(is_too_long, root, 1)
        return [_rescale(x, scale, factor) for x in leaves]


@jax.jit  # Traced once for each shape.
def _count_not_finite(g: Array) -> Array:
    """Returns how many elements of one array are NaN or infinite, as an int32."""

    def in_two_sums(g: Array) -> Array:
        """Counts NaNs and infs separately, in one reduction of two operands.

        For a reduction of one operand, a CPU would first store an array of the size of `g`.
        """
        flags = [x.astype(jnp.int32) for x in (jnp.isnan(g), jnp.isinf(g) & ~jnp.isnan(g))]
        return lax.add(*reduce_each(lax.add, flags))

    def in_one_sum(g: Array) -> Array:
        return jnp.sum(~jnp.isfinite(g), dtype=jnp.int32)

    mesh = jax.typeof(g).sharding.mesh
    if mesh.size > 1 and not mesh.manual_axes:  # XLA would gather the shards of two operands.
        return in_one_sum(widen(g))
    return lax.platform_dependent(widen(g), cpu=in_two_sums, default=in_one_sum)


def _flatten_to_arrays(tree: Any) -> tuple[list[Array], Any]:
    """Returns the leaves of `tree` as JAX arrays, and its structure. Errors name the leaf."""
    values, tree_def = jax.tree.flatten(tree, is_leaf=is_rows)
    if sparse := [n for n, value in enumerate(values) if is_rows(value)]:
        raise TypeError(
            f"{leaf_names(tree_def)[sparse[0]]} is rows(...), whose repeats and padding only the "
            "optimizer can tell: use the wrappers clipped, monitored or guarded"
        )
    return as_arrays(values, lambda: leaf_names(tree_def), "the leaf"), tree_def


def _float_leaves(tree: Any) -> list[Array]:
    """Returns the floating-point leaves of `tree` as JAX arrays, and leaves out the others."""
    return [x for x in _flatten_to_arrays(tree)[0] if is_inexact(x.dtype)]


def count_not_finite(tree: Any) -> Array:
    """How many elements of `tree` are NaN or infinite, with no array of their size."""
    return sum(map(_count_not_finite, _float_leaves(tree)), jnp.int32(0))


def squared_norm(tree: Any) -> Array:
    """The plain sum of squares of the floats in `tree`. Unlike `l2_norm`, it may overflow."""
    return _sum_of_squares(_float_leaves(tree))


def l2_norm(tree: Any, axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all the leaves of `tree` together, in float32 at least.

    Inside `shard_map` or `pmap`, `axis_name` adds up the shards along that axis.

    >>> print(minopt.l2_norm({"a": 3e20, "b": 4e20}))
    5e+20
    """
    leaves, _ = _flatten_to_arrays(tree)
    return _norm([x for x in leaves if x.dtype != jax.dtypes.float0 and not is_key(x)], axis_name)


def _norms_one_by_one(trees: list[list[Array]]) -> list[Array]:
    return list(map(l2_norm, trees))


@jax.jit  # Traced once for each shape.
def _norms_of_one_leaf(arrays: list[Array]) -> list[Array]:
    """Returns the norms of several arrays of one shape, in a way that a GPU fuses with an update.

    It does that only for a few operands, so `hypot` takes the place of sums at three scales. Only
    the first two arrays are read together, and each other one joins whichever kernel reads it
    anyway. Long rows are reduced first, so that one kernel can finish all the norms.
    """
    sizes = [jnp.abs(widen(x)) for x in arrays]
    axis = sizes[0].ndim - 1 if sizes[0].shape[-1:] >= (128,) else 0
    # On a mesh, a single operand would need an all-reduce by `hypot`, which GPUs do not have.
    others = [lax.max(*reduce_each(jnp.hypot, [x, x], axis)) for x in sizes[2:]]
    return reduce_each(jnp.hypot, [*reduce_each(jnp.hypot, sizes[:2], axis), *others])


def _norms_leaf_by_leaf(trees: list[list[Array]]) -> list[Array]:
    by_leaf = [_norms_of_one_leaf(list(arrays)) for arrays in zip(*trees, strict=True)]
    with jax.numpy_dtype_promotion("standard"):
        return reduce_each(jnp.hypot, [jnp.stack(norms) for norms in zip(*by_leaf, strict=True)])


@jax.custom_jvp
def l2_norms(trees: list[list[Array]]) -> list[Array]:
    """Returns the `l2_norm` of each list of arrays. Arrays at the same place have one shape."""
    if len(trees) == 1 or not trees[0]:
        return _norms_one_by_one(trees)
    return lax.platform_dependent(trees, cuda=_norms_leaf_by_leaf, default=_norms_one_by_one)


l2_norms.defjvp(lambda primals, tangents: jax.jvp(_norms_one_by_one, primals, tangents))


def clip_grads(grad_tree: Updates, max_norm: Scalar, axis_name: AxisName = None) -> Updates:
    """`grad_tree` scaled down to a norm of at most `max_norm`.

    Each leaf keeps its dtype, integer leaves are passed over, and a gradient that is not
    finite stays so. `axis_name` is as in `l2_norm`.

    >>> print(minopt.clip_grads(jnp.array([6.0, 8.0]), 5.0))
    [3. 4.]
    """
    check_nonnegative(max_norm=max_norm)
    leaves, tree_def = _flatten_to_arrays(grad_tree)
    clipped = iter(_clip_leaves([x for x in leaves if is_inexact(x.dtype)], max_norm, axis_name))
    return tree_def.unflatten(next(clipped) if is_inexact(x.dtype) else x for x in leaves)
