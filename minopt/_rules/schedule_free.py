"""Schedule-Free AdamW."""

from typing import Annotated, Any

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .adam import scaled


def _fold_warmup_into_step_size(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with `step_size` multiplied by the ramp that `warmup_steps` asks for.

    A schedule reads the step and not the count, so the warmup does not restart when `lookahead`
    resets the rule.
    """
    if arguments["warmup_steps"] is None:
        return arguments
    ramp = kit.warmup(1.0, arguments["warmup_steps"])
    step_size = kit.product(arguments["step_size"], ramp)
    return arguments | {"step_size": step_size, "warmup_steps": None}


@kit.optimizer(
    elementwise=True,
    slots=("params", "offset", "v", "max_step_size", "weight_sum"),
    roles=dict(offset="offset", v="moment"),
    evaluate="offset",
    prepare=_fold_warmup_into_step_size,
    pure=True,
)
def schedule_free_adamw(
    step_size: Annotated[kit.Rate, kit.Argument(apart=True)] = 0.0025,
    warmup_steps: kit.Fixed[kit.NonNegative] | None = None,
    b1: kit.Fraction = 0.9,
    b2: kit.Fraction = 0.999,
    eps: kit.NonNegative = 1e-8,
    weight_decay: kit.Number = 0.0,
    weight_lr_power: Annotated[kit.NonNegative, kit.Argument(varies_by="step")] = 2.0,
    state_dtype: kit.DType = None,
    *,
    mask: kit.Mask = None,
) -> kit.ArrayTriple:
    """Schedule-Free AdamW (Defazio et al., 2024): averaging in place of a decay.

    `z -= step_size (g/(√v̂ + eps) + weight_decay·y)`, where `v` decays by `b2`. `x` is the mean
    of all `z` so far, weighted by the largest step size so far to the `weight_lr_power`.
    Gradients are taken at `y = b1·x + (1 - b1) z`, which `get_params` gives; `eval_params`
    gives `x`. The state is `y` and `offset = x - y`, so a change of `b1` moves `z`.

    Args:
        warmup_steps: the steps over which the step size rises from 0.
        state_dtype: the dtype in which `offset` is stored.
        mask: as in `adamw`.

    >>> opt_init, opt_update, get_params = minopt.schedule_free_adamw(1.0)
    >>> state = opt_update(1, 1.0, opt_update(0, 1.0, opt_init(0.0)))
    >>> print(f"{get_params(state):.2f} {minopt.eval_params(state):.2f}")
    -1.55 -1.50
    """

    def init(y: kit.Array) -> kit.Slots:
        return y, ops.zeros(y, state_dtype), ops.real_zeros(y), jnp.zeros(()), jnp.zeros(())

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        (y, offset, v, peak, weight_sum), t = slots, ops.count(i)
        v = ops.average(v, ops.square(g), b2)
        rate, share = step_size  # A leaf's own factor would cancel in the mean.
        dz = -rate * share * (scaled(t, g, v, b2, eps) + ops.decay_term(y, weight_decay, mask))
        peak = jnp.maximum(peak, jnp.abs(rate))
        weight = peak**weight_lr_power
        weight_sum = ops.add(weight_sum, weight, i)  # After millions of steps, a weight is tiny.
        dx = ops.ratio(weight, weight_sum) * (dz - offset * (1 / (1 - b1)))  # From z - x.
        dy = ops.average(dx, dz, b1)
        return y + dy, offset + (dx - dy), v, peak, weight_sum

    return init, update, kit.first_slot
