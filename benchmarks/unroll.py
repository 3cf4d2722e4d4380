"""The cost of a meta-gradient through Adam on a small MLP, beside one rematerialized scan."""

import functools
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models

import minopt

PARAMS = models.arrays([(64, 32), (32,), (32, 10), (10,)])
INPUTS, TARGETS = models.arrays([(32, 64), (32, 10)], seed=1)


def loss(params: Any, step: Any) -> jax.Array:
    w1, b1, w2, b2 = params
    return jnp.mean((jnp.tanh(INPUTS @ w1 + b1) @ w2 + b2 - TARGETS) ** 2)


def in_blocks(steps: int, step_size: jax.Array) -> jax.Array:
    return minopt.meta.unroll_scan(PARAMS, loss, minopt.adam(step_size), steps)[1].mean()


def in_one_scan(steps: int, step_size: jax.Array) -> jax.Array:
    init, update, get_params = minopt.adam(step_size)

    @functools.partial(jax.remat, prevent_cse=False)
    def step(state: Any, i: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(get_params(state), i)
        return update(i, grads, state), value

    return jax.lax.scan(step, init(PARAMS), jnp.arange(steps))[1].mean()


def contender(derivative: Any, unroll: Any, steps: int) -> harness.Contender:
    slope = derivative(functools.partial(unroll, steps))
    return harness.Contender(jax.jit(lambda i, last, size: slope(size)), jnp.float32(0), (1e-4,))


if __name__ == "__main__":
    harness.print_machine()
    harness.race_header()
    ways = {
        "minopt, reverse": (jax.grad, in_blocks),
        "one scan, reverse": (jax.grad, in_one_scan),
        "minopt, forward": (jax.jacfwd, in_blocks),
    }
    for steps in (1000, 10_000):
        makers = {name: functools.partial(contender, *way, steps) for name, way in ways.items()}
        harness.report(f"{steps:,} steps", harness.race(makers, first_calls=1, rounds=5))
