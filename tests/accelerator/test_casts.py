"""Rounding that a GPU's compiler would undo, by removing a narrowing cast and the widening one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits
from clients import client

import minopt
from minopt.interop import to_optax

optax = client("optax")

pytestmark = pytest.mark.numerical

each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
ADAM = minopt.adam(1e-3)


def test_this_accelerator_does_remove_casts(accelerator_jit, request):
    """Else the other tests here would pass whatever minopt did."""
    if request.config.getoption("--accelerator") == "device":
        pytest.skip("a real device may do either")
    there_and_back = accelerator_jit(lambda x: x.astype(jnp.float16).astype(jnp.float32))
    assert there_and_back(np.float32([1e5, 1.0001])).tolist() == np.float32([1e5, 1.0001]).tolist()


@pytest.mark.parametrize("like_params", [False, True])
def test_bfloat16_weights_move_under_to_optax(like_params, accelerator_jit):
    tx = to_optax(ADAM, like_params=like_params)

    @accelerator_jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = ones = jnp.ones(4, jnp.bfloat16)
    state = tx.init(params)
    for _ in range(100):
        params, state = step(params, state, ones)
    assert_same_bits(params, jnp.full(4, 0.9, jnp.bfloat16))


def between_two_halves(dtype):
    """A state whose master copies no half precision holds. Some are subnormal in float16."""
    masters = jnp.array([1.0001, 300.01, 3.1e-6, 1e-7, 1e-9])
    masters = {"alone": jnp.resize(masters, 9000), "shared": masters, "too": masters[:2]}
    opt = minopt.sgd(-1.0)
    state = opt.init_fn(jax.tree.map(lambda x: jnp.zeros_like(x, dtype), masters))
    return opt, opt.update_fn(0, masters, state), masters


@each_half
@pytest.mark.parametrize("edit", ["clip", "carry_over", "narrowed_outside"])
def test_an_unchanged_weight_keeps_its_master_copy(dtype, edit, accelerator_jit):
    opt, state, masters = between_two_halves(dtype)

    @accelerator_jit
    def edited(state, stored):
        params = jax.tree.map(lambda x: x.clip(0), opt.params_fn(state))
        if edit == "carry_over":
            return minopt.carry_over(state, opt.init_fn(stored))
        return minopt.set_params(state, params if edit == "clip" else stored)

    assert_same_bits(minopt.get_slot(edited(state, opt.params_fn(state)), "params"), masters)


@each_half
def test_a_new_weight_gets_no_digits_that_its_dtype_lacks(dtype, accelerator_jit):
    opt, _, masters = between_two_halves(dtype)

    def narrowed(tree):
        return jax.tree.map(lambda x: x.astype(dtype), tree)

    state = accelerator_jit(lambda tree: opt.init_fn(narrowed(tree)))(masters)
    assert_close(minopt.get_slot(state, "params"), narrowed(masters), 0)


def overflowing_gradient(params):
    def loss(params):
        return sum(2**16 * jnp.sum(2 * w.astype(jnp.float32)) for w in jax.tree.leaves(params))

    return jax.grad(loss)(params)


def skip_unless_finite(grads, gradient_step, params):
    return ~jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all(), {}


TOO_LARGE = functools.partial(minopt.skip_large_updates, max_squared_norm=1e30)
GUARDS = {
    "guarded": minopt.guarded(ADAM),
    "guarded_loop": minopt.guarded(minopt.lookahead(ADAM, 1)),
    "too_large": minopt.guarded(ADAM, TOO_LARGE),
    "users_test": minopt.guarded(ADAM, skip_unless_finite),
    "accumulate": minopt.accumulate(ADAM, 1, skip=minopt.skip_not_finite),
    "clipped_first": minopt.clipped(minopt.guarded(ADAM), value=1.0, global_norm=1.0),
}


@pytest.mark.parametrize("name", GUARDS)
@pytest.mark.parametrize("leaves", [1, 2], ids=["alone", "shared"])
@pytest.mark.sampled(4)
def test_a_float16_overflow_is_skipped(name, leaves, accelerator_jit):
    opt, params = GUARDS[name], [jnp.ones(4, jnp.float16)] * leaves
    step = accelerator_jit(lambda s: opt.update_fn(0, overflowing_gradient(opt.params_fn(s)), s))
    state = step(opt.init_fn(params))
    assert minopt.counters(state)["should_skip"]
    assert_close(minopt.get_slot(state, "params"), params, 0)


@pytest.mark.parametrize("form", ["for_float32_weights", "rows", "bfloat16"])
def test_an_overflow_is_skipped_in_any_form_of_gradient(form, accelerator_jit):
    opt, params = minopt.guarded(ADAM), jnp.ones((3, 2))

    @accelerator_jit
    def step(state, wide):
        grads = wide.astype(jnp.bfloat16 if form == "bfloat16" else jnp.float16)
        return opt.update_fn(
            0, minopt.rows(np.arange(3), grads) if form == "rows" else grads, state
        )

    state = step(opt.init_fn(params), np.full((3, 2), 3.4e38 if form == "bfloat16" else 1e5, "f4"))
    assert minopt.counters(state)["skipped"] == 1
    assert_same_bits(opt.params_fn(state), params)


def test_norms_see_a_float16_overflow(accelerator_jit):
    @accelerator_jit
    def norms(params):
        grads = overflowing_gradient(params)
        found = minopt.kit.ops.count_not_finite(grads)
        return found, minopt.l2_norm(grads), minopt.clip_grads(grads, 1.0)

    found, norm, clipped = norms(jnp.ones(4, jnp.float16))
    assert found == 4 and np.isinf(norm) and not np.isfinite(clipped).any()


def test_a_guard_keeps_every_bit_of_the_state_past_a_nan(accelerator_jit):
    inner = minopt.monitored(minopt.clipped(ADAM, global_norm=1.0))
    opt, x = minopt.guarded(inner), jnp.ones(3)
    update = accelerator_jit(opt.update_fn)
    before = update(0, x, opt.init_fn(x))
    after = update(1, x.at[0].set(jnp.nan), before)
    for name in minopt.slot_names(before):
        assert_same_bits(minopt.get_slot(after, name), minopt.get_slot(before, name))
    assert minopt.counters(after)["grad_norm"] == minopt.counters(before)["grad_norm"] > 0


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_derivatives_stay_finite_past_a_skipped_step(derivative, accelerator_jit):
    def final(step_size, grads):
        opt = minopt.guarded(minopt.clipped(minopt.adam(step_size), global_norm=1.0))
        state = opt.init_fn(jnp.ones(()))
        for g in grads:
            state = opt.update_fn(0, g, state)
        return opt.params_fn(state)

    slope = accelerator_jit(derivative(final))(np.float32(0.1), np.float32([2, np.nan, 2]))
    assert_close(slope, -2.0, 1e-4)  # Each of Adam's two steps is one step size long.
