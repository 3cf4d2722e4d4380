"""Matrix products whose operands an accelerator rounds."""

import functools

import imitation
import numpy as np
import pytest
import reference

from minopt.kit.ops import orthogonalize

SPECTRA = {"four": [1, 0.5, 0.3, 0.1], "one": [1], "steep": np.logspace(0, -6, 64)}
each_spectrum = pytest.mark.parametrize("spectrum", SPECTRA)
each_shape = pytest.mark.parametrize("shape", [(64, 256), (256, 64), (64, 64)], ids=str)


def relative_error(jit, shape, spectrum):
    rng, values = np.random.default_rng(0), SPECTRA[spectrum]
    u, v = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in shape)
    x = (u * values @ v.T).astype("float32")
    want = reference.orthogonalize(x.astype(float))
    return np.linalg.norm(jit(orthogonalize)(x) - want) / np.linalg.norm(want)


@each_spectrum
@each_shape
@pytest.mark.numerical
@pytest.mark.sampled(2)
def test_orthogonalize_is_accurate_with_a_gpus_products(shape, spectrum, accelerator_jit):
    assert relative_error(accelerator_jit, shape, spectrum) < 0.015


@each_spectrum
@each_shape
@pytest.mark.sampled(2)
def test_orthogonalize_is_accurate_with_a_tpus_products(shape, spectrum):
    jit = functools.partial(imitation.jit, platform="tpu")
    assert 1e-4 < relative_error(jit, shape, spectrum) < 0.015
