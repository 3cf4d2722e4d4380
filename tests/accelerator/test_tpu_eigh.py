"""JAX's algorithm for eigenvectors on a TPU, which is written in JAX and so runs on a CPU."""

import imitation
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import finish, python

import minopt


def step_with_the_tpus_eigh():
    import recipes
    from jax._src.tpu.linalg.eigh import eigh

    def tpu_eigh(matrix, **_):
        # A TPU takes this way only for more than 256 rows.
        return eigh(matrix) if len(matrix) > 256 else usual_eigh(matrix)

    usual_eigh, jnp.linalg.eigh = jnp.linalg.eigh, tpu_eigh
    x = np.random.default_rng(0).normal(size=(264, 8)).astype("float32")
    for opt in (minopt.soap(0.1), recipes.shampoo(0.1)):
        update = imitation.jit(opt.update_fn, platform="tpu")
        for bad in (np.nan, 1e30, 1e15, 1.0):
            grads = x.copy()
            grads[3, 4] = bad
            print(np.isnan(opt.params_fn(update(0, grads, opt.init_fn(x)))).any())


@pytest.mark.sampled(0)
def test_a_nan_or_an_overflow_does_not_hang_the_tpus_eigh():
    """In a process of its own, which can be stopped."""
    output = finish(python(__file__), seconds=120).split()
    assert len(output) == 8 and output[::4] == ["True"] * 2 and output[3::4] == ["False"] * 2


if __name__ == "__main__":
    step_with_the_tpus_eigh()
