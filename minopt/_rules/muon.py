"""Muon."""

import math
import warnings
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kit import (
    Argument,
    Array,
    ArrayTriple,
    Axes,
    Count,
    DType,
    Flag,
    Fraction,
    Mask,
    NonNegative,
    Number,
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
    from_matrices,
    map_matrices,
    orthogonalize,
    real_zeros,
    square,
    to_matrices,
    zeros,
)
from .adam import MOMENTS, debiased, scaled


def _orthogonalize_all(i: Step, works: dict[str, Any]) -> dict[str, Array]:
    """Only `eps` may differ between leaves, so the first one's function serves all."""
    function = next(iter(works.values()))[0]
    return map_matrices(function, {key: work[1:] for key, work in works.items()})


@optimizer(
    elementwise=lambda x, own: own["axes"] is None if "axes" in own else x.ndim != 2,
    slots=("params", "m", "v"),
    roles=MOMENTS,
    together=_orthogonalize_all,
    pure=True,
)
def muon(
    step_size: Rate,
    ns_coeffs: Any = (3.4445, -4.7750, 2.0315),
    ns_steps: Count = 5,
    beta: Fraction = 0.95,
    eps: Annotated[NonNegative, Argument(varies_by="leaf")] = 1e-8,
    weight_decay: Number = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DType = None,
    *,
    nesterov: Flag = True,
    adaptive: Flag = False,
    adam_b1: Fraction = 0.9,
    adam_b2: Fraction = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: Number = 0.0,
    adam_learning_rate: Rate | None = None,
    consistent_rms: NonNegative | None = None,
    axes: Axes = None,
    ns_dtype: Annotated[DType, Argument(added=True)] = None,
) -> ArrayTriple:
    """Muon (Jordan et al., 2024): a matrix moves along its orthogonalized momentum.

    With `O` from `ns_steps` Newton-Schulz iterations on the momentum, which decays by `beta`
    and is debiased, a matrix of shape `(fan_in, fan_out)` gets
    `x -= step_size (√max(1, fan_out/fan_in) O + weight_decay·x)`. Every other leaf gets
    AdamW, with `eps`, `adam_b1`, `adam_b2`, `adam_eps_root` and `adam_weight_decay`.

    Args:
        ns_coeffs: the iteration's three coefficients, or three for each iteration.
        weight_decay_mask, mu_dtype, nesterov: as `mask`, `mu_dtype` and `nesterov` in `adamw`.
        adaptive: multiplies `O` by its inner product with the momentum.
        adam_learning_rate: AdamW's step size, if it is not `step_size`.
        consistent_rms: scales `O` by `consistent_rms·√max(fan_in, fan_out)` instead.
        axes: a tree, prefix or function that gives each leaf a letter for each axis, or None
            for AdamW. `b` axes hold separate matrices, `i` axes make the rows and `o` axes
            the columns: stacked layers are `"bio"`. By default, two axes make a matrix.
        ns_dtype: that of the iteration's products. On an accelerator, bfloat16 is usual.

    >>> layers = {"w": jnp.ones((12, 4, 3)), "b": jnp.ones((12, 3))}
    >>> state = minopt.muon(0.02, axes={"w": "bio", "b": None}).init_fn(layers)
    >>> jax.tree.map(jnp.shape, minopt.get_slot(state, "v"))  # Only AdamW has this slot.
    {'b': (12, 3), 'w': None}
    """
    are_numbers = all(
        isinstance(x, int | float | np.ndarray | np.number | Array)
        for x in jax.tree.leaves(ns_coeffs)
    )
    # Read with NumPy, since making an optimizer must not start a backend.
    shape = np.shape(jax.tree.map(lambda x: np.empty(np.shape(x)), ns_coeffs))
    if not are_numbers or shape not in ((3,), (ns_steps, 3)):
        raise ValueError(f"ns_coeffs must be 3 numbers or {ns_steps} rows of 3, got {ns_coeffs!r}")
    adam_step_size = step_size if adam_learning_rate is None else adam_learning_rate

    def letters(x: Array) -> str:
        given = "io" * (x.ndim == 2) if axes is None else axes
        return given if x.size else ""

    def orthogonal(matrix: Array, eps: Number) -> Array:
        return orthogonalize(matrix, ns_steps, ns_coeffs, eps, ns_dtype)

    def init(x: Array) -> Slots:
        if axes is None and x.ndim > 2:
            warnings.warn(
                "muon gives AdamW the leaves of three axes or more. Say with axes= which are "
                'matrices: "bio" for stacked layers, "iiio" for a convolution, None for AdamW',
                stacklevel=1,
            )
        return x, zeros(x, mu_dtype), None if letters(x) else real_zeros(x)

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        (x, m, v), t = slots, count(i)
        if not letters(x):
            m, v = average(m, g, adam_b1), average(v, square(g), adam_b2)
            u = scaled(t, debiased(t, g, m, adam_b1, nesterov), v, adam_b2, eps, adam_eps_root)
            return x - adam_step_size * (u + adam_weight_decay * x), m, v
        m = average(m, g, beta)
        ahead = to_matrices(debiased(t, g, m, beta, nesterov), letters(x))
        u = yield orthogonal, ahead, eps
        if adaptive:
            u *= jnp.sum(ahead.conj() * u, (-2, -1), keepdims=True)
        fan_in, fan_out = u.shape[-2:]
        u = from_matrices(u, letters(x), x.shape)
        if consistent_rms is None:
            u *= math.sqrt(max(1, fan_out / fan_in))
        else:
            u *= consistent_rms * math.sqrt(max(fan_in, fan_out))
        return x - step_size * (u + decay_term(x, weight_decay, weight_decay_mask)), m, None

    return init, update, first_slot
