"""Adam and its relatives."""

from typing import Any

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

MOMENTS = dict(m="moment", v="moment")


def debiased(
    t: kit.Number, g: kit.Array, m: kit.Array, b1: kit.Number, nesterov: bool = False
) -> kit.Array:
    """Returns `m̂`, the first moment corrected for its start at zero, after `t` updates.

    With `nesterov`, it looks one step ahead, by mixing in the gradient `g` (Dozat, 2016).
    """
    if nesterov:
        return b1 / ops.bias(b1, t + 1) * m + (1 - b1) / ops.bias(b1, t) * g
    return 1 / ops.bias(b1, t) * m


def scaled(
    t: kit.Number,
    m: kit.Array,
    v: kit.Array,
    b2: kit.Number,
    eps: kit.Number,
    eps_root: kit.Number = 0,
) -> kit.Array:
    """Returns `m / (√(v̂ + eps_root) + eps)`, where `v̂` is `v` debiased after `t` updates.

    It takes one division for each element, and gives 0 where the divisor is 0.
    """
    divisor = ops.sqrt(v * (1 / ops.bias(b2, t)) + eps_root) + eps
    never_zero = isinstance(eps, float) and eps > 1e-30
    return m / divisor if never_zero else ops.ratio(m, divisor)


def init_moments(x: kit.Array, mu_dtype: Any = None) -> kit.Slots:
    """Returns Adam's first slots `(x, m, v)`, with both moments zero and `m` in `mu_dtype`."""
    return x, ops.zeros(x, mu_dtype), ops.real_zeros(x)


