"""Muon and SOAP on stacked layers, convolutions and attention kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, by_hand, gradients, path
from clients import client
from platforms import pretending

import minopt

optax = client("optax")

# Square, so that the first gradient alone decides SOAP's bases.
STACK = {"w": jnp.ones((3, 4, 4)), "b": jnp.ones((3, 4))}
AXES = {"w": "bio", "b": None}
MAKERS = {
    "muon": lambda **axes: minopt.muon(0.1, adaptive=True, **axes),
    "soap": lambda **axes: minopt.soap(0.1, precondition_frequency=2, **axes),
}


def final(opt, params, grads):
    return path(opt, params, grads)[-1]


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.sampled(1)
def test_a_stack_trains_as_its_layers_do(name):
    def layers(tree):
        return [jax.tree.map(lambda x, n=n: x[n], tree) for n in range(3)]

    grads = [gradients(STACK, i) for i in range(5)]
    stacked = final(MAKERS[name](axes=AXES), STACK, grads)
    assert_close(layers(stacked), final(MAKERS[name](), layers(STACK), map(layers, grads)), 1e-3)


def test_soap_merges_axes_wherever_they_stand():
    def as_matrix(x):
        return x.transpose(0, 2, 1).reshape(4, 4)

    x = jnp.ones((2, 4, 2))
    grads = [gradients(x, i) for i in range(5)]
    want = final(MAKERS["soap"](), as_matrix(x), map(as_matrix, grads))
    assert_close(as_matrix(final(MAKERS["soap"](axes="ioi"), x, grads)), want, 1e-3)


def test_muon_follows_optaxs_dimension_numbers():
    axes = {"stack": "bio", "conv": "iiio", "query": "ioo", "odd": "obi", "bias": None}
    params = {k: jnp.ones((2, 3, 4, 5)[: len(a or "xx")]) for k, a in axes.items()}

    def numbers(letters):
        rows, columns = (tuple(n for n, a in enumerate(letters) if a == kind) for kind in "io")
        return optax.contrib.MuonDimensionNumbers(rows, columns)

    theirs = {k: a and numbers(a) for k, a in axes.items()}
    init, update, get_params = by_hand(
        optax.contrib.muon(0.1, muon_weight_dimension_numbers=theirs)
    )
    grads = [gradients(params, i) for i in range(3)]
    want = final((init, jax.jit(update), get_params), params, grads)
    assert_close(final(minopt.muon(0.1, axes=axes), params, grads), want, 3e-5)


@pytest.mark.parametrize("name", MAKERS)
def test_the_program_does_not_grow_with_a_stacks_depth(name):
    def lines(depth):
        opt, x = MAKERS[name](axes="bio"), jax.ShapeDtypeStruct((depth, 4, 5), jnp.float32)
        return (
            jax.jit(opt.update_fn).lower(0, x, jax.eval_shape(opt.init_fn, x)).as_text().count("\n")
        )

    assert lines(2) == lines(48)


def test_leaves_without_letters_share_a_buffer():
    state = minopt.muon(0.1, axes=lambda params: None).init_fn(STACK)
    assert len(jax.tree.leaves(state)) == 3 + 1


def test_muon_multiplies_in_ns_dtype():
    x, g = jnp.zeros((4, 4)), [gradients(jnp.zeros((4, 4)), 0)]
    narrow, wide = (final(minopt.muon(1.0, ns_dtype=d), x, g) for d in (jnp.bfloat16, None))
    assert 1e-4 < jnp.abs(narrow - wide).max() < 0.1


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.sampled(1)
def test_many_layers_of_one_shape_train_as_their_stack(platform):
    x = np.random.default_rng(0).normal(size=(16, 2, 3)).astype("float32")
    want = final(minopt.muon(0.1, axes="bio"), x, [x])
    with pretending(platform):
        assert_close(np.stack(final(minopt.muon(0.1), list(x), [list(x)])), want)
