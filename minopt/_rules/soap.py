"""SOAP."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .adam import debiased, scaled
from .doubtful_axes import Leaf, refuse_doubt

# By default an accelerator multiplies in fewer bits, and rotations would not undo each other.
_matmul = functools.partial(jnp.matmul, precision="highest")


def _unfold(x: kit.Array, axis: int) -> kit.Array:
    """Returns `x` as a matrix with a row for each index of `axis`, and the other axes flattened."""
    return jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


def _multiply_axes(x: kit.Array, matrices: Sequence[kit.Array | None]) -> kit.Array:
    """Returns `x` multiplied along each axis by that axis's matrix. None leaves an axis alone."""
    for axis, matrix in enumerate(matrices):
        if matrix is not None:
            shape = jnp.moveaxis(x, axis, 0).shape
            x = jnp.moveaxis(_matmul(matrix, _unfold(x, axis)).reshape(shape), 0, axis)
    return x


def _gram(g: kit.Array, axis: int) -> kit.Array:
    """Returns the Gram matrix of the slices of `g` along `axis`: `g gᴴ` for a matrix's axis 0."""
    rows = _unfold(g, axis)
    return _matmul(rows, rows.conj().mT)


def _skip_first_gradient(i: kit.Step, g: kit.Array) -> tuple[kit.Array, kit.Array]:
    """Returns the gradient and the count `t` for an Adam that starts one step late.

    The first gradient only finds the bases, and is replaced by zeros here. In the identity basis,
    `v` would start far too large in most directions, and in the first gradient's own basis most of
    it would be rounding noise. A NaN in the first gradient is not hidden.
    """
    return jnp.where(ops.count(i) > 1, g, 0 * g), jnp.maximum(ops.count(i) - 1, 1)


def _step_matrix(i: kit.Step, *operands: Any) -> Any:
    """Returns one matrix's Adam direction, its new `v`, and its new Gram matrices.

    Adam runs in the eigenbasis `basis`, and the direction is rotated back. `m` has already been
    updated.
    """
    g, v, gram, basis, m, b1, b2, eps = operands
    gram = [s if s is None else ops.average(s, _gram(g, axis), b2) for axis, s in enumerate(gram)]
    g, t = _skip_first_gradient(i, g)
    inverse = jax.tree.map(lambda q: q.conj().mT, basis)
    v = ops.average(v, ops.square(_multiply_axes(g, inverse)), b2)
    u = scaled(t, debiased(t, g, _multiply_axes(m, inverse), b1), v, b2, eps)
    return _multiply_axes(u, basis), v, gram


def _rotate_variances(v: kit.Array, old: Any, new: Any) -> kit.Array:
    """Returns `v` moved from the `old` bases to the `new`, as independent variances would move."""
    squared_rotations = jax.tree.map(lambda p, q: ops.square(_matmul(p.conj().mT, q)), new, old)
    return _multiply_axes(v, squared_rotations)


def _step_all_matrices(i: kit.Step, requests: dict[str, Any]) -> dict[str, Any]:
    """Returns `(direction, gram, v, basis)` for each leaf, given what its `update` yielded.

    This is the `together` of `soap`. It steps every matrix in its old bases. Then, at the first
    step and once in every `precondition_frequency`, a single branch recomputes the bases of all
    leaves.
    """
    stack_axes = {key: request["stack_axes"] for key, request in requests.items()}
    map_stacks = functools.partial(ops.map_matrices, stack_axes=stack_axes)
    operands = {key: request["step"] for key, request in requests.items()}
    stepped = map_stacks(functools.partial(_step_matrix, i), operands)

    def refresh_bases(old: dict[str, Any]) -> dict[str, Any]:
        grams, structure = jax.tree.flatten({key: gram for key, (_, _, gram) in stepped.items()})
        eigenvectors = ops.map_matrices(ops.eigenvectors, dict(enumerate(grams)))
        bases = structure.unflatten(eigenvectors.values())
        rotated = map_stacks(_rotate_variances, {key: (*old[key], bases[key]) for key in old})
        return {key: (rotated[key], bases[key]) for key in old}

    every = next(iter(requests.values()))["every"]
    should_refresh = (i == 0) | (i % every == every - 1)
    v_and_basis = {key: (v, requests[key]["basis"]) for key, (_, v, _) in stepped.items()}
    new = ops.when(should_refresh, refresh_bases, v_and_basis)
    return {key: (u, gram, *new[key]) for key, (u, _, gram) in stepped.items()}


def _gets_adamw(x: kit.Array, arguments: Any) -> Any:
    """Returns "AdamW", which is elementwise, for a leaf that is sure to get it, or False."""
    letters = arguments.get("axes", "*")
    return (x.ndim < 2 if letters == "*" else letters is None) and "AdamW"


def _stack_and_sides(shape: tuple[int, ...], axes: str | None) -> Any:
    """Returns the shape of a leaf's stack of matrices, and the lengths that may get a basis."""
    if not axes:
        return (), shape
    matrices = jax.eval_shape(lambda x: ops.to_matrices(x, axes), jax.ShapeDtypeStruct(shape, bool))
    return matrices.shape[:-2], matrices.shape[-2:]


