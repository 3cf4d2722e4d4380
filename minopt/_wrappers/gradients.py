"""Wrappers that change the gradients and remember nothing."""

from collections.abc import Hashable
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .accumulate import refuse_summed_rates


def _clip_elements(g: kit.Array, limit: kit.Number) -> kit.Array:
    """Returns `g` with each finite element's modulus at most `limit`. Signs and phases stay."""
    if jnp.iscomplexobj(g):
        is_over_limit = jnp.abs(g) > limit
        at_limit = ops.ratio(g, jnp.abs(g)) * jnp.where(is_over_limit, limit, 0)
        limited = jnp.where(is_over_limit, at_limit, g)
    else:
        limited = jnp.clip(g, -limit, limit)
    return jnp.where(jnp.isfinite(g), limited, g).astype(g.dtype)


def _clip_each_leaf(inner: kit.Inner, grads: kit.Params, limits: kit.Params) -> kit.Params:
    """Returns the gradient buffers with each parameter's norm clipped to that parameter's limit."""
    # Limits that differ within a shared buffer come as one for each element.
    limits = jax.tree.map(lambda g, limit: jnp.broadcast_to(limit, g.shape), grads, limits)

    def clip(g: kit.Array, limit: kit.Array) -> kit.Array:
        return ops.clip_grads(g, limit.ravel()[0]) if g.size else g

    return inner.join(jax.tree.map(clip, inner.split(grads), inner.split(limits)))


def _refuse_zero_limits(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments, unless a limit is the number 0, which in some libraries means none."""
    for name, limit in arguments.items():
        if isinstance(limit, int | float) and limit == 0:
            raise ValueError(
                f"with {name}=0 nothing would be trained: for no limit, write {name}=None"
            )
    return arguments


@kit.wrapper(elementwise=True, sparse=True, prepare=_refuse_zero_limits, pure=True)
def clipped(
    inner: kit.Inner,
    *,
    value: kit.PerLeaf[kit.NonNegative] | None = None,
    leaf_norm: Annotated[kit.NonNegative, kit.Argument(varies_by="leaf")] | None = None,
    global_norm: kit.NonNegative | None = None,
) -> kit.WrapperPair:
    """Clips gradients before `inner` sees them. What is not finite stays so.

    The gradients of frozen leaves count in no norm.

    Args:
        value: the limit for each element, applied first.
        leaf_norm: the limit for each parameter's norm, applied next.
        global_norm: the limit for the whole tree's norm, applied last.

    >>> opt_init, opt_update, get_params = minopt.clipped(minopt.sgd(1.0), global_norm=5.0)
    >>> print(get_params(opt_update(0, jnp.array([6.0, 8.0]), opt_init(jnp.zeros(2)))))
    [-3. -4.]
    """

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        if value is not None:
            grads = jax.tree.map(_clip_elements, grads, value)
        if leaf_norm is not None:
            grads = _clip_each_leaf(inner, grads, leaf_norm)
        if global_norm is not None:
            grads = ops.clip_grads(grads, global_norm)
        return inner.update(i, grads, state), own

    return lambda params: (inner.init(params), {}), update


def _is_same_on_replicas(x: kit.Array, axis_name: Hashable) -> bool:
    """Returns whether the type of `x` says that it cannot differ along this axis of `shard_map`."""
    return jax.typeof(x) != jax.typeof(jnp.where(jax.lax.axis_index(axis_name) >= 0, x, x))


@kit.wrapper(elementwise=True, pure=True)
def all_reduce(
    inner: kit.Inner,
    axis_name: Annotated[Hashable, kit.Argument(replicas=True)],
    mean: kit.Flag = True,
) -> kit.WrapperPair:
    """Averages gradients across the replicas of `pmap` or `shard_map`, then runs `inner`.

    Args:
        axis_name: the replicas' axis.
        mean: False sums the gradients instead. `given` values go as the gradients do.

    >>> opt_init, opt_update, get_params = minopt.all_reduce(minopt.sgd(1.0), "replica")
    >>> step = lambda g: get_params(opt_update(0, g, opt_init(0.0)))
    >>> print(jax.vmap(step, axis_name="replica")(jnp.array([1.0, 3.0])))
    [-2. -2.]
    """
    reduce = jax.lax.pmean if mean else jax.lax.psum

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        trained = inner.params(state, frozen=False)
        if any(_is_same_on_replicas(grads[key], axis_name) for key in trained):
            raise TypeError(
                f"all_reduce got a gradient that is already the same along {axis_name!r}, since in "
                "shard_map JAX sums the gradients of replicated weights. Leave all_reduce out, and "
                f"differentiate jax.lax.pmean(loss, {axis_name!r}). Or pass check_vma=False to "
                "shard_map, to get each device's own gradient"
            )
        if not mean:
            refuse_summed_rates("all_reduce", inner)
        grads, given = reduce((grads, inner.given), axis_name)
        return inner.update(i, grads, state, **given), own

    return lambda params: (inner.init(params), {}), update
