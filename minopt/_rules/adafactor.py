"""Adafactor."""

from typing import Annotated

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


def _rms(x: kit.Array) -> kit.Array:
    """Returns the root mean square of `x`, which is 0 for an empty array."""
    return ops.sqrt(jnp.sum(ops.square(x)) / max(x.size, 1))


def _two_longest_axes(x: kit.Array) -> list[int]:
    """Returns the indices of the second longest axis of `x` and of the longest, in that order."""
    return sorted(range(x.ndim), key=lambda axis: x.shape[axis])[-2:]


# The sums of squares have no role, so `carry_over` keeps them when a momentum is added.
@kit.optimizer(slots=("params", "v_row", "v_col", "v", "m"), roles=dict(m="moment"), pure=True)
def adafactor(
    step_size: kit.Rate | None = None,
    min_dim_size_to_factor: kit.Fixed[kit.Number] = 128,
    decay_rate: Annotated[kit.NonNegative, kit.Argument(varies_by="leaf")] = 0.8,
    decay_offset: kit.Fixed[kit.Number] = 0,
    multiply_by_parameter_scale: kit.Flag = True,
    clipping_threshold: kit.Positive | None = 1.0,
    momentum: kit.Fraction | None = None,
    dtype_momentum: kit.DType = jnp.float32,
    weight_decay_rate: kit.Number | None = None,
    eps: kit.NonNegative = 1e-30,
    factored: kit.Flag = True,
    weight_decay_mask: kit.Mask = None,
) -> kit.ArrayTriple:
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

    def init(x: kit.Array) -> kit.Slots:
        m = None if momentum is None else ops.zeros(x, dtype_momentum)
        if not factored or x.ndim < 2 or sorted(x.shape)[-2] < max(min_dim_size_to_factor, 1):
            return x, None, None, ops.real_zeros(x), m
        col_shape, row_shape = (
            x.shape[:axis] + x.shape[axis + 1 :] for axis in _two_longest_axes(x)
        )
        real = jnp.finfo(x.dtype).dtype
        return x, jnp.zeros(row_shape, real), jnp.zeros(col_shape, real), None, m

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, row, col, v, m = slots
        decay = 1 - jnp.maximum(ops.count(i) - decay_offset, 1) ** -decay_rate
        g2 = ops.square(g) + eps
        if v is None:
            short, long = _two_longest_axes(x)
            row = ops.average(row, g2.mean(long), decay)
            col = ops.average(col, g2.mean(short), decay)
            r, c = jnp.expand_dims(row, long), jnp.expand_dims(col, short)
            # This is g/√v, for the estimate v = r·c / mean(r).
            u = g * ops.ratio(ops.sqrt(r.mean(short, keepdims=True)), ops.sqrt(r))
            u = u * ops.ratio(1, ops.sqrt(c))
        else:
            v = ops.average(v, g2, decay)
            u = ops.ratio(g, ops.sqrt(v))
        size = 1.0 if step_size is None else step_size
        if clipping_threshold is not None:
            size = size / jnp.maximum(1, _rms(u) / clipping_threshold)
        if multiply_by_parameter_scale:
            size = size * jnp.maximum(_rms(x), 1e-3)
        u = size * u
        if momentum is not None:
            u = m = ops.average(m, u, momentum)
        if weight_decay_rate is not None:
            u = u + ops.decay_term(x, weight_decay_rate, weight_decay_mask)
        return x - u, row, col, v, m

    return init, update, kit.first_slot
