"""Lion."""

import jax.numpy as jnp

from ..kit import (
    Array,
    ArrayTriple,
    DType,
    Fraction,
    Mask,
    Number,
    Rate,
    Slots,
    Step,
    first_slot,
    optimizer,
)
from ..kit.ops import (
    average,
    decay_term,
    zeros,
)


@optimizer(elementwise=True, slots=("params", "m"), roles=dict(m="moment"), pure=True)
def lion(
    step_size: Rate,
    b1: Fraction = 0.9,
    b2: Fraction = 0.99,
    mu_dtype: DType = None,
    weight_decay: Number = 1e-3,
    mask: Mask = None,
) -> ArrayTriple:
    """Lion (Chen et al., 2023): steps of one size, along the sign of a momentum.

    `x -= step_size (sign(b1·m + (1 - b1) g) + weight_decay·x)`, then
    `m = b2·m + (1 - b2) g`. `mu_dtype` and `mask` are as in `adamw`.

    >>> opt_init, opt_update, get_params = minopt.lion(0.5)
    >>> print(get_params(opt_update(0, jnp.array([7.0, -0.1]), opt_init(jnp.zeros(2)))))
    [-0.5  0.5]
    """

    def init(x: Array) -> Slots:
        return x, zeros(x, mu_dtype)

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, m = slots
        direction = jnp.sign(average(m, g, b1)) + decay_term(x, weight_decay, mask)
        return x - step_size * direction, average(m, g, b2)

    return init, update, first_slot
