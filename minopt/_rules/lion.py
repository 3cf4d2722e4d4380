"""Lion."""

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


@kit.optimizer(
    elementwise=True, slots=("params", "m"), roles=dict(m="moment"), reads_count=False, pure=True
)
def lion(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.99,
    mu_dtype: kit.DType = None,
    weight_decay: kit.Number = 1e-3,
    mask: kit.Mask = None,
) -> kit.ArrayTriple:
    """Lion (Chen et al., 2023): steps of one size, along the sign of a momentum.

    `x -= step_size (sign(b1·m + (1 - b1) g) + weight_decay·x)`, then
    `m = b2·m + (1 - b2) g`. `mu_dtype` and `mask` are as in `adamw`.

    >>> opt_init, opt_update, get_params = minopt.lion(0.5)
    >>> print(get_params(opt_update(0, jnp.array([7.0, -0.1]), opt_init(jnp.zeros(2)))))
    [-0.5  0.5]
    """

    def init(x: kit.Array) -> kit.Slots:
        return x, ops.zeros(x, mu_dtype)

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m = slots
        direction = jnp.sign(ops.average(m, g, b1)) + ops.decay_term(x, weight_decay, mask)
        return x - step_size * direction, ops.average(m, g, b2)

    return init, update, kit.first_slot
