"""Dropping bad gradients."""

import functools

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .skip import initial_skip_counters, run_skip_test, skip_not_finite


@kit.wrapper(
    elementwise=True,
    roles=dict(should_skip="verdict"),
    clock="gradient_step",
    period=1,
    lasting=lambda name: True,
    sparse=True,
    pure=True,
)
def guarded(inner: kit.Inner, skip: kit.Function = skip_not_finite) -> kit.WrapperPair:
    """Drops a bad gradient: `inner` does not run, and its schedules do not advance.

    They read the count of finished updates, which in a fresh state starts from the first `i`.
    `counters` gives `skipped`, `skipped_in_a_row` and the last report.

    Args:
        skip: `(grads, gradient_step, params) -> (should_skip, report)`, as in `accumulate`.

    >>> opt_init, opt_update, get_params = minopt.guarded(minopt.sgd(1.0))
    >>> state = opt_update(0, jnp.nan, opt_init(5.0))
    >>> print(get_params(state), minopt.counters(state)["skipped"])
    5.0 1
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        state, own = inner.init(params), {"gradient_step": jnp.int32(0)}
        return state, own | initial_skip_counters(skip, inner, params, state)

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        test_result = run_skip_test(skip, inner, grads, i, state, own)
        should_skip = test_result["should_skip"]
        state = ops.when(
            ~should_skip, functools.partial(inner.update, i, grads), state, likely=True
        )
        return state, test_result | {"gradient_step": jnp.where(should_skip, i, ops.increment(i))}

    return init, update
