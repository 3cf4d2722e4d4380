"""Every rule and wrapper, and the helpers that the tests share."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from clients import client

import minopt

ROOT = Path(__file__).parents[2]
PATHS = ROOT, ROOT / "tests" / "support", ROOT / "examples"
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh  # Its name in JAX 0.7.0.


def matrices_last(params):
    return jax.tree.map(lambda x: "b" * (x.ndim - 2) + "io" if x.ndim > 1 else None, params)


CLASSIC = {
    "sgd": {},
    "momentum": {"mass": 0.9},
    "nesterov": {"mass": 0.9},
    "adagrad": {},
    "rmsprop": {},
    "rmsprop_momentum": {},
    "adam": {},
    "adamax": {},
    "sm3": {},
}
NEWER = {
    "adamw": {},
    "lion": {},
    "radam": {"threshold": 4.5, "b2": 0.9},
    "lamb": {},
    "ademamix": {},
    "prodigy": {"estim_lr0": 0.5},
    "adafactor": {"min_dim_size_to_factor": 2},
    "muon": {"axes": matrices_last},
    "schedule_free_adamw": {},
    "soap": {"precondition_frequency": 3, "axes": "*"},
}
RULES = {
    name: functools.partial(getattr(minopt, name), **options)
    for name, options in (CLASSIC | NEWER).items()
}


@minopt.optimizer
def heavy_ball(step_size, mass=0.5):
    """A user's bare rule, with its weights in an unusual place."""
    rate = minopt.make_schedule(step_size)

    def update(i, g, state):
        push = mass * state["push"] + g
        return {"push": push, "x": state["x"] - rate(i) * push}

    return lambda x: {"push": jnp.zeros_like(x), "x": x}, update, lambda state: state["x"]


@minopt.optimizer(whole_tree=True, slots=("params", "m"), counters=("longest",))
def normalized(size: minopt.kit.Number):
    """A user's whole-tree rule: momentum over the longest gradient so far."""

    def update(i, grads, state):
        x, m, longest = state
        m = jax.tree.map(lambda m, g: m / 2 + g, m, grads)
        longest = jnp.maximum(longest, minopt.l2_norm(grads))
        return jax.tree.map(lambda x, m: x - size * m / longest, x, m), m, longest

    return lambda x: (x, jax.tree.map(jnp.zeros_like, x), 1e-9), update, lambda state: state[0]


@minopt.wrapper(slots=("last",))
def optimistic(inner, weight: minopt.kit.PerLeaf[minopt.kit.Number] = 0.5):
    """A user's wrapper: it extrapolates each leaf's gradient, and reduces over the leaf."""

    def update(i, grads, state, own):
        ahead = jax.tree.map(
            lambda g, last, w: g + w * (g - last) / (1 + jnp.sum(abs(g))),
            grads,
            own["last"],
            weight,
        )
        return inner.update(i, ahead, state), {"last": grads}

    return lambda x: (inner.init(x), {"last": jax.tree.map(jnp.zeros_like, x)}), update


def by_rank(params):
    return jax.tree.map(lambda x: {1: "vector", 3: "keep"}.get(x.ndim, "other"), params)


def depths(params):
    """Numbers for some leaves, and arrays for others."""

    def factor(x):
        return np.linspace(0.5, 1, x.shape[0])[:, None] if x.ndim == 2 else 1 / (1 + x.size)

    return jax.tree.map(factor, params)


def in_box(params):
    return jax.tree.map(lambda x: x if jnp.iscomplexobj(x) else x.clip(-1.9, 1.9), params)


def every_more(count):
    return 1 + count % 2


def skip_third(grads, gradient_step, params):
    first = next(g for g in jax.tree.leaves(grads) + [jnp.zeros(1)] if g.size)
    return jnp.abs(first.sum()) > 30, {"first": jnp.abs(first.sum())}


skip_large = functools.partial(minopt.skip_large_updates, max_squared_norm=1e6)
CUSTOM = {
    f.__name__: f
    for f in (
        heavy_ball,
        by_rank,
        every_more,
        in_box,
        skip_third,
        matrices_last,
        depths,
        normalized,
        optimistic,
    )
}

WRAPPERS = {
    "lookahead": lambda o: minopt.lookahead(o, 2, 0.3),
    "lookahead_reset": lambda o: minopt.lookahead(o, 3, reset_state=True),
    "accumulate": lambda o: minopt.accumulate(o, 2, skip=minopt.skip_not_finite),
    "accumulate_sum": lambda o: minopt.accumulate(o, every_more, mean=False, skip=skip_third),
    "compact": lambda o: minopt.compact(o, moments=8, weights=16),
    "users_wrapper": optimistic,
    "decayed": lambda o: minopt.decayed(o, 0.05, coupled=False),
    "projected": lambda o: minopt.projected(o, in_box),
    "guarded": minopt.guarded,
    "monitored": minopt.monitored,
    "trace": lambda o: minopt.trace(o, 0.5, nesterov=True),
    "ema": lambda o: minopt.ema(o, 0.5),
    "average_params": lambda o: minopt.average_params(o, 0.8),
    "clipped": lambda o: minopt.clipped(o, value=1.5, leaf_norm=2.0, global_norm=2.5),
    "partition": lambda o: minopt.partition(
        {"other": o, "vector": minopt.momentum(0.1, 0.5), "keep": minopt.frozen()}, by_rank
    ),
}


