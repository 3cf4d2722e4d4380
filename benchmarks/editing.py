"""How long it takes to print a summary, and to prune and clone rows beside optax by hand."""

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

import minopt

ROWS, WIDTHS = 100_000, (3, 3, 4, 1, 48)  # The five leaves of Gaussian splatting.


def timed(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def summaries() -> None:
    decays = minopt.by_path({"[13579]$": False}, default=True)
    opt = minopt.guarded(minopt.clipped(minopt.adamw(1e-3, mask=decays), global_norm=1.0))
    harness.header("Leaves", "First printed summary", "A later one")
    for count in (1_000, 10_000):
        state = opt.init_fn(models.many_leaves(count))
        jax.clear_caches()
        times = [timed(lambda state: str(minopt.summary(opt, 0, state)), state) for _ in range(2)]
        harness.row([f"{count:,}", *map(harness.seconds, times)])


def edits() -> None:
    """Each edit has a new length, so its time includes tracing and compiling."""
    opt, tx = minopt.adam(1e-3), optax.adam(1e-3)
    params = models.arrays([(ROWS, width) for width in WIDTHS])

    @jax.jit
    def with_take(state: Any, ids: jax.Array) -> Any:
        new_params = jax.tree.map(lambda x: x[ids], opt.params_fn(state))
        return minopt.carry_over(state, opt.init_fn(new_params), take=ids)

    @jax.jit
    def by_hand(state: Any, ids: jax.Array) -> Any:
        return jax.tree.map(lambda x: x[ids] if x.ndim else x, state)

    contenders = {
        "`carry_over(take=)`": (with_take, opt.init_fn(params)),
        "optax's state, indexed by hand": (by_hand, (params, tx.init(params))),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for n in range(15):
        ids = jnp.asarray(np.random.default_rng(n).integers(ROWS, size=ROWS + n + 1))
        for name, (edit, state) in contenders.items():
            times[name].append(timed(edit, state, ids))
    medians = {name: statistics.median(values) for name, values in times.items()}
    harness.header(f"Pruning and cloning {ROWS:,} rows", "Time", "Times as long as by hand")
    for name, median in medians.items():
        harness.row([name, harness.seconds(median), f"{median / [*medians.values()][-1]:.2f}"])


if __name__ == "__main__":
    harness.print_machine("optax")
    summaries()
    edits()
