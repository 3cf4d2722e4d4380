"""Tests of an array's type, casts, and arithmetic whose derivatives are finite at 0."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import workarounds
from .rounding import round_to, step_noise, value_noise
from .types import Array, Step

NUMERIC_TYPES = (int, float, complex, np.number, np.bool_, np.ndarray, jax.Array)


def is_traced(value: Any) -> bool:
    """Returns whether `value` is a tracer, so that Python cannot read its contents."""
    return isinstance(value, jax.core.Tracer)


def is_inexact(dtype: Any) -> bool:
    """Returns whether `dtype` is a real or complex floating-point type."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_key(value: Any) -> bool:
    """Returns whether `value` is a typed PRNG key, as `jax.random.key` makes."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_narrow(dtype: Any) -> bool:
    """Returns whether `dtype` is a floating-point type of fewer than 32 bits."""
    return is_inexact(dtype) and jnp.dtype(dtype).itemsize < 4


def shape_ends_with(x: Any, shape: tuple[int, ...]) -> bool:
    """Returns whether `x` has this shape, perhaps after leading axes such as those of a batch."""
    return jnp.shape(x)[max(jnp.ndim(x) - len(shape), 0) :] == shape


def real_dtype(dtype: Any) -> Any:
    """Returns the dtype of the real part of a floating-point dtype: float32 for complex64."""
    return jnp.finfo(dtype).dtype


@functools.partial(jax.jit, static_argnums=1)  # Traced once for each shape.
def _cast_keeping_rounding(x: Array, dtype: Any) -> Array:
    """Returns the 16-bit floats `x` in `dtype`, with exactly the values that 16 bits hold.

    On an accelerator, XLA may cancel this cast against the one that rounded `x` to 16 bits. The CPU
    backend keeps both casts, so there the workaround would only cost time.
    """
    x = jax.lax.platform_dependent(x, cpu=lambda x: x, default=workarounds.keep_rounding)
    return jax.lax.convert_element_type(x, dtype)


def cast(x: Array, dtype: Any) -> Array:
    """Returns `x` with exactly this dtype, never weakly typed.

    A half-precision `x` gives its own rounded values, on every backend.
    """
    if x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    if is_traced(x) and x.dtype in (jnp.bfloat16, jnp.float16):
        return _cast_keeping_rounding(x, dtype)
    return jax.lax.convert_element_type(x, dtype)


def compute_dtype(dtype: Any) -> Any:
    """Returns the dtype to compute in: float32 for a narrower float, and otherwise `dtype`."""
    return jnp.float32 if is_narrow(dtype) else dtype


def widen(x: Array) -> Array:
    """Returns `x` strongly typed, and in float32 if it is a narrower float."""
    return cast(x, compute_dtype(x.dtype))


def widen_tree(tree: Any) -> Any:
    """Returns `tree` with `widen` applied to every leaf except PRNG keys."""
    return jax.tree.map(lambda x: x if is_key(x) else widen(x), tree)


def as_strongly_typed(tree: Any) -> Any:
    """Returns `tree` with every leaf as a strongly typed JAX array.

    A weakly typed leaf could change its type in the first update. That would compile the step a
    second time, and a loop would refuse it as a carry.
    """

    def convert_leaf(x: Any) -> Array:
        if is_key(x):
            return x
        return workarounds.attach_explicit_mesh(cast(jnp.asarray(x), jnp.result_type(x)))

    return jax.tree.map(convert_leaf, tree)


def narrow(x: Array, dtype: Any, step: Step) -> Array:
    """`x` in this dtype. A narrow float is rounded without bias over the steps, if there is one."""
    if step is None or x.dtype == dtype or not is_narrow(dtype):
        return cast(x, dtype)
    return round_to(x, dtype, step_noise(step))


def add(x: Array, change: Array, step: Step = None) -> Array:
    """`x + change`, rounded without bias in float32, so that tiny changes add up.

    The noise comes from the `step`. Without one it comes from the sum, which must then vary.
    """
    total = x + change
    if total.dtype != jnp.float32:
        return total
    nearest, lost = jax.lax.stop_gradient((total, change - (total - x)))
    gap = jnp.nextafter(nearest, jnp.copysign(jnp.inf, lost)) - nearest
    noise = value_noise(nearest) if step is None else step_noise(step)
    chance = (noise >> 8).astype(jnp.float32) * 2.0**-24
    return jnp.where(chance * jnp.abs(gap) < jnp.abs(lost), total + gap, total)


def square(x: Array) -> Array:
    """The squared modulus."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """The square root, with derivative 0 at 0, where JAX's makes NaN."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Returns the root and its tangent, which is 0 rather than infinite where the root is 0."""
    root = sqrt(*primals)
    return root, tangents[0] * ratio(0.5, root)


