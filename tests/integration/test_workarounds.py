"""Shows what goes wrong without each workaround, and is skipped once JAX no longer needs it.

The workarounds for a GPU are shown by `make test-h100` and `make accelerators`.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import minopt
from minopt._numerics import workarounds


def check_needed(name, replacement, is_right):
    """`is_right()` must hold with the workaround. It should not with the plain `replacement`."""
    assert is_right()
    jax.clear_caches()
    with mock.patch.object(workarounds, name, replacement):
        is_needless = is_right()
    jax.clear_caches()
    if is_needless:
        pytest.skip(f"here, jax {jax.__version__} does not need workarounds.{name}")


def copies_nothing(opt, params, grads):
    update = jax.jit(opt.update_fn, donate_argnums=2)
    compiled = update.lower(0, grads, jax.eval_shape(opt.init_fn, params)).compile()
    return compiled.memory_analysis().temp_size_in_bytes < params.size


TABLE = jax.ShapeDtypeStruct((50_000, 32), "float32")
ROWS = minopt.rows(np.arange(8), np.ones((8, 32), "float32"))


def test_compute_once_on_cpu_keeps_the_noise_from_being_computed_twice():
    opt, params = minopt.compact(minopt.adam(0.1), moments=8), jnp.ones((128, 128))

    def reverses_the_steps_bits_once():
        compiled = jax.jit(opt.update_fn).lower(0, params, opt.init_fn(params)).compile()
        return compiled.as_text().count(f"constant({0x55555555})") == 1

    check_needed("compute_once_on_cpu", lambda x: x, reverses_the_steps_bits_once)


def test_wait_for_avoids_a_copy_of_the_table():
    opt = minopt.monitored(minopt.adam(0.1))
    check_needed("wait_for", lambda x, scalars: x, lambda: copies_nothing(opt, TABLE, ROWS))


def test_compute_first_avoids_a_copy_of_compact_weights():
    opt, x = minopt.compact(minopt.adam(0.1), weights=16), jnp.ones((256, 256), jnp.bfloat16)
    plain = lambda function, like, token: (function(), token)  # noqa: E731
    check_needed("compute_first", plain, lambda: copies_nothing(opt, x, x))


def keeps_its_sharding(spec):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    x = jax.device_put(np.ones((4, 8, 8), "float32"), NamedSharding(mesh, spec))

    def squared(x):
        return 2 * x, minopt.kit.ops.map_matrices(lambda m: m @ m, {"x": 2 * x})["x"]

    return all(y.sharding.is_equivalent_to(x.sharding, 3) for y in jax.jit(squared)(x))


def test_block_sharding_propagation_keeps_a_stack_replicated():
    check_needed("block_sharding_propagation", lambda x, axis: x, lambda: keeps_its_sharding(P()))


def test_shard_like_keeps_a_stacks_sharding():
    check_needed("shard_like", lambda x, partner: x, lambda: keeps_its_sharding(P(None, "d")))


def test_copy_key_copies_a_key_that_jit_closes_over():
    key = jax.random.key(0)

    def a_closed_over_key_is_copied():
        try:
            return jax.jit(lambda: minopt.sgd(0.1).init_fn(key))() is not None
        except AssertionError:
            return False

    check_needed("copy_key", lambda key: key.copy(), a_closed_over_key_is_copied)


def test_depends_on_still_knows_jaxs_error():
    assert workarounds.depends_on(lambda x: 2 * x, 1.0)
    assert not workarounds.depends_on(jnp.zeros_like, 1.0)
    with pytest.raises(ValueError, match="another"):
        workarounds.depends_on(lambda x: int("another"), 1.0)
