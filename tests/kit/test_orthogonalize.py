"""`ops.orthogonalize`, beside the plain iteration in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close
from platforms import pretending
from recipes import POLAR_EXPRESS
from reference import JORDAN
from reference import orthogonalize as plain

from minopt.kit.ops import orthogonalize


def spectra(rows, columns):
    """A stack of matrices whose singular values are flat, steep, and of rank 1."""
    rng, n = np.random.default_rng(0), min(rows, columns)
    u, v = (np.linalg.qr(rng.normal(size=(3, size, n)))[0] for size in (rows, columns))
    values = np.stack([np.ones(n), np.logspace(0, -6, n), np.eye(n)[0]])
    return (u * values[:, None] @ v.mT).astype("float32")


@pytest.mark.parametrize("shape", [(16, 64), (64, 16), (16, 16)])
@pytest.mark.parametrize("rows", [[JORDAN] * 5, POLAR_EXPRESS], ids=["jordan", "polar_express"])
def test_five_steps_of_orthogonalize_follow_the_plain_iteration(shape, rows):
    x = spectra(*shape)
    error = np.asarray(orthogonalize(x, coefficients=rows)) - plain(x.astype(float), rows)
    assert np.linalg.norm(error, 2, axis=(1, 2)).max() < 5e-4


def test_twelve_steps_are_as_stable_as_plain_ones():
    x = spectra(16, 64)
    got = np.asarray(orthogonalize(x, 12))
    assert np.linalg.norm(got, 2, axis=(1, 2)).max() < 1.21
    # In the others, twelve steps blow up what float32 has rounded, by any method.
    assert_close(got[0], plain(x.astype(float), [JORDAN] * 12)[0], 5e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_orthogonalize_follows_the_plain_iteration_on_an_accelerator(platform):
    x = spectra(8, 24)
    with pretending(platform):
        assert_close(orthogonalize(x), plain(x.astype(float), [JORDAN] * 5), 1e-4)


def test_orthogonalize_stays_close_with_bfloat16_products():
    x = spectra(16, 64)
    got, want = orthogonalize(x, dtype=jnp.bfloat16), plain(x.astype(float), [JORDAN] * 5)
    assert got.dtype == x.dtype and np.linalg.norm(got, 2, axis=(1, 2)).max() < 1.3
    assert 1e-4 < np.abs(got[0] - want[0]).max() < 3e-2


def test_orthogonalize_follows_the_plain_iteration_on_complex_matrices():
    x = spectra(6, 2) + 1j * spectra(6, 2)[::-1, ::-1]
    assert_close(orthogonalize(x), plain(x.astype(complex), [JORDAN] * 5), 1e-4)


def test_the_derivative_is_right_and_finite_at_zero():
    x, direction = np.random.default_rng(0).normal(size=(2, 2, 5))
    both = jax.jit(jax.value_and_grad(lambda x: orthogonalize(x)[0, 1]))
    up, down = (plain(x + h * direction, [JORDAN] * 5)[0, 1] for h in (1e-6, -1e-6))
    assert_close(np.vdot(both(x)[1], direction), (up - down) / 2e-6, 1e-3)
    value, slope = both(0 * x)
    assert value == 0 and np.isfinite(slope).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones(3)}, "x must be a matrix"),
        ({"steps": 0}, "steps must be"),
        ({"coefficients": [JORDAN] * 4}, "3 numbers or 5 rows"),
        ({"dtype": int}, "floating-point"),
        ({"x": 1j * np.eye(2), "dtype": jnp.bfloat16}, "complex64 in bfloat16"),
    ],
)
def test_orthogonalize_names_a_bad_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        orthogonalize(**{"x": np.eye(2)} | arguments)


@pytest.mark.parametrize(("scale", "eps"), [(1e-20, 1e-30), (1e-30, 0), (1e25, 0.0)])
def test_orthogonalize_takes_a_matrix_whose_squares_are_out_of_range(scale, eps):
    want = orthogonalize(jnp.eye(2))
    assert_close(orthogonalize(scale * jnp.eye(2), eps=eps), want, 1e-4)