@kit.optimizer(elementwise=True, slots=("params", "m", "v"), roles=MOMENTS, pure=True)
def adam(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    eps: kit.NonNegative = 1e-8,
) -> kit.ArrayTriple:
    """Adam (Kingma and Ba, 2015).

    `m` and `v` are moving averages of `g` and `g²`, with the decays `b1` and `b2`. With
    `m̂ = m/(1 - b1^t)` and `v̂ = v/(1 - b2^t)`, `x -= step_size m̂/(√v̂ + eps)`.

    >>> opt_init, opt_update, get_params = minopt.adam(0.1)
    >>> state = opt_update(0, jnp.array([5.0, -0.01]), opt_init(jnp.zeros(2)))
    >>> print(get_params(state).round(3))
    [-0.1  0.1]
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m, v = slots
        m, v, t = ops.average(m, g, b1), ops.average(v, ops.square(g), b2), ops.count(i)
        return x - step_size * scaled(t, debiased(t, g, m, b1), v, b2, eps), m, v

    return init_moments, update, kit.first_slot


@kit.optimizer(elementwise=True, slots=("params", "m", "v"), roles=MOMENTS, pure=True)
def adamw(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    eps: kit.NonNegative = 1e-8,
    eps_root: kit.NonNegative = 0.0,
    mu_dtype: kit.DType = None,
    weight_decay: kit.Number = 1e-4,
    mask: kit.Mask = None,
    *,
    nesterov: kit.Flag = False,
) -> kit.ArrayTriple:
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

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m, v = slots
        m, v, t = ops.average(m, g, b1), ops.average(v, ops.square(g), b2), ops.count(i)
        direction = scaled(t, debiased(t, g, m, b1, nesterov), v, b2, eps, eps_root)
        return x - step_size * (direction + ops.decay_term(x, weight_decay, mask)), m, v

    return lambda x: init_moments(x, mu_dtype), update, kit.first_slot


@kit.optimizer(
    elementwise=True, slots=("params", "m", "u"), roles=dict(m="moment", u="moment"), pure=True
)
def adamax(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    eps: kit.NonNegative = 1e-8,
) -> kit.ArrayTriple:
    """AdaMax (Kingma and Ba, 2015).

    `u = max(b2·u, |g|)`, then `x -= step_size m̂/(u + eps)`. `m̂` decays by `b1`, as in `adam`.

    >>> opt_init, opt_update, get_params = minopt.adamax(0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.500
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m, u = slots
        m, u = ops.average(m, g, b1), jnp.maximum(b2 * u, jnp.abs(g))
        return x - step_size * ops.ratio(debiased(ops.count(i), g, m, b1), u + eps), m, u

    return init_moments, update, kit.first_slot


@kit.optimizer(elementwise=True, slots=("params", "m", "v"), roles=MOMENTS, pure=True)
def radam(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    eps: kit.NonNegative = 1e-8,
    eps_root: kit.NonNegative = 0.0,
    threshold: kit.Number = 5.0,
    *,
    nesterov: kit.Flag = False,
) -> kit.ArrayTriple:
    """Rectified Adam (Liu et al., 2020): small steps while `v` rests on few gradients.

    `ρ = ρ∞ - 2t b2^t/(1 - b2^t)`, with `ρ∞ = 2/(1 - b2) - 1`, is the length of that average.
    From `threshold` on, Adam's step is multiplied by `√(f(ρ)/f(ρ∞))`, where
    `f(ρ) = (ρ - 4)(ρ - 2)/ρ`. Until then, `x -= step_size m̂`. `b1`, `eps`, `eps_root` and
    `nesterov` are as in `adamw`. `lookahead(radam(...))` is Ranger.

    >>> opt_init, opt_update, get_params = minopt.radam(0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.000
    """

    def f(rho: kit.Number) -> kit.Array:
        rho = jnp.maximum(rho, 4)  # Below this, `v` has no finite variance.
        return (rho - 4) * (rho - 2) / rho

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m, v = slots
        m, v, t = ops.average(m, g, b1), ops.average(v, ops.square(g), b2), ops.count(i)
        limit = 2 / (1 - b2) - 1
        rho = limit - 2 * t * (1 / ops.bias(b2, t) - 1)
        ahead = debiased(t, g, m, b1, nesterov)
        rectified = ops.sqrt(ops.ratio(f(rho), f(limit))) * scaled(t, ahead, v, b2, eps, eps_root)
        return x - step_size * jnp.where(rho >= threshold, rectified, ahead), m, v

    return init_moments, update, kit.first_slot


@kit.optimizer(slots=("params", "m", "v"), roles=MOMENTS, pure=True)
def lamb(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    eps: kit.NonNegative = 1e-6,
    eps_root: kit.NonNegative = 0.0,
    weight_decay: kit.Number = 0.0,
    mask: kit.Mask = None,
) -> kit.ArrayTriple:
    """LAMB (You et al., 2020): each leaf moves by a fixed share of its own norm.

    With `u`, the direction of `adamw` for these `b1`, `b2`, `eps`, `eps_root`, `weight_decay`
    and `mask`, `x -= step_size ‖x‖ u/‖u‖`. Where either norm is 0, `x -= step_size u`.

    >>> opt_init, opt_update, get_params = minopt.lamb(0.25)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(8.0))):.3f}")
    6.000
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, m, v = slots
        m, v, t = ops.average(m, g, b1), ops.average(v, ops.square(g), b2), ops.count(i)
        u = scaled(t, debiased(t, g, m, b1), v, b2, eps, eps_root)
        u += ops.decay_term(x, weight_decay, mask)
        trust = ops.ratio(ops.sqrt(jnp.sum(ops.square(x))), ops.sqrt(jnp.sum(ops.square(u))))
        return x - step_size * jnp.where(trust == 0, 1, trust) * u, m, v

    return init_moments, update, kit.first_slot


@kit.optimizer(
    elementwise=True,
    slots=("params", "m", "m_slow", "v"),
    roles=MOMENTS | dict(m_slow="moment"),
    pure=True,
)
def ademamix(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    b3: kit.Fraction = 0.9999,
    alpha: kit.Number = 5.0,
    eps: kit.NonNegative = 1e-8,
    eps_root: kit.NonNegative = 0.0,
    mu_dtype: kit.DType = None,
    weight_decay: kit.Number = 0.0,
    mask: kit.Mask = None,
) -> kit.ArrayTriple:
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, much slower momentum.

    `m_slow` averages `g` with the decay `b3` and is not debiased, and `m̂ + alpha·m_slow` takes
    the place of `m̂`. The paper raises `b3` and `alpha` over the run: pass schedules. Both
    momenta are stored in `mu_dtype`. `step_size`, `b1`, `b2`, `eps`, `eps_root`,
    `weight_decay` and `mask` are as in `adamw`.

    >>> opt_init, opt_update, get_params = minopt.ademamix(1.0, b3=0.9)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    1.500
    """

    def init(x: kit.Array) -> kit.Slots:
        return x, ops.zeros(x, mu_dtype), ops.zeros(x, mu_dtype), ops.real_zeros(x)

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        (x, m, slow, v), t = slots, ops.count(i)
        m, slow = ops.average(m, g, b1), ops.average(slow, g, b3)
        v = ops.average(v, ops.square(g), b2)
        u = scaled(t, debiased(t, g, m, b1) + alpha * slow, v, b2, eps, eps_root)
        return x - step_size * (u + ops.decay_term(x, weight_decay, mask)), m, slow, v

    return init, update, kit.first_slot
