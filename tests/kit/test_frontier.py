"""Muon's successors in the examples, beside float64 NumPy versions that use the SVD."""

import frontier
import jax
import numpy as np
import pytest
from catalog import assert_close, path
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.linalg import norm
from recipes import POLAR_EXPRESS, QUINTICS, cautiously_decayed, normuon, shampoo

import minopt
from minopt.kit import ops

X, *GRADS = np.random.default_rng(0).normal(size=(4, 2, 3, 6)).astype("float32")


def polar(m, rows, margin=1.0):
    u, s, v = np.linalg.svd(m.astype(float), full_matrices=False)
    s = s / (margin * np.linalg.norm(s))
    for a, b, c in rows:
        s = np.polyval([c, 0, b, 0, a, 0], s / margin)
    return u * s @ v


def test_normuon_follows_its_formula():
    def one(x, grads):  # In the authors' layout, where a row is a neuron.
        m = v = 0
        for g in grads:
            m = m + 0.05 * (g - m)
            o = polar(g + 0.95 * (m - g), [(3.4445, -4.775, 2.0315)] * 5)
            v = v + 0.05 * ((o * o).mean(-1, keepdims=True) - v)
            even = o / np.sqrt(v)
            x = x - 0.1 * 2**0.5 * even * np.linalg.norm(o) / np.linalg.norm(even)
        return x

    want = np.stack([one(X[n].T, [g[n].T for g in GRADS]).T for n in range(2)])
    assert_close(path(minopt.per_matrix(normuon(0.1), "bio"), X, GRADS)[-1], want)


def test_polar_express_follows_its_formula():
    [got] = path(minopt.muon(1.0, POLAR_EXPRESS), 0 * X[0], [GRADS[0][0]])
    assert_close(-got / 2**0.5, polar(GRADS[0][0], QUINTICS, margin=1.01), 1e-4)
    # The coefficients themselves take all from a thousandth to 1 to within 0.13 of 1.
    s = np.logspace(-3, 0, 1000)
    for a, b, c in QUINTICS:
        s = a * s + b * s**3 + c * s**5
    assert np.abs(s - 1).max() < 0.13


def test_cautious_weight_decay_follows_its_formula():
    x, velocity = X.astype(float), 0
    for g in GRADS:
        velocity = 0.9 * velocity + g
        x = x - 0.1 * (velocity + 0.5 * (velocity * x >= 0) * x)
    opt = cautiously_decayed(minopt.momentum(0.1, 0.9), minopt.product(0.1, 0.5))
    assert_close(path(opt, X, GRADS)[-1], x)


def soap_muon_direction(grads, b1=0.8, b2=0.9, every=2, longest=100):
    """Yields the direction of each step of one matrix. A side without a basis has the identity."""
    m = v = 0
    grams, bases = [0, 0], [np.eye(n) for n in grads[0].shape]
    for i, g in enumerate(np.asarray(grads, float)):
        m = b1 * m + (1 - b1) * g
        ahead, (p, q) = b1 * m + (1 - b1) * g, bases
        if i:
            z = p.T @ ahead @ q
            v = b2 * v + (1 - b2) * z**2
            ahead = p @ (z / np.sqrt(v)) @ q.T
        yield max(1, g.shape[1] / g.shape[0]) ** 0.5 * polar(ahead, [(3.4445, -4.775, 2.0315)] * 5)
        for axis, rows in enumerate((g, g.T)):
            grams[axis] = a = b2 * grams[axis] + (1 - b2) * rows @ rows.T
            if len(a) <= longest and i == 0:
                bases[axis] = np.linalg.svd(a)[0]
            elif len(a) <= longest and i % every == 0:
                order = np.argsort(-np.diag(bases[axis].T @ a @ bases[axis]))
                bases[axis], v = np.linalg.qr(a @ bases[axis][:, order])[0], v.take(order, axis)


def numpy_soap_muon(w, grads, **options):
    return w - 0.1 * sum(soap_muon_direction(grads, **options))


def numpy_record(w, grads):
    for u in soap_muon_direction(grads):
        u = u - 0.5 * min(np.vdot(u, w) / np.vdot(w, w), 0) * w
        for j in range(w.shape[1]):
            u[:, j] *= max(1, 0.6 * norm(w[:, j]) / norm(u[:, j]))
        y = w - 0.1 * u
        y *= (norm(w) - 0.1 * np.vdot(u, w) / norm(w)) / norm(y)
        w = np.where(u * w > 0, y * (1 - 0.3 * 0.1), y)
    return w


def numpy_hyperball(w, grads):
    for g in grads:
        y = w - 0.1 * norm(w) * g / norm(g)
        w = y * norm(w) / norm(y)
    return w


def numpy_outer_nesterov(w, grads):
    anchor, u = w, 0
    for count, g in enumerate(grads, 1):
        w = w - 0.1 * g
        if count % 2 == 0:
            change = 0.7 * (w - anchor)
            u = 0.5 * u + change
            w = anchor = anchor + 0.5 * u + change
    return w