def ratio(a: Any, b: Array) -> Array:
    """`a / b`, but 0 where `b` is 0, with finite derivatives there."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def reduce_each(combine: Any, arrays: list[Array], first_axis: int = 0) -> list[Array]:
    """Reduces each of these arrays of equal shape from `first_axis` on, in a single reduction."""
    zeros = [jnp.zeros((), x.dtype) for x in arrays]
    combine_each = functools.partial(jax.tree.map, combine)
    return jax.lax.reduce(arrays, zeros, combine_each, range(first_axis, arrays[0].ndim))


def is_explicitly_sharded(x: Any) -> bool:
    """Returns whether the type of `x` says that it is sharded, as on a mesh with explicit axes."""
    return any(axis is not None for axis in jax.typeof(x).sharding.spec)


def known_sharding(x: Array) -> Any:
    """Returns the `NamedSharding` of `x`, or None if it has none or that cannot be known.

    A tracer knows its sharding only on a mesh with explicit axes.
    """
    if is_traced(x):
        return jax.typeof(x).sharding if is_explicitly_sharded(x) else None
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, jax.sharding.NamedSharding) else None


def with_sharding(x: Array, sharding: Any) -> Array:
    """Returns `x` with this sharding, or unchanged if the sharding is None."""
    if sharding is None:
        return x
    if is_traced(x) and sharding.mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding)
    return workarounds.device_put_without_gathering(x, sharding)


def match_dtypes(new: Any, old: Any, step: Step = None) -> Any:
    """Returns the pytree `new` cast to the dtypes of `old`, so that a state keeps its types.

    With a `step`, a cast to a narrow float is rounded without bias. A leaf is not cast if the old
    one is weakly typed, a PRNG key or no array. A change of shape raises a `TypeError`, and so
    does a float in place of an integer.
    """

    def match_leaf(new: Any, old: Any) -> Any:
        if new is old or not isinstance(old, jax.Array | np.ndarray) or is_key(old):
            return new
        if jnp.shape(new) != old.shape:
            raise TypeError(
                f"an update changed an array of its state from shape {old.shape} to "
                f"{jnp.shape(new)}: init must give each entry the shape that it keeps"
            )
        old_type = jax.typeof(old)
        holds_only_integers = not (old_type.weak_type or is_inexact(old_type.dtype))
        if is_inexact(jnp.result_type(new)) and holds_only_integers:
            raise TypeError(
                f"an update put a float into an entry of type {old_type.dtype}, which drops its "
                "fraction: start the entry at 0.0 and not at 0, or cast the value yourself"
            )
        if old_type.weak_type:
            return new
        return narrow(jnp.asarray(new), old_type.dtype, step)

    return jax.tree.map(match_leaf, new, old)


def copy_aliased(tree: Any, others: Any) -> Any:
    """Returns `tree` with a copy of each array that is also in `others`, or earlier in `tree`.

    The result is safe to donate: JAX refuses to donate one array twice, and donating an array of
    `others` would delete it there too.
    """
    seen = {id(x) for x in jax.tree.leaves(others)}

    def copy_if_seen(x: Any) -> Any:
        if isinstance(x, jax.Array) and id(x) in seen:
            return workarounds.copy_key(x) if is_key(x) else x.copy()
        seen.add(id(x))
        return x

    return jax.tree.map(copy_if_seen, tree)


def shapes_and_dtypes(tree: Any) -> Any:
    """Returns `tree` with a `ShapeDtypeStruct` for each leaf, without sharding or weak type."""

    def shape_and_dtype(x: Any) -> Any:
        typed = x if hasattr(x, "dtype") else jax.typeof(x)
        return jax.ShapeDtypeStruct(typed.shape, typed.dtype)

    return jax.tree.map(shape_and_dtype, tree)
