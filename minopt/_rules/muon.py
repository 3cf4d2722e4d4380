"""Muon."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from minopt import kit
from minopt.kit import ops

from .adam import MOMENTS, debiased, scaled
from .doubtful_axes import Leaf, refuse_doubt


def _orthogonalize_all(i: kit.Step, requests: dict[str, Any]) -> dict[str, kit.Array]:
    """Returns each leaf's orthogonalized momentum, from the `(function, matrices, eps)` it yielded.

    This is the `together` of `muon`. Only `eps` may differ between leaves, so the first leaf's
    function serves for all.
    """
    function = next(iter(requests.values()))[0]
    return ops.map_matrices(function, {key: request[1:] for key, request in requests.items()})


def _gets_adamw(x: kit.Array, arguments: Any) -> Any:
    """Returns "AdamW", which is elementwise, for a leaf that is no matrix, and else False."""
    letters = arguments.get("axes", "*")
    return (x.ndim != 2 if letters == "*" else letters is None) and "AdamW"


def _why_axes_are_needed(leaf: Leaf) -> str | None:
    """Returns why the number of a leaf's axes does not show what it is, or None if it does."""
    if len(leaf.shape) > 2:
        return "may be a stack of matrices, a convolution or neither"
    if len(leaf.shape) == 2 and leaf.is_no_matrix:
        return "is named as an embedding, a bias or a scale"
    if len(leaf.shape) == 2 and leaf.equinox_layer is not None:
        return "is one of Equinox's matrices, which have their outputs first"
    return None


def _check_model(params: kit.Params, paths: list[str], arguments: dict[str, Any]) -> None:
    """Refuses a model that needs `axes`, if there are none."""
    if arguments["axes"] is None:
        refuse_doubt("muon", params, paths, _why_axes_are_needed)


@kit.optimizer(
    elementwise=_gets_adamw,
    slots=("params", "m", "v"),
    roles=MOMENTS,
    together=_orthogonalize_all,
    check_params=_check_model,
    pure=True,
)
def muon(
    step_size: kit.Rate,
    ns_coeffs: Any = (3.4445, -4.7750, 2.0315),
    ns_steps: kit.Count = 5,
    beta: kit.Fraction = 0.95,
    eps: Annotated[kit.NonNegative, kit.Argument(varies_by="leaf")] = 1e-8,
    weight_decay: kit.Number = 0.0,
    weight_decay_mask: kit.Mask = None,
    mu_dtype: kit.DType = None,
    *,
    nesterov: kit.Flag = True,
    adaptive: kit.Flag = False,
    adam_b1: kit.Fraction = 0.9,
    adam_b2: kit.Fraction = 0.999,
    adam_eps_root: kit.NonNegative = 0.0,
    adam_weight_decay: kit.Number = 0.0,
    adam_learning_rate: kit.Rate | None = None,
    consistent_rms: kit.NonNegative | None = None,
    axes: kit.Axes = None,
    ns_dtype: kit.DType = None,
) -> kit.ArrayTriple:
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
            the columns: stacked layers are `"bio"`. With `"*"`, two axes make a matrix. So they do
            by default, but a model in doubt is refused, with a list of its leaves to fill in.
        ns_dtype: that of the iteration's products. On an accelerator, bfloat16 is usual.

    >>> layers = {"w": jnp.ones((12, 4, 3)), "b": jnp.ones((12, 3))}
    >>> state = minopt.muon(0.02, axes={"w": "bio", "b": None}).init_fn(layers)
    >>> jax.tree.map(jnp.shape, minopt.get_slot(state, "v"))  # Only AdamW has this slot.
    {'b': (12, 3), 'w': None}
    """
    are_numbers = all(
        isinstance(x, int | float | np.ndarray | np.number | kit.Array)
        for x in jax.tree.leaves(ns_coeffs)
    )
    # Read with NumPy, since making an optimizer must not start a backend.
    shape = np.shape(jax.tree.map(lambda x: np.empty(np.shape(x)), ns_coeffs))
    if not are_numbers or shape not in ((3,), (ns_steps, 3)):
        raise ValueError(f"ns_coeffs must be 3 numbers or {ns_steps} rows of 3, got {ns_coeffs!r}")
    adam_step_size = step_size if adam_learning_rate is None else adam_learning_rate

    def axis_letters(x: kit.Array) -> str:
        """Returns the letters of a leaf's axes, or "" if the leaf gets AdamW."""
        given = "io" * (x.ndim == 2) if axes is None else axes
        return given if x.size else ""

    def orthogonal(matrix: kit.Array, eps: kit.Number) -> kit.Array:
        return ops.orthogonalize(matrix, ns_steps, ns_coeffs, eps, ns_dtype)

    def init(x: kit.Array) -> kit.Slots:
        return x, ops.zeros(x, mu_dtype), None if axis_letters(x) else ops.real_zeros(x)

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        (x, m, v), t = slots, ops.count(i)
        if not axis_letters(x):
            m, v = ops.average(m, g, adam_b1), ops.average(v, ops.square(g), adam_b2)
            u = scaled(t, debiased(t, g, m, adam_b1, nesterov), v, adam_b2, eps, adam_eps_root)
            u += ops.decay_term(x, adam_weight_decay, weight_decay_mask)
            return x - adam_step_size * u, m, v
        m = ops.average(m, g, beta)
        ahead = ops.to_matrices(debiased(t, g, m, beta, nesterov), axis_letters(x))
        u = yield orthogonal, ahead, eps
        if adaptive:
            u *= jnp.sum(ahead.conj() * u, (-2, -1), keepdims=True)
        fan_in, fan_out = u.shape[-2:]
        u = ops.from_matrices(u, axis_letters(x), x.shape)
        if consistent_rms is None:
            u *= math.sqrt(max(1, fan_out / fan_in))
        else:
            u *= consistent_rms * math.sqrt(max(fan_in, fan_out))
        return x - step_size * (u + ops.decay_term(x, weight_decay, weight_decay_mask)), m, None

    return init, update, kit.first_slot
