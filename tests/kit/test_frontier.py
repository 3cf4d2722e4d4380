"""The recipes of examples/recipes.py, beside float64 NumPy versions that use the SVD."""

import numpy as np
from catalog import assert_close, path
from recipes import POLAR_EXPRESS, QUINTICS, cautiously_decayed, normuon

import minopt

X, *GRADS = np.random.default_rng(0).normal(size=(4, 2, 3, 6)).astype("float32")


def polar(m, rows, margin=1.0):
    u, s, v = np.linalg.svd(m.astype(float), full_matrices=False)
    s = s / (margin * np.linalg.norm(s))
    for a, b, c in rows:
        s = np.polyval([c, 0, b, 0, a, 0], s / margin)
    return u * s @ v


def test_normuon():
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


def test_polar_express():
    [got] = path(minopt.muon(1.0, POLAR_EXPRESS), 0 * X[0], [GRADS[0][0]])
    assert_close(-got / 2**0.5, polar(GRADS[0][0], QUINTICS, margin=1.01), 1e-4)
    # The coefficients themselves take all from a thousandth to 1 to within 0.13 of 1.
    s = np.logspace(-3, 0, 1000)
    for a, b, c in QUINTICS:
        s = a * s + b * s**3 + c * s**5
    assert np.abs(s - 1).max() < 0.13


def test_cautious_weight_decay():
    x, velocity = X.astype(float), 0
    for g in GRADS:
        velocity = 0.9 * velocity + g
        x = x - 0.1 * (velocity + 0.5 * (velocity * x >= 0) * x)
    opt = cautiously_decayed(minopt.momentum(0.1, 0.9), minopt.product(0.1, 0.5))
    assert_close(path(opt, X, GRADS)[-1], x)
