"""Questions about an array's type, and casts."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import workarounds
from .rounding import round_to, step_noise
from .types import Array, Step

NUMERIC_TYPES = (int, float, complex, np.number, np.bool_, np.ndarray, jax.Array)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_narrow(dtype: Any) -> bool:
    """Whether this is a float of fewer than 32 bits."""
    return is_inexact(dtype) and jnp.dtype(dtype).itemsize < 4


def shape_ends_with(x: Any, shape: tuple[int, ...]) -> bool:
    """Whether `x` has this shape, perhaps after leading axes."""
    return jnp.shape(x)[max(jnp.ndim(x) - len(shape), 0) :] == shape


def real_dtype(dtype: Any) -> Any:
    return jnp.finfo(dtype).dtype


@functools.partial(jax.jit, static_argnums=1)  # Traced once for each shape.
def _widen_exactly(x: Array, dtype: Any) -> Array:
    # A CPU keeps the casts by itself, and would only lose time.
    x = jax.lax.platform_dependent(x, cpu=lambda x: x, default=workarounds.keep_rounding)
    return jax.lax.convert_element_type(x, dtype)


def cast(x: Array, dtype: Any) -> Array:
    """Returns `x` with exactly this dtype, never weakly typed.

    A half-precision `x` gives its own rounded values, on every backend.
    """
    if x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    if is_traced(x) and x.dtype in (jnp.bfloat16, jnp.float16):
        return _widen_exactly(x, dtype)
    return jax.lax.convert_element_type(x, dtype)


def compute_dtype(dtype: Any) -> Any:
    """The precision that optimizers compute in: float32 at least."""
    return jnp.float32 if is_narrow(dtype) else dtype


def widen(x: Array) -> Array:
    return cast(x, compute_dtype(x.dtype))


def widen_tree(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if is_key(x) else widen(x), tree)


def as_strongly_typed(tree: Any) -> Any:
    """`tree` as JAX arrays whose types an update cannot change."""
    return jax.tree.map(
        lambda x: (
            x
            if is_key(x)
            else workarounds.attach_explicit_mesh(cast(jnp.asarray(x), jnp.result_type(x)))
        ),
        tree,
    )


def narrow(x: Array, dtype: Any, step: Step) -> Array:
    """`x` in this dtype. A narrow float is rounded without bias over the steps, if there is one."""
    if step is None or x.dtype == dtype or not is_narrow(dtype):
        return cast(x, dtype)
    return round_to(x, dtype, step_noise(step))


def square(x: Array) -> Array:
    """The squared modulus."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """The square root, with derivative 0 at 0, where JAX's makes NaN."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = sqrt(*primals)
    return root, tangents[0] * ratio(0.5, root)


def ratio(a: Any, b: Array) -> Array:
    """`a / b`, but 0 where `b` is 0, with finite derivatives there."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def is_explicitly_sharded(x: Any) -> bool:
    """Whether the type of `x` says that it is sharded (an explicit mesh)."""
    return any(axis is not None for axis in jax.typeof(x).sharding.spec)


def known_sharding(x: Array) -> Any:
    """How `x` is spread over a mesh, if that is known. In `jit` it is only on an explicit one."""
    if is_traced(x):
        return jax.typeof(x).sharding if is_explicitly_sharded(x) else None
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, jax.sharding.NamedSharding) else None


def with_sharding(x: Array, sharding: Any) -> Array:
    if sharding is None:
        return x
    is_explicit = is_traced(x) and sharding.mesh.explicit_axes
    return (
        jax.sharding.reshard(x, sharding)
        if is_explicit
        else workarounds.device_put_without_gathering(x, sharding)
    )


def match_dtypes(new: Any, old: Any, step: Step = None) -> Any:
    """The tree `new` with the dtypes of `old`, so that a state's types never change."""

    def one(a: Any, b: Any) -> Any:
        if a is b or not isinstance(b, jax.Array | np.ndarray) or is_key(b):
            return a
        if jnp.shape(a) != b.shape:
            raise TypeError(
                f"an update changed an array of its state from shape {b.shape} to {jnp.shape(a)}: "
                "init must give each entry the shape that it keeps"
            )
        kind = jax.typeof(b)
        if is_inexact(jnp.result_type(a)) and not (kind.weak_type or is_inexact(kind.dtype)):
            warnings.warn(
                f"an update put a float into an entry of type {kind.dtype}, which drops its "
                "fraction: start the entry at 0.0 and not at 0, or cast the value yourself",
                stacklevel=1,
            )
        return a if kind.weak_type else narrow(jnp.asarray(a), kind.dtype, step)

    return jax.tree.map(one, new, old)


def copy_aliased(tree: Any, others: Any) -> Any:
    """`tree` with a copy wherever an array repeats or is in `others`: safe to donate."""
    seen = {id(x) for x in jax.tree.leaves(others)}

    def one(x: Any) -> Any:
        if isinstance(x, jax.Array) and id(x) in seen:
            return workarounds.copy_key(x) if is_key(x) else x.copy()
        seen.add(id(x))
        return x

    return jax.tree.map(one, tree)


def shapes_and_dtypes(tree: Any) -> Any:
    """`tree` with each leaf's shape and dtype in its place."""

    def one(x: Any) -> Any:
        kind = x if hasattr(x, "dtype") else jax.typeof(x)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype)

    return jax.tree.map(one, tree)
