"""Scores of a loss curve, each relative to the curve's first value."""

import jax
import jax.numpy as jnp

__all__ = ["final", "mean", "nanmin"]


def mean(curve: jax.Array) -> jax.Array:
    """The mean value over the first."""
    curve = jnp.asarray(curve)
    return curve.mean(axis=-1) / curve[..., 0]


def final(curve: jax.Array) -> jax.Array:
    """The last value over the first."""
    curve = jnp.asarray(curve)
    return curve[..., -1] / curve[..., 0]


def nanmin(curve: jax.Array) -> jax.Array:
    """The least value after the first, ignoring NaN, over the first."""
    curve = jnp.asarray(curve)
    return jnp.nanmin(curve[..., 1:], axis=-1) / curve[..., 0]
