"""Least-squares problems of Moré, Garbow and Hillstrom (1981), and logistic regression.

Each function gives the residuals, whose sum of squares is the loss. A problem has its
standard start, and the known minima that a descent from there may reach.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits


class Problem(NamedTuple):
    loss: Callable
    start: np.ndarray
    minima: tuple[float, ...]


PROBLEMS: dict[str, Problem] = {}


def problem(start, *minima):
    def register(residuals):
        def loss(x):
            parts = jax.tree.leaves(residuals(x))
            return sum(jnp.sum(part**2) for part in parts)

        PROBLEMS[residuals.__name__] = Problem(loss, np.array(start, float), minima)
        return residuals

    return register


def upto(n):
    return np.arange(1.0, n + 1)


@problem([-1.2, 1], 0)
def rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x):
    a, b = x
    return -13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b


@problem([0, 1], 0)
def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001


@problem([1, 1], 0)
def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem([1, 1], 0)
def beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = upto(10)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


@problem([-1, 0, 0], 0)
def helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return 10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


@problem([1, 1, 1], 8.21487e-3)
def bard(x):
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = upto(15)
    return y - (x[0] + u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2]))


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    rising = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = np.array([*rising, 3989, *rising[::-1]]) / 1e4, (8 - upto(15)) / 2
    return x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y


@problem([5, 2.5, 0.15], 0)
def gulf(x):
    t = upto(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return jnp.exp(-(abs(y - x[1]) ** x[2]) / x[0]) - t


@problem([0, 10, 20], 0)
def box(x):
    t = upto(10) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


@problem([3, -1, 0, 1], 0)
def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem([-3, -1, -3, -1], 0)
def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(x):
    y = np.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = upto(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs(x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y


@problem(np.zeros(6), 2.28767e-3)
def watson(x):
    powers = np.vander(upto(29) / 29, 6, increasing=True)
    return powers[:, :-1] @ (upto(5) * x[1:]) - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


@problem([-1.2, 1] * 50, 0)
def extended_rosenbrock(x):
    return rosenbrock(x)


@problem([3, -1, 0, 1] * 25, 0)
def extended_powell(x):
    return powell_singular(x)


@problem(upto(10), 7.08765e-5)
def penalty_1(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


@problem(1 - upto(10) / 10, 0)
def variably_dimensioned(x):
    total = upto(10) @ (x - 1)
    return x - 1, total, total**2


@problem(np.full(10, 0.1), 0, 2.79506e-5)
def trigonometric(x):
    return 10 - jnp.cos(x).sum() + upto(10) * (1 - jnp.cos(x)) - jnp.sin(x)


@problem(-np.ones(10), 0)
def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


@problem(upto(8) / 9, 3.51687e-3)
def chebyquad(x):
    z = 2 * x - 1
    polynomials = [jnp.ones_like(z), z]
    while len(polynomials) <= 8:
        polynomials.append(2 * z * polynomials[-1] - polynomials[-2])
    return [polynomials[i].mean() + (0 if i % 2 else 1 / (i * i - 1)) for i in range(1, 9)]


def logistic_regression() -> Problem:
    """On scikit-learn's copy of the UCI digits, with a penalty that makes the minimum unique."""
    images, labels = load_digits(return_X_y=True)
    inputs, targets = np.c_[images / 16, np.ones(len(images))], np.eye(10)[labels]

    def loss(x):
        scores = jax.nn.log_softmax(inputs @ x.reshape(65, 10))
        return -jnp.sum(scores * targets) / len(inputs) + 0.5e-3 * x @ x

    return Problem(loss, np.zeros(650), ())


def with_scipy(value_and_grad, start, tolerance: float) -> scipy.optimize.OptimizeResult:
    """L-BFGS-B with `minimize`'s history and stopping rule, on a loss in JAX's precision."""

    def evaluate(x):
        loss, grads = value_and_grad(x)
        return float(loss), np.asarray(grads, float)

    options = {"gtol": tolerance, "ftol": 0, "maxcor": 10, "maxiter": 1000}
    with threadpool_limits(1):  # Idle BLAS threads would spin, and take the cores from JAX.
        return scipy.optimize.minimize(
            evaluate, start, jac=True, method="L-BFGS-B", options=options
        )
