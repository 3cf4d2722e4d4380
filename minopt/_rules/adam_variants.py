"""Rules that change one part of Adam's step."""

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .adam import MOMENTS, debiased, init_moments, scaled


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