def _is_too_large(shape: tuple[int, ...], axes: str | None, limit: float) -> bool:
    """Returns whether no side of a matrix is short enough to get a basis."""
    sides = _stack_and_sides(shape, axes)[1]
    return len(shape) > 1 and min((n for n in sides if n > 1), default=0) > limit > 1


def _check_model(params: kit.Params, paths: list[str], arguments: dict[str, Any]) -> None:
    """Refuses a model that needs `axes`, if there are none."""
    limit = arguments["max_precond_dim"]

    def doubt(leaf: Leaf) -> str | None:
        if len(leaf.shape) > 2:
            return "may be a stack of matrices, which must not share their bases"
        if _is_too_large(leaf.shape, None, limit):
            return f"has no side within max_precond_dim={limit}, so only AdamW can train it"
        return None

    def can_be_matrix(shape: tuple[int, ...], letters: str) -> bool:
        return not _is_too_large(shape, letters, limit)

    if arguments["axes"] is None:
        refuse_doubt("soap", params, paths, doubt, can_be_matrix)


# `m` is rotated into directions where `v` is tiny, so rounding it would change steps a lot.
@kit.optimizer(
    elementwise=_gets_adamw,
    slots=("params", "m", "v", "gram", "basis"),
    roles=dict(m="exact", v="moment", gram="exact", basis="exact"),
    together=_step_all_matrices,
    check_params=_check_model,
    pure=True,
)
def soap(
    step_size: kit.Rate,
    b1: Annotated[kit.Fraction, kit.Argument(varies_by="leaf")] = 0.95,
    b2: Annotated[kit.Fraction, kit.Argument(varies_by="leaf")] = 0.95,
    eps: Annotated[kit.NonNegative, kit.Argument(varies_by="leaf")] = 1e-8,
    weight_decay: kit.Number = 0.01,
    precondition_frequency: kit.Count = 10,
    max_precond_dim: kit.Fixed[kit.NonNegative] = 2048,
    mask: kit.Mask = None,
    *,
    axes: kit.Axes = None,
) -> kit.ArrayTriple:
    """SOAP (Vyas et al., 2024): AdamW in the eigenbasis of Shampoo's preconditioner.

    Each axis has a moving average of the gradient's Gram matrix, with the decay `b2`.
    Adam's `v` and its division live in the basis of those matrices' eigenvectors. A matrix's
    first gradient only finds its bases. Vectors and scalars get plain AdamW.

    Args:
        step_size, b1, b2, eps, weight_decay, mask: as in `adamw`.
        precondition_frequency: the steps after which the bases are found anew.
        max_precond_dim: a longer axis is left as it is. A matrix needs one within it.
        axes: as in `muon`. With `"*"`, each axis of a leaf has a basis of its own. So it has by
            default, but a leaf of three axes or more is refused, with a list of leaves to fill in.

    >>> state = minopt.soap(3e-3, max_precond_dim=100).init_fn(jnp.ones((1000, 8)))
    >>> jax.tree.map(jnp.shape, minopt.get_slot(state, "basis"))
    [None, (8, 8)]
    """

    def init(x: kit.Array) -> kit.Slots:
        if x.ndim < 2 or x.size == 0 or axes == "":
            return x, jnp.zeros_like(x), ops.real_zeros(x), None, None
        if axes and _is_too_large(x.shape, axes, max_precond_dim):
            raise ValueError(
                f"soap would be plain AdamW on a leaf of shape {x.shape}, since no side is within "
                f"max_precond_dim={max_precond_dim}: raise that, or give the leaf None in axes="
            )
        stack, sides = _stack_and_sides(x.shape, axes)
        basis = [jnp.eye(n, dtype=x.dtype) if 1 < n <= max_precond_dim else None for n in sides]
        basis = jax.tree.map(lambda q: jnp.broadcast_to(q, stack + q.shape), basis)
        return x, jnp.zeros_like(x), ops.real_zeros(x), jax.tree.map(jnp.zeros_like, basis), basis

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        (x, m, v, gram, basis), t = slots, ops.count(i)
        if jax.tree.leaves(basis):
            m = ops.average(m, _skip_first_gradient(i, g)[0], b1)
            gs, vs, ms = (ops.to_matrices(y, axes) if axes else y for y in (g, v, m))
            u, gram, v, basis = yield dict(
                step=(gs, vs, gram, basis, ms, b1, b2, eps),
                stack_axes=(axes or "").count("b"),
                basis=basis,
                every=precondition_frequency,
            )
            u, v = (ops.from_matrices(y, axes, x.shape) if axes else y for y in (u, v))
        else:
            m, v = ops.average(m, g, b1), ops.average(v, ops.square(g), b2)
            u = scaled(t, debiased(t, g, m, b1), v, b2, eps)
        return x - step_size * (u + ops.decay_term(x, weight_decay, mask)), m, v, gram, basis

    return init, update, kit.first_slot
