"""Arithmetic for rules and wrappers. It takes complex numbers, and has finite derivatives at 0."""

import math
from typing import Any

import jax.numpy as jnp

from .._matrices.axes import from_matrices, to_matrices
from .._matrices.eigenvectors import eigenvectors
from .._matrices.mapping import map_matrices
from .._matrices.orthogonal import orthogonalize
from .._numerics.arrays import add, narrow, ratio, real_dtype, sqrt, square
from .._numerics.checks import step_as_float
from .._numerics.norms import clip_grads, count_not_finite, l2_norm, squared_norm
from .._numerics.types import Array, Scalar, Step
from .._numerics.when import when

__all__ = [
    "add",
    "average",
    "bias",
    "clip_grads",
    "count",
    "count_not_finite",
    "decay_term",
    "eigenvectors",
    "from_matrices",
    "increment",
    "l2_norm",
    "map_matrices",
    "narrow",
    "orthogonalize",
    "ratio",
    "real_zeros",
    "sqrt",
    "square",
    "squared_norm",
    "to_matrices",
    "when",
    "zeros",
]


def zeros(x: Array, dtype: Any = None) -> Array:
    """Zeros like `x`, in the precision of `dtype` if given, and complex if `x` is."""
    if dtype is not None and jnp.iscomplexobj(x):
        dtype = jnp.promote_types(dtype, jnp.complex64)
    return jnp.zeros_like(x, dtype)


def real_zeros(x: Array) -> Array:
    """Zeros for a statistic of `square(x)`."""
    return jnp.zeros_like(x, real_dtype(x.dtype))


def count(i: Step) -> Scalar:
    """`t = i + 1` as a float, which cannot overflow."""
    return step_as_float(i) + 1


def increment(counter: Array) -> Array:
    """One more than an int32 `counter`, but never a negative number."""
    return jnp.minimum(counter, jnp.iinfo(jnp.int32).max - 1) + 1


def average(old: Array, new: Array, decay: Scalar) -> Array:
    """One step of an exponential moving average: `decay·old + (1 - decay) new`."""
    return decay * old + (1 - decay) * new


def bias(decay: Scalar, t: Scalar) -> Scalar:
    """`1 - decay^t`, accurate when `decay` is near 1."""
    if isinstance(decay, int | float):
        return -jnp.expm1(t * math.log(decay)) if decay > 0 else 1.0
    # The logarithm has no finite derivative at 0.
    near_one = -jnp.expm1(t * jnp.log(jnp.maximum(decay, 0.25)))
    return jnp.where(decay > 0.5, near_one, 1 - decay**t)


def decay_term(x: Array, weight_decay: Scalar, mask: Any) -> Array | int:
    """`weight_decay · x` where the `mask` allows it."""
    if mask is False or (isinstance(weight_decay, float) and weight_decay == 0):
        return 0  # XLA would still read the weights, to multiply them by 0.
    return weight_decay * x if mask is None else jnp.where(mask, weight_decay * x, 0)
