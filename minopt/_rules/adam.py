"""Adam and its close relatives."""

from typing import Any

import jax.numpy as jnp

from ..kit import (
    Array,
    ArrayTriple,
    DType,
    Flag,
    Fraction,
    Mask,
    NonNegative,
    Number,
    Rate,
    Slots,
    Step,
    first_slot,
    optimizer,
)
from ..kit.ops import (
    average,
    bias,
    count,
    decay_term,
    ratio,
    real_zeros,
    sqrt,
    square,
    zeros,
)

MOMENTS = dict(m="moment", v="moment")


def debiased(t: Number, g: Array, m: Array, b1: Number, nesterov: bool = False) -> Array:
    """The first moment without its bias, one step ahead with `nesterov` (Dozat, 2016)."""
    if nesterov:
        return b1 / bias(b1, t + 1) * m + (1 - b1) / bias(b1, t) * g
    return 1 / bias(b1, t) * m


def scaled(t: Number, m: Array, v: Array, b2: Number, eps: Number, eps_root: Number = 0) -> Array:
    """`m / (√(v̂ + eps_root) + eps)`, with one division for each element."""
    divisor = sqrt(v * (1 / bias(b2, t)) + eps_root) + eps
    never_zero = isinstance(eps, float) and eps > 1e-30
    return m / divisor if never_zero else ratio(m, divisor)


def no_moments(x: Array, mu_dtype: Any = None) -> Slots:
    return x, zeros(x, mu_dtype), real_zeros(x)


@optimizer(elementwise=True, slots=("params", "m", "v"), roles=MOMENTS, pure=True)
def adam(
    step_size: Rate, b1: Fraction = 0.9, b2: Fraction = 0.999, eps: NonNegative = 1e-8
) -> ArrayTriple:
    """Adam (Kingma and Ba, 2015).

    `m` and `v` are moving averages of `g` and `g²`, with the decays `b1` and `b2`. With
    `m̂ = m/(1 - b1^t)` and `v̂ = v/(1 - b2^t)`, `x -= step_size m̂/(√v̂ + eps)`.

    >>> opt_init, opt_update, get_params = minopt.adam(0.1)
    >>> state = opt_update(0, jnp.array([5.0, -0.01]), opt_init(jnp.zeros(2)))
    >>> print(get_params(state).round(3))
    [-0.1  0.1]
    """

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, m, v = slots
        m, v, t = average(m, g, b1), average(v, square(g), b2), count(i)
        return x - step_size * scaled(t, debiased(t, g, m, b1), v, b2, eps), m, v

    return no_moments, update, first_slot


@optimizer(elementwise=True, slots=("params", "m", "v"), roles=MOMENTS, pure=True)
def adamw(
    step_size: Rate,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    weight_decay: Number = 1e-4,
    mask: Mask = None,
    *,
    nesterov: Flag = False,
) -> ArrayTriple:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    `x -= step_size (m̂/(√(v̂ + eps_root) + eps) + weight_decay·x)`, with `b1` and `b2` as in
    `adam`.

    Args:
        mu_dtype: the dtype in which `m` is stored.
        mask: booleans that say which leaves decay: a tree, a tree prefix, or a function
            from the parameters to one.
        nesterov: uses NAdam's `m̂`.

    >>> opt_init, opt_update, get_params = minopt.adamw(0.5, weight_decay=0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    1.750
    """

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, m, v = slots
        m, v, t = average(m, g, b1), average(v, square(g), b2), count(i)
        direction = scaled(t, debiased(t, g, m, b1, nesterov), v, b2, eps, eps_root)
        return x - step_size * (direction + decay_term(x, weight_decay, mask)), m, v

    return lambda x: no_moments(x, mu_dtype), update, first_slot


@optimizer(
    elementwise=True, slots=("params", "m", "u"), roles=dict(m="moment", u="moment"), pure=True
)
def adamax(
    step_size: Rate, b1: Fraction = 0.9, b2: Fraction = 0.999, eps: NonNegative = 1e-8
) -> ArrayTriple:
    """AdaMax (Kingma and Ba, 2015).

    `u = max(b2·u, |g|)`, then `x -= step_size m̂/(u + eps)`. `m̂` decays by `b1`, as in `adam`.

    >>> opt_init, opt_update, get_params = minopt.adamax(0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.500
    """

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, m, u = slots
        m, u = average(m, g, b1), jnp.maximum(b2 * u, jnp.abs(g))
        return x - step_size * ratio(debiased(count(i), g, m, b1), u + eps), m, u

    return no_moments, update, first_slot
