"""Families of problems to train optimizers on."""

import jax
import jax.numpy as jnp

from .. import Step
from ._common import LossFn, ProblemFn, whole

__all__ = ["quad"]


def quad(n: int, lambda_min: float, lambda_max: float) -> ProblemFn:
    """Randomly rotated quadratics in `n` dimensions, each with minimum 0.

    The Hessian's eigenvalues are log-uniform from `10^lambda_min` to `10^lambda_max`.
    The start and the minimizer are standard normal.
    """
    whole("n", n, 1)
    if not lambda_min <= lambda_max:
        raise ValueError(
            f"lambda_min must not exceed lambda_max, got {lambda_min} and {lambda_max}"
        )

    def problem_fun(key: jax.Array) -> tuple[jax.Array, LossFn]:
        keys = jax.random.split(key, 3)
        start, minimizer = jax.random.normal(keys[0], (2, n))
        rotation = jax.random.orthogonal(keys[1], n)
        curvatures = 10 ** jax.random.uniform(keys[2], (n,), minval=lambda_min, maxval=lambda_max)

        def loss_fun(x: jax.Array, step: Step) -> jax.Array:
            return jnp.sum(curvatures * (rotation @ (x - minimizer)) ** 2) / 2

        return start, loss_fun

    return problem_fun
