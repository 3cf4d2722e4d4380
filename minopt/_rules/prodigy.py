"""Prodigy."""

from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import ratio, real_dtype, sqrt, square
from .._base.checks import check_positive, describe
from .._base.types import Buffers, Hyper, Slots, Step, TreeTriple
from .._declare import FLAG, FRACTION, MASK, NONNEGATIVE, NUMBER, RATE, for_tree, own_tree_rule
from .._recipes.recipe import Kind
from .common import average, bias, count, decay_term, first_slot, real_zeros

_BETA = for_tree(FRACTION)


def _check_betas(betas: Any) -> tuple[Any, Any]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair, got {describe(betas)}")
    return _BETA.accept("betas[0]", betas[0]), _BETA.accept("betas[1]", betas[1])


def _apart(arguments: dict[str, Any]) -> dict[str, Any]:
    """Gives each beta an argument of its own, so that it can change as any other can."""
    pairs = zip(("b1", "b2"), arguments["betas"], strict=True)
    return arguments | {n: beta for n, beta in pairs if arguments[n] is None} | {"betas": None}


@own_tree_rule(
    ("params", "m", "v", "s", "moved"),
    dict(step_size=RATE, betas=Kind(check=_check_betas), b1=_BETA, b2=_BETA, beta3=_BETA)
    | dict(eps=NONNEGATIVE, estim_lr0=Kind(check=check_positive), estim_lr_coef=for_tree(NUMBER))
    | dict(weight_decay=NUMBER, weight_decay_mask=MASK, safeguard_warmup=FLAG),
    counters=("estim_lr", "numerator"),
    prepare=_apart,
)
def prodigy(
    step_size: Hyper = 1.0,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    beta3: Hyper | None = None,
    eps: Hyper = 1e-8,
    estim_lr0: float = 1e-6,
    estim_lr_coef: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Any = None,
    *,
    b1: Hyper = None,
    b2: Hyper = None,
) -> TreeTriple:
    """Prodigy (Mishchenko and Defazio, 2024): AdamW that finds its own step size `d`.

    `d` starts at `estim_lr0` and only grows, to `estim_lr_coef · Σ w⟨g, x₀ - x⟩ / ‖Σ w g‖₁`.
    The sums run over the steps, with weights `w` that grow with `d²` and decay by `beta3`
    (by default `√b2`). `counters` gives `d` as `estim_lr`.

    Args:
        step_size: multiplies `d`. Leave it at 1, or give a schedule that peaks there.
        betas: Adam's two decays. `b1` and `b2` set either one alone.
        eps, weight_decay, weight_decay_mask: as `eps`, `weight_decay` and `mask` in `adamw`.
        safeguard_warmup: keeps a small `step_size` from inflating `d`.

    >>> opt = minopt.prodigy()
    >>> step, state = minopt.make_step(opt, lambda x: (x - 100) ** 2), opt.init_fn(0.0)
    >>> for i in range(300):
    ...     loss, state = step(i, state)
    >>> print(opt.params_fn(state).round())
    100.0
    """
    b3 = b2**0.5 if beta3 is None else beta3

    def init(x: Buffers) -> Slots:
        # The way travelled, unlike the start, keeps its digits in a compact state.
        m, s, moved = (jax.tree.map(jnp.zeros_like, x) for _ in range(3))
        dtype = jnp.result_type(jnp.float32, *{real_dtype(leaf.dtype) for leaf in x.values()})
        d, numerator = jnp.asarray(estim_lr0, dtype), jnp.zeros((), dtype)
        return x, m, jax.tree.map(real_zeros, x), s, moved, d, numerator

    def update(i: Step, grads: Buffers, slots: Slots) -> Slots:
        (x, m, v, s, moved), (d, numerator) = map(dict, slots[:5]), slots[5:]
        correction = sqrt(bias(b2, count(i))) / bias(b1, count(i))
        rates = {key: d * correction * step_size[key] for key in grads}
        numerator *= b3
        for key, g in grads.items():
            m[key], v[key] = average(m[key], d * g, b1), average(v[key], square(d * g), b2)
            s[key] = b3 * s[key] + d / estim_lr0 * (d if safeguard_warmup else rates[key]) * g
            numerator -= d / estim_lr0 * jnp.sum(rates[key] * (g.conj() * moved[key]).real)
        denominator = sum((jnp.sum(jnp.abs(total)) for total in s.values()), jnp.zeros(()))
        d = jnp.maximum(d, estim_lr_coef * ratio(numerator, denominator))
        for key, rate in rates.items():
            mask = weight_decay_mask and weight_decay_mask[key]
            u = ratio(m[key], sqrt(v[key]) + d * eps[key])
            change = -rate * (u + decay_term(x[key], weight_decay[key], mask))
            x[key], moved[key] = x[key] + change, moved[key] + change
        return x, m, v, s, moved, d, numerator

    return init, update, first_slot
