"""Gradient accumulation."""

from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import narrow
from .._base.branch import when
from .._base.checks import check_count
from .._base.types import Array, Buffers, Hyper, Step
from .._declare import DTYPE, FLAG, own_wrapper
from .._lift.wrapper import Inner, Own, WrapperPair
from .._recipes.hyperparams import Hyperparam
from .._rules.common import zeros
from .._state.node import Node
from .counting import increment, new_counter
from .skip import SKIP, SkipFn, judge, no_verdict


def _cleared(both: tuple[Node, Buffers]) -> tuple[Node, Buffers]:
    return both[0], jax.tree.map(jnp.zeros_like, both[1])


@own_wrapper(
    dict(every=Hyperparam(check=check_count, varies_by="nothing", reported=False))
    | dict(mean=FLAG, skip=SKIP, accumulator_dtype=DTYPE),
    slots=("accumulator",),
    clock="gradient_step",
    # A reset restarts the age that bias correction reads, and loses no gradient.
    lasting=("accumulator", "mini_step", "gradient_step", "report", "should_skip"),
)
def accumulate(
    inner: Inner,
    every: Hyper,
    mean: bool = True,
    skip: SkipFn | None = None,
    accumulator_dtype: Any = None,
) -> WrapperPair:
    """Averages `every` gradients, then runs `inner` once.

    The step that `inner` and its schedules see is the count of finished updates.

    Args:
        every: a whole number, or a function of the count of finished updates.
        mean: False sums the gradients instead.
        skip: `(grads, gradient_step, params) -> (should_skip, report)`. A skipped
            gradient leaves no trace but the report, which `counters` gives.
        accumulator_dtype: by default that of the weights, and float32 at least.

    >>> opt_init, opt_update, get_params = minopt.accumulate(minopt.sgd(1.0), 2)
    >>> state = opt_update(0, 1.0, opt_init(0.0))
    >>> print(get_params(state), get_params(opt_update(1, 3.0, state)))
    0.0 -2.0
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        own = {name: new_counter() for name in ("mini_step", "gradient_step", "age")}
        total = {"accumulator": jax.tree.map(lambda x: zeros(x, accumulator_dtype), params)}
        return inner.init(params), own | total | (no_verdict(skip, inner, params) if skip else {})

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        n, step, age = own["mini_step"], own["gradient_step"], own["age"]
        if ("report" in own) != (skip is not None):
            raise TypeError("accumulate was given a state made with another skip argument")
        verdict = judge(skip, inner, grads, step, inner.params(state)) if skip else {}
        skipped = verdict.get("should_skip", False)

        def add(old: Array, g: Array) -> Array:
            new = old + (g - old) / (n + 1) if mean else old + g
            new = jnp.where(skipped, old, new) if skip else new
            # Rounded before the branches, which would else hold a float32 copy.
            return narrow(new, zeros(g, accumulator_dtype).dtype, n + 101 * (step % 2**20))

        def finish(both: tuple[Node, Buffers]) -> tuple[Node, Buffers]:
            return inner.update(age, both[1], both[0]), both[1]

        # A branch that is always taken would wait for the device, and skip nothing.
        always = isinstance(every, int) and every == 1 and skip is None
        full = always or (n + 1 >= every) & jnp.logical_not(skipped)
        total = jax.tree.map(add, own["accumulator"], grads)
        state, total = when(full, finish, (state, total), then=_cleared)
        return state, verdict | {
            "accumulator": total,
            "mini_step": jnp.where(full, 0, jnp.where(skipped, n, n + 1)),
            "gradient_step": jnp.where(full, increment(step), step),
            "age": jnp.where(full, increment(age), age),
        }

    return init, update
