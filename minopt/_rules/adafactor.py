"""Adafactor."""

from typing import Annotated

import jax.numpy as jnp

from ..kit import (
    Argument,
    Array,
    ArrayTriple,
    DType,
    Fixed,
    Flag,
    Fraction,
    Mask,
    NonNegative,
    Number,
    Positive,
    Rate,
    Slots,
    Step,
    first_slot,
    optimizer,
)
from ..kit.ops import (
    average,
    count,
    decay_term,
    ratio,
    real_zeros,
    sqrt,
    square,
    zeros,
)


def _rms(x: Array) -> Array:
    return sqrt(jnp.sum(square(x)) / max(x.size, 1))


def _longest_axes(x: Array) -> list[int]:
    """The second longest axis and the longest."""
    return sorted(range(x.ndim), key=lambda axis: x.shape[axis])[-2:]


# The sums of squares have no role, so `carry_over` keeps them when a momentum is added.
@optimizer(slots=("params", "v_row", "v_col", "v", "m"), roles=dict(m="moment"), pure=True)
def adafactor(
    step_size: Rate | None = None,
    min_dim_size_to_factor: Fixed[Number] = 128,
    decay_rate: Annotated[NonNegative, Argument(varies_by="leaf")] = 0.8,
    decay_offset: Fixed[Number] = 0,
    multiply_by_parameter_scale: Flag = True,
    clipping_threshold: Positive | None = 1.0,
    momentum: Fraction | None = None,
    dtype_momentum: DType = jnp.float32,
    weight_decay_rate: Number | None = None,
    eps: NonNegative = 1e-30,
    factored: Flag = True,
    weight_decay_mask: Mask = None,
) -> ArrayTriple:
    """Adafactor (Shazeer and Stern, 2018): a large matrix's `v` is kept as two vectors.

    `v` averages `g² + eps` with the decay `1 - (t - decay_offset)^-decay_rate`. The
    direction `g/√v` is clipped to a root mean square of `clipping_threshold`, multiplied
    by `step_size` (None is 1), and averaged with `momentum`.

    Args:
        factored, min_dim_size_to_factor: a leaf is factored over its two longest axes if
            both reach this size.
        multiply_by_parameter_scale: multiplies by the weights' root mean square too, 1e-3 at
            least.
        dtype_momentum: the dtype in which the momentum is stored.
        weight_decay_rate: as in optax, it is not multiplied by the step size.
        weight_decay_mask: as `mask` in `adamw`.

    >>> state = minopt.adafactor(0.01).init_fn(jnp.ones((200, 300)))
    >>> minopt.get_slot(state, "v_row").shape, minopt.get_slot(state, "v_col").shape
    ((200,), (300,))
    """

    def init(x: Array) -> Slots:
        m = None if momentum is None else zeros(x, dtype_momentum)
        if not factored or x.ndim < 2 or sorted(x.shape)[-2] < max(min_dim_size_to_factor, 1):
            return x, None, None, real_zeros(x), m
        col, row = (x.shape[:axis] + x.shape[axis + 1 :] for axis in _longest_axes(x))
        real = jnp.finfo(x.dtype).dtype
        return x, jnp.zeros(row, real), jnp.zeros(col, real), None, m

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        x, row, col, v, m = slots
        decay = 1 - jnp.maximum(count(i) - decay_offset, 1) ** -decay_rate
        g2 = square(g) + eps
        if v is None:
            short, long = _longest_axes(x)
            row, col = average(row, g2.mean(long), decay), average(col, g2.mean(short), decay)
            r, c = jnp.expand_dims(row, long), jnp.expand_dims(col, short)
            u = g * ratio(sqrt(r.mean(short, keepdims=True)), sqrt(r)) * ratio(1, sqrt(c))
        else:
            v = average(v, g2, decay)
            u = ratio(g, sqrt(v))
        size = 1.0 if step_size is None else step_size
        if clipping_threshold is not None:
            size = size / jnp.maximum(1, _rms(u) / clipping_threshold)
        if multiply_by_parameter_scale:
            size = size * jnp.maximum(_rms(x), 1e-3)
        u = size * u
        if momentum is not None:
            u = m = average(m, u, momentum)
        if weight_decay_rate is not None:
            u = u + decay_term(x, weight_decay_rate, weight_decay_mask)
        return x - u, row, col, v, m

    return init, update, first_slot
