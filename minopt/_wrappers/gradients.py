"""Wrappers that change the gradients and remember nothing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._base.arrays import ratio
from .._base.norms import clip_leaves
from .._base.types import Array, AxisName, Buffers, Hyper, Step
from .._declare import FLAG, NONNEGATIVE, by_leaf, for_tree, own_wrapper
from .._lift.wrapper import Inner, Own, WrapperPair
from .._state.node import Node


def _before(inner: Inner, change: Callable[[Buffers], Buffers]) -> WrapperPair:
    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        return inner.update(i, change(grads), state), own

    return lambda params: (inner.init(params), {}), update


def _clip_elements(g: Array, limit: Hyper) -> Array:
    if jnp.iscomplexobj(g):
        over = jnp.abs(g) > limit
        inside = jnp.where(over, ratio(g, jnp.abs(g)) * jnp.where(over, limit, 0), g)
    else:
        inside = jnp.clip(g, -limit, limit)
    return jnp.where(jnp.isfinite(g), inside, g).astype(g.dtype)


def _clip_each_leaf(inner: Inner, grads: Buffers, limits: Buffers) -> Buffers:
    layout = inner._scope.layout
    leaves = layout.split(grads)
    for key, limit in limits.items():
        start = 0  # Limits that differ within a buffer come as one for each element.
        for n, size in zip(layout.members[key], layout.sizes(key), strict=True):
            [leaves[n]] = clip_leaves([leaves[n]], limit[start] if jnp.ndim(limit) else limit)
            start += size
    return layout.join(leaves)


@own_wrapper(
    dict(value=NONNEGATIVE, leaf_norm=by_leaf(NONNEGATIVE), global_norm=for_tree(NONNEGATIVE))
)
def clipped(
    inner: Inner,
    *,
    value: Hyper | None = None,
    leaf_norm: Hyper | None = None,
    global_norm: Hyper | None = None,
) -> WrapperPair:
    """Clips gradients before `inner` sees them. What is not finite stays so.

    Args:
        value: the limit for each element, applied first.
        leaf_norm: the limit for each parameter's norm, applied next.
        global_norm: the limit for the whole tree's norm, applied last.

    >>> opt_init, opt_update, get_params = minopt.clipped(minopt.sgd(1.0), global_norm=5.0)
    >>> print(get_params(opt_update(0, jnp.array([6.0, 8.0]), opt_init(jnp.zeros(2)))))
    [-3. -4.]
    """

    def clip(grads: Buffers) -> Buffers:
        if value is not None:
            grads = jax.tree.map(_clip_elements, grads, value)
        if leaf_norm is not None:
            grads = _clip_each_leaf(inner, grads, leaf_norm)
        if global_norm is not None:
            grads = dict(zip(grads, clip_leaves(list(grads.values()), global_norm), strict=True))
        return grads

    return _before(inner, clip)


@own_wrapper(dict(mean=FLAG))
def all_reduce(inner: Inner, axis_name: AxisName, mean: bool = True) -> WrapperPair:
    """Averages gradients across the replicas of `pmap` or `shard_map`, then runs `inner`.

    Args:
        axis_name: the replicas' axis.
        mean: False sums the gradients instead.

    >>> opt_init, opt_update, get_params = minopt.all_reduce(minopt.sgd(1.0), "replica")
    >>> step = lambda g: get_params(opt_update(0, g, opt_init(0.0)))
    >>> print(jax.vmap(step, axis_name="replica")(jnp.array([1.0, 3.0])))
    [-2. -2.]
    """
    reduce = jax.lax.pmean if mean else jax.lax.psum
    return _before(inner, lambda grads: reduce(grads, axis_name))
