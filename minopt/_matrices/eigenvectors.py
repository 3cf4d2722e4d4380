"""Eigenvectors that cannot hang, and whose derivative is finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._numerics.arrays import ratio
from .._numerics.types import Array

_matmul = functools.partial(jnp.matmul, precision="highest")


def eigenvectors(gram: Array) -> Array:
    """The eigenvectors of each Hermitian matrix in a stack, as columns, by rising eigenvalue.

    Unlike `jnp.linalg.eigh`, it returns from a NaN or an overflow on a TPU, and from a batch on a
    CPU. Its derivative is finite where an eigenvalue repeats: the eigenvectors of that eigenvalue
    are taken not to rotate into each other.

    >>> print(abs(minopt.kit.ops.eigenvectors(jnp.diag(jnp.array([2.0, 1.0])))))
    [[0. 1.]
     [1. 0.]]
    """
    return jnp.vectorize(_safe_eigenvectors, signature="(n,n)->(n,n)")(gram)


def _plain_eigenvectors(gram: Array) -> Array:
    """Returns the eigenvectors of a Hermitian matrix, as columns."""
    return jnp.linalg.eigh(gram, symmetrize_input=False)[1]


def _bounded_eigenvectors(gram: Array) -> Array:
    """Returns the eigenvectors in bounded time: a matrix that is not finite gives NaN at once.

    JAX's algorithm for TPUs loops until it has converged. It never does on a NaN, nor if the
    matrix's norm overflows, so the matrix is also scaled by a power of two.
    """
    is_finite = jnp.isfinite(gram).all()
    gram = jnp.where(is_finite, gram, 0)
    _, exponent = jnp.frexp(jnp.abs(gram).max())
    scale = jnp.ldexp(jnp.ones((), gram.real.dtype), -exponent.clip(-100, 100))
    return jnp.where(is_finite, _plain_eigenvectors(gram * scale.astype(gram.dtype)), jnp.nan)


@jax.custom_batching.custom_vmap
def _sequential_eigenvectors(gram: Array) -> Array:
    """Returns the eigenvectors in bounded time, and under `vmap` it loops over the batch.

    On a CPU, batched calls of `eigh` can hang, and a user's own `vmap` would make such calls.
    """
    return _bounded_eigenvectors(gram)


@_sequential_eigenvectors.def_vmap
def _sequential_vmap(size: int, batched: list[bool], grams: Array) -> tuple[Array, bool]:
    """Batches `_sequential_eigenvectors` with `lax.map`, one matrix after another."""
    loop: Any = functools.partial(lax.map, _sequential_eigenvectors)
    if any((sharding := jax.typeof(grams).sharding).spec):  # A loop refuses an explicit axis.
        loop = jax.sharding.auto_axes(loop, out_sharding=sharding)
    return loop(grams), True


@jax.custom_jvp
def _safe_eigenvectors(gram: Array) -> Array:
    """Returns the eigenvectors of a Gram matrix, in a way that cannot hang on this platform."""
    return lax.platform_dependent(
        gram, cpu=_sequential_eigenvectors, cuda=_plain_eigenvectors, default=_bounded_eigenvectors
    )


@_safe_eigenvectors.defjvp
def _safe_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Returns the eigenvectors and their tangent, which stays finite at repeated eigenvalues.

    JAX's own rule divides by zero there, and any unused input of a layer gives such an eigenvalue.
    """
    q = _safe_eigenvectors(*primals)
    values = jnp.sum(q.conj() * _matmul(primals[0], q), axis=-2).real
    gaps = values[..., None, :] - values[..., :, None]
    noise = 10 * jnp.finfo(values.dtype).eps * jnp.abs(values).max(-1)[..., None, None]
    inverse_gaps = ratio(1, jnp.where(jnp.abs(gaps) > noise, gaps, 0))
    return q, _matmul(q, inverse_gaps * _matmul(q.conj().mT, _matmul(tangents[0], q)))
