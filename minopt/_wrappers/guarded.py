"""Dropping bad gradients: `guarded`, and the skip tests that `accumulate` takes too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


def skip_not_finite(
    grads: kit.Params, gradient_step: kit.Array, params: kit.Params
) -> tuple[kit.Array, Any]:
    """Skips a gradient with a NaN or an infinity, and reports `num_not_finite`.

    Like every skip test, it is called with `grads`, `gradient_step` and `params`. With this test
    or `skip_large_updates`, a step is also skipped if a `given` value is NaN, or the given `loss`
    is infinite.

    >>> opt = minopt.guarded(minopt.sgd(1.0), skip=minopt.skip_not_finite)
    >>> state = opt.update_fn(0, jnp.nan, opt.init_fn(5.0))
    >>> print(opt.params_fn(state), minopt.counters(state)["num_not_finite"])
    5.0 1
    """
    num_not_finite = ops.count_not_finite(grads)
    should_skip = num_not_finite != 0
    return should_skip, {"should_skip": should_skip, "num_not_finite": num_not_finite}


def skip_large_updates(
    grads: kit.Params, gradient_step: kit.Array, params: kit.Params, max_squared_norm: Any
) -> tuple[kit.Array, Any]:
    """Skips a gradient whose squared norm is NaN or above the limit; reports `norm_squared`.

    Pass it as `functools.partial(skip_large_updates, max_squared_norm=...)`. The wrapper
    supplies `grads`, `gradient_step` and `params`.

    >>> should_skip, report = minopt.skip_large_updates([3.0, 4.0], 0, None, 16.0)
    >>> print(should_skip, report["norm_squared"])
    True 25.0
    """
    if isinstance(max_squared_norm, str | None) or jnp.ndim(max_squared_norm):
        raise TypeError(f"max_squared_norm must be a number, 0 or more, got {max_squared_norm!r}")
    if not isinstance(max_squared_norm, jax.core.Tracer) and not float(max_squared_norm) >= 0:
        raise ValueError(f"max_squared_norm must be a number, 0 or more, got {max_squared_norm}")
    norm_squared = ops.squared_norm(grads)
    should_skip = ~(norm_squared <= max_squared_norm)
    return should_skip, {"should_skip": should_skip, "norm_squared": norm_squared}


def _has_bad_value(given: dict[str, Any]) -> kit.Array:
    """Returns whether a `given` value is NaN, or the loss is infinite.

    Another value may well be infinite, as a limit that is switched off is.
    """
    flags = [~jnp.isfinite(x) if name == "loss" else jnp.isnan(x) for name, x in given.items()]
    return functools.reduce(jnp.logical_or, flags)


def _call_skip_test(
    skip: kit.Function, inner: kit.Inner, grads: kit.Params, step: kit.Array, state: kit.State
) -> kit.Own:
    """Calls a skip function, and returns its answer as the counters "should_skip" and "report".

    A user's function gets pytrees like the parameters, with zeros where a leaf has no gradient. The
    two built-in ones get the buffers, and also skip a step with a bad `given` value.
    """
    if getattr(skip, "func", skip) in (skip_not_finite, skip_large_updates):
        is_bad, report = skip(grads, step, None)  # These two need no split into the user's trees.
        if inner.given:
            is_bad |= _has_bad_value(inner.given)
        answer = is_bad, report | {"should_skip": is_bad}
    else:
        params = inner.get_params(state)
        grads = jax.tree.map(
            lambda x, g: jnp.zeros(x.shape) if g is None else g, params, inner.split(grads)
        )
        answer = skip(grads, step, params)
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise TypeError(f"skip must return (should_skip, report), got {answer!r}")
    should_skip = jnp.asarray(answer[0])
    if should_skip.shape != () or should_skip.dtype != bool:
        raise TypeError(f"skip must return one boolean first, got {jax.typeof(should_skip)}")
    return {"should_skip": should_skip, "report": answer[1]}


def run_skip_test(
    skip: kit.Function, inner: kit.Inner, grads: kit.Params, state: kit.State, own: kit.Own
) -> kit.Own:
    """Returns a wrapper's counters of skips, after calling its skip function on this gradient."""
    answer = _call_skip_test(skip, inner, grads, own["gradient_step"], state)
    should_skip, total, in_a_row = answer["should_skip"], own["skipped"], own["skipped_in_a_row"]
    return answer | {
        "skipped": jnp.where(should_skip, ops.increment(total), total),
        "skipped_in_a_row": jnp.where(should_skip, ops.increment(in_a_row), 0),
    }


def initial_skip_counters(
    skip: kit.Function, inner: kit.Inner, params: kit.Params, state: kit.State
) -> kit.Own:
    """Returns zeros in the types of the counters that `run_skip_test` gives, for a fresh state."""
    zero = jnp.int32(0)
    counters = _call_skip_test(skip, inner, jax.tree.map(jnp.zeros_like, params), zero, state)
    counters |= {"skipped": zero, "skipped_in_a_row": zero}
    return jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), counters)


@kit.wrapper(
    elementwise=True,
    roles=dict(should_skip="verdict"),
    clock="gradient_step",  # Unlike other clocks, it only limits the step: see `step_inside`.
    period=1,
    lasting=lambda name: True,
    sparse=True,
    pure=True,
)
def guarded(inner: kit.Inner, skip: kit.Function = skip_not_finite) -> kit.WrapperPair:
    """Drops a bad gradient: the state of `inner` stays as it is, and its schedules wait.

    They read `i`, but never more than `gradient_step`, the count of finished updates. In a fresh
    state that starts from the first `i`. If `i` is None, they read the count.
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
        step = own["gradient_step"]
        entries = run_skip_test(skip, inner, grads, state, own)
        should_skip = entries["should_skip"]
        state, _ = inner._update_if(~should_skip, i, grads, state, {}, clear=False)
        return state, entries | {"gradient_step": jnp.where(should_skip, step, ops.increment(step))}

    return init, update