def lifted(step_size, axes, **options):
    rule = frontier.soap_muon(step_size, 0.8, 0.9, every=2, **options)
    return minopt.per_matrix(rule, axes, otherwise=minopt.sgd(1.0))


# Each recipe, as a function of `axes`, and its formula for one matrix.
FRONTIER = {
    "soap_muon": (lambda axes: lifted(0.1, axes), numpy_soap_muon),
    "record": (
        lambda axes: frontier.finished(lifted(1.0, axes), 0.1, axes, 0.6, 0.3),
        numpy_record,
    ),
    "hyperball": (lambda axes: frontier.hyperball(minopt.sgd(1.0), 0.1, axes), numpy_hyperball),
    "outer_nesterov": (
        lambda axes: frontier.outer_nesterov(minopt.sgd(0.1), 0.7, 0.5, every=2),
        numpy_outer_nesterov,
    ),
}
# With one side longer by 1, the first Gram matrices have no repeated eigenvalue.
STACK, *STACK_GRADS = np.random.default_rng(1).normal(size=(7, 4, 4, 5)).astype("float32")
STACK *= np.array([0.1, 0.5, 1, 5], "float32")[:, None, None]  # No norm may be shared.


def each_layer(formula, **options):
    grads = np.array(STACK_GRADS, float).swapaxes(0, 1)
    return np.stack(
        [formula(w, g, **options) for w, g in zip(STACK.astype(float), grads, strict=True)]
    )


@pytest.mark.parametrize("name", FRONTIER)
def test_a_recipe_follows_its_formula_on_each_layer_of_a_stack(name):
    make, formula = FRONTIER[name]

    def tree(stack):  # The layers are the middle axis.
        return {"layers": stack.swapaxes(0, 1), "table": stack[0]}

    opt = make({"layers": "ibo", "table": None})
    got = path(opt, tree(STACK), map(tree, STACK_GRADS))[-1]
    assert_close(got["layers"].swapaxes(0, 1), each_layer(formula), 1e-3)
    if name != "outer_nesterov":  # A leaf without letters takes the plain step.
        assert_close(got["table"], STACK[0] - sum(STACK_GRADS)[0])


@pytest.mark.parametrize("name", FRONTIER)
@pytest.mark.parametrize(
    ("kind", "spec"), [(AxisType.Auto, P("d")), (AxisType.Explicit, P(None, "d"))], ids=["b", "i"]
)
@pytest.mark.sampled(4)
def test_a_recipe_follows_its_formula_on_a_mesh(name, kind, spec):
    make, formula = FRONTIER[name]
    sharding = NamedSharding(jax.make_mesh((4,), ("d",), axis_types=(kind,)), spec)
    got = path(make("bio"), *jax.device_put((STACK, STACK_GRADS), sharding))[-1]
    assert_close(got, each_layer(formula), 1e-3)
    assert got.sharding.is_equivalent_to(sharding, 3)


def test_soap_muon_gives_a_long_side_no_basis():
    got = path(lifted(0.1, "*", longest=4), STACK[0], [g[0] for g in STACK_GRADS])[-1]
    assert_close(got, each_layer(numpy_soap_muon, longest=4)[0], 1e-3)


def test_the_finish_moves_a_matrix_that_starts_at_zero():
    opt = frontier.finished(minopt.sgd(1.0), 0.1, "*")
    assert_close(path(opt, 0 * STACK[0], [STACK[1]])[-1], -0.1 * STACK[1])


def test_eigenvectors_diagonalize_each_matrix_of_a_stack():
    z = X + 1j * GRADS[0]
    grams = z @ z.conj().swapaxes(1, 2)
    q = np.asarray(ops.eigenvectors(grams))
    assert_close(grams @ q, q * np.linalg.eigvalsh(grams)[:, None], 1e-4)
    assert_close(q.conj().swapaxes(1, 2) @ q, np.stack([np.eye(3)] * 2))


def test_a_nan_spoils_only_the_eigenvectors_of_its_own_matrix():
    q = ops.eigenvectors(np.stack([np.eye(2), np.full((2, 2), np.nan)]))
    assert np.isfinite(q[0]).all() and np.isnan(q[1]).all()


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_eigenvectors_refuse_what_is_not_square(shape):
    with pytest.raises(ValueError, match="core dimension"):
        ops.eigenvectors(np.ones(shape))


def test_shampoo_has_the_right_derivative_where_an_eigenvalue_repeats():
    g = np.zeros((4, 2))
    g[:2] = X[0, :2, :2]  # Two unused inputs give the eigenvalue 0 twice.

    def ours(scale):
        opt = shampoo(1.0, eps=0.5)
        return opt.params_fn(opt.update_fn(0, scale * g, opt.init_fn(0 * g))).sum()

    def formula(scale):
        u, s, v = np.linalg.svd(scale * g, full_matrices=False)
        return -(u * s / np.sqrt(s**2 + 0.5) @ v).sum()

    assert_close(jax.grad(ours)(1.0), (formula(1 + 1e-6) - formula(1 - 1e-6)) / 2e-6, 1e-4)
