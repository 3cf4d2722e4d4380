"""Four recipes from the optimizer track of modded-nanogpt, written with the kit alone.

The track is in https://github.com/KellerJordan/modded-nanogpt. tuned.py sets each recipe up for a
transformer. Its `record` is `finished` around `soap_muon`. To see that beside Muon:

python examples/pretrain.py --compare muon record
"""

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


def rotated(x, left, right):
    """`leftᵀ x right`, where None stands for the identity."""
    x = x if left is None else left.T @ x
    return x if right is None else x @ right


def refreshed(gram, basis, v):
    """A basis after one power iteration, and `v` with its rows in that basis's new order."""
    if basis is None:
        return None, v
    product = gram @ basis
    order = jnp.argsort(-jnp.sum(basis * product, axis=0))
    return jnp.linalg.qr(product[:, order])[0], v[order]


@kit.optimizer(
    slots=("params", "m", "v", "gram", "basis"),
    roles=dict(m="exact", v="exact", gram="exact", basis="exact"),
)
def soap_muon(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.95,
    b2: kit.Fraction = 0.95,
    every: kit.Count = 10,
    longest: kit.Count = 2048,
):
    """SOAP before Muon (modded-nanogpt's pull request 278, after Vyas et al., 2024).

    It evens the momentum out in SOAP's bases, and then orthogonalizes it. This is the rule for one
    real matrix, to be used in `minopt.per_matrix`. A side that is longer than `longest` gets no
    basis. The first step is Muon's, and finds the bases.
    """

    def init(x):
        basis = [jnp.eye(n, dtype=x.dtype) if n <= longest else None for n in x.shape]
        return x, jnp.zeros_like(x), jnp.zeros_like(x), jax.tree.map(jnp.zeros_like, basis), basis

    def update(i, g, slots):
        x, m, v, gram, basis = slots
        m = ops.average(m, g, b1)
        ahead = ops.average(m, g, b1)
        z = rotated(ahead, *basis)
        v = jnp.where(i == 0, 0, ops.average(v, z**2, b2))
        even = rotated(ops.ratio(z, ops.sqrt(v)), *jax.tree.map(jnp.transpose, basis))
        u = ops.orthogonalize(jnp.where(i == 0, ahead, even)) * max(1, x.shape[1] / len(x)) ** 0.5
        sides = zip(gram, (g, g.T), strict=True)
        gram = [a if a is None else ops.average(a, y @ y.T, b2) for a, y in sides]

        def refresh(old):
            left, v = refreshed(gram[0], old[0][0], old[1])
            right, v = refreshed(gram[1], old[0][1], v.T)
            return [left, right], v.T

        basis = ops.when(i == 0, lambda _: jax.tree.map(ops.eigenvectors, gram), basis)
        basis, v = ops.when((i > 0) & (i % every == 0), refresh, (basis, v))
        return x - step_size * u, m, v, gram, basis

    return init, update, kit.first_slot


def each_matrix(step, inner, axes):
    """A wrapper that moves each matrix `w` to `step(w, u)`, where `inner` would subtract `u`.

    A leaf whose entry in `axes` is None takes `inner`'s step as it is.
    """

    def move(old, new, letters):
        letters = "io" * (old.ndim == 2) if letters is None else letters  # The caller wrote "*".
        if not letters:
            return new
        w, u = ops.to_matrices(old, letters), ops.to_matrices(old - new, letters)
        moved = jnp.vectorize(step, signature="(i,o),(i,o)->(i,o)")(w, u)
        return ops.from_matrices(moved, letters, old.shape)

    def update(i, grads, state, own):
        old = inner.params(state)
        state = inner.update(i, grads, state)
        return inner.set_params(state, jax.tree.map(move, old, inner.params(state), axes)), own

    return lambda params: (inner.init(params), {}), update


def norm(x, axis=None):
    return ops.sqrt(jnp.sum(x**2, axis))


@kit.wrapper
def finished(
    inner,
    step_size: kit.Rate,
    axes: kit.Axes,
    floor: kit.NonNegative = 1.0,
    weight_decay: kit.Number = 0.025,
):
    """The record's finish (modded-nanogpt's pull request 328).

    It halves the part of a step that leads outward, lengthens each output's step to `floor` times
    its weights, takes back the growth that a step across the radius causes, and decays cautiously.
    On the matrices, `inner` must have a step size of 1 and no decay.
    """

    def step(w, u):
        u -= 0.5 * jnp.minimum(ops.ratio(jnp.sum(u * w), jnp.sum(w**2)), 0) * w
        u *= jnp.maximum(1, floor * ops.ratio(norm(w, 0), norm(u, 0)))
        y = w - step_size * u
        radius = norm(w) - step_size * ops.ratio(jnp.sum(u * w), norm(w))
        y *= jnp.where(norm(w) > 0, ops.ratio(radius, norm(y)), 1)  # Else zeros would never move.
        return y * (1 - weight_decay * step_size * (u * w > 0))

    return each_matrix(step, inner, axes)


@kit.wrapper
def hyperball(inner, step_size: kit.Rate, axes: kit.Axes):
    """Hyperball (Wen et al., 2026): each matrix keeps its norm, and moves by a share of it.

    Only the direction of `inner`'s step counts, so give it a step size of 1 and no decay. A matrix
    that starts at zero has no norm to keep, and stays there.
    """

    def step(w, u):
        y = w - step_size * ops.ratio(norm(w), norm(u)) * u
        return y * ops.ratio(norm(w), norm(y))

    return each_matrix(step, inner, axes)


@kit.wrapper(
    elementwise=True, slots=("anchor", "velocity"), roles=dict(anchor="point", velocity="moment")
)
def outer_nesterov(inner, size: kit.Rate = 0.7, mass: kit.Fraction = 0.5, every: kit.Count = 10):
    """DiLoCo's outer step (Douillard et al., 2023): Nesterov's momentum on runs of steps."""

    def init(params):
        state = inner.init(params)
        x = inner.params(state, frozen=False)
        return state, {"anchor": x, "velocity": jax.tree.map(jnp.zeros_like, x), "steps": 0}

    def outer_step(both):
        state, own = both
        x = inner.params(state, frozen=False)
        change = jax.tree.map(lambda x, s: size * (x - s), x, own["anchor"])
        u = jax.tree.map(lambda u, c: mass * u + c, own["velocity"], change)
        x = jax.tree.map(lambda s, u, c: s + mass * u + c, own["anchor"], u, change)
        return inner.set_params(state, x), {"anchor": x, "velocity": u, "steps": 0}

    def update(i, grads, state, own):
        both = inner.update(i, grads, state), own | {"steps": own["steps"] + 1}
        return ops.when(own["steps"] + 1 == every, outer_step, both)

    return init, update
