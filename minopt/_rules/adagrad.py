"""Rules that divide by the root of a sum, or of a moving average, of squared gradients."""

import functools

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

_rule_with_v_and_m = kit.optimizer(
    elementwise=True,
    slots=("params", "v", "m"),
    roles=dict(v="moment", m="moment"),
    reads_count=False,
    pure=True,
)


def _init_v_and_m(x: kit.Array) -> kit.Slots:
    """Returns the first slots of `adagrad` and `rmsprop_momentum`, with both moments zero."""
    return x, ops.real_zeros(x), jnp.zeros_like(x)


@_rule_with_v_and_m
def adagrad(step_size: kit.Rate, momentum: kit.Number = 0.9) -> kit.ArrayTriple:
    """Adagrad (Duchi et al., 2011), with momentum.

    `v += g²`, `m = momentum·m + (1 - momentum) g/√v`, then `x -= step_size m`.

    >>> opt_init, opt_update, get_params = minopt.adagrad(1.0, momentum=0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.500
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, v, m = slots
        v = v + ops.square(g)
        m = ops.average(m, ops.ratio(g, ops.sqrt(v)), momentum)
        return x - step_size * m, v, m

    return _init_v_and_m, update, kit.first_slot


@kit.optimizer(
    slots=("params", "m", "v"), roles=dict(m="moment", v="exact"), reads_count=False, pure=True
)
def sm3(step_size: kit.Rate, momentum: kit.Number = 0.9) -> kit.ArrayTriple:
    """SM3 (Anil et al., 2019): Adagrad with one vector of sums for each axis.

    `a = min over axes of v + g²` stands for Adagrad's `v`. Each vector then becomes the
    maximum of `a` over the other axes. `step_size` and `momentum` are as in `adagrad`.

    >>> opt_init, opt_update, get_params = minopt.sm3(1.0, momentum=0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.500
    """

    def init(x: kit.Array) -> kit.Slots:
        v = [jnp.zeros(size, jnp.finfo(x.dtype).dtype) for size in x.shape or (1,)]
        return x, jnp.zeros_like(x), v

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m, v = slots
        other_axes = [tuple(b for b in range(len(v)) if b != a) for a in range(len(v))]
        a = functools.reduce(jnp.minimum, map(jnp.expand_dims, v, other_axes)) + ops.square(g)
        m = ops.average(m, ops.ratio(g, ops.sqrt(a).reshape(g.shape)), momentum)
        return x - step_size * m, m, [a.max(axes, initial=0) for axes in other_axes]

    def get_params(slots: kit.Slots) -> kit.Array:
        # A state from JAX's module has the true shape last, and a scalar as shape (1,).
        return slots[0].reshape(()) if slots[3:] == ((),) else slots[0]

    return init, update, get_params


def _normalized(g: kit.Array, v: kit.Array, eps: kit.Array, eps_in_sqrt: bool) -> kit.Array:
    """Returns the gradient divided by the root of `v`, with `eps` under the root or beside it."""
    return ops.ratio(g, ops.sqrt(v + eps) if eps_in_sqrt else ops.sqrt(v) + eps)


@kit.optimizer(
    elementwise=True, slots=("params", "v"), roles=dict(v="moment"), reads_count=False, pure=True
)
def rmsprop(
    step_size: kit.Rate,
    gamma: kit.Fraction = 0.9,
    eps: kit.NonNegative = 1e-8,
    *,
    eps_in_sqrt: kit.Flag = True,
) -> kit.ArrayTriple:
    """RMSProp (Tieleman and Hinton, 2012).

    `v = gamma·v + (1 - gamma) g²`, then `x -= step_size g/√(v + eps)`. With `eps_in_sqrt=False`,
    it divides by `√v + eps`, as torch does.

    >>> opt_init, opt_update, get_params = minopt.rmsprop(0.5, gamma=0.75)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.000
    """

    def init(x: kit.Array) -> kit.Slots:
        return x, ops.real_zeros(x)

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, v = slots
        v = ops.average(v, ops.square(g), gamma)
        return x - step_size * _normalized(g, v, eps, eps_in_sqrt), v

    return init, update, kit.first_slot


@_rule_with_v_and_m
def rmsprop_momentum(
    step_size: kit.Rate,
    gamma: kit.Fraction = 0.9,
    eps: kit.NonNegative = 1e-8,
    momentum: kit.Number = 0.9,
    *,
    eps_in_sqrt: kit.Flag = True,
) -> kit.ArrayTriple:
    """RMSProp with momentum.

    `v` decays by `gamma`; `m = momentum·m + step_size g/√(v + eps)`, then `x -= m`.
    `eps_in_sqrt` is as in `rmsprop`.

    >>> opt_init, opt_update, get_params = minopt.rmsprop_momentum(0.5, gamma=0.75)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.000
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, v, m = slots
        v = ops.average(v, ops.square(g), gamma)
        m = momentum * m + step_size * _normalized(g, v, eps, eps_in_sqrt)
        return x - m, v, m

    return _init_v_and_m, update, kit.first_slot
