"""Muon's Newton-Schulz iteration."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._numerics.arrays import is_inexact, is_narrow, ratio, real_dtype, sqrt, square, widen
from .._numerics.checks import as_dtype_name, check_count, describe, is_real
from .._numerics.types import Array, Scalar


def orthogonalize(
    x: Array,
    steps: int = 5,
    coefficients: Any = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-8,
    dtype: Any = None,
) -> Array:
    """`x` with its singular values driven towards 1. Leading axes are a stack of matrices.

    Each matrix is divided by its Frobenius norm plus `eps`. Then each step, with its
    coefficients `(a, b, c)`, sets `X = aX + b(XXᴴ)X + c(XXᴴ)²X` (Jordan et al., 2024).

    Args:
        coefficients: three numbers, or a row of three for each step.
        dtype: that of the products. By default it is that of `x`, and float32 at least.

    >>> u = minopt.kit.ops.orthogonalize(jnp.diag(jnp.array([100.0, 1.0])))
    >>> print(*(f"{value:.2f}" for value in jnp.diag(u)))
    0.70 0.70
    """
    x = jnp.asarray(x)
    if x.ndim < 2 or not is_inexact(x.dtype):
        raise TypeError(f"x must be a matrix of floats, or a stack of them, got {describe(x)}")
    dtype = None if dtype is None else as_dtype_name(dtype=dtype)
    if dtype is not None and jnp.iscomplexobj(x) != jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"cannot multiply matrices of {x.dtype} in {dtype}")
    check_count(steps=steps)
    are_numbers = all(map(is_real, jax.tree.leaves(coefficients)))
    if not are_numbers or jnp.asarray(coefficients).shape not in ((3,), (steps, 3)):
        raise ValueError(f"coefficients must be 3 numbers or {steps} rows of 3, got {coefficients}")
    per_step = jnp.broadcast_to(jnp.asarray(coefficients), (int(steps), 3))
    # A larger `eps` outweighs a norm whose squares underflow, and saves a pass over `x`.
    may_underflow = not isinstance(eps, float) or eps < 1e-12
    return _orthogonalize(x, per_step, eps, dtype, may_underflow)


@functools.partial(jax.jit, static_argnums=(3, 4))  # Traced once for each shape.
def _orthogonalize(
    x: Array, coefficients: Array, eps: Scalar, dtype: Any, may_underflow: bool
) -> Array:
    """Does the arithmetic of `orthogonalize`, whose arguments have been checked.

    It normalizes each matrix, and then iterates with as many steps fused as the platform's
    precision allows. `coefficients` has a row for each step. With `may_underflow`, each matrix is
    first divided by its largest element, so that the squares in its norm cannot underflow.
    """
    y = widen(x)
    if may_underflow:  # The iteration diverges if the norm comes out too small.
        largest = lax.stop_gradient(jnp.abs(y)).max((-2, -1), keepdims=True, initial=0)
        largest = jnp.where(largest < jnp.finfo(y.dtype).tiny, 1, largest)
        y, eps = y / largest, eps / largest
    coefficients = coefficients.astype(real_dtype(y.dtype))
    norm = sqrt(jnp.sum(square(y), (-2, -1), keepdims=True))
    y = (y * ratio(1, norm + eps)).astype(dtype or y.dtype)
    if is_narrow(y.dtype):
        return _iterate(y, coefficients, run_length=1, rounds_operands=False).astype(x.dtype)
    # A run is a number of steps that `_fused_steps` takes at once, and rounding errors grow
    # twelvefold with each of them. A GPU multiplies float32 with 11 bits of precision, which allows
    # runs of two steps. A TPU has the 8 bits of bfloat16, with which a run of two can diverge.
    short, long = sorted(x.shape[-2:])
    cpu_run_length, gpu_run_length = (3, 2) if long >= 2 * short else (1, 1)
    return lax.platform_dependent(
        y,
        coefficients,
        cpu=functools.partial(_iterate, run_length=cpu_run_length, rounds_operands=False),
        cuda=functools.partial(_iterate, run_length=gpu_run_length, rounds_operands=True),
        default=functools.partial(_iterate, run_length=1, rounds_operands=True),
    ).astype(x.dtype)


def _iterate(x: Array, coefficients: Array, run_length: int, rounds_operands: bool) -> Array:
    """Returns `x` after a Newton-Schulz step for each row of `coefficients`.

    The steps are fused in runs of `run_length`, and one shorter run takes what is left over.
    `rounds_operands` says that a matrix product keeps fewer digits of `x` than its dtype has. The
    shorter run then comes last, where no later step amplifies that rounding. Otherwise it comes
    first, where the errors of a long run would cost most.
    """

    def whole_runs(x: Array, coefficients: Array) -> Array:
        runs = coefficients.reshape(-1, run_length, 3)
        return lax.scan(lambda x, run: (_fused_steps(x, run, rounds_operands), None), x, runs)[0]

    if not (extra := len(coefficients) % run_length):
        return whole_runs(x, coefficients)
    if rounds_operands:
        x = whole_runs(x, coefficients[:-extra])
        return _fused_steps(x, coefficients[-extra:], rounds_operands=False)
    x = _fused_steps(x, coefficients[:extra], rounds_operands=False)
    return whole_runs(x, coefficients[extra:])


def _fused_steps(x: Array, coefficients: Array, rounds_operands: bool) -> Array:
    """Returns `x` after several Newton-Schulz steps, with only two products that involve `x`.

    A step multiplies `x` by a polynomial in the smaller of its two Gram matrices. So each Gram
    matrix follows from the last one alone, and `x` is multiplied once, by the product of all the
    polynomials (Zhang et al., 2026). That saves time if `x` is far from square.
    """
    is_wide = x.shape[-2] <= x.shape[-1]
    gram = x @ x.conj().mT if is_wide else x.conj().mT @ x
    identity = jnp.eye(gram.shape[-1], dtype=coefficients.dtype)
    factors: list[Array] = []
    for a, b, c in coefficients:
        if factors:
            gram = factors[-1] @ (gram @ factors[-1])
        factors.append((a * identity + b * gram + c * (gram @ gram)).astype(x.dtype))
    product = functools.reduce(jnp.matmul, factors)
    if not rounds_operands:
        return product @ x if is_wide else x @ product
    # Later steps would take the rounding errors of `x` for small singular values, and amplify
    # them. Only the term that is a multiple of `x` acts on those, so it is kept out of the matrix
    # product, which rounds, and is added separately.
    scale = jnp.prod(coefficients[:, 0])
    rest = product - scale * identity
    return scale * x + (rest @ x if is_wide else x @ rest)
