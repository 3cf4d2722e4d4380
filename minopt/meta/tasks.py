"""Families of problems to train optimizers on."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import Params, Step
from .._arguments.kinds import check_entry
from .._numerics.checks import as_count, check_nonnegative
from ._common import LossFn, ProblemFn

__all__ = ["mlp", "noisy_quad", "quad"]


def quad(n: int, lambda_min: float, lambda_max: float) -> ProblemFn:
    """Randomly rotated quadratics in `n` dimensions, each with minimum 0.

    The Hessian's eigenvalues are log-uniform from `10^lambda_min` to `10^lambda_max`.
    The start and the minimizer are standard normal.

    >>> x, loss_fun = minopt.meta.tasks.quad(3, -1, 0)(jax.random.key(0))
    >>> print(x.shape, loss_fun(x, 0) > 0)
    (3,) True
    """
    n = as_count(n=n)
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


def noisy_quad(n: int, lambda_min: float, lambda_max: float, noise: float = 0.1) -> ProblemFn:
    """`quad(n, lambda_min, lambda_max)`, with a minimizer that moves.

    At each step it is displaced by normal noise of deviation `noise`.

    >>> x, loss_fun = minopt.meta.tasks.noisy_quad(3, -1, 0)(jax.random.key(0))
    >>> print(loss_fun(x, 0) == loss_fun(x, 0), loss_fun(x, 0) == loss_fun(x, 1))
    True False
    """
    check_entry(check_nonnegative, "noise", noise)
    quadratic = quad(n, lambda_min, lambda_max)

    def problem_fun(key: jax.Array) -> tuple[jax.Array, LossFn]:
        problem_key, noise_key = jax.random.split(key)
        start, exact = quadratic(problem_key)

        def loss_fun(x: jax.Array, step: Step) -> jax.Array:
            shift = jax.random.normal(jax.random.fold_in(noise_key, step), start.shape)
            return exact(x - noise * shift, step)

        return start, loss_fun

    return problem_fun


def mlp(inputs: Any, labels: Any, widths: Sequence[int] = (32,), batch_size: int = 64) -> ProblemFn:
    """ReLU networks with hidden layers of `widths`, which classify the rows of `inputs`.

    `labels` count from 0. The loss is the cross-entropy of `batch_size` rows, drawn at each step.

    >>> params, loss_fun = minopt.meta.tasks.mlp(jnp.eye(3), [0, 1, 1], [8])(jax.random.key(0))
    >>> [(weights.shape, biases.shape) for weights, biases in params]
    [((3, 8), (8,)), ((8, 2), (2,))]
    """
    inputs, labels = jnp.asarray(inputs, float), jnp.asarray(labels)
    if inputs.ndim != 2 or not inputs.size or labels.shape != inputs.shape[:1]:
        raise ValueError(f"inputs must be rows, with labels: got {inputs.shape}, {labels.shape}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    check_entry(check_nonnegative, "labels", labels)
    batch_size = as_count(batch_size=batch_size)
    hidden = [as_count(widths=width) for width in widths]
    sizes = [inputs.shape[1], *hidden, int(labels.max()) + 1]

    def problem_fun(key: jax.Array) -> tuple[Params, LossFn]:
        data_key, *keys = jax.random.split(key, len(sizes))
        draw = jax.nn.initializers.glorot_uniform()
        layers = zip(keys, sizes[:-1], sizes[1:], strict=True)

        def loss_fun(params: Params, step: Step) -> jax.Array:
            rows = jax.random.choice(jax.random.fold_in(data_key, step), len(labels), (batch_size,))
            x = inputs[rows]
            for weights, biases in params:
                logits = x @ weights + biases[None]
                x = jax.nn.relu(logits)
            return -jax.nn.log_softmax(logits)[jnp.arange(batch_size), labels[rows]].mean()

        return [(draw(key, (m, n)), jnp.zeros(n)) for key, m, n in layers], loss_fun

    return problem_fun