def _around_adam(wrap):
    return lambda step_size: wrap(minopt.adam(step_size))


def _recipe(step_size):
    inner = minopt.lookahead(minopt.lookahead(minopt.adam(minopt.warmup(step_size, 1)), 2), 2)
    return minopt.accumulate(minopt.clipped(inner, global_norm=1.0), 2, skip=skip_large)


def _changing(step_size):
    step_size = minopt.product(step_size, minopt.per_leaf(depths), minopt.adjustable("scale", 0.9))
    inner = minopt.adamw(step_size, b1=minopt.polynomial_decay(0.5, 4, 0.9))
    return minopt.clipped(inner, global_norm=minopt.adjustable("limit", 2.0))


# Each takes a step size.
ALL = (
    RULES
    | {name: _around_adam(wrap) for name, wrap in WRAPPERS.items()}
    | {
        "recipe": _recipe,
        "users_tree_rule": normalized,
        "changing": _changing,
        "per_matrix": lambda s: minopt.per_matrix(minopt.lamb(s), matrices_last, minopt.sgd(s)),
        "wrapped_bare": lambda s: minopt.accumulate(minopt.lookahead(heavy_ball(s), 2), 2),
    }
)
each_rule = pytest.mark.parametrize("name", RULES)
each_optimizer = pytest.mark.parametrize("name", ALL)


def small_tree(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w": (3, 3), "b": (3,), "c": (2,), "s": (), "t": (2, 2, 2)}
    return {k: jnp.asarray(rng.normal(size=s), jnp.float32) for k, s in shapes.items()}


def mixed_tree():
    """Every kind of leaf."""
    w = np.arange(6.0).reshape(2, 3) / 4 - 0.6
    return {
        "half": [jnp.asarray(w, jnp.bfloat16), jnp.asarray(w[0], jnp.bfloat16)],
        "float16": jnp.asarray(w[1], jnp.float16),
        "complex": jnp.asarray(w + 1j * w[::-1], jnp.complex64),
        "scalars": (0.5, np.float32(2.0)),
        "empty": jnp.zeros((0, 3)),
        "cube": jnp.ones((2, 1, 2), jnp.bfloat16),
        "integer": jnp.int32(16777217),
        "flags": jnp.array([True, False]),
        "key": jax.random.key(7),
    }


def is_float(x):
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def gradients(params, i):
    rng = np.random.default_rng(1000 + i)

    def one(x):
        if not is_float(x):
            return np.zeros(np.shape(x), jax.dtypes.float0)
        return rng.normal(size=np.shape(x)).astype(jax.typeof(x).dtype)

    return jax.tree.map(one, params)


def stack(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def train(opt, params, steps, state=None, start=0):
    state = opt[0](params) if state is None else state
    for i in range(start, steps):
        state = opt[1](i, gradients(params, i), state)
    return state


def path(opt, params, grads):
    """The weights after each step."""
    init, update, get_params = opt
    state, seen = init(params), []
    for i, g in enumerate(grads):
        state = update(i, g, state)
        seen.append(get_params(state))
    return seen


def scan(opt, params, grads):
    """The last state and the stacked weights, from stacked gradients."""
    init, update, get_params = opt

    def step(state, pair):
        state = update(*pair, state)
        return state, get_params(state)

    steps = jnp.arange(len(jax.tree.leaves(grads)[0]))
    return jax.lax.scan(step, init(params), (steps, grads))


def on_host(x):
    is_key = jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def assert_close(got, want, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (where, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b = on_host(a).astype(complex), on_host(b).astype(complex)
        assert a.shape == b.shape, where
        np.testing.assert_allclose(a, b, tolerance, tolerance, False, str(where))


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = on_host(a), on_host(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def python(*arguments, **options):
    """Starts Python where it can import the tests' modules."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, PATHS))} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes, **options)


def finish(process, seconds=240):
    """The output of a process that must succeed in time."""
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def by_hand(tx):
    """optax's usual loop as a triple, in which minopt has no part."""

    def init(params):
        return jax.tree.map(jnp.copy, (params, tx.init(params)))

    def update(i, grads, state):
        updates, tx_state = tx.update(grads, state[1], state[0])
        return client("optax").apply_updates(state[0], updates), tx_state

    return minopt.Optimizer(init, update, lambda state: state[0])
