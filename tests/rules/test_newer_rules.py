"""The newer rules against optax, and SOAP against float64 NumPy."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalog import assert_close, by_hand, gradients, path, small_tree, stack, train
from clients import client

import minopt

optax = client("optax")


BY_RANK = {"muon": {"axes": "*"}}  # As in optax.
PARAMS = small_tree() | {"wide": jnp.ones((2, 5)), "tall": jnp.ones((5, 3)) / 2}
GRADS = [gradients(PARAMS, i) for i in range(6)]
MASK = {name: name in ("w", "b", "tall") for name in PARAMS}
SCHEDULE = minopt.cosine_decay(0.1, 10)

CASES = [
    ("adamw", {}),
    ("adamw", {"weight_decay": 0.3, "mask": MASK, "eps_root": 0.01, "nesterov": True}),
    ("radam", {"b2": 0.9}),
    ("radam", {"b2": 0.8, "threshold": 4.2, "eps_root": 0.01, "nesterov": True}),
    ("lamb", {}),
    ("lamb", {"weight_decay": 0.3, "mask": MASK, "eps_root": 0.01}),
    ("ademamix", {}),
    (
        "ademamix",
        {
            "b3": minopt.polynomial_decay(0.5, 4, 0.9),
            "alpha": minopt.warmup(4.0, 3),
            "weight_decay": 0.3,
            "mask": MASK,
        },
    ),
    ("lion", {}),
    (
        "lion",
        {"b1": 0.5, "weight_decay": 0.3, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)},
    ),
    ("adafactor", {}),
    ("adafactor", {"min_dim_size_to_factor": 2, "momentum": 0.8, "decay_offset": -2}),
    (
        "adafactor",
        {
            "weight_decay_rate": 0.1,
            "weight_decay_mask": MASK,
            "clipping_threshold": None,
            "multiply_by_parameter_scale": False,
        },
    ),
    ("muon", {}),
    (
        "muon",
        {"nesterov": False, "weight_decay": 0.1, "adam_weight_decay": 0.2, "consistent_rms": 0.2},
    ),
    (
        "muon",
        {
            "adaptive": True,
            "adam_learning_rate": 0.01,
            "ns_steps": 2,
            "ns_coeffs": [[3, -4, 2], [2, -1.5, 0.5]],
        },
    ),
    ("schedule_free_adamw", {}),
    ("schedule_free_adamw", {"b1": 0.5, "weight_decay": 0.1}),
]


def optax_maker(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.numerical
def test_a_newer_rule_follows_optax(name, options):
    init, update, get_params = by_hand(optax_maker(name)(SCHEDULE, **options))
    want = path((init, jax.jit(update), get_params), PARAMS, GRADS)
    options = options | BY_RANK.get(name, {})
    assert_close(path(getattr(minopt, name)(SCHEDULE, **options), PARAMS, GRADS), want, 3e-5)


def test_schedule_free_averages_as_optax_under_a_falling_schedule():
    tx = optax.contrib.schedule_free_adamw(SCHEDULE)
    params, state = train(by_hand(tx), PARAMS, 6)
    ours = train(minopt.schedule_free_adamw(SCHEDULE), PARAMS, 6)
    assert_close(minopt.eval_params(ours), optax.contrib.schedule_free_eval_params(state, params))


def test_schedule_free_follows_numpy_through_a_warmup_and_a_mask():
    opt = minopt.schedule_free_adamw(0.1, 3, weight_decay=0.2, mask=MASK)
    got = path((*opt[:2], minopt.eval_params), PARAMS, GRADS)
    for name, x in PARAMS.items():
        grads, sizes = [g[name].astype(float) for g in GRADS], 0.1 * np.minimum(np.arange(6) / 3, 1)
        want = reference.schedule_free(np.asarray(x, float), grads, sizes, 0.2 * MASK[name])
        assert_close([weights[name] for weights in got], list(want))


@pytest.mark.parametrize("shape", [(), (4,), (4, 5), (3, 9), (2, 3, 4), (3, 1, 2, 3)])
@pytest.mark.numerical
def test_soap_follows_numpy(shape):
    x = np.ones(shape, "float32")
    grads = [gradients(x, i) for i in range(13)]
    want = reference.soap(x.astype(float), [g.astype(float) for g in grads], 0.05, 4, 6)
    opt = minopt.soap(0.05, precondition_frequency=4, max_precond_dim=6, axes="*")
    assert_close(stack(path(opt, x, grads)), stack(list(want)), 1e-4)


def test_complex_soap_follows_numpy(x64):
    grads = np.random.default_rng(0).normal(size=(7, 3, 4, 2)) @ [1, 1j]
    x = np.ones((3, 4), complex)
    got = path(minopt.soap(0.05, precondition_frequency=3), x, grads)
    assert_close(got, list(reference.soap(x, grads, 0.05, 3, 9)), 1e-9)


def test_soap_refreshes_its_bases_only_when_due():
    opt, x = minopt.soap(0.1, precondition_frequency=3), jnp.ones((3, 3))
    bases = [minopt.get_slot(train(opt, x, n), "basis")[0] for n in range(8)]
    changed = [n for n in range(1, 8) if not np.array_equal(bases[n], bases[n - 1])]
    assert changed == [1, 3, 6]


def test_adafactor_keeps_two_vectors_for_a_large_matrix():
    state = jax.eval_shape(minopt.adafactor(0.1).init_fn, jnp.zeros((300, 500)))
    assert sum(x.size for x in jax.tree.leaves(state)) == 300 * 500 + 300 + 500 + 1


@pytest.mark.parametrize("name", ["adamw", "lion", "muon"])
@pytest.mark.sampled(2)
def test_mu_dtype_is_the_stored_dtype(name):
    state = train(
        getattr(minopt, name)(0.1, mu_dtype=jnp.bfloat16, **BY_RANK.get(name, {})), PARAMS, 2
    )
    assert {m.dtype for m in jax.tree.leaves(minopt.get_slot(state, "m"))} == {
        jnp.dtype("bfloat16")
    }
    want = train(getattr(minopt, name)(0.1, **BY_RANK.get(name, {})), PARAMS, 2)
    assert_close(minopt.get_slot(state, "m"), minopt.get_slot(want, "m"), 1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"betas": (0.8, 0.99), "beta3": 0.9, "safeguard_warmup": True, "estim_lr_coef": 0.7},
        {"weight_decay": 0.3, "weight_decay_mask": MASK, "estim_lr0": 1e-3},
    ],
)
@pytest.mark.sampled(1)
def test_prodigy_finds_optaxs_step_size(options, x64):
    def run(opt):
        def loss(params, i):
            return sum(jnp.sum(jnp.cosh(x - 2)) for x in params.values())

        params = jax.tree.map(lambda x: x.astype(float), PARAMS)
        return minopt.meta.unroll_scan(params, loss, opt, 64)

    weights, losses = run(minopt.prodigy(**options))
    assert_close(weights, run(by_hand(optax.contrib.prodigy(**options)))[0], 1e-6)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ["radam", "lamb", "ademamix", "prodigy"])
def test_arguments_and_defaults_are_optaxs(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(maker).parameters.values()][1:]
        for maker in (getattr(minopt, name), optax_maker(name))
    )
    assert ours[: len(theirs)] == theirs
