"""L-BFGS beside optax's, SciPy's and the gradients alone. `speed.py` runs it.

A step is one iteration, averaged over a run of many. A first call is the time to trace and
compile that run. All keep 10 steps of history, and none stops early. Most of the wait is
optax compiling for 200 leaves.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree

import minopt
from examples import differential_equation

# A compiled run, which returns the steps that it took, and its temporary bytes.
Run = tuple[Callable[[], Any], int | None]


def compiled(function: Callable[[Any], tuple[Any, Any]], params: Any) -> Run:
    """`function(params)` gives the steps, and the weights so that no work is dropped."""
    run = jax.jit(function).lower(params).compile()
    return lambda: jax.block_until_ready(run(params))[0], run.memory_analysis().temp_size_in_bytes


def with_minopt(params: Any, loss: Any, steps: int) -> Run:
    def run(params: Any) -> tuple[Any, Any]:
        result = minopt.minimize(loss, params, max_steps=steps, tolerance=0)
        return result.steps, result.params

    return compiled(run, params)


def with_optax(params: Any, loss: Any, steps: int) -> Run:
    """In one compiled loop, with the line search's last gradient used again."""
    opt, value_and_grad = optax.lbfgs(memory_size=10), optax.value_and_grad_from_state(loss)

    def step(i: Any, carry: Any) -> Any:
        params, state = carry
        value, grads = value_and_grad(params, state=state)
        updates, state = opt.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return compiled(
        lambda p: (steps, jax.lax.fori_loop(0, steps, step, (p, opt.init(p)))[0]), params
    )


def with_optax_flat(params: Any, loss: Any, steps: int) -> Run:
    """On one vector, which the loss takes apart."""
    start, unravel = ravel_pytree(params)
    return with_optax(start, lambda x: loss(unravel(x)), steps)


def with_scipy(params: Any, loss: Any, steps: int) -> Run:
    start, unravel = ravel_pytree(params)
    evaluate = jax.jit(jax.value_and_grad(lambda x: loss(unravel(x)))).lower(start).compile()
    options = {"maxiter": steps, "maxcor": 10, "ftol": 0, "gtol": 0}

    def on_host(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, grads = evaluate(x)
        return float(value), np.asarray(grads)

    def run() -> int:
        return scipy.optimize.minimize(
            on_host, start, jac=True, method="L-BFGS-B", options=options
        ).nit

    return run, None


def gradients_alone(params: Any, loss: Any, steps: int) -> Run:
    """One for each step. The weights move a little, or XLA would take it only once."""

    def step(i: Any, carry: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(carry[1])
        return value, jax.tree.map(lambda x, g: x - 1e-9 * g, carry[1], grads)

    return compiled(lambda p: (steps, jax.lax.fori_loop(0, steps, step, (0.0, p))), params)


def compare(work: str, makers: dict[str, Any], model: models.Model, steps: int) -> None:
    """Reports medians over interleaved rounds."""
    runs, compiling = {}, {}
    for name, make in makers.items():
        jax.clear_caches()
        start = time.perf_counter()
        runs[name] = make(*model, steps)
        compiling[name] = time.perf_counter() - start
    times: dict[str, list[float]] = {name: [] for name in makers}
    for _ in range(5):
        for name, (run, _) in runs.items():
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            start = time.perf_counter()
            taken = int(run())
            times[name].append((time.perf_counter() - start) / taken)
            if taken != steps:
                raise RuntimeError(f"{name} stopped after {taken} of {steps} steps on {work}")
    results = {
        name: harness.Result(statistics.median(times[name]), compiling[name], memory)
        for name, (_, memory) in runs.items()
    }
    harness.report(work, results)


def valley(shapes: list[tuple[int, ...]]) -> models.Model:
    """A cheap loss that takes many steps, so that the optimizer's own work shows."""

    def loss(params: Any) -> jax.Array:
        return sum((n + 1) ** 2 * jnp.sum(x**2 + 100 * x**4) for n, x in enumerate(params))

    return models.arrays(shapes), loss


def lbfgs() -> None:
    makers = {
        "minopt": with_minopt,
        "optax": with_optax,
        "optax, on one vector": with_optax_flat,
        "gradients alone": gradients_alone,
    }
    was_wide = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        network = differential_equation.init(), differential_equation.loss
        compare("L-BFGS, 1,321 weights, float64", makers | {"SciPy": with_scipy}, network, 1000)
    finally:
        jax.config.update("jax_enable_x64", was_wide)
    compare("L-BFGS, 200 tiny leaves", makers, valley([(1 + n % 7,) for n in range(200)]), 100)
    for rows in (125, 1250):
        work = f"L-BFGS, {rows * 4000:,} weights"
        compare(work, {"minopt": with_minopt}, valley([(rows, 1000)] * 4), 12)
