"""The rules in float64 NumPy, from their formulas. Each yields the weights after each step."""

import numpy as np


def sgd(x, grads, rate):
    for i, g in enumerate(grads):
        x = x - rate(i) * g
        yield x


def momentum(x, grads, rate, mass, ahead=False):
    velocity = 0
    for i, g in enumerate(grads):
        velocity = mass * velocity + g
        x = x - rate(i) * (mass * velocity + g if ahead else velocity)
        yield x


def nesterov(x, grads, rate, mass):
    return momentum(x, grads, rate, mass, ahead=True)


def adagrad(x, grads, rate):
    v = m = 0
    for i, g in enumerate(grads):
        v = v + g**2
        m = 0.9 * m + 0.1 * g / np.sqrt(v)
        x = x - rate(i) * m
        yield x


def rmsprop(x, grads, rate, mass=0):
    v = m = 0
    for i, g in enumerate(grads):
        v = 0.9 * v + 0.1 * g**2
        m = mass * m + rate(i) * g / np.sqrt(v + 1e-8)
        x = x - m
        yield x


def rmsprop_momentum(x, grads, rate):
    return rmsprop(x, grads, rate, mass=0.9)


def adam(x, grads, rate):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        x = x - rate(t - 1) * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        yield x


def adamax(x, grads, rate):
    m = u = 0
    for t, g in enumerate(grads, 1):
        m, u = 0.9 * m + 0.1 * g, np.maximum(0.999 * u, abs(g))
        x = x - rate(t - 1) * m / (1 - 0.9**t) / (u + 1e-8)
        yield x


def sm3(x, grads, rate):
    m, a = 0, np.zeros(x.shape)
    for i, g in enumerate(grads):
        bounds = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            slices = [a.take(n, axis).max() for axis, n in enumerate(index)]
            bounds[index] = min(slices, default=a.max())
        a = bounds + g**2
        m = 0.9 * m + 0.1 * g / np.sqrt(a)
        x = x - rate(i) * m
        yield x


def soap(x, grads, step_size, every, longest):
    """With the basis as one explicit Kronecker product on the flattened array."""
    grams = [np.zeros((n, n)) for n in x.shape]
    basis, m, v = np.eye(x.size), np.zeros(x.size), np.zeros(x.size)
    for t, g in enumerate(grads, 1):
        late = x.ndim >= 2  # The first gradient only finds the bases.
        seen, age = g.ravel() * (t > late), max(t - late, 1)
        m = 0.95 * m + 0.05 * seen
        v = 0.95 * v + 0.05 * abs(basis.conj().T @ seen) ** 2
        rotated = basis.conj().T @ m / (1 - 0.95**age) / (np.sqrt(v / (1 - 0.95**age)) + 1e-8)
        x = x - step_size * ((basis @ rotated).reshape(x.shape) + 0.01 * x)
        for axis, n in enumerate(x.shape):
            rows = np.moveaxis(g, axis, 0).reshape(n, -1)
            grams[axis] = 0.95 * grams[axis] + 0.05 * rows @ rows.conj().T
        if (t == 1 or t % every == 0) and x.ndim >= 2:
            new = np.eye(1)
            for s in grams:
                new = np.kron(new, np.linalg.eigh(s)[1] if len(s) <= longest else np.eye(len(s)))
            basis, v = new, abs(new.conj().T @ basis) ** 2 @ v
        yield x


def schedule_free(x, grads, sizes, decay):
    """The paper's three sequences. It yields the average."""
    z, v, total = x, 0, 0
    for t, (g, size) in enumerate(zip(grads, sizes, strict=True), 1):
        y, v = 0.9 * x + 0.1 * z, 0.999 * v + 0.001 * g**2
        z = z - size * (g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decay * y)
        total += size**2
        x = x + (size**2 / total if total else 0) * (z - x)
        yield x


JORDAN = (3.4445, -4.775, 2.0315)


def orthogonalize(x, rows=(JORDAN,) * 5):
    """Muon's Newton-Schulz iteration, one step at a time."""
    x = x / (np.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8)
    for a, b, c in rows:
        gram = x @ x.conj().mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
