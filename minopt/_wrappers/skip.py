"""Tests that tell `accumulate` and `guarded` to drop a gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._base.arrays import is_inexact
from .._base.checks import check_callable, check_nonnegative, describe
from .._base.norms import sum_each, sum_of_squares
from .._base.types import Array, Buffers, Params, Scalar, Updates
from .._lift.wrapper import Inner
from .._recipes.recipe import Kind, built_in

SkipFn = Callable[[Updates, Array, Params], tuple[Any, Any]]
SKIP = Kind(check=check_callable)


def _floats(grads: Updates) -> list[Array]:
    return [jnp.asarray(g) for g in jax.tree.leaves(grads) if is_inexact(jnp.result_type(g))]


@jax.jit  # Traced once for each shape.
def _count_not_finite(g: Array) -> Array:
    def in_two_sums(g: Array) -> Array:
        """For a sum of one operand, a CPU would first store an array of the gradient's size."""
        parts = [x.astype(jnp.int32) for x in (jnp.isnan(g), jnp.isinf(g) & ~jnp.isnan(g))]
        return lax.add(*sum_each(parts))

    return lax.platform_dependent(
        g, cpu=in_two_sums, default=lambda g: jnp.sum(~jnp.isfinite(g), dtype=jnp.int32)
    )


@built_in
def skip_not_finite(grads: Updates, gradient_step: Array, params: Params) -> tuple[Array, Any]:
    """Skips a gradient with a NaN or an infinity, and reports `num_not_finite`.

    Like every skip test, it is called with `grads`, `gradient_step` and `params`.

    >>> opt = minopt.guarded(minopt.sgd(1.0), skip=minopt.skip_not_finite)
    >>> state = opt.update_fn(0, jnp.nan, opt.init_fn(5.0))
    >>> print(opt.params_fn(state), minopt.counters(state)["num_not_finite"])
    5.0 1
    """
    count = sum(map(_count_not_finite, _floats(grads)), jnp.int32(0))
    should_skip = count != 0
    return should_skip, {"should_skip": should_skip, "num_not_finite": count}


@built_in
def skip_large_updates(
    grads: Updates, gradient_step: Array, params: Params, max_squared_norm: Scalar
) -> tuple[Array, Any]:
    """Skips a gradient whose squared norm is NaN or above the limit; reports `norm_squared`.

    Pass it as `functools.partial(skip_large_updates, max_squared_norm=...)`. The wrapper
    supplies `grads`, `gradient_step` and `params`.

    >>> should_skip, report = minopt.skip_large_updates([3.0, 4.0], 0, None, 16.0)
    >>> print(should_skip, report["norm_squared"])
    True 25.0
    """
    check_nonnegative(max_squared_norm=max_squared_norm)
    norm_squared = sum_of_squares(_floats(grads))
    should_skip = ~(norm_squared <= max_squared_norm)
    return should_skip, {"should_skip": should_skip, "norm_squared": norm_squared}


def judge(
    skip: SkipFn, inner: Inner, grads: Buffers, step: Array, params: Buffers
) -> dict[str, Any]:
    """Calls a skip function, and gives its answer as counters."""
    if getattr(skip, "func", skip) in (skip_not_finite, skip_large_updates):
        answer = skip(grads, step, None)  # These two need no split into the user's trees.
    else:
        scope, layout = inner._scope, inner._scope.layout
        fixed = {k: x for k, x in scope.fixed.items() if not is_inexact(x.dtype)}
        no_grads = {k: jnp.zeros(x.shape) for k, x in fixed.items()}
        answer = skip(
            layout.tree(no_grads | grads), step, layout.tree(layout.narrow(fixed | params))
        )
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise TypeError(f"skip must return (should_skip, report), got {describe(answer)}")
    should_skip = jnp.asarray(answer[0])
    if should_skip.shape != () or should_skip.dtype != bool:
        raise TypeError(f"skip must return one boolean first, got {describe(should_skip)}")
    return {"should_skip": should_skip, "report": answer[1]}


def no_verdict(skip: SkipFn, inner: Inner, params: Buffers) -> dict[str, Any]:
    """The counters that `judge` gives, before the first gradient."""
    verdict = judge(skip, inner, jax.tree.map(jnp.zeros_like, params), jnp.int32(0), params)
    return jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), verdict)


def spread_report(report: dict[str, Any], prefix: str, suffix: str, taken: Any) -> Any:
    """A report's entries as counters of their own, or None if they would hide others."""
    entries = {f"{prefix}{key}{suffix}": value for key, value in report.items()}
    # As in optax, a report repeats the verdict.
    return None if (entries.keys() & taken) - {f"{prefix}should_skip{suffix}"} else entries
