"""Rules that divide by the root of a moving average of squared gradients."""

import jax.numpy as jnp

from ..kit import (
    Array,
    ArrayTriple,
    Fraction,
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
    ratio,
    real_zeros,
    sqrt,
    square,
)


@optimizer(elementwise=True, slots=("params", "v"), roles=dict(v="moment"), pure=True)
def rmsprop(step_size: Rate, gamma: Fraction = 0.9, eps: NonNegative = 1e-8) -> ArrayTriple:
    """RMSProp (Tieleman and Hinton, 2012).

    `v = gamma·v + (1 - gamma) g²`, then `x -= step_size g/√(v + eps)`.

    >>> opt_init, opt_update, get_params = minopt.rmsprop(0.5, gamma=0.75)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.000
    """

    def init(x: Array) -> Slots:
        return x, real_zeros(x)

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, v = slots
        v = average(v, square(g), gamma)
        return x - step_size * ratio(g, sqrt(v + eps)), v

    return init, update, first_slot


@optimizer(
    elementwise=True, slots=("params", "v", "m"), roles=dict(v="moment", m="moment"), pure=True
)
def rmsprop_momentum(
    step_size: Rate, gamma: Fraction = 0.9, eps: NonNegative = 1e-8, momentum: Number = 0.9
) -> ArrayTriple:
    """RMSProp with momentum.

    `v` decays by `gamma`; `m = momentum·m + step_size g/√(v + eps)`, then `x -= m`.

    >>> opt_init, opt_update, get_params = minopt.rmsprop_momentum(0.5, gamma=0.75)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.000
    """

    def init(x: Array) -> Slots:
        return x, real_zeros(x), jnp.zeros_like(x)

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, v, m = slots
        v = average(v, square(g), gamma)
        m = momentum * m + step_size * ratio(g, sqrt(v + eps))
        return x - m, v, m

    return init, update, first_slot
