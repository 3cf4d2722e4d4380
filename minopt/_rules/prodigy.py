"""Prodigy."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


def _check_betas(name: str, betas: Any) -> tuple[Any, ...]:
    """Returns `betas` as a tuple of two. Their ranges are checked later, as `b1` and `b2`."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"{name} must be a pair, got {betas!r}")
    return tuple(betas)


def _split_betas(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with `betas` moved into `b1` and `b2`, unless those were given.

    As an argument of its own, each beta can be a schedule or any other hyperparameter.
    """
    pairs = zip(("b1", "b2"), arguments["betas"], strict=True)
    from_betas = {name: beta for name, beta in pairs if arguments[name] is None}
    return arguments | from_betas | {"betas": None}


@kit.optimizer(
    whole_tree=True,
    elementwise=True,
    slots=("params", "m", "v", "s", "moved"),
    counters=("estim_lr", "numerator"),
    roles=dict(m="moment", v="moment", s="moment", moved="travel", numerator="sum"),
    # A reset clears only the momentum. Else `d` would start over, or never let the steps shrink.
    lasting=lambda name: name not in ("params", "m"),
    prepare=_split_betas,
    pure=True,
)
def prodigy(
    step_size: kit.PerLeaf[kit.Rate] = 1.0,
    betas: Annotated[Any, kit.Argument(check=_check_betas)] = (0.9, 0.999),
    beta3: kit.Fraction | None = None,
    eps: kit.PerLeaf[kit.NonNegative] = 1e-8,
    estim_lr0: kit.Fixed[kit.Positive] = 1e-6,
    estim_lr_coef: kit.Number = 1.0,
    weight_decay: kit.PerLeaf[kit.Number] = 0.0,
    safeguard_warmup: kit.Flag = False,
    weight_decay_mask: kit.Mask = None,
    *,
    b1: kit.Fraction = None,
    b2: kit.Fraction = None,
) -> kit.ArrayTriple:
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

    def init(x: kit.Params) -> kit.Slots:
        # `moved` is x - x₀. Unlike x₀ itself, it stays accurate enough in a compact state.
        m, s, moved = (jax.tree.map(jnp.zeros_like, x) for _ in range(3))
        dtype = jnp.result_type(jnp.float32, *{jnp.finfo(leaf.dtype).dtype for leaf in x.values()})
        d, numerator = jnp.asarray(estim_lr0, dtype), jnp.zeros((), dtype)
        return x, m, jax.tree.map(ops.real_zeros, x), s, moved, d, numerator

    def update(i: kit.Step, grads: kit.Params, slots: kit.Slots) -> kit.Slots:
        (x, m, v, s, moved), (d, numerator) = map(dict, slots[:5]), slots[5:]
        correction = ops.sqrt(ops.bias(b2, ops.count(i))) / ops.bias(b1, ops.count(i))
        rates = {key: d * correction * step_size[key] for key in grads}
        numerator *= b3
        for key, g in grads.items():
            m[key] = ops.average(m[key], d * g, b1)
            v[key] = ops.average(v[key], ops.square(d * g), b2)
            s[key] = b3 * s[key] + d / estim_lr0 * (d if safeguard_warmup else rates[key]) * g
            numerator -= d / estim_lr0 * jnp.sum(rates[key] * (g.conj() * moved[key]).real)
        denominator = sum((jnp.sum(jnp.abs(total)) for total in s.values()), jnp.zeros(()))
        d = jnp.maximum(d, estim_lr_coef * ops.ratio(numerator, denominator))
        for key, rate in rates.items():
            mask = weight_decay_mask and weight_decay_mask[key]
            u = ops.ratio(m[key], ops.sqrt(v[key]) + d * eps[key])
            change = -rate * (u + ops.decay_term(x[key], weight_decay[key], mask))
            x[key], moved[key] = x[key] + change, moved[key] + change
        return x, m, v, s, moved, d, numerator

    return init, update, kit.first_slot
