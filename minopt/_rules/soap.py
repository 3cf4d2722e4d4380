"""SOAP."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..kit import (
    Argument,
    Array,
    ArrayTriple,
    Count,
    Fixed,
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
    ratio,
    real_zeros,
    square,
    when,
)
from .adam import debiased, scaled
from .axes import Axes, from_matrices, to_matrices

# By default an accelerator multiplies in fewer bits, and rotations would not undo each other.
_matmul = functools.partial(jnp.matmul, precision="highest")


def _eigh(gram: Array) -> Array:
    return jnp.linalg.eigh(gram, symmetrize_input=False)[1]


@jax.custom_jvp
def _eigenvectors(grams: Array) -> Array:
    # On a CPU, jaxlib hands a batch to the thread pool and waits inside it, so as many batches
    # at once as there are cores hang for ever. There the matrices take turns, under vmap too.
    in_turn = jax.vmap(jax.custom_batching.sequential_vmap(_eigh))
    return lax.platform_dependent(grams, cpu=in_turn, default=_eigh)


@_eigenvectors.defjvp
def _eigenvectors_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule divides by zero at a repeated eigenvalue, which any unused input
    # gives. Vectors of one eigenvalue are taken not to turn into each other.
    q = _eigenvectors(*primals)
    values = jnp.sum(q.conj() * _matmul(primals[0], q), axis=-2).real
    gaps = values[..., None, :] - values[..., :, None]
    noise = 10 * jnp.finfo(values.dtype).eps * jnp.abs(values).max(-1)[..., None, None]
    inverse_gaps = ratio(1, jnp.where(jnp.abs(gaps) > noise, gaps, 0))
    return q, _matmul(q, inverse_gaps * _matmul(q.conj().mT, _matmul(tangents[0], q)))


def _rows(x: Array, side: int, sides: int) -> Array:
    """`x` as matrices whose rows run along one of its last `sides` axes."""
    x = jnp.moveaxis(x, side - sides, -sides)
    return x.reshape(*x.shape[: x.ndim - sides + 1], -1)


def _transform(x: Array, matrices: Sequence[Array | None], axes: str | None) -> Array:
    """Multiplies each side of `x` by its matrix, if it has one."""
    y, sides = to_matrices(x, axes) if axes else x, len(matrices)
    for side, matrix in enumerate(matrices):
        if matrix is not None:
            shape = jnp.moveaxis(y, side - sides, -sides).shape
            y = _matmul(matrix, _rows(y, side, sides)).reshape(shape)
            y = jnp.moveaxis(y, -sides, side - sides)
    return from_matrices(y, axes, x.shape) if axes else y


def _gram(g: Array, side: int, axes: str | None) -> Array:
    rows = _rows(to_matrices(g, axes), side, 2) if axes else _rows(g, side, g.ndim)
    return _matmul(rows, rows.conj().mT)


def _all_eigenvectors(grams: Any) -> Any:
    """The bases of a tree of Gram matrices, with one call for all that have one size."""
    leaves, structure = jax.tree.flatten(grams)
    kinds = [(x.shape[-2:], x.dtype) for x in leaves]
    for kind in dict.fromkeys(kinds):
        members = [n for n, other in enumerate(kinds) if other == kind]
        stacks = [leaves[n].reshape(-1, *kind[0]) for n in members]
        ends = np.cumsum([len(stack) for stack in stacks])
        bases = jnp.split(_eigenvectors(jnp.concatenate(stacks)), ends[:-1])
        for n, basis in zip(members, bases, strict=True):
            leaves[n] = basis.reshape(leaves[n].shape)
    return structure.unflatten(leaves)


@functools.partial(jax.jit, static_argnums=3)  # Traced once for each shape.
def _carried(v: Array, old: Any, new: Any, axes: str | None) -> Array:
    """`v` in the new bases, as the variances of independent coordinates would be."""
    return _transform(v, jax.tree.map(lambda p, q: square(_matmul(p.conj().mT, q)), new, old), axes)


def _refresh(i: Step, works: dict[str, Any]) -> dict[str, Any]:
    """Finds all bases anew when that is due, in one branch for the whole tree."""

    def refresh(old: dict[str, Any]) -> dict[str, Any]:
        bases = _all_eigenvectors({key: work["gram"] for key, work in works.items()})
        return {k: (_carried(*old[k], bases[k], works[k]["axes"]), bases[k]) for k in old}

    every = next(iter(works.values()))["every"]
    due = (i == 0) | (i % every == every - 1)
    return when(due, refresh, {key: work["old"] for key, work in works.items()})


# `m` is rotated into directions where `v` is tiny, so rounding it would change steps a lot.
@optimizer(
    elementwise=lambda x, own: own["axes"] is None if "axes" in own else x.ndim < 2,
    slots=("params", "m", "v", "gram", "basis"),
    roles=dict(m="exact", v="moment", gram="exact", basis="exact"),
    together=_refresh,
    pure=True,
)
def soap(
    step_size: Rate,
    b1: Annotated[Fraction, Argument(varies_by="leaf")] = 0.95,
    b2: Annotated[Fraction, Argument(varies_by="leaf")] = 0.95,
    eps: Annotated[NonNegative, Argument(varies_by="leaf")] = 1e-8,
    weight_decay: Number = 0.01,
    precondition_frequency: Count = 10,
    max_precond_dim: Fixed[NonNegative] = 2048,
    mask: Mask = None,
    *,
    axes: Axes = None,
) -> ArrayTriple:
    """SOAP (Vyas et al., 2024): AdamW in the eigenbasis of Shampoo's preconditioner.

    Each axis has a moving average of the gradient's Gram matrix, with the decay `b2`.
    Adam's `v` and its division live in the basis of those matrices' eigenvectors. A matrix's
    first gradient only finds its bases. Vectors and scalars get plain AdamW.

    Args:
        step_size, b1, b2, eps, weight_decay, mask: as in `adamw`.
        precondition_frequency: the steps after which the bases are found anew.
        max_precond_dim: a longer axis is left as it is.
        axes: as in `muon`. By default, each axis of a leaf has a basis of its own.

    >>> state = minopt.soap(3e-3, max_precond_dim=100).init_fn(jnp.ones((1000, 8)))
    >>> jax.tree.map(jnp.shape, minopt.get_slot(state, "basis"))
    [None, (8, 8)]
    """

    def init(x: Array) -> Slots:
        if x.ndim < 2 or x.size == 0 or axes == "":
            return x, jnp.zeros_like(x), real_zeros(x), None, None
        shape = jax.eval_shape(lambda x: to_matrices(x, axes), x).shape if axes else x.shape
        stack, sides = (shape[:-2], shape[-2:]) if axes else ((), shape)
        basis = [jnp.eye(n, dtype=x.dtype) if 1 < n <= max_precond_dim else None for n in sides]
        basis = jax.tree.map(lambda q: jnp.broadcast_to(q, stack + q.shape), basis)
        return x, jnp.zeros_like(x), real_zeros(x), jax.tree.map(jnp.zeros_like, basis), basis

    def update(i: Step, g: Array, slots: Slots) -> Slots:
        (x, m, v, gram, basis), t = slots, count(i)
        if jax.tree.leaves(basis):
            gram = [
                s if s is None else average(s, _gram(g, n, axes), b2) for n, s in enumerate(gram)
            ]
            # In the identity basis `v` would start far too large in most directions, and in
            # the gradient's own basis most would be rounding noise. So Adam starts a step late.
            g, t = jnp.where(t > 1, g, 0), jnp.maximum(t - 1, 1)
        inverse = jax.tree.map(lambda q: q.conj().mT, basis or [])
        m, v = average(m, g, b1), average(v, square(_transform(g, inverse, axes)), b2)
        u = scaled(t, debiased(t, g, _transform(m, inverse, axes), b1), v, b2, eps)
        x = x - step_size * (_transform(u, basis or [], axes) + decay_term(x, weight_decay, mask))
        if jax.tree.leaves(basis):
            v, basis = yield dict(
                old=(v, basis), gram=gram, axes=axes, every=precondition_frequency
            )
        return x, m, v, gram, basis

    return init, update, first_slot
