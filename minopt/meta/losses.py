"""Scores of a loss curve, each relative to the size of the curve's first value."""

import jax
import jax.numpy as jnp

__all__ = ["final", "mean", "nanmin"]


def mean(curve: jax.Array) -> jax.Array:
    """The mean of `curve` along its last axis, divided by the size of its first value.

    >>> print(minopt.meta.losses.mean(jnp.array([4.0, 0.5, 1.5])))
    0.5
    """
    curve = jnp.asarray(curve)
    return curve.mean(axis=-1) / jnp.abs(curve[..., 0])


def final(curve: jax.Array) -> jax.Array:
    """The last value of `curve` along its last axis, divided by the size of the first.

    >>> print(minopt.meta.losses.final(jnp.array([4.0, 0.5, 1.5])))
    0.375
    """
    curve = jnp.asarray(curve)
    return curve[..., -1] / jnp.abs(curve[..., 0])


def nanmin(curve: jax.Array) -> jax.Array:
    """The least value of `curve` after the first, ignoring NaN, over the size of the first.

    >>> print(minopt.meta.losses.nanmin(jnp.array([4.0, 0.5, jnp.nan])))
    0.125
    """
    curve = jnp.asarray(curve)
    return jnp.nanmin(curve[..., 1:], axis=-1) / jnp.abs(curve[..., 0])
