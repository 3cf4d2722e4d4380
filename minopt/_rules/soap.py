"""SOAP."""

import functools
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import lax

from minopt import kit
from minopt.kit import ops

from .adam import debiased, scaled

# By default an accelerator multiplies in fewer bits, and rotations would not undo each other.
_matmul = functools.partial(jnp.matmul, precision="highest")


def _eigh(gram: kit.Array) -> kit.Array:
    return jnp.linalg.eigh(gram, symmetrize_input=False)[1]


def _bounded_eigh(gram: kit.Array) -> kit.Array:
    """`_eigh`, which gives NaN without iterating if the matrix is not finite.

    JAX's algorithm for TPUs loops until it has converged. It never does on a NaN, nor if the
    matrix's norm overflows, so the matrix is also scaled by a power of two.
    """
    is_finite = jnp.isfinite(gram).all()
    gram = jnp.where(is_finite, gram, 0)
    _, exponent = jnp.frexp(jnp.abs(gram).max())
    scale = jnp.ldexp(jnp.ones((), gram.real.dtype), -exponent.clip(-100, 100))
    return jnp.where(is_finite, _eigh(gram * scale.astype(gram.dtype)), jnp.nan)


@jax.custom_batching.custom_vmap
def _eigh_in_turn(gram: kit.Array) -> kit.Array:
    """On a CPU batches of `eigh` can hang, so the runs of a user's `vmap` take turns too."""
    return _bounded_eigh(gram)


@_eigh_in_turn.def_vmap
def _in_turn(size: int, batched: list[bool], grams: kit.Array) -> tuple[kit.Array, bool]:
    each: Any = functools.partial(lax.map, _eigh_in_turn)
    if any((sharding := jax.typeof(grams).sharding).spec):  # A loop refuses an explicit axis.
        each = jax.sharding.auto_axes(each, out_sharding=sharding)
    return each(grams), True


@jax.custom_jvp
def _eigenvectors(gram: kit.Array) -> kit.Array:
    return lax.platform_dependent(gram, cpu=_eigh_in_turn, cuda=_eigh, default=_bounded_eigh)


@_eigenvectors.defjvp
def _eigenvectors_jvp(
    primals: tuple[kit.Array], tangents: tuple[kit.Array]
) -> tuple[kit.Array, kit.Array]:
    # JAX's own rule divides by zero at a repeated eigenvalue, which any unused input
    # gives. Vectors of one eigenvalue are taken not to turn into each other.
    q = _eigenvectors(*primals)
    values = jnp.sum(q.conj() * _matmul(primals[0], q), axis=-2).real
    gaps = values[..., None, :] - values[..., :, None]
    noise = 10 * jnp.finfo(values.dtype).eps * jnp.abs(values).max(-1)[..., None, None]
    inverse_gaps = ops.ratio(1, jnp.where(jnp.abs(gaps) > noise, gaps, 0))
    return q, _matmul(q, inverse_gaps * _matmul(q.conj().mT, _matmul(tangents[0], q)))


def _rows(x: kit.Array, side: int) -> kit.Array:
    """`x` as a matrix whose rows run along this axis."""
    return jnp.moveaxis(x, side, 0).reshape(x.shape[side], -1)


def _transform(x: kit.Array, matrices: Sequence[kit.Array | None]) -> kit.Array:
    """Multiplies each side of `x` by its matrix, if it has one."""
    for side, matrix in enumerate(matrices):
        if matrix is not None:
            shape = jnp.moveaxis(x, side, 0).shape
            x = jnp.moveaxis(_matmul(matrix, _rows(x, side)).reshape(shape), 0, side)
    return x


def _gram(g: kit.Array, side: int) -> kit.Array:
    rows = _rows(g, side)
    return _matmul(rows, rows.conj().mT)


def _late(i: kit.Step, g: kit.Array) -> tuple[kit.Array, kit.Array]:
    """Adam's gradient and count, where it starts a step late.

    In the identity basis `v` would start far too large in most directions, and in the first
    gradient's own basis most would be rounding noise. A NaN in the first gradient is not hidden.
    """
    return jnp.where(ops.count(i) > 1, g, 0 * g), jnp.maximum(ops.count(i) - 1, 1)


