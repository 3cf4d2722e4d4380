"""Norms for logging."""

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


@kit.wrapper(elementwise=True, sparse=True, pure=True)
def monitored(inner: kit.Inner) -> kit.WrapperPair:
    """Keeps `grad_norm`, `update_norm` and `param_norm` of the last update, for `counters`.

    They are the norms of the gradient that `inner` was given, of the change in the weights,
    and of the new weights, frozen ones included.

    >>> opt_init, opt_update, _ = minopt.monitored(minopt.sgd(0.5))
    >>> state = opt_update(0, jnp.array([3.0, 4.0]), opt_init(jnp.zeros(2)))
    >>> print(minopt.counters(state)["grad_norm"], minopt.counters(state)["update_norm"])
    5.0 2.5
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        norm = ops.l2_norm(params)
        zero = jnp.zeros_like(norm)
        return inner.init(params), {"grad_norm": zero, "update_norm": zero, "param_norm": norm}

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        new = inner.update(i, grads, state)
        after, before = (inner.params(s, frozen=False) for s in (new, state))
        # The change comes first, since a GPU measures the first tree together with the weights.
        norms = inner.norms(new, jax.tree.map(jnp.subtract, after, before), grads)
        return new, dict(zip(("param_norm", "update_norm", "grad_norm"), norms, strict=True))

    return init, update
