"""L-BFGS as one compiled loop."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from .._numerics.arrays import is_inexact, is_traced, widen
from .._numerics.checks import check_callable, check_count, check_nonnegative, describe
from .._numerics.jaxprs import equations
from .._numerics.leaves import as_arrays
from .._numerics.paths import leaf_names
from .._numerics.types import Array, Buffers, Params, Scalar
from .._state.host import to_numpy
from .._state.layout import Layout, plan_layout
from . import lbfgs


class Minimum(NamedTuple):
    """What `minimize` found."""

    params: Params
    loss: Array
    steps: Array
    evaluations: Array
    converged: Array


def _problem(
    loss_fn: Callable[..., Scalar], layout: Layout, leaves: list[Array], args: Any
) -> tuple[Any, Buffers, Buffers]:
    """Returns the function that gives loss and gradient, its first argument, and the integers."""
    buffers = layout.join(leaves)
    weights = {key: widen(x) for key, x in buffers.items() if is_inexact(x.dtype)}
    fixed = {key: x for key, x in buffers.items() if key not in weights}
    value_and_grad = lbfgs.value_and_grad_on_buffers(lambda x: loss_fn(x, *args), layout, fixed)
    return value_and_grad, weights, fixed


def _new_loop(loss_fn: Callable[..., Scalar], layout: Layout, history: int, program: Any) -> Any:
    """Returns the jitted loop, whose compiled code is freed with it. `program` is a cache's key."""

    @jax.jit
    def run(leaves: list[Array], args: Any, max_steps: Scalar, tolerance: Scalar) -> Minimum:
        def converged(state: lbfgs.LbfgsState) -> Array:
            is_flat = state.steepest <= jnp.array(tolerance, state.loss.dtype)
            return jnp.isfinite(state.loss) & is_flat

        def finished(state: lbfgs.LbfgsState) -> Array:
            return converged(state) | (state.steps.astype(float) >= max_steps)

        value_and_grad, weights, fixed = _problem(loss_fn, layout, leaves, args)
        final = lbfgs.iterate_until(value_and_grad, lbfgs.start(weights, history), finished)
        final_params = layout.tree(layout.to_user_dtypes(fixed | final.params))
        return Minimum(final_params, final.loss, final.steps, final.evaluations, converged(final))

    return run


_recent_loop = functools.lru_cache(maxsize=16)(_new_loop)


def _program(loss_fn: Callable[..., Scalar], layout: Layout, leaves: list[Array], args: Any) -> Any:
    """Returns a key for all that the loss and its gradient compute now, or None if there is none.

    A function may read globals and closures, so being the same object says nothing. The text of a
    jaxpr lacks only the arrays and the callbacks in it.
    """

    def evaluate(leaves: list[Array], args: Any) -> Any:
        value_and_grad, weights, _ = _problem(loss_fn, layout, leaves, args)
        return value_and_grad(weights)

    jaxpr = jax.make_jaxpr(evaluate)(leaves, args)
    parts = [x for eqn in equations(jaxpr) for x in (*eqn.invars, *jax.tree.leaves(eqn.params))]
    arrays = [x.val for x in parts if isinstance(x, Literal)]
    arrays += [array for x in (jaxpr, *parts) for array in getattr(x, "consts", ())]
    if any(map(is_traced, arrays)):
        return None
    digests = [hashlib.sha256(to_numpy(x).tobytes()).digest() for x in arrays]
    return str(jaxpr), *digests, *(eqn.params.get("callback") for eqn in equations(jaxpr))


def minimize(
    loss_fn: Callable[..., Scalar],
    params: Params,
    *,
    args: tuple[Any, ...] = (),
    max_steps: Scalar = 1000,
    tolerance: Scalar = 1e-5,
    history: int = 10,
) -> Minimum:
    """Finds a local minimum of a smooth loss by L-BFGS, in one loop that `jit` and `vmap` take.

    Without `args`, each call outside `jit` compiles anew. With them, a later call compiles nothing
    if it has the same `loss_fn`, and nothing else that this reads has changed.

    Args:
        loss_fn: Gives one real number for `params`, and always the same one.
        params: The tree to start from. Integer leaves stay as they are.
        args: Pytrees of arrays, such as data, for `loss_fn(params, *args)`.
        max_steps: The most steps to take. It stops sooner if nothing more can be gained.
        tolerance: It has converged when the loss is finite and no gradient entry exceeds this.
        history: How many past steps shape the next. Each costs two copies of the weights.

    Returns:
        `params` and their `loss`, the counts of `steps` and `evaluations`, and `converged`.

    >>> result = minopt.minimize(lambda p: (p["x"] - 3) ** 2 + jnp.cosh(p["y"]), {"x": 0., "y": 1.})
    >>> print(f"{result.params['x']:.3f} {result.loss:.3f} {result.converged}")
    3.000 1.000 True
    """
    check_callable(loss_fn=loss_fn)
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as (data,), got {describe(args)}")
    if is_traced(history):
        raise TypeError("history sets the size of arrays, so it must not be traced")
    check_count(max_steps=max_steps, history=history)
    check_nonnegative(tolerance=tolerance)
    values, tree_def = jax.tree.flatten(params)
    leaves = as_arrays(values, lambda: leaf_names(tree_def), "the parameter")
    if leaves and not any(is_inexact(x.dtype) for x in leaves):
        raise TypeError("params holds only integers, which minimize does not move: use floats")
    if integers := [n for n, x in enumerate(values) if type(x) is int]:
        raise TypeError(
            f"the parameter {leaf_names(tree_def)[integers[0]]} is a Python int, which minimize "
            "does not move: write it as a float, or as an integer array if it is meant to stay"
        )
    layout = plan_layout(tree_def, leaves, [True] * len(leaves))
    program = _program(loss_fn, layout, leaves, args) if args else None
    loop = (_recent_loop if program else _new_loop)(loss_fn, layout, int(history), program)
    return loop(leaves, args, jnp.array(max_steps, float), jnp.array(tolerance, float))