def _step(
    i: kit.Step,
    g: kit.Array,
    v: kit.Array,
    gram: Any,
    basis: Any,
    m: kit.Array,
    *numbers: kit.Number,
) -> Any:
    """One matrix's direction, `v` and Gram matrices. `m` is already the new one."""
    b1, b2, eps = numbers
    gram = [s if s is None else ops.average(s, _gram(g, n), b2) for n, s in enumerate(gram)]
    (g, t), inverse = _late(i, g), jax.tree.map(lambda q: q.conj().mT, basis)
    v = ops.average(v, ops.square(_transform(g, inverse)), b2)
    u = scaled(t, debiased(t, g, _transform(m, inverse), b1), v, b2, eps)
    return _transform(u, basis), v, gram


def _carried(v: kit.Array, old: Any, new: Any) -> kit.Array:
    """`v` in the new bases, as the variances of independent coordinates would be."""
    return _transform(v, jax.tree.map(lambda p, q: ops.square(_matmul(p.conj().mT, q)), new, old))


def _step_all(i: kit.Step, works: dict[str, Any]) -> dict[str, Any]:
    """Steps each matrix. Then, when that is due, one branch finds all bases anew."""
    stack_axes = {key: work["stack_axes"] for key, work in works.items()}
    each = functools.partial(ops.map_matrices, stack_axes=stack_axes)
    stepped = each(functools.partial(_step, i), {key: work["step"] for key, work in works.items()})

    def refresh(old: dict[str, Any]) -> dict[str, Any]:
        grams, structure = jax.tree.flatten({key: gram for key, (_, _, gram) in stepped.items()})
        bases = structure.unflatten(
            ops.map_matrices(_eigenvectors, dict(enumerate(grams))).values()
        )
        carried = each(_carried, {key: (*old[key], bases[key]) for key in old})
        return {key: (carried[key], bases[key]) for key in old}

    every = next(iter(works.values()))["every"]
    due = (i == 0) | (i % every == every - 1)
    new = ops.when(
        due, refresh, {key: (v, works[key]["basis"]) for key, (_, v, _) in stepped.items()}
    )
    return {key: (u, gram, *new[key]) for key, (u, _, gram) in stepped.items()}


# `m` is rotated into directions where `v` is tiny, so rounding it would change steps a lot.
@kit.optimizer(
    elementwise=lambda x, own: own["axes"] is None if "axes" in own else x.ndim < 2,
    slots=("params", "m", "v", "gram", "basis"),
    roles=dict(m="exact", v="moment", gram="exact", basis="exact"),
    together=_step_all,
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
        max_precond_dim: a longer axis is left as it is. If all of a leaf's are, it warns.
        axes: as in `muon`. By default, each axis of a leaf has a basis of its own.

    >>> state = minopt.soap(3e-3, max_precond_dim=100).init_fn(jnp.ones((1000, 8)))
    >>> jax.tree.map(jnp.shape, minopt.get_slot(state, "basis"))
    [None, (8, 8)]
    """

    def init(x: kit.Array) -> kit.Slots:
        if x.ndim < 2 or x.size == 0 or axes == "":
            return x, jnp.zeros_like(x), ops.real_zeros(x), None, None
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)  # With no sharding, which may not reshape.
        shape = jax.eval_shape(lambda x: ops.to_matrices(x, axes), like).shape if axes else x.shape
        stack, sides = (shape[:-2], shape[-2:]) if axes else ((), shape)
        if min((n for n in sides if n > 1), default=0) > max_precond_dim > 1:
            warnings.warn(
                f"soap is plain AdamW on a leaf of shape {x.shape}, since no side is within "
                f"max_precond_dim={max_precond_dim}: raise that, or give the leaf None in axes=",
                stacklevel=1,
            )
        basis = [jnp.eye(n, dtype=x.dtype) if 1 < n <= max_precond_dim else None for n in sides]
        basis = jax.tree.map(lambda q: jnp.broadcast_to(q, stack + q.shape), basis)
        return x, jnp.zeros_like(x), ops.real_zeros(x), jax.tree.map(jnp.zeros_like, basis), basis

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        (x, m, v, gram, basis), t = slots, ops.count(i)
        if jax.tree.leaves(basis):
            m = ops.average(m, _late(i, g)[0], b1)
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
